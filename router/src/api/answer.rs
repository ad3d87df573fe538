//! Writes an answer in OpenAI's shape, whole or as server-sent events.

use std::sync::Arc;

use baton_protocol::wire::{Finish, Output};
use serde::Serialize;

use super::request::Route;
use crate::fleet::Revision;
use crate::text::TextDecoder;

/// What the request asked of the answer's form.
pub struct Form {
    pub route: Route,
    pub id: String,
    pub revision: Arc<Revision>,
    pub stops: Vec<String>,
    pub prompt_tokens: u32,
    /// With `return_token_ids`.
    pub prompt_token_ids: Option<Vec<u32>>,
    pub include_usage: bool,
}

/// Gathers outputs, and gives up what it has gathered as a body or as events.
pub struct Answer {
    form: Form,
    created: i64,
    decoder: TextDecoder,
    return_token_ids: bool,
    cached_tokens: u32,
    completion_tokens: u32,
    text: String,
    token_ids: Vec<u32>,
    finish_reason: Option<&'static str>,
    opened: bool,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [Choice<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: u32,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: (),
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
    content: &'a str,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: u32,
}

impl Answer {
    pub fn new(mut form: Form, first: Output) -> Self {
        let mut answer = Self {
            created: jiff::Timestamp::now().as_second(),
            decoder: TextDecoder::new(std::mem::take(&mut form.stops)),
            return_token_ids: form.prompt_token_ids.is_some(),
            cached_tokens: first.reuse.unwrap_or_default().total().min(form.prompt_tokens),
            completion_tokens: 0,
            text: String::new(),
            token_ids: Vec::new(),
            finish_reason: None,
            opened: false,
            form,
        };
        answer.absorb(first);
        answer
    }

    pub fn is_finished(&self) -> bool {
        self.finish_reason.is_some()
    }

    /// Takes a token at a time, so that usage does not depend on how outputs were batched.
    pub fn absorb(&mut self, output: Output) {
        let shown = output.tokens.len() - usize::from(output.finish() == Finish::EndToken);
        for (index, token) in output.tokens.iter().enumerate() {
            self.completion_tokens += 1;
            self.token_ids.push(*token);
            if index < shown && self.decoder.push(self.form.revision.text.vocabulary.bytes(*token), &mut self.text) {
                self.finish_reason = Some("stop");
                return;
            }
        }
        if output.finish() != Finish::None {
            self.decoder.finish(&mut self.text);
            self.finish_reason = Some(if output.finish() == Finish::Length { "length" } else { "stop" });
        }
    }

    pub fn body(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.write(&mut body, false, &[self.choice(false)], Some(self.usage()));
        body
    }

    /// The events for what has been absorbed since the last call, and the closing ones if that was all.
    pub fn take_events(&mut self) -> Vec<u8> {
        let mut events = Vec::with_capacity(256);
        if !self.opened || !self.text.is_empty() || self.return_token_ids || self.is_finished() {
            self.write_event(&mut events, &[self.choice(true)], None);
        }
        self.text.clear();
        self.token_ids.clear();
        (self.opened, self.form.prompt_token_ids) = (true, None);
        if self.is_finished() {
            if self.form.include_usage {
                self.write_event(&mut events, &[], Some(self.usage()));
            }
            events.extend(b"data: [DONE]\n\n");
        }
        events
    }

    fn write_event(&self, events: &mut Vec<u8>, choices: &[Choice], usage: Option<Usage>) {
        events.extend(b"data: ");
        self.write(events, true, choices, usage);
        events.extend(b"\n\n");
    }

    fn write(&self, out: &mut Vec<u8>, streamed: bool, choices: &[Choice], usage: Option<Usage>) {
        let envelope = Envelope {
            id: &self.form.id,
            object: match (self.form.route, streamed) {
                (Route::Chat, true) => "chat.completion.chunk",
                (Route::Chat, false) => "chat.completion",
                (Route::Completion, _) => "text_completion",
            },
            created: self.created,
            model: &self.form.revision.model,
            choices,
            usage,
            prompt_token_ids: self.prompt_token_ids(Route::Chat),
        };
        serde_json::to_writer(out, &envelope).expect("plain data can be written to memory");
    }

    fn choice(&self, streamed: bool) -> Choice<'_> {
        let message = Message { role: (!self.opened).then_some("assistant"), content: &self.text };
        Choice {
            index: 0,
            content: match (self.form.route, streamed) {
                (Route::Chat, true) => Content::Delta(message),
                (Route::Chat, false) => Content::Message(message),
                (Route::Completion, _) => Content::Text(&self.text),
            },
            logprobs: (),
            finish_reason: self.finish_reason,
            token_ids: self.return_token_ids.then_some(&self.token_ids),
            prompt_token_ids: self.prompt_token_ids(Route::Completion),
        }
    }

    /// vLLM puts them at the top of a chat answer, and in the choice of a completion.
    fn prompt_token_ids(&self, route: Route) -> Option<&[u32]> {
        self.form.prompt_token_ids.as_deref().filter(|_| self.form.route == route)
    }

    fn usage(&self) -> Usage {
        Usage {
            prompt_tokens: self.form.prompt_tokens,
            completion_tokens: self.completion_tokens,
            total_tokens: self.form.prompt_tokens + self.completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens: self.cached_tokens },
        }
    }
}
