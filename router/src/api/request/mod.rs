//! Reads and checks the body of a completion or chat request. Unknown fields are ignored, but a field
//! that would change the answer and is not supported is refused by name.

mod messages;
mod sampling;
mod tools;

use std::collections::HashMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

pub use self::sampling::SamplingChoices;
pub use self::tools::Guidance;
use super::ApiError;
use super::allowance::MAX_ANSWER_BYTES;
use super::error::shortened;
use super::shape::Shape;
use crate::text::Stops;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_N: u32 = 128;
/// `n` for each prompt.
const MAX_CHOICES: usize = 1024;
const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_SALT_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completion,
}

impl Route {
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Completion => "prompt",
        }
    }
}

/// A request that is sound, as far as can be told without its model.
pub struct Request {
    pub route: Route,
    pub model: String,
    pub prompts: Vec<Prompt>,
    pub n: u32,
    /// With the field that asked.
    pub max_tokens: Option<(&'static str, u32)>,
    pub sampling: SamplingChoices,
    pub guidance: Guidance,
    pub logprobs: Option<u32>,
    pub stops: Stops,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub cache_salt: String,
    pub stream: bool,
    pub include_usage: bool,
    pub return_token_ids: bool,
}

pub enum Prompt {
    /// The chat template's variables.
    Chat(Map<String, Value>),
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
struct Body<'a> {
    model: Option<String>,
    messages: Option<Vec<Map<String, Value>>>,
    #[serde(borrow)]
    prompt: Option<&'a RawValue>,
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    reasoning_effort: Option<String>,
    n: Option<u32>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    seed: Option<serde_json::Number>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    logit_bias: Option<HashMap<u32, f32>>,
    logprobs: Option<Value>,
    top_logprobs: Option<u32>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    response_format: Option<Value>,
    stop: Option<Value>,
    stop_token_ids: Option<Vec<u32>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    ignore_eos: Option<bool>,
    return_token_ids: Option<bool>,
    cache_salt: Option<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Request {
    pub fn parse(route: Route, bytes: &[u8]) -> Result<Self, ApiError> {
        let mut shape = Shape::of_body(bytes, "prompt").map_err(|excess| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("The body {excess}."))
        })?;
        let mut body = Body::parse(bytes)?;
        let guidance = Guidance::of(&body, route)?;
        let prompts = match route {
            Route::Chat => vec![Prompt::Chat(messages::template_variables(
                &mut body, &mut shape,
            )?)],
            Route::Completion => completion_prompts(body.prompt)?,
        };
        let n = body.n.unwrap_or(1);
        require((1..=MAX_N).contains(&n), "n", || {
            format!("must be from 1 to {MAX_N}")
        })?;
        require(prompts.len() * n as usize <= MAX_CHOICES, "prompt", || {
            format!("times `n` must be at most {MAX_CHOICES}")
        })?;
        let cache_salt = body.cache_salt.take().unwrap_or_default();
        require(cache_salt.len() <= MAX_SALT_BYTES, "cache_salt", || {
            format!("must be at most {MAX_SALT_BYTES} bytes")
        })?;
        let mut stop_token_ids = body.stop_token_ids.take().unwrap_or_default();
        stop_token_ids.sort_unstable();
        stop_token_ids.dedup();
        require(stop_token_ids.len() <= MAX_STOPS, "stop_token_ids", || {
            format!("must have at most {MAX_STOPS} ids")
        })?;
        let missing_model = || {
            ApiError::invalid(
                "model",
                "`model` is required. GET /v1/models lists the choices.",
            )
        };
        let max_text_bytes = MAX_ANSWER_BYTES / (prompts.len() * n as usize);
        Ok(Self {
            route,
            prompts,
            n,
            guidance,
            cache_salt,
            stop_token_ids,
            max_tokens: body.max_tokens()?,
            logprobs: body.logprobs()?,
            sampling: SamplingChoices::take(&mut body)?,
            stops: Stops::new(stops(body.stop)?, max_text_bytes),
            model: body.model.ok_or_else(missing_model)?,
            ignore_eos: body.ignore_eos == Some(true),
            stream: body.stream == Some(true),
            include_usage: body
                .stream_options
                .is_some_and(|options| options.include_usage == Some(true)),
            return_token_ids: body.return_token_ids == Some(true),
        })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n as usize
    }
}

fn require(holds: bool, field: &str, rule: impl FnOnce() -> String) -> Result<(), ApiError> {
    if holds {
        Ok(())
    } else {
        Err(ApiError::invalid(field, format!("`{field}` {}.", rule())))
    }
}

impl<'a> Body<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self, ApiError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        // Keeping track of the path costs time, so it is done only to explain a failure.
        let body: Self = serde_json::from_slice(bytes).map_err(|error| {
            let is_data = error.is_data();
            // It may quote a long string, and so may the second one.
            let cause = shortened(&error);
            drop(error);
            let again = serde_path_to_error::deserialize::<_, Body>(
                &mut serde_json::Deserializer::from_slice(bytes),
            );
            match again.err().map(|error| error.path().to_string()) {
                Some(field) if is_data && field != "." => {
                    ApiError::invalid(&field, format!("Invalid `{field}`: {cause}."))
                }
                _ => ApiError::new(
                    StatusCode::BAD_REQUEST,
                    format!("The body is not a JSON object: {cause}."),
                ),
            }
        })?;
        let is_plain_best_of =
            |field: &str, value: &Value| field == "best_of" && *value == body.n.unwrap_or(1);
        let matters = |(field, value): &(&String, &Value)| {
            !value.is_null() && !changes_nothing(field, value) && !is_plain_best_of(field, value)
        };
        match body.other.iter().find(matters) {
            Some((field, _)) => Err(ApiError::unsupported(field, &format!("`{field}`"))),
            None => Ok(body),
        }
    }

    fn max_tokens(&self) -> Result<Option<(&'static str, u32)>, ApiError> {
        let named = |field, tokens: Option<u32>| tokens.map(|tokens| (field, tokens));
        match named("max_completion_tokens", self.max_completion_tokens)
            .or(named("max_tokens", self.max_tokens))
        {
            Some((field, 0)) => Err(ApiError::invalid(
                field,
                format!("`{field}` must be at least 1."),
            )),
            asked => Ok(asked),
        }
    }

    /// A chat says `true` and gives `top_logprobs`. A completion gives the number at once.
    fn logprobs(&self) -> Result<Option<u32>, ApiError> {
        let top = self.top_logprobs.unwrap_or(0);
        let (field, count) = match &self.logprobs {
            None | Some(Value::Bool(false)) => {
                return require(top == 0, "top_logprobs", || {
                    "needs `logprobs` to be true".into()
                })
                .map(|()| None);
            }
            Some(Value::Bool(true)) => ("top_logprobs", top.into()),
            Some(other) => ("logprobs", other.as_u64().unwrap_or(u64::MAX)),
        };
        require(count <= MAX_TOP_LOGPROBS.into(), field, || {
            format!("must be from 0 to {MAX_TOP_LOGPROBS}")
        })?;
        Ok(Some(count as u32))
    }
}

fn stops(stop: Option<Value>) -> Result<Vec<String>, ApiError> {
    let stops = match stop {
        None => Some(Vec::new()),
        Some(Value::String(stop)) => Some(vec![stop]),
        Some(Value::Array(items)) => items
            .iter()
            .map(|item| item.as_str().map(str::to_owned))
            .collect(),
        Some(_) => None,
    };
    let stops = stops.filter(|stops| {
        stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES)
    });
    stops.ok_or_else(|| {
        let rule = format!(
            "a string or up to {MAX_STOPS} strings, each of at most {MAX_STOP_BYTES} bytes"
        );
        ApiError::invalid("stop", format!("`stop` must be {rule}."))
    })
}

/// Whether a field that is not implemented can be ignored without changing the answer.
fn changes_nothing(field: &str, value: &Value) -> bool {
    match field {
        "min_tokens" => value.as_f64() == Some(0.0),
        "echo" | "use_beam_search" | "continue_final_message" | "include_stop_str_in_output" => {
            *value == false
        }
        "skip_special_tokens" => *value == true,
        "functions" | "bad_words" => *value == json!([]),
        "function_call" => *value == "none" || *value == "auto",
        "suffix" => *value == "",
        "modalities" => *value == json!(["text"]),
        "audio"
        | "best_of"
        | "web_search_options"
        | "prompt_logprobs"
        | "structured_outputs"
        | "guided_json"
        | "guided_regex"
        | "guided_choice"
        | "guided_grammar"
        | "allowed_token_ids"
        | "truncate_prompt_tokens"
        | "chat_template"
        | "kv_transfer_params"
        | "vllm_xargs" => false,
        _ => true,
    }
}

fn completion_prompts(prompt: Option<&RawValue>) -> Result<Vec<Prompt>, ApiError> {
    read_prompts(prompt.map_or("", RawValue::get)).map_err(|_| {
        ApiError::invalid(
            "prompt",
            "`prompt` must be a string, a list of token ids, or a list of either.",
        )
    })
}

/// Tells the form from the first characters, so that a long prompt is read only once.
fn read_prompts(json: &str) -> serde_json::Result<Vec<Prompt>> {
    let Some(items) = json.strip_prefix('[') else {
        return Ok(vec![Prompt::Text(serde_json::from_str(json)?)]);
    };
    Ok(match items.trim_start().chars().next() {
        Some('"') => {
            let texts: Vec<String> = serde_json::from_str(json)?;
            texts.into_iter().map(Prompt::Text).collect()
        }
        Some('[') => {
            let lists: Vec<Vec<u32>> = serde_json::from_str(json)?;
            lists.into_iter().map(Prompt::Tokens).collect()
        }
        _ => vec![Prompt::Tokens(serde_json::from_str(json)?)],
    })
}
