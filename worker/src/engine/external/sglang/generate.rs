//! SGLang's `/generate`, with token ids in and out. Each field is built here, so nothing of a
//! client's reaches SGLang as it was sent.

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_protocol::wire::{Finish, Logprobs, Output};
use baton_protocol::{BlockSize, Tokens};
use futures::StreamExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::keys;
use crate::engine::external::adapter::{Chunk, Chunks, Generation};
use crate::engine::external::connector::{Connector, FollowedRequest};
use crate::engine::external::errors::{error_in_stream, read_error, successful};
use crate::engine::external::http::{CALL_TIMEOUT, HttpClient, json_events};
use crate::request::Decode;

/// SGLang refuses a `top_p` of 0. This too leaves only the likeliest token.
const MIN_TOP_P: f32 = 1e-9;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    output_ids: Vec<u32>,
    meta_info: Details,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    finish_reason: Option<Value>,
    cached_tokens: usize,
    completion_tokens: u32,
    output_token_logprobs: Vec<Candidate>,
    output_top_logprobs: Vec<Option<Vec<Candidate>>>,
    input_token_logprobs: Vec<Candidate>,
    input_top_logprobs: Vec<Option<Vec<Candidate>>>,
}

/// A log-probability, which is null if it is infinite, with its token and that token's text.
#[derive(Deserialize)]
struct Candidate(Option<f32>, u32, IgnoredAny);

/// A request that SGLang has not finished. Dropping it aborts the request.
struct Unfinished {
    http: HttpClient,
    /// `None` once it has finished.
    id: Option<String>,
    followed: Option<FollowedRequest>,
    has_started: bool,
    decode: Decode,
}

pub async fn send(
    http: &HttpClient,
    rank: Option<usize>,
    connector: &Arc<Connector>,
    page_size: BlockSize,
    generation: Generation<'_>,
) -> Result<Chunks> {
    let mut id = format!("{:032x}", fastrand::u128(..));
    let mut followed = None;
    if let Some(instructions) = &generation.instructions {
        let lora_id = generation.lora.and_then(|lora| lora.engine_id.as_deref());
        let pages = keys::of_prompt(generation.prompt, lora_id, generation.salt, page_size);
        // The id is all that the linker sees of a request. It names the last page to load.
        id = instructions.tag.clone();
        let promised = page_size.complete_blocks(Tokens(instructions.promised_tokens));
        if let Some(last) = pages.keys[..promised.0].last() {
            id += &format!(":{last:032x}");
        }
        followed = Some(connector.follow(instructions, pages));
    }
    let decode = generation.decode;
    let body = json!({
        "rid": id,
        "input_ids": generation.prompt,
        "stream": true,
        "routed_dp_rank": rank,
        "lora_path": generation.lora.map(|lora| &lora.name),
        "cache_salt": generation.salt,
        "priority": generation.priority,
        "return_logprob": decode.logprobs.is_some(),
        "logprob_start_len": if decode.scores_prompt { 0 } else { -1 },
        "top_logprobs_num": decode.logprobs.unwrap_or(0),
        "sampling_params": sampling_params(decode),
    });
    let mut request = Unfinished {
        http: http.clone(),
        id: Some(id),
        followed,
        has_started: false,
        decode: decode.clone(),
    };
    let response = successful(http.post("/generate").json(&body).send().await?).await?;
    let chunks = json_events(response).map(move |event| request.read(&event?));
    Ok(chunks.boxed())
}

fn sampling_params(decode: &Decode) -> Value {
    let sampling = &decode.sampling;
    let mut params = json!({
        "max_new_tokens": decode.max_tokens,
        "min_new_tokens": decode.min_tokens,
        // With this it ignores `stop_token_ids` too.
        "ignore_eos": decode.end_tokens.is_empty(),
        "stop_token_ids": decode.end_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p.max(MIN_TOP_P),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "json_schema": decode.json_schema.as_deref().filter(|_| decode.grammar.is_none()),
        // llguidance takes Lark here.
        "ebnf": decode.grammar.as_deref(),
    });
    if sampling.top_k > 0 {
        params["top_k"] = sampling.top_k.into();
    }
    // One seed makes its whole batch take a slower sampler.
    if !sampling.is_seed_optional {
        params["sampling_seed"] = sampling.seed.cast_signed().into();
    }
    if !sampling.logit_bias.is_empty() {
        let biases = sampling.logit_bias.iter();
        let biases = biases.map(|entry| (entry.token.to_string(), entry.bias));
        params["logit_bias"] = biases.collect();
    }
    params
}

impl Unfinished {
    fn read(&mut self, json: &[u8]) -> Result<Chunk> {
        let event: Event = serde_json::from_slice(json).context("cannot read SGLang's answer")?;
        let reused = Tokens(event.meta_info.cached_tokens);
        let has_ended = event.meta_info.finish_reason.is_some();
        let chunk = read_event(event, &self.decode)?;
        // Later events may repeat the prompt's scores.
        self.decode.scores_prompt &= chunk.output.is_empty();
        if let Some(followed) = &self.followed
            && !self.has_started
        {
            self.has_started = true;
            followed.note_start(reused);
        }
        if has_ended {
            self.id = None;
            self.followed = None;
        }
        Ok(chunk)
    }
}

impl Drop for Unfinished {
    /// By itself, SGLang takes seconds to notice a closed connection.
    fn drop(&mut self) {
        let Some(id) = self.id.take() else {
            return;
        };
        let abort = self.http.post("/abort_request").json(&json!({"rid": id}));
        let followed = self.followed.take();
        tokio::spawn(async move {
            let _ = abort.timeout(CALL_TIMEOUT).send().await;
            drop(followed);
        });
    }
}

fn read_event(event: Event, decode: &Decode) -> Result<Chunk> {
    if let Some(error) = event.error {
        return Err(error_in_stream(&error));
    }
    let details = event.meta_info;
    let mut is_cut_short = false;
    let finish = match &details.finish_reason {
        None => Finish::None,
        Some(reason) if reason["type"] == "length" => Finish::Length,
        Some(reason) if reason["type"] != "stop" => {
            // The token that comes with it is not the model's.
            return Err(read_error(
                reason["status_code"].as_u64().unwrap_or(500),
                reason,
            ));
        }
        Some(reason) if ends_the_request(&reason["matched"], decode) => Finish::EndToken,
        Some(_) if details.completion_tokens >= decode.max_tokens => Finish::Length,
        Some(_) => {
            is_cut_short = true;
            Finish::None
        }
    };
    let mut prompt_logprobs = Vec::new();
    if decode.scores_prompt {
        let all = logprobs(&details.input_token_logprobs, details.input_top_logprobs);
        prompt_logprobs = all.skip(1).collect();
    }
    let output = Output {
        tokens: event.output_ids,
        finish: finish.into(),
        logprobs: logprobs(&details.output_token_logprobs, details.output_top_logprobs).collect(),
        prompt_logprobs,
        ..Output::default()
    };
    Ok(Chunk {
        output,
        is_cut_short,
        ..Chunk::default()
    })
}

fn logprobs(
    chosen: &[Candidate],
    likeliest: Vec<Option<Vec<Candidate>>>,
) -> impl Iterator<Item = Logprobs> {
    let mut likeliest = likeliest.into_iter();
    chosen.iter().map(move |chosen| {
        let top = likeliest.next().flatten().unwrap_or_default();
        Logprobs {
            chosen: chosen.logprob(),
            top_tokens: top.iter().map(|Candidate(_, token, _)| *token).collect(),
            top_values: top.iter().map(Candidate::logprob).collect(),
        }
    })
}

/// Beside the request's end tokens, SGLang always stops at those that it knows for the model.
fn ends_the_request(matched: &Value, decode: &Decode) -> bool {
    let is_own = |token: u64| decode.end_tokens.contains(&(token as u32));
    decode.is_constrained() || matched.as_u64().is_none_or(is_own)
}

impl Candidate {
    fn logprob(&self) -> f32 {
        self.0.unwrap_or(f32::NEG_INFINITY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::external::adapter::Invalid;

    /// The second token of a request for `max_tokens`, whose end token is 7.
    fn read(max_tokens: u32, finish_reason: Value) -> Result<Chunk> {
        let details = json!({"finish_reason": finish_reason, "completion_tokens": 2});
        let event = json!({"output_ids": [2], "meta_info": details});
        let decode = Decode {
            max_tokens,
            end_tokens: vec![7],
            ..Decode::default()
        };
        read_event(serde_json::from_value(event).unwrap(), &decode)
    }

    #[test]
    fn only_the_requests_own_end_tokens_end_it() {
        let stopped = |max_tokens, token: u32| {
            let chunk = read(max_tokens, json!({"type": "stop", "matched": token})).unwrap();
            (chunk.output.finish(), chunk.is_cut_short)
        };
        assert_eq!(stopped(9, 7), (Finish::EndToken, false));
        assert_eq!(stopped(9, 2), (Finish::None, true));
        assert_eq!(stopped(2, 2), (Finish::Length, false));
    }

    #[test]
    fn an_abort_is_an_error_and_gives_no_token() {
        let abort = |status: Value| {
            let reason = json!({"type": "abort", "message": "no", "status_code": status});
            read(9, reason).err().unwrap()
        };
        assert!(abort(400.into()).is::<Invalid>());
        assert!(!abort(Value::Null).is::<Invalid>());
    }
}
