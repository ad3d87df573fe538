//! Turns a request's prompts into token ids that fit the model.

use baton_crds::ControlTokensInMessages;
use serde_json::{Map, Value};

use super::ApiError;
use super::allowance::{self, too_long};
use super::request::{Prompt, Request};
use crate::fleet::PinnedRevision;
use crate::text::{Budget, EncodeError, Expectation, Reasoning, TextModel};

/// Of all of a request's choices together, since each keeps its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 16 << 20;
/// The same, for prompts that the answer repeats per choice.
const MAX_RETURNED_PROMPT_TOKENS: usize = 4 << 20;

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// How many tokens the answer may have.
    pub max_tokens: u32,
    pub expectation: Expectation,
}

pub fn encode_all(
    request: &Request,
    pinned: &PinnedRevision,
    tenant: &str,
    control_tokens: ControlTokensInMessages,
) -> Result<Vec<Encoded>, ApiError> {
    let mut encoder = PromptEncoder {
        request,
        model: &pinned.revision.text,
        vocab_size: pinned.revision.vocab_size,
        context: pinned.context,
        tenant,
        control_tokens,
        budget: Budget::for_context(pinned.context as usize),
    };
    let limit = if request.return_token_ids && request.route == super::request::Route::Completion {
        MAX_RETURNED_PROMPT_TOKENS
    } else {
        MAX_PROMPT_TOKENS
    };
    let mut all = Vec::with_capacity(request.prompts.len());
    let mut tokens = 0;
    for prompt in &request.prompts {
        let encoded = encoder.encode(prompt)?;
        tokens += encoded.tokens.len() * request.n as usize;
        if tokens > limit {
            let message = format!("`n` times the prompts' tokens must be at most {limit}.");
            return Err(ApiError::invalid("n", message));
        }
        all.push(encoded);
    }
    Ok(all)
}

struct PromptEncoder<'a> {
    request: &'a Request,
    model: &'a TextModel,
    vocab_size: u32,
    context: u32,
    tenant: &'a str,
    control_tokens: ControlTokensInMessages,
    budget: Budget,
}

impl PromptEncoder<'_> {
    fn encode(&mut self, prompt: &Prompt) -> Result<Encoded, ApiError> {
        let (tokens, expectation) = match prompt {
            Prompt::Tokens(tokens) => (tokens.clone(), Expectation::default()),
            Prompt::Text(text) => {
                let tokens = self.encode_text(text, None)?;
                let tokens = self.model.encoder.add_special_tokens(tokens);
                (tokens, Expectation::default())
            }
            Prompt::Chat(variables) => self.encode_chat(variables)?,
        };
        let Some(&highest) = tokens.iter().max() else {
            return Err(self.invalid(format!("`{}` must not be empty.", self.field())));
        };
        if highest >= self.vocab_size {
            return Err(self.invalid(format!(
                "Token {highest} is outside the model's vocabulary of {}.",
                self.vocab_size
            )));
        }
        Ok(Encoded {
            max_tokens: allowance::max_tokens(self.request, tokens.len(), self.context)?,
            tokens,
            expectation,
        })
    }

    /// A chat template writes its own special tokens.
    fn encode_chat(
        &mut self,
        variables: &Map<String, Value>,
    ) -> Result<(Vec<u32>, Expectation), ApiError> {
        let model = self.model;
        let template = model.template.as_ref();
        let template = template.map_err(|cause| self.invalid(cause.clone()))?;
        // Rendering copies a text several times, so one that cannot fit is refused first.
        model
            .encoder
            .check_length(user_bytes(variables), &self.budget)
            .map_err(|error| self.refusal(error))?;
        let kept_as_text = match self.control_tokens {
            ControlTokensInMessages::Text => Some(&model.control_tokens),
            ControlTokensInMessages::Parse => None,
        };
        let chat = template
            .render(variables, kept_as_text)
            .map_err(|cause| self.invalid(cause))?;
        let reasoning = if model.reasons {
            Reasoning::after(&chat.text)
        } else {
            Reasoning::Never
        };
        let tokens = self.encode_text(&chat.text, chat.marker.as_deref())?;
        let guidance = &self.request.guidance;
        Ok((
            tokens,
            guidance.expectation(template.call_format, reasoning),
        ))
    }

    fn encode_text(&mut self, text: &str, marker: Option<&str>) -> Result<Vec<u32>, ApiError> {
        self.model
            .encoder
            .encode(text, marker, self.tenant, &mut self.budget)
            .map_err(|error| self.refusal(error))
    }

    fn refusal(&self, error: EncodeError) -> ApiError {
        let detail = match error {
            EncodeError::TooManyTokens(tokens) => format!("the prompt has at least {tokens}"),
            EncodeError::TooMuchWork => "the request has more text than a router tokenises for \
                                         such a context. Send less text, or token ids"
                .into(),
            EncodeError::Failed(cause) => return self.invalid(cause),
        };
        too_long(self.field(), self.context, &detail)
    }

    fn invalid(&self, message: String) -> ApiError {
        ApiError::invalid(self.field(), message)
    }

    fn field(&self) -> &'static str {
        self.request.route.prompt_field()
    }
}

/// Of the user's messages. A template may leave out others, but not these.
fn user_bytes(variables: &Map<String, Value>) -> usize {
    let messages = variables["messages"].as_array().into_iter().flatten();
    messages
        .filter(|message| message["role"] == "user")
        .filter_map(|message| message["content"].as_str())
        .map(|content| content.trim().len())
        .sum()
}
