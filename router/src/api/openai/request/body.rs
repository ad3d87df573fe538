//! The fields of a completion or a chat. Unknown ones are ignored, but one that would change the
//! answer and is not supported is refused by name.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::pipeline::{Error, ErrorKind};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// A larger body is never parsed twice.
const MAX_REPARSED_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
pub struct Body<'a> {
    pub model: Option<String>,
    pub messages: Option<Vec<Map<String, Value>>>,
    #[serde(borrow)]
    pub prompt: Option<&'a RawValue>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    pub add_generation_prompt: Option<bool>,
    pub reasoning_effort: Option<String>,
    pub n: Option<u32>,
    pub max_tokens: Option<u32>,
    pub max_completion_tokens: Option<u32>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub seed: Option<serde_json::Number>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub logit_bias: Option<HashMap<u32, f32>>,
    pub logprobs: Option<Value>,
    pub top_logprobs: Option<u32>,
    pub tools: Option<Vec<Value>>,
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    pub response_format: Option<Value>,
    pub stop: Option<Value>,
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

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
        let body = read(bytes)?;
        for (field, value) in &body.other {
            if !value.is_null() && !body.may_ignore(field, value) {
                return Err(Error::unsupported(field, format_args!("`{field}`")));
            }
        }
        Ok(body)
    }

    /// Whether a field that is not implemented can be ignored without changing the answer.
    fn may_ignore(&self, field: &str, value: &Value) -> bool {
        match field {
            "best_of" => *value == self.n.unwrap_or(1),
            "min_tokens" => value.as_f64() == Some(0.0),
            "echo"
            | "use_beam_search"
            | "continue_final_message"
            | "include_stop_str_in_output" => *value == false,
            "skip_special_tokens" => *value == true,
            "functions" | "bad_words" => *value == json!([]),
            "function_call" => *value == "none" || *value == "auto",
            "suffix" => *value == "",
            "modalities" => *value == json!(["text"]),
            "audio"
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
}

fn read(bytes: &[u8]) -> Result<Body<'_>, Error> {
    // Keeping track of the field at fault takes time, so the usual body is tried without it first.
    if bytes.len() <= MAX_REPARSED_BYTES
        && let Ok(body) = serde_json::from_slice(bytes)
    {
        return Ok(body);
    }
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    let body = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let field = error.path().to_string();
        let cause = error.inner();
        if cause.is_data() && field != "." {
            Error::invalid(&field, format_args!("Invalid `{field}`: {cause}."))
        } else {
            not_an_object(cause)
        }
    })?;
    deserializer.end().map_err(|cause| not_an_object(&cause))?;
    Ok(body)
}

fn not_an_object(cause: &serde_json::Error) -> Error {
    let message = format_args!("The body is not a JSON object: {cause}.");
    Error::new(ErrorKind::Invalid, message)
}
