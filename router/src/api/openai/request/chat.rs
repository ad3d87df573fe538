//! Reads the fields that make up a conversation.

use serde_json::Value;

use super::body::Body;
use super::messages;
use crate::api::conversation::Conversation;
use crate::api::shape::Shape;
use crate::pipeline::{AskedForm, Error};

pub fn take(body: &mut Body, form: AskedForm, shape: &mut Shape) -> Result<Conversation, Error> {
    let messages = messages::check_and_convert(body.messages.take().unwrap_or_default(), shape)?;

    let mut variables = body.chat_template_kwargs.take().unwrap_or_default();
    if let Some(wanted) = body.add_generation_prompt {
        variables.insert("add_generation_prompt".into(), wanted.into());
    }
    if let Some(effort) = body.reasoning_effort.take() {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    if let Some(documents) = body.documents.take() {
        variables.insert("documents".into(), documents.into());
    }
    if let Some(wanted) = body.continue_final_message {
        variables.insert("continue_final_message".into(), wanted.into());
    }
    if variables.get("continue_final_message") == Some(&Value::Bool(true)) {
        let replaced = variables.insert("add_generation_prompt".into(), false.into());
        check_continuation(replaced == Some(Value::Bool(true)), messages.last())?;
    }

    Ok(Conversation {
        messages,
        tools: body.tools.take().unwrap_or_default(),
        form,
        variables,
    })
}

fn check_continuation(adds_generation_prompt: bool, last: Option<&Value>) -> Result<(), Error> {
    let can_be_continued = |message: &Value| {
        let is_turn = message["role"] == "assistant" || message["role"] == "user";
        is_turn && message["tool_calls"].is_null()
    };
    let rule = if adds_generation_prompt {
        "cannot be true together with `add_generation_prompt`"
    } else if !last.is_none_or(can_be_continued) {
        "needs the last message to be an assistant's or a user's, without `tool_calls`"
    } else {
        return Ok(());
    };
    Err(Error::breaks_rule("continue_final_message", rule))
}
