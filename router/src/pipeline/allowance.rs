//! How many tokens an answer may have.

use super::error::Error;
use super::request::{MaxTokens, Purpose, Request};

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
pub fn max_tokens(request: &Request, prompt_tokens: usize, context: u32) -> Result<u32, Error> {
    match request.purpose {
        Purpose::Embed if prompt_tokens > context as usize => {
            let detail = format!("an input has {prompt_tokens}");
            return Err(Error::context_exceeded(
                request.fields.prompt,
                context,
                detail,
            ));
        }
        Purpose::Embed | Purpose::Tokenize => return Ok(0),
        Purpose::Generate => {}
    }
    let room = (context as usize).saturating_sub(prompt_tokens) as u32;
    if room == 0 {
        let detail = format!("the prompt has {prompt_tokens}, which leaves no room for an answer");
        return Err(Error::context_exceeded(
            request.fields.prompt,
            context,
            detail,
        ));
    }
    let mut share = (tokens_in_all(request) / request.choices()) as u32;
    if request.scores_prompts() {
        let Some(rest) = share.checked_sub(prompt_tokens as u32) else {
            let rule = format_args!(
                "must have at most {share} tokens to be scored in this request. Send fewer \
                 prompts at once, or ask for fewer log-probabilities"
            );
            return Err(Error::breaks_rule(request.fields.prompt, rule));
        };
        share = rest;
    }
    let field = request.fields.max_tokens;
    match request.max_tokens {
        MaxTokens::RestOfContext => Ok(room.min(share)),
        MaxTokens::UpTo(default) => Ok(default.min(room).min(share)),
        MaxTokens::Asked(asked) if asked > room => {
            let detail = format!("the prompt has {prompt_tokens} and `{field}` is {asked}");
            Err(Error::context_exceeded(field, context, detail))
        }
        MaxTokens::Asked(asked) if asked > share => Err(over_its_share(request, share)),
        MaxTokens::Asked(asked) => Ok(asked),
    }
}

fn over_its_share(request: &Request, share: u32) -> Error {
    let advice = match request.logprobs {
        None => "Ask for fewer choices",
        Some(_) if request.is_streamed => "Ask for fewer choices or log-probabilities",
        Some(_) => "Stream the answer, or ask for fewer choices or log-probabilities",
    };
    let rule = format!(
        "must be at most {share} for this request, whose choices may have {} tokens in all. \
         {advice} to have more",
        tokens_in_all(request)
    );
    Error::breaks_rule(request.fields.max_tokens, rule)
}

fn tokens_in_all(request: &Request) -> usize {
    let Some(likeliest) = request.logprobs else {
        return MAX_ANSWER_TOKENS;
    };
    let logprobs = if request.is_streamed {
        MAX_STREAMED_LOGPROBS
    } else {
        MAX_UNSTREAMED_LOGPROBS
    };
    logprobs / (LOGPROBS_PER_TOKEN + likeliest as usize)
}
