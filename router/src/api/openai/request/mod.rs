//! Reads the body of a completion or a chat into the pipeline's request.

mod body;
mod chat;
mod messages;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::body::Body;
use super::options::{AnswerOptions, Route};
use crate::api::conversation::tools;
use crate::api::shape::Shape;
use crate::api::{json, prompts, surrogates};
use crate::pipeline::{AskedForm, Error, FieldNames, MaxTokens, Request, SamplingOptions};

/// OpenAI's default. A chat's is the rest of the context.
const DEFAULT_COMPLETION_TOKENS: u32 = 16;
/// It is repeated in every event of a stream.
const MAX_REQUEST_ID_BYTES: usize = 256;

pub fn parse(route: Route, bytes: &[u8]) -> Result<(Request, AnswerOptions), Error> {
    let mut shape = Shape::of_body(bytes, Some("prompt"))?;
    let bytes = surrogates::repair(bytes);
    let mut body = Body::parse(&bytes)?;
    let unsampled = take_prompts(&mut body, route, &mut shape)?;
    let max_tokens = match (body.max_completion_tokens.or(body.max_tokens), route) {
        (Some(asked), _) => MaxTokens::Asked(asked),
        (None, Route::Chat) => MaxTokens::RestOfContext,
        (None, Route::Completion) => MaxTokens::UpTo(DEFAULT_COMPLETION_TOKENS),
    };
    let logprobs = logprobs(&body)?;
    let sampling = take_sampling(&mut body)?;
    let thinking_token_budget = thinking_token_budget(&body)?;
    let client_request_id = take_request_id(&mut body)?;
    let stop_strings = stop_strings(body.stop).ok_or_else(|| Request::bad_stop_strings("stop"))?;
    let mut stop_token_ids = body.stop_token_ids.unwrap_or_default();
    stop_token_ids.sort_unstable();
    stop_token_ids.dedup();
    let choices_per_prompt = body.n.unwrap_or(1);
    let stream_options = body.stream_options.unwrap_or_default();
    let include_usage = stream_options.include_usage.unwrap_or(false);
    let options = AnswerOptions {
        route,
        choices_per_prompt: choices_per_prompt as usize,
        is_streamed: body.stream.unwrap_or(false),
        logprobs: logprobs.map(|count| count as usize),
        return_token_ids: body.return_token_ids.unwrap_or(false),
        include_usage,
        continuous_usage: include_usage && stream_options.continuous_usage_stats == Some(true),
        tokens_as_ids: body.return_tokens_as_token_ids.unwrap_or(false),
        client_request_id,
    };
    let request = Request {
        choices_per_prompt,
        max_tokens,
        min_tokens: body.min_tokens.unwrap_or(0),
        thinking_token_budget,
        include_reasoning: body.include_reasoning.unwrap_or(true),
        skip_special_tokens: body.skip_special_tokens.unwrap_or(true),
        sampling,
        logprobs,
        echo: body.echo.unwrap_or(false),
        stop_strings,
        stop_token_ids,
        ignore_eos: body.ignore_eos.unwrap_or(false),
        cache_salt: body.cache_salt.unwrap_or_default(),
        is_streamed: options.is_streamed,
        repeats_prompts: options.return_token_ids && route == Route::Completion,
        ..unsampled
    };
    Ok((request, options))
}

/// For `/tokenize`. Also tells whether the tokens' names are wanted. Its `model` may be empty.
pub fn parse_for_tokenizing(bytes: &[u8]) -> Result<(Request, bool), Error> {
    let mut shape = Shape::of_body(bytes, None)?;
    let bytes = surrogates::repair(bytes);
    let mut body = Body::parse(&bytes)?;
    body.model.get_or_insert_default();
    let is_text = body.prompt.is_some_and(|json| json.get().starts_with('"'));
    let route = match body.messages {
        Some(_) => Route::Chat,
        None if is_text => Route::Completion,
        None => {
            return Err(Error::breaks_rule(
                "prompt",
                "must be a string, unless there are `messages`",
            ));
        }
    };
    let request = take_prompts(&mut body, route, &mut shape)?;
    Ok((request, body.return_token_strs.unwrap_or(false)))
}

/// A request with only its model, its prompts and the form of its answer.
fn take_prompts(body: &mut Body, route: Route, shape: &mut Shape) -> Result<Request, Error> {
    let fields = field_names(body, route);
    let model = json::required_model(body.model.take())?;
    let form = AskedForm {
        tool_choice: body.tool_choice.take(),
        parallel_tool_calls: body.parallel_tool_calls,
        response_format: body.response_format.take(),
    };
    if route == Route::Completion {
        if body.tools.as_ref().is_some_and(|tools| !tools.is_empty()) {
            return Err(Error::breaks_rule("tools", "is for /v1/chat/completions"));
        }
        return Ok(Request {
            constraint: tools::constraint(&[], &form, fields.format)?,
            asked_form: form,
            add_special_tokens: body.add_special_tokens.unwrap_or(true),
            ..Request::new(model, prompts::read(fields.prompt, body.prompt)?, fields)
        });
    }
    if body.echo == Some(true) {
        return Err(Error::unsupported("echo", "In a chat, `echo`"));
    }
    let mut request = chat::take(body, form, shape)?.into_request(model, fields)?;
    request.add_special_tokens = body.add_special_tokens.unwrap_or(false);
    match body.image_option() {
        Some(field) if request.has_images() => {
            Err(Error::unsupported(field, format_args!("`{field}`")))
        }
        _ => Ok(request),
    }
}

fn field_names(body: &Body, route: Route) -> FieldNames {
    FieldNames {
        prompt: match route {
            Route::Chat => "messages",
            Route::Completion => "prompt",
        },
        max_tokens: match body.max_completion_tokens {
            Some(_) => "max_completion_tokens",
            None => "max_tokens",
        },
        logprobs: match body.logprobs {
            Some(Value::Bool(_)) => "top_logprobs",
            _ => "logprobs",
        },
        ..FieldNames::USUAL
    }
}

/// vLLM takes -1 for no limit.
fn thinking_token_budget(body: &Body) -> Result<Option<u32>, Error> {
    match body.thinking_token_budget {
        None | Some(-1) => Ok(None),
        Some(tokens @ 0..) => Ok(Some(tokens.try_into().unwrap_or(u32::MAX))),
        Some(_) => {
            let rule = "must be 0 or more, or -1 for no limit";
            Err(Error::breaks_rule("thinking_token_budget", rule))
        }
    }
}

fn take_request_id(body: &mut Body) -> Result<Option<String>, Error> {
    match body.request_id.take() {
        Some(Value::String(id)) if id.len() > MAX_REQUEST_ID_BYTES => {
            let rule = format_args!("must be at most {MAX_REQUEST_ID_BYTES} bytes");
            Err(Error::breaks_rule("request_id", rule))
        }
        Some(Value::String(id)) => Ok(Some(id)),
        Some(Value::Number(id)) => Ok(Some(id.to_string())),
        Some(_) => Err(Error::breaks_rule("request_id", "must be a string")),
        None => Ok(None),
    }
}

/// A chat says `true` and gives `top_logprobs`. A completion gives the number at once.
fn logprobs(body: &Body) -> Result<Option<u32>, Error> {
    let top_logprobs = body.top_logprobs.unwrap_or(0);
    match &body.logprobs {
        None | Some(Value::Bool(false)) if top_logprobs > 0 => {
            let rule = "needs `logprobs` to be true";
            Err(Error::breaks_rule("top_logprobs", rule))
        }
        None | Some(Value::Bool(false)) => Ok(None),
        Some(Value::Bool(true)) => Ok(Some(top_logprobs)),
        Some(count) => match count.as_u64().map(u32::try_from) {
            Some(Ok(count)) => Ok(Some(count)),
            _ => Err(Request::bad_logprobs("logprobs")),
        },
    }
}

fn take_sampling(body: &mut Body) -> Result<SamplingOptions, Error> {
    let mut seed = None;
    if let Some(number) = &body.seed {
        seed = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
        if seed.is_none() {
            let rule = "must be an integer of at most 64 bits";
            return Err(Error::breaks_rule("seed", rule));
        }
    }
    Ok(SamplingOptions {
        temperature: body.temperature,
        top_p: body.top_p,
        top_k: body.top_k,
        min_p: body.min_p,
        repetition_penalty: body.repetition_penalty,
        presence_penalty: body.presence_penalty,
        frequency_penalty: body.frequency_penalty,
        logit_bias: body.logit_bias.take().unwrap_or_default(),
        seed,
    })
}

/// `None` unless `stop` is absent, a string or a list of strings.
fn stop_strings(stop: Option<Value>) -> Option<Vec<String>> {
    let into_string = |value| match value {
        Value::String(string) => Some(string),
        _ => None,
    };
    match stop {
        None => Some(Vec::new()),
        Some(Value::Array(items)) => items.into_iter().map(into_string).collect(),
        Some(single) => Some(vec![into_string(single)?]),
    }
}
