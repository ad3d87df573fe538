//! Turns a request's prompt into token ids that fit the model.

use std::sync::Arc;

use super::ApiError;
use super::request::{Prompt, Route};
use crate::fleet::Revision;

/// OpenAI's default for completions. A chat's default is the rest of the context.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// Larger bodies are tokenised on another thread, so that they delay no stream.
const INLINE_BYTES: usize = 2048;

impl Route {
    fn prompt_field(self) -> &'static str {
        if self == Self::Chat { "messages" } else { "prompt" }
    }
}

pub async fn tokenise(
    prompt: Prompt,
    route: Route,
    revision: &Arc<Revision>,
    context: u32,
    body_bytes: usize,
) -> Result<Vec<u32>, ApiError> {
    let revision = revision.clone();
    let work = move || encode(prompt, route.prompt_field(), &revision, context);
    if body_bytes <= INLINE_BYTES {
        return work();
    }
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|_| Err(ApiError::invalid(route.prompt_field(), "The tokenizer failed on this prompt.")))
}

fn encode(prompt: Prompt, field: &str, revision: &Revision, context: u32) -> Result<Vec<u32>, ApiError> {
    let invalid = |message: String| ApiError::invalid(field, message);
    let encode_text = |text: &str, add_special_tokens| {
        let at_least = text.len() / revision.text.vocabulary.longest;
        if at_least > context as usize {
            return Err(too_long(field, context, format!("the prompt has at least {at_least}")));
        }
        revision.text.encode(text, add_special_tokens).map_err(invalid)
    };
    let tokens = match prompt {
        Prompt::Tokens(tokens) => tokens,
        Prompt::Text(text) => encode_text(&text, true)?,
        Prompt::Chat(variables) => {
            let template = revision.text.template.as_ref().map_err(|cause| invalid(cause.clone()))?;
            encode_text(&template.render(&variables).map_err(invalid)?, false)?
        }
    };
    match tokens.iter().max() {
        None => Err(invalid(format!("`{field}` must not be empty."))),
        Some(token) if *token >= revision.vocab_size => {
            Err(invalid(format!("Token {token} is outside the model's vocabulary of {}.", revision.vocab_size)))
        }
        Some(_) => Ok(tokens),
    }
}

/// How many tokens the answer may have.
pub fn output_allowance(
    route: Route,
    prompt_tokens: usize,
    asked: Option<(&str, u32)>,
    context: u32,
) -> Result<u32, ApiError> {
    let room = (context as usize).saturating_sub(prompt_tokens) as u32;
    match asked {
        _ if room == 0 => Err(too_long(
            route.prompt_field(),
            context,
            format!("the prompt has {prompt_tokens}, which leaves no room for an answer"),
        )),
        Some((field, tokens)) if tokens > room => {
            Err(too_long(field, context, format!("the prompt has {prompt_tokens} and `{field}` is {tokens}")))
        }
        Some((_, tokens)) => Ok(tokens),
        None if route == Route::Chat => Ok(room),
        None => Ok(room.min(DEFAULT_COMPLETION_TOKENS)),
    }
}

fn too_long(field: &str, context: u32, detail: String) -> ApiError {
    let message = format!("This model's maximum context length is {context} tokens, but {detail}.");
    ApiError { code: Some("context_length_exceeded"), ..ApiError::invalid(field, message) }
}
