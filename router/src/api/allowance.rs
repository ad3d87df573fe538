//! How many tokens an answer may have.

use super::ApiError;
use super::request::{Request, Route};

/// OpenAI's default for completions. A chat's default is the rest of the context.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// Of all of a request's choices together, as are the limits below. The router keeps an answer's
/// tokens until it ends, and keeps everything that a slow client has not read.
const MAX_ANSWER_TOKENS: usize = 4 << 20;
/// Enough for one choice of 128k tokens, with the 20 likeliest at each.
const MAX_STREAMED_LOGPROBS: usize = 3 << 20;
/// Fewer, since such an answer is written in memory, where each takes about 80 bytes.
const MAX_UNSTREAMED_LOGPROBS: usize = 1 << 20;
/// A token with log-probabilities costs as much as this many, beside those of the likeliest.
const LOGPROBS_PER_TOKEN: usize = 4;
/// Twice what the most tokens make of ordinary text.
pub const MAX_ANSWER_BYTES: usize = 32 << 20;

/// Of each choice of a prompt that has `prompt_tokens`.
pub fn max_tokens(request: &Request, prompt_tokens: usize, context: u32) -> Result<u32, ApiError> {
    let room = (context as usize).saturating_sub(prompt_tokens) as u32;
    if room == 0 {
        let detail = format!("the prompt has {prompt_tokens}, which leaves no room for an answer");
        return Err(too_long(request.route.prompt_field(), context, &detail));
    }
    let share = (tokens_in_all(request) / request.choices()) as u32;
    let Some((field, asked)) = request.max_tokens else {
        let default = match request.route {
            Route::Chat => room,
            Route::Completion => room.min(DEFAULT_COMPLETION_TOKENS),
        };
        return Ok(default.min(share));
    };
    if asked > room {
        let detail = format!("the prompt has {prompt_tokens} and `{field}` is {asked}");
        return Err(too_long(field, context, &detail));
    }
    if asked > share {
        let advice = match request.logprobs {
            None => "Ask for fewer choices",
            Some(_) if request.stream => "Ask for fewer choices or log-probabilities",
            Some(_) => "Stream the answer, or ask for fewer choices or log-probabilities",
        };
        let message = format!(
            "`{field}` must be at most {share} for this request, whose choices may have {} tokens \
             in all. {advice} to have more.",
            tokens_in_all(request)
        );
        return Err(ApiError::invalid(field, message));
    }
    Ok(asked)
}

fn tokens_in_all(request: &Request) -> usize {
    let Some(likeliest) = request.logprobs else {
        return MAX_ANSWER_TOKENS;
    };
    let logprobs = if request.stream {
        MAX_STREAMED_LOGPROBS
    } else {
        MAX_UNSTREAMED_LOGPROBS
    };
    logprobs / (LOGPROBS_PER_TOKEN + likeliest as usize)
}

pub fn too_long(field: &str, context: u32, detail: &str) -> ApiError {
    let message = format!("This model's maximum context length is {context} tokens, but {detail}.");
    ApiError {
        code: Some("context_length_exceeded"),
        ..ApiError::invalid(field, message)
    }
}
