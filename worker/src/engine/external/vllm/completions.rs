//! vLLM's `/v1/completions`, with token ids in and out.

use anyhow::{Result, ensure};
use baton_protocol::wire::{Logprobs, Output};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::fields::{self, Alternative};
use super::stream_event;
use crate::engine::external::adapter::{Chunk, Chunks, Generation};
use crate::engine::external::errors::successful;
use crate::engine::external::http::{HttpClient, json_events};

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
    let mut body = fields::of_request(&generation);
    body.extend(fields::of_sampling(generation.decode));
    body.insert("prompt".into(), generation.prompt.into());
    for switch in ["stream", "return_token_ids", "return_tokens_as_token_ids"] {
        body.insert(switch.into(), true.into());
    }
    let mut echoed_tokens = 0;
    if generation.decode.scores_prompt {
        body.insert("echo".into(), true.into());
        echoed_tokens = generation.prompt.len();
    }
    let request = http.post("/v1/completions").json(&body);
    let response = successful(request.send().await?).await?;
    let chunks = json_events(response).map(move |event| {
        let mut chunk = read_event(&event?)?;
        if echoed_tokens > 0 && !chunk.output.is_empty() {
            separate_prompt(&mut chunk.output, std::mem::take(&mut echoed_tokens))?;
        }
        Ok(chunk)
    });
    Ok(chunks.boxed())
}

/// The log-probabilities of vLLM's first output begin with the prompt's, and its tokens do not.
fn separate_prompt(output: &mut Output, prompt_tokens: usize) -> Result<()> {
    ensure!(
        output.logprobs.len() == prompt_tokens + output.tokens.len(),
        "vLLM did not echo the prompt with its log-probabilities"
    );
    output.prompt_logprobs = output.logprobs.drain(..prompt_tokens).skip(1).collect();
    Ok(())
}

fn read_event(json: &[u8]) -> Result<Chunk> {
    stream_event::read(json, read_choice)
}

fn read_choice(choice: Choice) -> Result<Output> {
    let finish = fields::read_finish(choice.finish_reason.as_deref())?;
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

fn read_logprobs(chosen: Option<f32>, top: &Map<String, Value>) -> Logprobs {
    let alternatives = top.iter().filter_map(|(name, value)| {
        Some(Alternative {
            token: fields::token_id_in(name)?,
            logprob: value.as_f64()? as f32,
        })
    });
    fields::logprobs(chosen.unwrap_or(f32::NEG_INFINITY), alternatives.collect())
}
