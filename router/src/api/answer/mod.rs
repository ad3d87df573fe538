//! Writes an answer in OpenAI's shape, whole or as server-sent events.

mod choice;
mod logprobs;

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

pub use self::choice::{Choice, Piece};
use self::logprobs::LogprobsJson;
use super::request::Route;
use crate::fleet::Revision;
use crate::text::Call;

/// Mistral's templates refuse a call whose id has any other length.
const CALL_ID_LENGTH: usize = 9;

pub struct Answer {
    pub route: Route,
    pub id: String,
    pub created: i64,
    pub revision: Arc<Revision>,
    /// Choices a prompt.
    pub n: usize,
    pub logprobs: Option<u32>,
    /// Of each prompt, with `return_token_ids`.
    pub prompt_token_ids: Option<Vec<Vec<u32>>>,
    pub include_usage: bool,
    pub usage: Usage,
}

#[derive(Default, Serialize)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    pub fn count_prompt(&mut self, tokens: usize, cached: usize) {
        self.prompt_tokens += tokens;
        self.total_tokens += tokens;
        self.prompt_tokens_details.cached_tokens += cached.min(tokens);
    }

    fn count(&mut self, piece: &Piece) {
        self.completion_tokens += piece.tokens.len();
        self.total_tokens += piece.tokens.len();
    }
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [Written<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<&'a Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct Written<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<LogprobsJson<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Text(&'a str),
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl Answer {
    /// Each piece is a whole choice.
    pub fn body(mut self, pieces: &[Piece]) -> Vec<u8> {
        pieces.iter().for_each(|piece| self.usage.count(piece));
        let (mut body, choices): (_, Vec<_>) = (
            Vec::new(),
            pieces
                .iter()
                .map(|piece| self.written(piece, false))
                .collect(),
        );
        let envelope = Envelope {
            usage: Some(&self.usage),
            ..self.envelope(&choices, false, true)
        };
        serde_json::to_writer(&mut body, &envelope).expect("plain data can be written to memory");
        body
    }

    /// Appends the piece's event, if it has anything to show.
    pub fn add_event(&mut self, mut piece: Piece, events: &mut Vec<u8>) {
        self.usage.count(&piece);
        // OpenAI's client counts twice what comes in a choice's first event, so that has only the role.
        if self.route == Route::Chat && std::mem::take(&mut piece.is_first) {
            let opening = Piece {
                index: piece.index,
                is_first: true,
                ..Piece::default()
            };
            write_event(
                events,
                &self.envelope(&[self.written(&opening, true)], true, piece.index == 0),
            );
        }
        let has_text = !piece.reply.content.is_empty() || !piece.reply.reasoning.is_empty();
        let shows_tokens = self.prompt_token_ids.is_some() || self.logprobs.is_some();
        if has_text || shows_tokens || piece.is_first || piece.finish_reason.is_some() {
            write_event(
                events,
                &self.envelope(&[self.written(&piece, true)], true, false),
            );
        }
    }

    pub fn add_usage(&self, events: &mut Vec<u8>) {
        if self.include_usage {
            write_event(
                events,
                &Envelope {
                    usage: Some(&self.usage),
                    ..self.envelope(&[], true, false)
                },
            );
        }
    }

    fn envelope<'a>(&'a self, choices: &'a [Written], streamed: bool, opens: bool) -> Envelope<'a> {
        Envelope {
            id: &self.id,
            object: match (self.route, streamed) {
                (Route::Chat, true) => "chat.completion.chunk",
                (Route::Chat, false) => "chat.completion",
                (Route::Completion, _) => "text_completion",
            },
            created: self.created,
            model: &self.revision.model,
            choices,
            usage: None,
            prompt_token_ids: self.prompt_token_ids(Route::Chat, 0).filter(|_| opens),
        }
    }

    fn written<'a>(&'a self, piece: &'a Piece, streamed: bool) -> Written<'a> {
        let call = |(index, Call { name, arguments }): (usize, &Call)| {
            let id: String = std::iter::repeat_with(fastrand::alphanumeric)
                .take(CALL_ID_LENGTH)
                .collect();
            let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
            if streamed {
                call["index"] = index.into();
            }
            call
        };
        let reply = &piece.reply;
        let message = Message {
            role: piece.is_first.then_some("assistant"),
            content: Some(reply.content.as_str())
                .filter(|content| !content.is_empty() || reply.calls.is_empty()),
            reasoning_content: &reply.reasoning,
            tool_calls: reply.calls.iter().enumerate().map(call).collect(),
        };
        Written {
            index: piece.index,
            content: match (self.route, streamed) {
                (Route::Chat, true) => Content::Delta(message),
                (Route::Chat, false) => Content::Message(message),
                (Route::Completion, _) => Content::Text(&reply.content),
            },
            logprobs: self.logprobs.map(|likeliest| LogprobsJson {
                route: self.route,
                piece,
                likeliest: likeliest as usize,
                model: &self.revision.text,
            }),
            finish_reason: piece.finish_reason,
            token_ids: self.prompt_token_ids.is_some().then_some(&piece.tokens),
            prompt_token_ids: self
                .prompt_token_ids(Route::Completion, piece.index / self.n)
                .filter(|_| piece.is_first),
        }
    }

    /// vLLM puts them at the top of a chat answer, and in the choices of a completion.
    fn prompt_token_ids(&self, route: Route, prompt: usize) -> Option<&[u32]> {
        self.prompt_token_ids
            .as_ref()
            .filter(|_| self.route == route)
            .map(|prompts| &prompts[prompt][..])
    }
}

pub fn write_event(events: &mut Vec<u8>, data: &impl Serialize) {
    events.extend(b"data: ");
    serde_json::to_writer(&mut *events, data).expect("plain data can be written to memory");
    events.extend(b"\n\n");
}
