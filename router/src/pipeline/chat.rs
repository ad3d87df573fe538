//! A conversation in no dialect, before it is adapted to any template.

use serde_json::{Map, Value};

/// Each message has a `role`: system, developer, user, assistant or tool. Its `content` is a string
/// or a list of `text`, `thinking` and `image_url` parts. The `arguments` of its `tool_calls` are
/// an object, or else the string that a model wrote in place of one.
pub struct Chat {
    variables: Map<String, Value>,
}

impl Chat {
    /// `variables` is whatever else a template is to see: `documents`, `reasoning_effort`,
    /// `add_generation_prompt`, `continue_final_message` and the client's own.
    pub fn new(messages: Vec<Value>, tools: Vec<Value>, mut variables: Map<String, Value>) -> Self {
        if tools.is_empty() {
            variables.remove("tools");
        } else {
            variables.insert("tools".into(), tools.into());
        }
        variables.insert("messages".into(), messages.into());
        Self { variables }
    }

    /// With `messages`, and with `tools` if there are any.
    pub fn variables(&self) -> &Map<String, Value> {
        &self.variables
    }

    pub fn messages(&self) -> &[Value] {
        self.variables["messages"]
            .as_array()
            .expect("`new` made it a list")
    }

    /// Whether the prompt ends in the middle of the last message.
    pub fn continues_final_message(&self) -> bool {
        self.variables.get("continue_final_message") == Some(&Value::Bool(true))
    }

    pub fn has_images(&self) -> bool {
        self.image_urls().next().is_some()
    }

    /// In the order of the conversation. They may have any scheme.
    pub fn image_urls(&self) -> impl Iterator<Item = &str> {
        self.messages()
            .iter()
            .flat_map(parts)
            .filter_map(|part| part["image_url"]["url"].as_str())
    }

    /// The texts and the images' URLs of its messages, up to the end of the user's first.
    pub fn opening(&self) -> impl Iterator<Item = &str> {
        let messages = self.messages();
        let first = messages
            .iter()
            .position(|message| message["role"] == "user");
        let opening = messages.iter().take(first.unwrap_or(0) + 1);
        let values = opening.flat_map(|message| {
            let parts = parts(message).iter();
            let parts = parts.flat_map(|part| [&part["text"], &part["image_url"]["url"]]);
            parts.chain([&message["content"]])
        });
        values.filter_map(Value::as_str)
    }

    /// Of the text of the user's messages. A template may leave out other text, but not this.
    pub fn user_bytes(&self) -> usize {
        let bytes = |text: &Value| text.as_str().map_or(0, |text| text.trim().len());
        let mut total = 0;
        for message in self.messages() {
            if message["role"] != "user" {
                continue;
            }
            total += bytes(&message["content"]);
            for part in parts(message) {
                total += bytes(&part["text"]);
            }
        }
        total
    }
}

/// None if its content is a string.
fn parts(message: &Value) -> &[Value] {
    message["content"].as_array().map_or(&[], Vec::as_slice)
}
