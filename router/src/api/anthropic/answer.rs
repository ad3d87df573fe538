//! Writes a message, whole or as server-sent events.

use serde::Serialize;
use serde_json::{Value, json};

use crate::api::json::write_typed;
use crate::api::sections::{Change, Kind, Section, Sections};
use crate::pipeline::{Event, FinishReason, Summary, Usage};

/// Clients drop a thinking block that has no signature, or make it text. Baton checks none.
const SIGNATURE: &str = "unsigned";

pub struct MessageWriter {
    max_tokens: u32,
    sections: Sections,
}

#[derive(Serialize)]
struct BlockDelta<'a> {
    index: usize,
    delta: Delta<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Delta<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: &'a str },
}

impl MessageWriter {
    pub fn new(max_tokens: u32) -> Self {
        Self {
            max_tokens,
            sections: Sections::default(),
        }
    }

    pub fn whole(mut self, summary: &Summary, choice: Event) -> Value {
        let mut message = empty_message(summary);
        message["stop_reason"] = self.stop_reason(&choice, &summary.usage).into();
        message["stop_sequence"] = choice.stop_string.into();
        self.sections.add(choice.reply);
        message["content"] = self.sections.all.iter().map(whole_block).collect();
        message
    }

    pub fn add(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>) {
        if event.is_first {
            let mut message = empty_message(summary);
            message["usage"]["output_tokens"] = 0.into();
            write_typed(stream, "message_start", json!({"message": message}));
        }
        let stop_reason = self.stop_reason(&event, &summary.usage);
        for change in self.sections.add(event.reply) {
            self.write_change(change, stream);
        }
        if event.finish.is_some() {
            if let Some(change) = self.sections.end() {
                self.write_change(change, stream);
            }
            let delta = json!({"stop_reason": stop_reason, "stop_sequence": event.stop_string});
            let fields = json!({"delta": delta, "usage": usage(&summary.usage)});
            write_typed(stream, "message_delta", fields);
        }
    }

    fn stop_reason(&self, event: &Event, usage: &Usage) -> Option<&'static str> {
        Some(match event.finish? {
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Stop if event.stop_string.is_some() => "stop_sequence",
            FinishReason::Stop => "end_turn",
            FinishReason::Length if usage.output >= self.max_tokens as usize => "max_tokens",
            FinishReason::Length => "model_context_window_exceeded",
        })
    }

    fn write_change(&self, change: Change, stream: &mut Vec<u8>) {
        match change {
            Change::Opened(index) => {
                let block = empty_block(&self.sections.all[index].kind);
                let fields = json!({"index": index, "content_block": block});
                write_typed(stream, "content_block_start", fields);
            }
            Change::Grew(index, range) => {
                let section = &self.sections.all[index];
                let text = &section.text[range];
                let delta = match section.kind {
                    Kind::Reasoning => Delta::Thinking { thinking: text },
                    Kind::Text => Delta::Text { text },
                    Kind::Call { .. } => Delta::Input { partial_json: text },
                };
                write_typed(stream, "content_block_delta", BlockDelta { index, delta });
            }
            Change::Closed(index) => {
                if self.sections.all[index].kind == Kind::Reasoning {
                    let delta = Delta::Signature {
                        signature: SIGNATURE,
                    };
                    write_typed(stream, "content_block_delta", BlockDelta { index, delta });
                }
                write_typed(stream, "content_block_stop", json!({"index": index}));
            }
        }
    }
}

fn empty_message(summary: &Summary) -> Value {
    json!({
        "id": format!("msg_{}", summary.request_id),
        "type": "message",
        "role": "assistant",
        "model": summary.model,
        "content": [],
        "stop_reason": null,
        "stop_sequence": null,
        "usage": usage(&summary.usage),
    })
}

/// The three counts of input add up to the prompt.
fn usage(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
    })
}

fn empty_block(kind: &Kind) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
        Kind::Text => json!({"type": "text", "text": ""}),
        Kind::Call { id, name } => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
    }
}

fn whole_block(Section { kind, text }: &Section) -> Value {
    let mut block = empty_block(kind);
    match kind {
        Kind::Reasoning => {
            block["thinking"] = text.as_str().into();
            block["signature"] = SIGNATURE.into();
        }
        Kind::Text => block["text"] = text.as_str().into(),
        Kind::Call { .. } => block["input"] = input(text),
    }
    block
}

/// It must be an object. Arguments that are cut or broken must not pass for a call without any.
fn input(arguments: &str) -> Value {
    match serde_json::from_str(arguments) {
        Ok(object @ Value::Object(_)) => object,
        _ => json!({"INVALID_JSON": arguments}),
    }
}
