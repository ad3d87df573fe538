//! vLLM's `/v1/completions`, with token ids in and out.

use anyhow::{Context, Result, anyhow, bail};
use baton_protocol::wire::{Finish, Logprobs, Output};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::arguments::SERVED_NAME;
use crate::engine::external::adapter::{Chunk, Chunks, Generation, Invalid, Note, OwnHandOver};
use crate::engine::external::http::{HttpClient, json_events};

/// vLLM refuses a `top_p` of 0. This too leaves only the likeliest token.
const MIN_TOP_P: f32 = 1e-9;

#[derive(Deserialize)]
struct Event {
    #[serde(default)]
    choices: Vec<Choice>,
    error: Option<Value>,
    kv_transfer_params: Option<Note>,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<String>,
    logprobs: Option<ChoiceLogprobs>,
}

#[derive(Deserialize, Default)]
struct ChoiceLogprobs {
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
}

pub async fn send(http: &HttpClient, generation: Generation<'_>) -> Result<Chunks> {
    let request = http.post("/v1/completions").json(&body(generation));
    let response = request.send().await?;
    let status = response.status();
    if !status.is_success() {
        let body: Value = response.json().await.unwrap_or_default();
        return Err(read_error(status.as_u16().into(), &body["error"]));
    }
    Ok(json_events(response)
        .map(|event| read_event(&event?))
        .boxed())
}

/// Every field is built here, so nothing of a client's reaches vLLM as it was sent.
fn body(generation: Generation) -> Value {
    let decode = generation.decode;
    let sampling = &decode.sampling;
    let mut body = json!({
        "model": SERVED_NAME,
        "prompt": generation.prompt,
        "cache_salt": generation.salt,
        "max_tokens": decode.max_tokens,
        "ignore_eos": true,
        "stop_token_ids": decode.end_tokens,
        "stream": true,
        "return_token_ids": true,
        "return_tokens_as_token_ids": true,
        "logprobs": decode.logprobs,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p.max(MIN_TOP_P),
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        // vLLM takes a signed seed, and reads -1 as none.
        "seed": sampling.seed & i64::MAX.cast_unsigned(),
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    });
    if let Some(priority) = generation.priority {
        body["priority"] = json!(priority);
    }
    if !sampling.logit_bias.is_empty() {
        let biases = sampling.logit_bias.iter();
        body["logit_bias"] = biases
            .map(|entry| (entry.token.to_string(), entry.bias))
            .collect();
    }
    if let Some(schema) = &decode.json_schema {
        body["structured_outputs"] = json!({"json": schema});
    }
    if let Some(instructions) = generation.instructions {
        let mut params = match generation.own_hand_over {
            Some(OwnHandOver::Send) => json!({"do_remote_decode": true}),
            Some(OwnHandOver::Receive(note)) => Value::Object(note),
            None => json!({}),
        };
        params["baton"] = json!(instructions);
        body["kv_transfer_params"] = params;
    }
    body
}

fn read_error(status: u64, error: &Value) -> anyhow::Error {
    let message = error["message"].as_str().unwrap_or("it gave no reason");
    match status {
        400 | 422 => Invalid(message.to_owned()).into(),
        _ => anyhow!("vLLM answered {status}: {message}"),
    }
}

fn read_event(json: &[u8]) -> Result<Chunk> {
    let event: Event = serde_json::from_slice(json).context("cannot read vLLM's answer")?;
    if let Some(error) = event.error {
        return Err(read_error(error["code"].as_u64().unwrap_or(500), &error));
    }
    let output = match event.choices.into_iter().next() {
        Some(choice) => read_choice(choice)?,
        None => Output::default(),
    };
    Ok(Chunk {
        output,
        note: event.kv_transfer_params,
    })
}

fn read_choice(choice: Choice) -> Result<Output> {
    let finish = match choice.finish_reason.as_deref() {
        None => Finish::None,
        Some("stop") => Finish::EndToken,
        Some("length") => Finish::Length,
        Some(other) => bail!("vLLM ended the request with {other:?}"),
    };
    let ChoiceLogprobs {
        token_logprobs,
        top_logprobs,
    } = choice.logprobs.unwrap_or_default();
    let logprobs = std::iter::zip(token_logprobs, top_logprobs)
        .map(|(chosen, top)| read_logprobs(chosen, &top.unwrap_or_default()))
        .collect();
    Ok(Output {
        tokens: choice.token_ids.unwrap_or_default(),
        finish: finish.into(),
        logprobs,
        ..Output::default()
    })
}

struct Alternative {
    token: u32,
    logprob: f32,
}

fn read_logprobs(chosen: Option<f32>, top: &Map<String, Value>) -> Logprobs {
    let mut alternatives: Vec<Alternative> = top
        .iter()
        .filter_map(|(name, value)| {
            Some(Alternative {
                token: name.strip_prefix("token_id:")?.parse().ok()?,
                logprob: value.as_f64()? as f32,
            })
        })
        .collect();
    alternatives.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    Logprobs {
        chosen: chosen.unwrap_or(f32::NEG_INFINITY),
        top_tokens: alternatives
            .iter()
            .map(|alternative| alternative.token)
            .collect(),
        top_values: alternatives
            .iter()
            .map(|alternative| alternative.logprob)
            .collect(),
    }
}
