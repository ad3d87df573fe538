//! vLLM's `/v1/embeddings`, with token ids in.

use anyhow::Result;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::arguments::SERVED_NAME;
use crate::engine::external::adapter::EmbeddingInput;
use crate::engine::external::errors::successful;
use crate::engine::external::http::{CALL_TIMEOUT, HttpClient};

const ROUTE: &str = "/v1/embeddings";

#[derive(Deserialize)]
struct Answer {
    data: [Entry; 1],
}

#[derive(Deserialize)]
struct Entry {
    embedding: Vec<f32>,
}

/// vLLM has only the routes that its model can serve.
pub async fn is_all_it_does(http: &HttpClient) -> Result<bool> {
    let has = async |route| -> Result<bool> {
        let request = http.post(route).json(&json!({})).timeout(CALL_TIMEOUT);
        Ok(request.send().await?.status() != StatusCode::NOT_FOUND)
    };
    Ok(has(ROUTE).await? && !has("/v1/completions").await?)
}

pub async fn send(http: &HttpClient, input: EmbeddingInput<'_>) -> Result<Vec<f32>> {
    let body = json!({
        "model": input.lora.map_or(SERVED_NAME, |lora| &lora.name),
        "input": input.prompt,
        "cache_salt": input.salt,
        "priority": input.priority.unwrap_or(0),
    });
    let response = successful(http.post(ROUTE).json(&body).send().await?).await?;
    let Answer { data: [entry] } = response.json().await?;
    Ok(entry.embedding)
}
