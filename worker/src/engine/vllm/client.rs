//! vLLM's HTTP API, on loopback.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_protocol::wire::{Finish, Logprobs, Output};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::arguments::SERVED_NAME;
use crate::request::Decode;

const CALL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
}

/// vLLM found fault with the request itself.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

#[derive(Deserialize)]
struct Chunk {
    #[serde(default)]
    choices: Vec<Choice>,
    error: Option<Value>,
    kv_transfer_params: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<String>,
    logprobs: Option<ChoiceLogprobs>,
}

#[derive(Deserialize)]
struct ChoiceLogprobs {
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
}

/// Dropping it closes the connection, which is how vLLM is told to stop.
pub struct Completion {
    response: reqwest::Response,
    unread: Vec<u8>,
    /// What the last chunk said of the hand-over, under NIXL.
    pub kv_transfer_params: Option<Value>,
}

/// Every field is built here from token ids and numbers, so nothing of a client's reaches vLLM as it was sent.
pub fn completion_body(
    prompt: &[u32],
    decode: &Decode,
    salt: Option<&str>,
    kv_transfer_params: Value,
) -> Value {
    let sampling = &decode.sampling;
    let mut body = json!({
        "model": SERVED_NAME, "prompt": prompt, "max_tokens": decode.max_tokens, "stream": true, "return_token_ids": true,
        "ignore_eos": true, "stop_token_ids": decode.end_tokens, "cache_salt": salt, "kv_transfer_params": kv_transfer_params,
        // vLLM refuses a top_p of 0, which means the likeliest token alone.
        "temperature": sampling.temperature, "top_p": sampling.top_p.max(1e-9), "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        // It takes a signed seed, and reads -1 as none.
        "seed": sampling.seed & i64::MAX.cast_unsigned(),
        "presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logprobs": decode.logprobs, "return_tokens_as_token_ids": true,
    });
    if !sampling.logit_bias.is_empty() {
        let biases = sampling.logit_bias.iter();
        body["logit_bias"] = biases
            .map(|entry| (entry.token.to_string(), entry.bias))
            .collect();
    }
    if let Some(schema) = &decode.json_schema {
        body["structured_outputs"] = json!({"json": schema});
    }
    body
}

impl Client {
    pub fn new(port: u16) -> Result<Self> {
        // vLLM closes a connection that has been idle for five seconds.
        let http = crate::download::http_client()
            .no_proxy()
            .pool_idle_timeout(Duration::from_secs(2))
            .build()?;
        Ok(Self {
            http,
            url: format!("http://127.0.0.1:{port}"),
        })
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        let response = self
            .http
            .get(format!("{}{path}", self.url))
            .timeout(CALL_LIMIT)
            .send()
            .await?;
        Ok(response.error_for_status()?.text().await?)
    }

    /// The most tokens that a request may have. It fails until vLLM is ready.
    pub async fn context_length(&self) -> Result<usize> {
        self.get("/health").await?;
        let models: Value = serde_json::from_str(&self.get("/v1/models").await?)?;
        Ok(models["data"][0]["max_model_len"]
            .as_u64()
            .context("vLLM named no max_model_len")? as usize)
    }

    pub async fn reset_prefix_cache(&self, preempt: bool) -> Result<()> {
        let url = format!(
            "{}/reset_prefix_cache?reset_running_requests={preempt}",
            self.url
        );
        let response = self.http.post(url).timeout(CALL_LIMIT).send().await?;
        read_reset(response.status(), &response.text().await?)
    }

    pub async fn complete(&self, body: &Value) -> Result<Completion> {
        let response = self
            .http
            .post(format!("{}/v1/completions", self.url))
            .json(body)
            .send()
            .await?;
        if !response.status().is_success() {
            let status = response.status();
            let body: Value = response.json().await.unwrap_or_default();
            return Err(failure(status.as_u16(), &body["error"]));
        }
        Ok(Completion {
            response,
            unread: Vec::new(),
            kv_transfer_params: None,
        })
    }
}

fn read_reset(status: reqwest::StatusCode, body: &str) -> Result<()> {
    // Versions through 0.25 answer with nothing.
    let succeeded = body.is_empty()
        || serde_json::from_str::<Value>(body).is_ok_and(|body| body["success"] == true);
    if !(status.is_success() && succeeded) {
        bail!(
            "vLLM did not reset its cache, and answered {status} {}",
            body.chars().take(300).collect::<String>()
        );
    }
    Ok(())
}

fn failure(status: u16, error: &Value) -> anyhow::Error {
    let message = error["message"].as_str().unwrap_or("it gave no reason");
    match status {
        400 | 422 => Invalid(message.to_owned()).into(),
        _ => anyhow::anyhow!("vLLM answered {status}: {message}"),
    }
}

impl Completion {
    /// The next tokens, or the finish. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Result<Output> {
        loop {
            while let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                let Some(data) = line
                    .strip_prefix(b"data: ")
                    .filter(|data| data.starts_with(b"{"))
                else {
                    continue;
                };
                let mut chunk: Chunk =
                    serde_json::from_slice(data).context("cannot read vLLM's answer")?;
                self.kv_transfer_params = chunk
                    .kv_transfer_params
                    .take()
                    .or(self.kv_transfer_params.take());
                let output = chunk.into_output()?;
                if !output.tokens.is_empty() || output.finish() != Finish::None {
                    return Ok(output);
                }
            }
            self.unread.extend(
                self.response
                    .chunk()
                    .await?
                    .context("vLLM's answer ended early")?,
            );
        }
    }

    /// Reads to the end, so that the connection can be used again.
    pub async fn close(&mut self) {
        while self.next().await.is_ok() {}
    }
}

impl Chunk {
    fn into_output(self) -> Result<Output> {
        if let Some(error) = self.error {
            return Err(failure(
                error["code"].as_u64().unwrap_or(500) as u16,
                &error,
            ));
        }
        let Some(Choice {
            token_ids,
            finish_reason,
            logprobs,
        }) = self.choices.into_iter().next()
        else {
            return Ok(Output::default());
        };
        let finish = match finish_reason.as_deref() {
            None => Finish::None,
            Some("stop") => Finish::EndToken,
            Some("length") => Finish::Length,
            Some(other) => bail!("vLLM ended the request with {other:?}"),
        };
        let logprobs = logprobs
            .into_iter()
            .flat_map(|all| all.token_logprobs.into_iter().zip(all.top_logprobs));
        let logprobs = logprobs
            .map(|(chosen, top)| read_logprobs(chosen, top.unwrap_or_default()))
            .collect();
        Ok(Output {
            tokens: token_ids.unwrap_or_default(),
            finish: finish.into(),
            logprobs,
            ..Output::default()
        })
    }
}

fn read_logprobs(chosen: Option<f32>, top: Map<String, Value>) -> Logprobs {
    let entry = |(name, value): (&String, &Value)| {
        Some((
            name.strip_prefix("token_id:")?.parse().ok()?,
            value.as_f64()? as f32,
        ))
    };
    let mut top: Vec<(u32, f32)> = top.iter().filter_map(entry).collect();
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (top_tokens, top_values) = top.into_iter().unzip();
    Logprobs {
        chosen: chosen.unwrap_or(f32::NEG_INFINITY),
        top_tokens,
        top_values,
    }
}

#[cfg(test)]
mod tests {
    use reqwest::StatusCode;

    use super::*;

    #[test]
    fn a_reset_that_says_it_failed_is_a_failure_whatever_its_status() {
        assert!(
            read_reset(StatusCode::OK, r#"{"success":true}"#).is_ok()
                && read_reset(StatusCode::OK, "").is_ok()
        );
        assert!(
            read_reset(StatusCode::OK, r#"{"success":false}"#)
                .unwrap_err()
                .to_string()
                .contains("false")
        );
        assert!(read_reset(StatusCode::INTERNAL_SERVER_ERROR, "").is_err());
    }
}
