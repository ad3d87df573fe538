//! How the replies to one prompt are held to a form, and read.

use std::sync::{Arc, LazyLock};

use hashbrown::HashMap;
use serde_json::Value;

use super::chat::Chat;
use super::error::Error;
use super::grammar::{self, Hold, Setting, Wanted};
use super::request::{Prompt, Purpose, Request};
use crate::fleet::PinnedRevision;
use crate::text::{ExpectedCalls, Framing, Functions, JSON_CALLS, Reading, Start};

const REMEDY: &str = "Set the pool's model.replyFormat, or serve the model on vLLM with its \
                      parsers in engine.args.";

static PLAIN_TEXT: LazyLock<Arc<Reading>> = LazyLock::new(Arc::default);

#[derive(Clone)]
pub struct ReplyPlan {
    pub reading: Arc<Reading>,
    /// In place of the request's schema.
    pub grammar: Option<Arc<str>>,
    /// No stop string counts within this many tokens.
    pub min_tokens: u32,
    pub hides_reasoning: bool,
    pub skips_special_tokens: bool,
}

/// All is content.
impl Default for ReplyPlan {
    fn default() -> Self {
        Self {
            reading: PLAIN_TEXT.clone(),
            grammar: None,
            min_tokens: 0,
            hides_reasoning: false,
            skips_special_tokens: true,
        }
    }
}

impl ReplyPlan {
    /// For a reply that has no format, or that an engine reads.
    pub fn with_options(request: &Request) -> Self {
        Self {
            min_tokens: request.min_tokens,
            hides_reasoning: !request.include_reasoning,
            skips_special_tokens: request.skip_special_tokens,
            ..Self::default()
        }
    }

    pub fn for_completion(request: &Request) -> Result<Self, Error> {
        if request.thinking_token_budget.is_some() {
            return Err(grammar::refuse_budget(
                "a completion is not read for reasoning",
            ));
        }
        Ok(Self::with_options(request))
    }

    /// `prompt_ending` is the rendered chat, or at least its last few tokens.
    pub fn for_chat(
        request: &Request,
        pinned: &PinnedRevision,
        prompt_ending: &str,
    ) -> Result<Self, Error> {
        let ([Prompt::Chat(chat)], Purpose::Generate) = (&request.prompts[..], request.purpose)
        else {
            return Ok(Self::with_options(request));
        };
        let replies = &pinned.revision.text.replies;
        let constraint = &request.constraint;
        let mut framing = replies.framing;
        let mut start = framing.start_after(prompt_ending);
        let continues_text = start == Start::Open && chat.continues_final_message();
        if continues_text {
            let content = chat
                .messages()
                .last()
                .and_then(|last| last["content"].as_str());
            start = framing.start_within(content.unwrap_or_default());
        }

        let mut syntax = replies.calls;
        let mut grammar = None;
        match hold(request, pinned, start)? {
            Hold::Nothing => {}
            Hold::Schema => {
                framing = &Framing::NONE;
                start = Start::Open;
                syntax = Some(&JSON_CALLS);
            }
            Hold::Grammar { text, calls } => {
                grammar = Some(text.into());
                if constraint.form.is_some() {
                    syntax = Some(calls);
                }
            }
        }

        let mut calls = None;
        if !constraint.names.is_empty() {
            let syntax = syntax.ok_or_else(|| unreadable("tools", "tool calls"))?;
            let schemas = parameters_by_name(chat);
            let functions = constraint.names.iter().map(|name| {
                let parameters = schemas.get(name.as_str()).copied();
                (name.as_str(), parameters.unwrap_or(&Value::Null))
            });
            calls = Some(ExpectedCalls {
                syntax,
                functions: Functions::new(functions, syntax),
                parallel: constraint.parallel_calls,
            });
        }

        let mut reading = Reading::new(framing, start, calls, replies.marker_tokens());
        reading.continues_text = continues_text;
        Ok(Self {
            reading: Arc::new(reading),
            grammar,
            ..Self::with_options(request)
        })
    }
}

fn hold(request: &Request, pinned: &PinnedRevision, start: Start) -> Result<Hold, Error> {
    let revision = &pinned.revision;
    let replies = &revision.text.replies;
    let form = request.constraint.form.as_ref();
    match form {
        _ if !replies.has_unknown_reasoning => {}
        Some(_) => return Ok(Hold::Schema),
        None => return Err(unreadable(request.fields.prompt, "reasoning")),
    }
    let budget = request.thinking_token_budget;
    let budget = budget.filter(|budget| *budget < pinned.context);
    if form.is_none() && budget.is_none() {
        return Ok(Hold::Nothing);
    }
    let mut end_tokens = revision.text.end_tokens.clone();
    end_tokens.retain(|token| *token < revision.vocab_size);
    let setting = Setting {
        framing: replies.framing,
        start,
        tokens: &replies.added_tokens,
        end_tokens: &end_tokens,
    };
    let wanted = Wanted {
        form,
        thinking_token_budget: budget,
    };
    let calls = replies.calls.unwrap_or(&JSON_CALLS);
    grammar::hold(wanted, setting, calls, pinned.follows_grammars)
}

fn parameters_by_name(chat: &Chat) -> HashMap<&str, &Value> {
    let tools = chat.variables().get("tools").and_then(Value::as_array);
    let functions = tools.into_iter().flatten().map(|tool| &tool["function"]);
    functions
        .filter_map(|function| Some((function["name"].as_str()?, &function["parameters"])))
        .collect()
}

fn unreadable(field: &str, what: &str) -> Error {
    let message = format_args!("Baton does not know how this model writes {what}. {REMEDY}");
    Error::invalid(field, message)
}
