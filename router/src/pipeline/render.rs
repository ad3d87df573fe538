//! Turns a request's prompts into token ids that fit the model.

use std::sync::Arc;

use baton_crds::ControlTokensInMessages;

use super::allowance;
use super::chat::Chat;
use super::echo::Echo;
use super::error::Error;
use super::plan::ReplyPlan;
use super::request::{Prompt, Purpose, Request};
use crate::fleet::PinnedRevision;
use crate::text::{Budget, EncodeError, TextModel};

/// Of all of a request's choices together, since each keeps its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 16 << 20;
/// The same, for prompts that the answer repeats per choice.
const MAX_RETURNED_PROMPT_TOKENS: usize = 4 << 20;
/// The same, for prompts that are decoded and repeated as text.
const MAX_ECHOED_PROMPT_TOKENS: usize = 1 << 20;

pub struct RenderedPrompt {
    pub tokens: Vec<u32>,
    /// How many tokens the answer may have.
    pub max_tokens: u32,
    pub reply: ReplyPlan,
    pub echo: Option<Arc<Echo>>,
}

pub fn prompts(
    request: &Request,
    pinned: &PinnedRevision,
    tenant: &str,
    control_tokens: ControlTokensInMessages,
) -> Result<Vec<RenderedPrompt>, Error> {
    let mut budget = Budget::for_context(pinned.context as usize);
    if request.purpose == Purpose::Tokenize {
        budget.allow_tokens(MAX_RETURNED_PROMPT_TOKENS);
    }
    let mut encoder = PromptEncoder {
        request,
        pinned,
        model: &pinned.revision.text,
        vocab_size: pinned.revision.vocab_size,
        context: pinned.context,
        tenant,
        control_tokens,
        budget,
    };
    let mut all = Vec::with_capacity(request.prompts.len());
    let mut tally = PromptTally::new(request);
    for prompt in &request.prompts {
        let rendered = encoder.encode(prompt)?;
        tally.add(rendered.tokens.len())?;
        all.push(rendered);
    }
    Ok(all)
}

/// Counts a request's prompt tokens against their limit.
pub struct PromptTally<'a> {
    request: &'a Request,
    tokens: usize,
}

impl<'a> PromptTally<'a> {
    pub fn new(request: &'a Request) -> Self {
        Self { request, tokens: 0 }
    }

    pub fn add(&mut self, prompt_tokens: usize) -> Result<(), Error> {
        let request = self.request;
        let limit = if request.echo {
            MAX_ECHOED_PROMPT_TOKENS
        } else if request.repeats_prompts {
            MAX_RETURNED_PROMPT_TOKENS
        } else {
            MAX_PROMPT_TOKENS
        };
        self.tokens += prompt_tokens * request.choices_per_prompt as usize;
        if self.tokens > limit {
            let rule = format!("times the prompts' tokens must be at most {limit}");
            return Err(Error::breaks_rule(request.fields.choices_per_prompt, rule));
        }
        Ok(())
    }
}

struct PromptEncoder<'a> {
    request: &'a Request,
    pinned: &'a PinnedRevision,
    model: &'a TextModel,
    vocab_size: u32,
    context: u32,
    tenant: &'a str,
    control_tokens: ControlTokensInMessages,
    budget: Budget,
}

impl PromptEncoder<'_> {
    fn encode(&mut self, prompt: &Prompt) -> Result<RenderedPrompt, Error> {
        let request = self.request;
        let (tokens, reply) = match prompt {
            Prompt::Tokens(tokens) => (tokens.clone(), ReplyPlan::for_completion(request)?),
            Prompt::Text(text) => (
                self.encode_text(text, None)?,
                ReplyPlan::for_completion(request)?,
            ),
            Prompt::Chat(chat) => self.encode_chat(chat)?,
        };
        if tokens.is_empty() && request.purpose != Purpose::Tokenize {
            return Err(Error::breaks_rule(
                request.fields.prompt,
                "must not be empty",
            ));
        }
        let highest = tokens.iter().copied().max().unwrap_or(0);
        if highest >= self.vocab_size {
            return Err(self.invalid(format!(
                "Token {highest} is outside the model's vocabulary of {}.",
                self.vocab_size
            )));
        }
        Ok(RenderedPrompt {
            max_tokens: allowance::max_tokens(self.request, tokens.len(), self.context)?,
            echo: request.echo.then(|| self.echo(prompt, &tokens)),
            tokens,
            reply,
        })
    }

    fn echo(&self, prompt: &Prompt, tokens: &[u32]) -> Arc<Echo> {
        let text = match prompt {
            Prompt::Text(text) => text.clone(),
            _ => self.model.encoder.decode(tokens),
        };
        let scored = if self.request.scores_prompts() {
            tokens
        } else {
            &[]
        };
        Echo::new(text, scored, self.model)
    }

    fn encode_chat(&mut self, chat: &Chat) -> Result<(Vec<u32>, ReplyPlan), Error> {
        if chat.has_images() {
            let rule = "has a part of type `image_url`, but this model's pool takes no images";
            return Err(Error::breaks_rule(self.request.fields.prompt, rule));
        }
        let model = self.model;
        let template = model.template.as_ref();
        let template = template.map_err(|cause| self.invalid(cause.clone()))?;
        // Rendering copies a text several times, so one that cannot fit is refused first.
        model
            .encoder
            .check_length(chat.user_bytes(), &self.budget)
            .map_err(|error| self.refusal(error))?;
        let kept_as_text = match self.control_tokens {
            ControlTokensInMessages::Text => Some(&model.control_tokens),
            ControlTokensInMessages::Parse => None,
        };
        let rendered = template
            .render(chat.variables(), kept_as_text)
            .map_err(|cause| self.invalid(cause))?;
        let reply = ReplyPlan::for_chat(self.request, self.pinned, &rendered.text)?;
        let tokens = self.encode_text(&rendered.text, rendered.marker.as_deref())?;
        Ok((tokens, reply))
    }

    fn encode_text(&mut self, text: &str, marker: Option<&str>) -> Result<Vec<u32>, Error> {
        let encoder = &self.model.encoder;
        let tokens = encoder
            .encode(text, marker, self.tenant, &mut self.budget)
            .map_err(|error| self.refusal(error))?;
        if self.request.add_special_tokens {
            return Ok(encoder.add_special_tokens(tokens));
        }
        Ok(tokens)
    }

    fn refusal(&self, error: EncodeError) -> Error {
        let detail = match error {
            EncodeError::TooManyTokens(tokens) => format!("the prompt has at least {tokens}"),
            EncodeError::TooMuchWork => "the request has more text than a router tokenises for \
                                         such a context. Send less text, or token ids"
                .into(),
            EncodeError::Failed(cause) => return self.invalid(cause),
        };
        Error::context_exceeded(self.request.fields.prompt, self.context, detail)
    }

    fn invalid(&self, message: String) -> Error {
        Error::invalid(self.request.fields.prompt, message)
    }
}
