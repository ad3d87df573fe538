//! Builds messages for a dialect in which reasoning, text and calls come one by one.

use serde_json::{Value, json};

use super::parts;

#[derive(Default)]
pub struct Turns {
    messages: Vec<Value>,
    /// The assistant's message that is still being built.
    answer: Option<Answer>,
}

#[derive(Default)]
struct Answer {
    reasoning: String,
    parts: Vec<Value>,
    calls: Vec<Value>,
}

impl Turns {
    /// For any role but the assistant's and a tool's.
    pub fn say(&mut self, role: &str, content: Vec<Value>) {
        self.end_answer();
        self.messages.push(message(role, content));
    }

    pub fn add_result(&mut self, call_id: String, content: Vec<Value>) {
        self.end_answer();
        let mut result = message("tool", content);
        result["tool_call_id"] = call_id.into();
        self.messages.push(result);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        self.answer.get_or_insert_default().reasoning.push_str(text);
    }

    pub fn add_to_answer(&mut self, content: Vec<Value>) {
        self.answer.get_or_insert_default().parts.extend(content);
    }

    pub fn add_call(&mut self, id: String, name: String, arguments: Value) {
        let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
        call["function"]["arguments"] = arguments;
        self.answer.get_or_insert_default().calls.push(call);
    }

    /// Whether the answer under way has text, and no calls that more text could stand beside.
    pub fn has_only_spoken(&self) -> bool {
        let answer = self.answer.as_ref();
        answer.is_some_and(|answer| !answer.parts.is_empty() && answer.calls.is_empty())
    }

    pub fn end_answer(&mut self) {
        let Some(answer) = self.answer.take() else {
            return;
        };
        let mut message = message("assistant", answer.parts);
        if !answer.reasoning.is_empty() {
            message["reasoning"] = answer.reasoning.into();
        }
        if !answer.calls.is_empty() {
            message["tool_calls"] = answer.calls.into();
        }
        self.messages.push(message);
    }

    pub fn into_messages(mut self) -> Vec<Value> {
        self.end_answer();
        self.messages
    }
}

fn message(role: &str, content: Vec<Value>) -> Value {
    let mut message = json!({"role": role});
    message["content"] = parts::into_content(content);
    message
}
