//! What the dialects for chats have in common. Each brings its request into the terms of OpenAI's
//! chat completions, which templates expect, so equal conversations give equal prompts.

pub mod arguments;
pub mod parts;
pub mod tools;
mod turns;

use serde_json::{Map, Value};

pub use self::turns::Turns;
use crate::pipeline::{AskedForm, Chat, Error, FieldNames, Prompt, Request};

pub struct Conversation {
    /// As [`Chat`] has them.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub form: AskedForm,
    /// Whatever else the template is to see.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// The request's other settings have their defaults.
    pub fn into_request(self, model: String, fields: FieldNames) -> Result<Request, Error> {
        let constraint = tools::constraint(&self.tools, &self.form, fields.format)?;
        let tools = tools::for_prompt(self.tools, self.form.tool_choice.as_ref())?;
        let chat = Chat::new(self.messages, tools, self.variables);
        Ok(Request {
            constraint,
            asked_form: self.form,
            // A chat's template writes its own.
            add_special_tokens: false,
            ..Request::new(model, vec![Prompt::Chat(chat)], fields)
        })
    }
}
