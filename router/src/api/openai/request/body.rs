//! The fields of a completion or a chat. Unknown ones are ignored, but one that would change the
//! answer and is not supported is refused by name.

use std::collections::HashMap;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::pipeline::Error;

#[derive(Deserialize)]
pub struct Body<'a> {
    pub model: Option<String>,
    pub messages: Option<Vec<Map<String, Value>>>,
    #[serde(borrow)]
    pub prompt: Option<&'a RawValue>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: Option<bool>,
    pub add_special_tokens: Option<bool>,
    pub documents: Option<Vec<Map<String, Value>>>,
    pub include_reasoning: Option<bool>,
    pub thinking_token_budget: Option<i64>,
    pub reasoning_effort: Option<String>,
    pub n: Option<u32>,
    pub max_tokens: Option<u32>,
    pub max_completion_tokens: Option<u32>,
    #[serde(default, deserialize_with = "whole_number")]
    pub min_tokens: Option<u32>,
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
    pub echo: Option<bool>,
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
    pub return_tokens_as_token_ids: Option<bool>,
    pub return_token_strs: Option<bool>,
    pub skip_special_tokens: Option<bool>,
    pub request_id: Option<Value>,
    pub cache_salt: Option<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
    pub continuous_usage_stats: Option<bool>,
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let body: Self = crate::api::json::read(bytes)?;
        for (field, value) in &body.other {
            if !value.is_null() && !body.may_ignore(field, value) {
                return Err(Error::unsupported(field, format_args!("`{field}`")));
            }
        }
        Ok(body)
    }

    /// A field that says how to load or scale images. It has no effect on a chat without any.
    pub fn image_option(&self) -> Option<&'static str> {
        let is_given = |field: &&str| {
            let options = self.other.get(*field).and_then(Value::as_object);
            options.is_some_and(|options| !options.is_empty())
        };
        ["media_io_kwargs", "mm_processor_kwargs"]
            .into_iter()
            .find(is_given)
    }

    /// Whether a field that is not implemented can be ignored without changing the answer.
    fn may_ignore(&self, field: &str, value: &Value) -> bool {
        match field {
            "best_of" => *value == self.n.unwrap_or(1),
            "priority" | "routed_experts_prompt_start" => value.as_f64() == Some(0.0),
            "stream_interval" => *value == 1 || self.stream != Some(true),
            "use_beam_search"
            | "include_stop_str_in_output"
            | "watermarking"
            | "return_prompt_text"
            | "return_weight_versions" => *value == false,
            "functions" | "bad_words" | "logprob_token_ids" => *value == json!([]),
            "function_call" => *value == "none" || *value == "auto",
            "suffix" => *value == "",
            "modalities" => *value == json!(["text"]),
            "audio"
            | "web_search_options"
            | "prompt_embeds"
            | "prompt_logprobs"
            | "structured_outputs"
            | "guided_json"
            | "guided_regex"
            | "guided_choice"
            | "guided_grammar"
            | "allowed_token_ids"
            | "repetition_detection"
            | "truncate_prompt_tokens"
            | "chat_template"
            | "kv_transfer_params"
            | "ec_transfer_params"
            | "vllm_xargs" => false,
            _ => true,
        }
    }
}

/// Some clients write every number with a fraction, as in `0.0`.
fn whole_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    match Option::<f64>::deserialize(deserializer)? {
        Some(number) if f64::from(number as u32) != number => {
            Err(serde::de::Error::custom("expected a whole number from 0"))
        }
        number => Ok(number.map(|number| number as u32)),
    }
}
