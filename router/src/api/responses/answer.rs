//! Writes a response, whole or as server-sent events.

use serde::Serialize;
use serde_json::{Value, json};

use crate::api::json::write_typed;
use crate::api::openai::ApiError;
use crate::api::sections::{Change, Kind, Section, Sections};
use crate::pipeline::{Error, ErrorKind, Event, FinishReason, Summary, Usage};

pub struct ResponseWriter {
    /// All of its fields but those that change while it is written.
    response: Value,
    /// Empty until the answer has begun.
    request_id: String,
    sections: Sections,
    /// Whether it has ended in the middle of its last item.
    is_cut: bool,
    events_written: u64,
}

#[derive(Serialize)]
struct Numbered<T> {
    sequence_number: u64,
    #[serde(flatten)]
    fields: T,
}

/// An event about one item's text.
#[derive(Serialize)]
struct OfItem<T> {
    item_id: String,
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    /// Clients expect the list with the text of a message, even if it is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
    #[serde(flatten)]
    fields: T,
}

#[derive(Serialize)]
struct Delta<'a> {
    delta: &'a str,
}

impl ResponseWriter {
    pub fn new(settings: Value) -> Self {
        Self {
            response: settings,
            request_id: String::new(),
            sections: Sections::default(),
            is_cut: false,
            events_written: 0,
        }
    }

    pub fn whole(mut self, summary: &Summary, choice: Event) -> Value {
        self.begin(summary);
        self.is_cut = choice.finish == Some(FinishReason::Length);
        self.sections.add(choice.reply);
        self.ended(&summary.usage)
    }

    pub fn add(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>) {
        if event.is_first {
            self.begin(summary);
            let fields = json!({"response": self.response("in_progress")});
            self.write(stream, "response.created", &fields);
            self.write(stream, "response.in_progress", &fields);
        }
        for change in self.sections.add(event.reply) {
            self.write_change(change, stream);
        }
        self.is_cut = event.finish == Some(FinishReason::Length);
    }

    pub fn end(&mut self, summary: &Summary, stream: &mut Vec<u8>) {
        if let Some(change) = self.sections.end() {
            self.write_change(change, stream);
        }
        let kind = if self.is_cut {
            "response.incomplete"
        } else {
            "response.completed"
        };
        self.write(
            stream,
            kind,
            json!({"response": self.ended(&summary.usage)}),
        );
    }

    pub fn fail(&mut self, error: Error, stream: &mut Vec<u8>) {
        let code = match error.kind {
            ErrorKind::Overloaded => "rate_limit_exceeded",
            ErrorKind::Invalid | ErrorKind::Unsupported => "invalid_prompt",
            _ => "server_error",
        };
        // The specification has the error's fields in the event itself, but OpenAI's client raises
        // only for an event that has `error`.
        let mut fields = ApiError::from(error).body();
        for name in ["code", "message", "param"] {
            fields[name] = fields["error"][name].clone();
        }
        self.write(stream, "error", &fields);
        if !self.request_id.is_empty() {
            self.is_cut = true;
            let mut response = self.response("failed");
            response["error"] = json!({"code": code, "message": fields["message"]});
            self.write(stream, "response.failed", json!({"response": response}));
        }
    }

    fn begin(&mut self, summary: &Summary) {
        self.request_id.clone_from(&summary.request_id);
        self.response["id"] = format!("resp_{}", summary.request_id).into();
        self.response["created_at"] = summary.created.into();
        self.response["model"] = summary.model.as_str().into();
    }

    fn response(&self, status: &str) -> Value {
        let mut response = self.response.clone();
        response["status"] = status.into();
        let indices = 0..self.sections.all.len();
        response["output"] = indices.map(|index| self.closed_item(index)).collect();
        for field in ["error", "incomplete_details", "usage"] {
            response[field] = Value::Null;
        }
        response
    }

    fn ended(&self, usage: &Usage) -> Value {
        let mut response = self.response(status(self.is_cut));
        if self.is_cut {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        });
        response
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match self.sections.all[index].kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}_{index}", self.request_id)
    }

    /// As it is before any of its text.
    fn opened_item(&self, index: usize) -> Value {
        let mut item = match &self.sections.all[index].kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": []}),
            Kind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": ""})
            }
        };
        item["id"] = self.item_id(index).into();
        item["status"] = "in_progress".into();
        item
    }

    fn closed_item(&self, index: usize) -> Value {
        let Section { kind, text } = &self.sections.all[index];
        let mut item = self.opened_item(index);
        match part(kind, text) {
            Some(part) => item["content"] = vec![part].into(),
            None => item["arguments"] = text.as_str().into(),
        }
        let is_last = index + 1 == self.sections.all.len();
        item["status"] = status(self.is_cut && is_last).into();
        item
    }

    fn write_change(&mut self, change: Change, stream: &mut Vec<u8>) {
        match change {
            Change::Opened(index) => self.write_opening(index, stream),
            Change::Grew(index, range) => {
                let Section { kind, text } = &self.sections.all[index];
                let name = match kind {
                    Kind::Reasoning => "response.reasoning_text.delta",
                    Kind::Text => "response.output_text.delta",
                    Kind::Call { .. } => "response.function_call_arguments.delta",
                };
                let fields = self.of_item(
                    index,
                    Delta {
                        delta: &text[range],
                    },
                );
                write_numbered(stream, &mut self.events_written, name, fields);
            }
            Change::Closed(index) => self.write_closing(index, stream),
        }
    }

    fn write_opening(&mut self, index: usize, stream: &mut Vec<u8>) {
        let fields = json!({"output_index": index, "item": self.opened_item(index)});
        self.write(stream, "response.output_item.added", fields);
        if let Some(part) = part(&self.sections.all[index].kind, "") {
            self.write_part(stream, "response.content_part.added", index, part);
        }
    }

    fn write_closing(&mut self, index: usize, stream: &mut Vec<u8>) {
        let Section { kind, text } = &self.sections.all[index];
        let part = part(kind, text);
        let (name, fields) = match kind {
            Kind::Reasoning => ("response.reasoning_text.done", json!({"text": text})),
            Kind::Text => ("response.output_text.done", json!({"text": text})),
            Kind::Call { name, .. } => (
                "response.function_call_arguments.done",
                json!({"name": name, "arguments": text}),
            ),
        };
        self.write(stream, name, self.of_item(index, fields));
        if let Some(part) = part {
            self.write_part(stream, "response.content_part.done", index, part);
        }
        let fields = json!({"output_index": index, "item": self.closed_item(index)});
        self.write(stream, "response.output_item.done", fields);
    }

    fn write_part(&mut self, stream: &mut Vec<u8>, name: &str, index: usize, part: Value) {
        let mut fields = self.of_item(index, json!({"part": part}));
        fields.logprobs = None;
        self.write(stream, name, fields);
    }

    fn of_item<T>(&self, index: usize, fields: T) -> OfItem<T> {
        let kind = &self.sections.all[index].kind;
        OfItem {
            item_id: self.item_id(index),
            output_index: index,
            content_index: matches!(kind, Kind::Reasoning | Kind::Text).then_some(0),
            logprobs: (*kind == Kind::Text).then_some([]),
            fields,
        }
    }

    fn write(&mut self, stream: &mut Vec<u8>, name: &str, fields: impl Serialize) {
        write_numbered(stream, &mut self.events_written, name, fields);
    }
}

fn write_numbered(stream: &mut Vec<u8>, count: &mut u64, name: &str, fields: impl Serialize) {
    let sequence_number = *count;
    *count += 1;
    write_typed(
        stream,
        name,
        Numbered {
            sequence_number,
            fields,
        },
    );
}

fn status(is_cut: bool) -> &'static str {
    if is_cut { "incomplete" } else { "completed" }
}

/// A call has no parts.
fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => {
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
        }
        Kind::Call { .. } => None,
    }
}
