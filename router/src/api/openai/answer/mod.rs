//! Writes an answer in OpenAI's shape, whole or as server-sent events.

mod logprobs;

use serde::{Serialize, Serializer};

use self::logprobs::LogprobsJson;
use super::options::{AnswerOptions, Route};
use crate::api::json::{to_bytes, write_data};
use crate::api::sections::call_id;
use crate::pipeline::{Event, FinishReason, Summary, Usage};
use crate::text::{CallDelta, Reply};

pub struct AnswerWriter<'a> {
    pub options: &'a AnswerOptions,
    pub summary: &'a Summary,
}

/// A whole answer, or one event of a stream.
#[derive(Serialize)]
struct AnswerJson<'a> {
    id: AnswerId<'a>,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [ChoiceJson<'a>],
    /// Under `include_usage` it is null in the events before the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<UsageJson>>,
    /// vLLM has them here for a chat, and in the choices for a completion.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

struct AnswerId<'a> {
    prefix: &'static str,
    request_id: &'a str,
}

impl Serialize for AnswerId<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}{}", self.prefix, self.request_id))
    }
}

#[derive(Serialize)]
struct ChoiceJson<'a> {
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
    Message(MessageJson<'a>),
    Delta(MessageJson<'a>),
}

#[derive(Serialize)]
struct MessageJson<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    /// The older name, which many clients still read.
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<CallJson<'a>>,
}

/// In a stream, only a call's first piece has its id, type and name.
#[derive(Serialize)]
struct CallJson<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionJson<'a>,
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize)]
struct FunctionJson<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

#[derive(Serialize)]
struct UsageJson {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetailsJson,
    completion_tokens_details: CompletionDetailsJson,
}

#[derive(Serialize)]
struct CompletionDetailsJson {
    reasoning_tokens: usize,
}

#[derive(Serialize)]
struct PromptDetailsJson {
    cached_tokens: usize,
}

impl From<&Usage> for UsageJson {
    fn from(usage: &Usage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.output,
            total_tokens: usage.prompt + usage.output,
            prompt_tokens_details: PromptDetailsJson {
                cached_tokens: usage.cached,
            },
            completion_tokens_details: CompletionDetailsJson {
                reasoning_tokens: usage.reasoning,
            },
        }
    }
}

impl<'a> AnswerWriter<'a> {
    /// Each event is a whole choice.
    pub fn whole_body(&self, choices: &[Event]) -> Vec<u8> {
        let choices: Vec<_> = choices.iter().map(|choice| self.choice(choice)).collect();
        let answer = AnswerJson {
            usage: Some(Some((&self.summary.usage).into())),
            prompt_token_ids: self.prompt_token_ids(Route::Chat, 0),
            ..self.answer(&choices)
        };
        to_bytes(&answer)
    }

    /// Writes nothing for an event that has nothing to show.
    pub fn write_event(&self, mut event: Event, stream: &mut Vec<u8>) {
        // OpenAI's client counts twice what comes in a choice's first event, so that has only the
        // role.
        if self.options.route == Route::Chat && event.is_first {
            self.write_role(event.choice, stream);
            event.is_first = false;
        }
        if let Some(earlier) = take_up_to_last_head(&mut event) {
            write_data(stream, &self.answer(&[self.choice(&earlier)]));
        }
        let has_text = event.reply != Reply::default();
        let shows_tokens = self.options.return_token_ids || self.options.logprobs.is_some();
        if has_text || shows_tokens || event.is_first || event.finish.is_some() {
            write_data(stream, &self.answer(&[self.choice(&event)]));
        }
    }

    pub fn write_usage(&self, stream: &mut Vec<u8>) {
        let answer = AnswerJson {
            usage: Some(Some((&self.summary.usage).into())),
            ..self.answer(&[])
        };
        write_data(stream, &answer);
    }

    fn write_role(&self, choice: usize, stream: &mut Vec<u8>) {
        let opening = Event::opening(choice);
        let choices = [self.choice(&opening)];
        let mut answer = self.answer(&choices);
        if choice == 0 {
            answer.prompt_token_ids = self.prompt_token_ids(Route::Chat, 0);
        }
        write_data(stream, &answer);
    }

    fn answer(&self, choices: &'a [ChoiceJson]) -> AnswerJson<'a> {
        let object = match self.options.route {
            Route::Chat if self.options.is_streamed => "chat.completion.chunk",
            Route::Chat => "chat.completion",
            Route::Completion => "text_completion",
        };
        let prefix = match self.options.route {
            Route::Chat => "chatcmpl-",
            Route::Completion => "cmpl-",
        };
        let client_request_id = self.options.client_request_id.as_ref();
        let usage = self
            .options
            .continuous_usage
            .then(|| (&self.summary.usage).into());
        AnswerJson {
            id: AnswerId {
                prefix,
                request_id: client_request_id.unwrap_or(&self.summary.request_id),
            },
            object,
            created: self.summary.created,
            model: &self.summary.model,
            choices,
            usage: self.options.include_usage.then_some(usage),
            prompt_token_ids: None,
        }
    }

    fn choice(&self, event: &'a Event) -> ChoiceJson<'a> {
        let options = self.options;
        let content = match options.route {
            Route::Chat if options.is_streamed => Content::Delta(self.message(event)),
            Route::Chat => Content::Message(self.message(event)),
            Route::Completion => Content::Text(&event.reply.content),
        };
        let prompt_token_ids = if event.is_first {
            self.prompt_token_ids(Route::Completion, event.choice / options.choices_per_prompt)
        } else {
            None
        };
        ChoiceJson {
            index: event.choice,
            content,
            logprobs: options.logprobs.map(|likeliest| LogprobsJson {
                route: options.route,
                event,
                likeliest,
                tokens_as_ids: options.tokens_as_ids,
                model: &self.summary.revision.text,
            }),
            finish_reason: event.finish.map(|reason| match reason {
                FinishReason::Stop => "stop",
                FinishReason::ToolCalls => "tool_calls",
                FinishReason::Length => "length",
            }),
            token_ids: options.return_token_ids.then_some(&event.tokens),
            prompt_token_ids,
        }
    }

    fn message(&self, event: &'a Event) -> MessageJson<'a> {
        let reply = &event.reply;
        let has_only_calls = reply.content.is_empty() && !reply.calls.is_empty();
        MessageJson {
            role: event.is_first.then_some("assistant"),
            content: (!has_only_calls).then_some(&reply.content),
            reasoning: &reply.reasoning,
            reasoning_content: &reply.reasoning,
            tool_calls: reply.calls.iter().map(|call| self.call(call)).collect(),
        }
    }

    fn call(&self, call: &'a CallDelta) -> CallJson<'a> {
        let head = call.head.as_ref();
        CallJson {
            id: head.map(call_id),
            r#type: head.map(|_| "function"),
            function: FunctionJson {
                name: head.map(|head| head.name.as_str()),
                arguments: &call.arguments,
            },
            index: self.options.is_streamed.then_some(call.index),
        }
    }

    /// `None` unless they were asked for, on this route.
    fn prompt_token_ids(&self, route: Route, prompt: usize) -> Option<&'a [u32]> {
        let is_wanted = self.options.return_token_ids && self.options.route == route;
        is_wanted.then(|| &self.summary.prompts[prompt][..])
    }
}

/// A call's name is sent before its arguments, in an event of its own, however many tokens
/// have come at once. Returns that event, with all that comes before it.
fn take_up_to_last_head(event: &mut Event) -> Option<Event> {
    let last = event.reply.calls.last_mut()?;
    if last.head.is_none() || last.arguments.is_empty() {
        return None;
    }
    let arguments = CallDelta {
        index: last.index,
        head: None,
        arguments: std::mem::take(&mut last.arguments),
    };
    let reply = std::mem::take(&mut event.reply);
    event.reply.calls.push(arguments);
    Some(Event {
        choice: event.choice,
        reply,
        ..Event::default()
    })
}
