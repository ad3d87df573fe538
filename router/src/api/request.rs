//! Reads and checks the body of a completion or chat request. Unknown fields are ignored, but a field
//! that would change the answer and is not supported is refused by name.

use std::ops::RangeInclusive;

use axum::http::StatusCode;
use baton_protocol::wire::Sampling;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::ApiError;
use crate::text::SamplingDefaults;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completion,
}

#[derive(Deserialize)]
pub struct Body {
    pub model: Option<String>,
    messages: Option<Vec<Map<String, Value>>>,
    prompt: Option<Value>,
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    seed: Option<serde_json::Number>,
    stop: Option<Value>,
    pub stop_token_ids: Option<Vec<u32>>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    pub ignore_eos: Option<bool>,
    pub return_token_ids: Option<bool>,
    pub cache_salt: Option<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

pub enum Prompt {
    /// The chat template's variables.
    Chat(Map<String, Value>),
    Text(String),
    Tokens(Vec<u32>),
}

impl Body {
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        let mut json = serde_json::Deserializer::from_slice(bytes);
        let malformed = |error: &serde_json::Error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("The body is not a JSON object: {error}."))
        };
        let body: Self =
            serde_path_to_error::deserialize(&mut json).map_err(|error| match error.path().to_string() {
                field if error.inner().is_data() && field != "." => {
                    ApiError::invalid(&field, format!("Invalid `{field}`: {}.", error.inner()))
                }
                _ => malformed(error.inner()),
            })?;
        json.end().map_err(|error| malformed(&error))?;
        match body.other.iter().find(|(field, value)| !value.is_null() && !changes_nothing(field, value)) {
            Some((field, _)) => Err(ApiError::unsupported(field, &format!("`{field}`"))),
            None => Ok(body),
        }
    }

    pub fn take_prompt(&mut self, route: Route) -> Result<Prompt, ApiError> {
        match route {
            Route::Chat => {
                let messages = self.messages.take().filter(|messages| !messages.is_empty());
                let messages = messages.ok_or_else(|| {
                    ApiError::invalid("messages", "`messages` must be a list of at least one message.")
                })?;
                let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
                variables
                    .extend(self.add_generation_prompt.map(|add| ("add_generation_prompt".to_owned(), add.into())));
                variables.insert(
                    "messages".into(),
                    messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?,
                );
                Ok(Prompt::Chat(variables))
            }
            Route::Completion => completion_prompt(self.prompt.take().unwrap_or_default()),
        }
    }

    /// The output tokens asked for, with the field that asked.
    pub fn max_tokens(&self) -> Result<Option<(&'static str, u32)>, ApiError> {
        let named = |field, tokens: Option<u32>| tokens.map(|tokens| (field, tokens));
        match named("max_completion_tokens", self.max_completion_tokens).or(named("max_tokens", self.max_tokens)) {
            Some((field, 0)) => Err(ApiError::invalid(field, format!("`{field}` must be at least 1."))),
            asked => Ok(asked),
        }
    }

    /// Without a seed, one is drawn here, so that every worker that takes the request draws alike.
    pub fn sampling(&self, defaults: &SamplingDefaults) -> Result<Sampling, ApiError> {
        let seed = match &self.seed {
            Some(seed) => seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)),
            None => Some(fastrand::u64(..)),
        };
        let top_k = self.top_k.or(defaults.top_k).unwrap_or(0);
        if top_k < -1 {
            return Err(ApiError::invalid("top_k", "`top_k` must be positive, or 0 or -1 for no limit."));
        }
        Ok(Sampling {
            temperature: within("temperature", self.temperature, 0.0..=2.0)?.or(defaults.temperature).unwrap_or(1.0),
            top_p: within("top_p", self.top_p, 0.0..=1.0)?.or(defaults.top_p).unwrap_or(1.0),
            top_k: top_k.try_into().unwrap_or(0),
            min_p: within("min_p", self.min_p, 0.0..=1.0)?.or(defaults.min_p).unwrap_or(0.0),
            seed: seed.ok_or_else(|| ApiError::invalid("seed", "`seed` must be an integer of at most 64 bits."))?,
            ..Sampling::default()
        })
    }

    pub fn take_stops(&mut self) -> Result<Vec<String>, ApiError> {
        let stops = match self.stop.take() {
            None => Some(Vec::new()),
            Some(Value::String(stop)) => Some(vec![stop]),
            Some(list) => serde_json::from_value::<Vec<String>>(list).ok(),
        };
        stops
            .filter(|stops| stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES))
            .ok_or_else(|| {
                ApiError::invalid(
                    "stop",
                    format!(
                        "`stop` must be a string or up to {MAX_STOPS} strings, each of at most {MAX_STOP_BYTES} bytes."
                    ),
                )
            })
    }
}

/// Whether a field that is not implemented can be ignored without changing the answer.
fn changes_nothing(field: &str, value: &Value) -> bool {
    match field {
        "n" | "best_of" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "presence_penalty" | "frequency_penalty" | "top_logprobs" | "min_tokens" => value.as_f64() == Some(0.0),
        "logprobs" | "echo" | "use_beam_search" | "continue_final_message" | "include_stop_str_in_output" => {
            *value == false
        }
        "skip_special_tokens" => *value == true,
        "tools" | "functions" | "bad_words" => *value == json!([]),
        "tool_choice" | "function_call" => *value == "none" || *value == "auto",
        "logit_bias" => *value == json!({}),
        "suffix" => *value == "",
        "response_format" => value["type"] == "text",
        "modalities" => *value == json!(["text"]),
        "audio"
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

fn within(field: &str, value: Option<f32>, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
    match value {
        Some(value) if !range.contains(&value) => Err(ApiError::invalid(
            field,
            format!("`{field}` must be from {} to {}, not {value}.", range.start(), range.end()),
        )),
        _ => Ok(value),
    }
}

fn completion_prompt(prompt: Value) -> Result<Prompt, ApiError> {
    match prompt {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(mut prompts) if prompts.first().is_some_and(|first| first.is_string() || first.is_array()) => {
            match prompts.len() {
                1 => completion_prompt(prompts.remove(0)),
                _ => Err(ApiError::unsupported("prompt", "A `prompt` list of more than one prompt")),
            }
        }
        other => serde_json::from_value(other)
            .map(Prompt::Tokens)
            .map_err(|_| ApiError::invalid("prompt", "`prompt` must be a string or a list of token ids.")),
    }
}

/// Brings a message to the form that templates expect: a known role, and content as one string.
fn message((index, mut message): (usize, Map<String, Value>)) -> Result<Value, ApiError> {
    let invalid = |field: &str, problem: &str| {
        let param = format!("messages[{index}].{field}");
        ApiError::invalid(&param, format!("`{param}` {problem}."))
    };
    match message.get("role").and_then(Value::as_str) {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err(invalid("role", "must be system, developer, user, assistant or tool")),
    }
    let content = match message.remove("content").unwrap_or_default() {
        Value::String(text) => text,
        Value::Null if message["role"] == "assistant" => String::new(),
        Value::Array(parts) => {
            let texts = parts.iter().map(|part| match (part["type"].as_str(), part["text"].as_str()) {
                (Some("text"), Some(text)) => Ok(text),
                (Some(kind), _) if kind != "text" => {
                    Err(invalid("content", &format!("has a part of type `{kind}`, which is not supported")))
                }
                _ => Err(invalid("content", "has a part without `type` and `text`")),
            });
            texts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        _ => return Err(invalid("content", "must be a string or a list of text parts")),
    };
    message.insert("content".into(), content.into());
    // Clients echo absent fields as null, and templates test for a field's presence.
    message.retain(|_, value| !value.is_null());
    Ok(message.into())
}
