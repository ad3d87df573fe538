//! The fields that vLLM's two routes for generating have in common. Each is built here, so nothing
//! of a client's reaches vLLM as it was sent.

use anyhow::{Result, bail};
use baton_protocol::wire::{Finish, Logprobs};
use serde_json::{Map, Value, json};

use super::arguments::SERVED_NAME;
use super::grammars::for_llguidance;
use crate::engine::external::adapter::{Generation, OwnHandOver};
use crate::request::Decode;

/// vLLM refuses a `top_p` of 0. This too leaves only the likeliest token.
const MIN_TOP_P: f32 = 1e-9;

/// Those that concern the cache and the queue.
pub fn of_request(generation: &Generation) -> Map<String, Value> {
    let mut fields = Map::new();
    let model = generation.lora.map_or(SERVED_NAME, |lora| &lora.name);
    fields.insert("model".into(), model.into());
    fields.insert("cache_salt".into(), generation.salt.into());
    if let Some(priority) = generation.priority {
        fields.insert("priority".into(), priority.into());
    }
    if let Some(instructions) = &generation.instructions {
        let mut params = match &generation.own_hand_over {
            Some(OwnHandOver::Send) => json!({"do_remote_decode": true}),
            Some(OwnHandOver::Receive(note)) => json!(note),
            None => json!({}),
        };
        params["baton"] = json!(instructions);
        fields.insert("kv_transfer_params".into(), params);
    }
    fields
}

pub fn of_sampling(decode: &Decode) -> Map<String, Value> {
    let sampling = &decode.sampling;
    let mut fields = Map::new();
    let mut set = |name: &str, value: Value| fields.insert(name.into(), value);
    set("max_tokens", json!(decode.max_tokens));
    set("min_tokens", json!(decode.min_tokens));
    set("ignore_eos", json!(true));
    set("stop_token_ids", json!(decode.end_tokens));
    set("logprobs", json!(decode.logprobs));
    set("temperature", json!(sampling.temperature));
    set("top_p", json!(sampling.top_p.max(MIN_TOP_P)));
    set("top_k", json!(sampling.top_k));
    set("min_p", json!(sampling.min_p));
    // vLLM takes a signed seed, and reads -1 as none.
    set("seed", json!(sampling.seed & i64::MAX.cast_unsigned()));
    set("presence_penalty", json!(sampling.presence_penalty));
    set("frequency_penalty", json!(sampling.frequency_penalty));
    set("repetition_penalty", json!(sampling.repetition_penalty));
    if !sampling.logit_bias.is_empty() {
        let biases = sampling.logit_bias.iter();
        let biases = biases.map(|entry| (entry.token.to_string(), entry.bias));
        set("logit_bias", biases.collect());
    }
    if let Some(schema) = &decode.json_schema {
        set("structured_outputs", json!({"json": schema}));
    }
    if let Some(grammar) = &decode.grammar {
        set(
            "structured_outputs",
            json!({"grammar": for_llguidance(grammar)}),
        );
    }
    fields
}

pub fn read_finish(reason: Option<&str>) -> Result<Finish> {
    match reason {
        None => Ok(Finish::None),
        Some("stop" | "tool_calls") => Ok(Finish::EndToken),
        Some("length") => Ok(Finish::Length),
        Some(other) => bail!("vLLM ended the request with {other:?}"),
    }
}

pub struct Alternative {
    pub token: u32,
    pub logprob: f32,
}

/// Reads `token_id:123`.
pub fn token_id_in(name: &str) -> Option<u32> {
    name.strip_prefix("token_id:")?.parse().ok()
}

pub fn logprobs(chosen: f32, mut alternatives: Vec<Alternative>) -> Logprobs {
    alternatives.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    Logprobs {
        chosen,
        top_tokens: alternatives.iter().map(|entry| entry.token).collect(),
        top_values: alternatives.iter().map(|entry| entry.logprob).collect(),
    }
}
