//! Log-probabilities, in the two shapes that OpenAI has for them. They are written straight from
//! the tokens, since as JSON values they would take hundreds of bytes each.

use std::borrow::Cow;

use baton_protocol::wire::Logprobs;
use serde::ser::{SerializeMap, SerializeStruct};
use serde::{Serialize, Serializer};

use crate::api::openai::options::Route;
use crate::pipeline::Event;
use crate::text::TextModel;

/// OpenAI's value for a token that cannot occur. JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

/// Those of one event of a choice.
pub struct LogprobsJson<'a> {
    pub route: Route,
    pub event: &'a Event,
    /// How many of the likeliest tokens to give at each position.
    pub likeliest: usize,
    pub tokens_as_ids: bool,
    pub model: &'a TextModel,
}

struct Candidate<'a> {
    bytes: Cow<'a, [u8]>,
    logprob: f64,
}

struct Position<'a> {
    chosen: Candidate<'a>,
    likeliest: Vec<Candidate<'a>>,
}

impl<'a> LogprobsJson<'a> {
    fn candidate(&self, token: u32, logprob: f32) -> Candidate<'a> {
        let bytes = match self.model.vocabulary.bytes(token) {
            _ if self.tokens_as_ids => Cow::Owned(format!("token_id:{token}").into_bytes()),
            [] => {
                let name = self.model.encoder.token_name(token).unwrap_or_default();
                Cow::Owned(name.into_bytes())
            }
            bytes => Cow::Borrowed(bytes),
        };
        Candidate {
            bytes,
            logprob: finite(logprob),
        }
    }

    fn scored_tokens(&self) -> impl Iterator<Item = (u32, &'a Logprobs)> {
        let logprobs = self.event.logprobs.iter().map(|token| &token.logprobs);
        self.event.tokens.iter().copied().zip(logprobs)
    }

    /// The prompt's tokens are there only if it is echoed.
    fn prompt_and_answer(&self) -> impl Iterator<Item = (u32, Option<&'a Logprobs>)> {
        let prompt = self.event.prompt.iter();
        let prompt = prompt.map(|token| (token.place.token, token.logprobs.as_ref()));
        prompt.chain(
            self.scored_tokens()
                .map(|(token, logprobs)| (token, Some(logprobs))),
        )
    }

    fn positions(&self) -> impl Iterator<Item = Position<'a>> {
        self.scored_tokens()
            .map(|(token, logprobs)| self.position(token, logprobs))
    }

    fn position(&self, token: u32, logprobs: &Logprobs) -> Position<'a> {
        let top = logprobs.top_tokens.iter().zip(&logprobs.top_values);
        Position {
            chosen: self.candidate(token, logprobs.chosen),
            likeliest: top
                .take(self.likeliest)
                .map(|(token, logprob)| self.candidate(*token, *logprob))
                .collect(),
        }
    }
}

fn finite(logprob: f32) -> f64 {
    logprob.max(IMPOSSIBLE).into()
}

impl Serialize for LogprobsJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        match self.route {
            Route::Chat => {
                object.serialize_entry("content", &List(|| self.positions().map(ChatPosition)))?;
                object.serialize_entry("refusal", &())?;
            }
            Route::Completion => {
                let (prompt, answer) = (&self.event.prompt, &self.event.logprobs);
                let names = || {
                    let chosen = self
                        .prompt_and_answer()
                        .map(|(token, _)| self.candidate(token, 0.0));
                    chosen.map(|chosen| chosen.name().into_owned())
                };
                let logprobs = || {
                    let all = self.prompt_and_answer();
                    all.map(|(_, logprobs)| Some(finite(logprobs?.chosen)))
                };
                let top = || {
                    let all = self.prompt_and_answer();
                    all.map(|(token, logprobs)| {
                        Some(CompletionPosition(self.position(token, logprobs?)))
                    })
                };
                let offsets = || {
                    let in_prompt = prompt.iter().map(|token| token.place.text_offset);
                    in_prompt.chain(answer.iter().map(|token| token.text_offset))
                };
                object.serialize_entry("tokens", &List(names))?;
                object.serialize_entry("token_logprobs", &List(logprobs))?;
                object.serialize_entry("top_logprobs", &List(top))?;
                object.serialize_entry("text_offset", &List(offsets))?;
            }
        }
        object.end()
    }
}

/// A JSON list whose items are made as it is written.
struct List<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for List<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

impl Candidate<'_> {
    fn write_chat_fields<S: SerializeStruct>(&self, object: &mut S) -> Result<(), S::Error> {
        object.serialize_field("token", &String::from_utf8_lossy(&self.bytes))?;
        object.serialize_field("logprob", &self.logprob)?;
        object.serialize_field("bytes", &self.bytes)
    }

    /// In a completion tokens are keys, so parts of characters must stay apart.
    fn name(&self) -> Cow<'_, str> {
        match std::str::from_utf8(&self.bytes) {
            Ok(text) => text.into(),
            Err(_) => format!("bytes:{}", self.bytes.escape_ascii()).into(),
        }
    }
}

/// As one of a chat's `top_logprobs`.
impl Serialize for Candidate<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("Candidate", 3)?;
        self.write_chat_fields(&mut object)?;
        object.end()
    }
}

struct ChatPosition<'a>(Position<'a>);

impl Serialize for ChatPosition<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Position { chosen, likeliest } = &self.0;
        let mut object = serializer.serialize_struct("ChatPosition", 4)?;
        chosen.write_chat_fields(&mut object)?;
        object.serialize_field("top_logprobs", likeliest)?;
        object.end()
    }
}

/// The likeliest tokens and the chosen one, by name.
struct CompletionPosition<'a>(Position<'a>);

impl Serialize for CompletionPosition<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Position { chosen, likeliest } = &self.0;
        let mut distinct: Vec<&Candidate> = Vec::with_capacity(likeliest.len() + 1);
        for candidate in likeliest.iter().chain([chosen]) {
            let is_same = |known: &&mut &Candidate| known.bytes == candidate.bytes;
            match distinct.iter_mut().find(is_same) {
                Some(known) => *known = candidate,
                None => distinct.push(candidate),
            }
        }
        let entries = distinct.iter();
        serializer.collect_map(entries.map(|candidate| (candidate.name(), candidate.logprob)))
    }
}
