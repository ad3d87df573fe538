//! Turns a request's prompts into token ids that fit the model.

use super::ApiError;
use super::request::{Prompt, Request, Route};
use crate::fleet::PinnedRevision;
use crate::text::{Expectation, Reasoning, Unencoded};

/// OpenAI's default for completions. A chat's default is the rest of the context.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// Of all of a request's choices together, since each keeps its own copy of its prompt.
const MAX_TOKENS_IN_ALL: usize = 16 << 20;

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// How many tokens the answer may have.
    pub max_tokens: u32,
    pub expectation: Expectation,
}

impl Route {
    fn prompt_field(self) -> &'static str {
        if self == Self::Chat {
            "messages"
        } else {
            "prompt"
        }
    }
}

pub fn encode_all(
    request: &Request,
    pinned: &PinnedRevision,
    tenant: &str,
) -> Result<Vec<Encoded>, ApiError> {
    let all = request
        .prompts
        .iter()
        .map(|prompt| encode(prompt, request, pinned, tenant))
        .collect::<Result<Vec<_>, _>>()?;
    if all
        .iter()
        .map(|prompt| prompt.tokens.len() * request.n as usize)
        .sum::<usize>()
        > MAX_TOKENS_IN_ALL
    {
        return Err(ApiError::invalid(
            "n",
            format!("`n` times the prompts' tokens must be at most {MAX_TOKENS_IN_ALL}."),
        ));
    }
    Ok(all)
}

fn encode(
    prompt: &Prompt,
    request: &Request,
    pinned: &PinnedRevision,
    tenant: &str,
) -> Result<Encoded, ApiError> {
    let (
        field,
        PinnedRevision {
            revision, context, ..
        },
    ) = (request.route.prompt_field(), pinned);
    let invalid = |message: String| ApiError::invalid(field, message);
    let refusal = |unencoded| match unencoded {
        Unencoded::TooLong(tokens) => {
            too_long(field, *context, format!("the prompt has at least {tokens}"))
        }
        Unencoded::Failed(cause) => invalid(cause),
    };
    let encode_text = |text: &str| {
        revision
            .text
            .encoder
            .encode(text, tenant, *context as usize)
            .map_err(refusal)
    };
    let (tokens, expectation) = match prompt {
        Prompt::Tokens(tokens) => (tokens.clone(), Expectation::default()),
        Prompt::Text(text) => (
            revision.text.encoder.frame(encode_text(text)?),
            Expectation::default(),
        ),
        // A chat template writes its own special tokens.
        Prompt::Chat(variables) => {
            let template = revision
                .text
                .template
                .as_ref()
                .map_err(|cause| invalid(cause.clone()))?;
            // Rendering copies a text several times. A template may leave out other messages, but not the user's.
            let messages = variables["messages"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|message| message["role"] == "user");
            let bytes = messages
                .filter_map(|message| Some(message["content"].as_str()?.trim().len()))
                .sum();
            revision
                .text
                .encoder
                .check_length(bytes, *context as usize)
                .map_err(refusal)?;
            let text = template.render(variables).map_err(invalid)?;
            let reasoning = if revision.text.reasons {
                Reasoning::after(&text)
            } else {
                Reasoning::Never
            };
            (
                encode_text(&text)?,
                request
                    .guidance
                    .expectation(template.call_format, reasoning),
            )
        }
    };
    match tokens.iter().max() {
        None => Err(invalid(format!("`{field}` must not be empty."))),
        Some(token) if *token >= revision.vocab_size => Err(invalid(format!(
            "Token {token} is outside the model's vocabulary of {}.",
            revision.vocab_size
        ))),
        Some(_) => {
            let max_tokens =
                output_allowance(request.route, tokens.len(), request.max_tokens, *context)?;
            Ok(Encoded {
                tokens,
                max_tokens,
                expectation,
            })
        }
    }
}

fn output_allowance(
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
        Some((field, tokens)) if tokens > room => Err(too_long(
            field,
            context,
            format!("the prompt has {prompt_tokens} and `{field}` is {tokens}"),
        )),
        Some((_, tokens)) => Ok(tokens),
        None if route == Route::Chat => Ok(room),
        None => Ok(room.min(DEFAULT_COMPLETION_TOKENS)),
    }
}

fn too_long(field: &str, context: u32, detail: String) -> ApiError {
    let message = format!("This model's maximum context length is {context} tokens, but {detail}.");
    ApiError {
        code: Some("context_length_exceeded"),
        ..ApiError::invalid(field, message)
    }
}
