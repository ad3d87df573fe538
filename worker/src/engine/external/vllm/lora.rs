//! vLLM's flags and routes for LoRAs.

use std::path::Path;

use anyhow::Result;
use baton_crds::WorkerPoolSpec;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::engine::external::errors::successful;
use crate::engine::external::http::HttpClient;
use crate::engine::external::lora_host::{LOAD_TIMEOUT, MAX_IN_A_STEP, MAX_LOADED, MAX_RANK};
use crate::engine_args::{Reserved, count_of, find_flag};
use crate::lora::LoadedLora;

pub const RESERVED: &[Reserved] = &[Reserved {
    flags: &["--api-server-count", "-asc"],
    advice: "vLLM loads model.adapters only with one API server",
}];

const RANK_FLAG: &str = "--max-lora-rank";
const IN_A_STEP_FLAG: &str = "--max-loras";
const LOADED_FLAG: &str = "--max-cpu-loras";

pub fn capacity(spec: &WorkerPoolSpec) -> usize {
    let given = |flag| count_of(spec, &[flag]).ok().flatten();
    given(LOADED_FLAG).unwrap_or(MAX_LOADED.max(given(IN_A_STEP_FLAG).unwrap_or(0)))
}

pub fn enable(spec: &WorkerPoolSpec, command: &mut Command, is_follower: bool) {
    command.arg("--enable-lora");
    command.env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1");
    let capacity = capacity(spec);
    for (flag, default) in [
        (RANK_FLAG, MAX_RANK),
        (IN_A_STEP_FLAG, MAX_IN_A_STEP.min(capacity)),
        (LOADED_FLAG, capacity),
    ] {
        if find_flag(spec, &[flag]).is_none() {
            command.args([flag, &default.to_string()]);
        }
    }
    if !is_follower {
        command.args(["--api-server-count", "1"]);
    }
}

/// vLLM names blocks after the LoRA's name and folder. Both have the digest.
pub async fn load(http: &HttpClient, digest: &str, folder: &Path) -> Result<LoadedLora> {
    // An earlier load may have ended after the worker gave it up.
    let body = json!({"lora_name": digest, "lora_path": folder, "load_inplace": true});
    call(http, "/v1/load_lora_adapter", body).await?;
    Ok(LoadedLora {
        name: digest.to_owned(),
        engine_id: None,
    })
}

pub async fn unload(http: &HttpClient, lora: &LoadedLora) -> Result<()> {
    call(
        http,
        "/v1/unload_lora_adapter",
        json!({"lora_name": lora.name}),
    )
    .await
}

async fn call(http: &HttpClient, route: &str, body: Value) -> Result<()> {
    let request = http.post(route).json(&body).timeout(LOAD_TIMEOUT);
    successful(request.send().await?).await.map(drop)
}
