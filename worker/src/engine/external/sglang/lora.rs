//! SGLang's flags and routes for LoRAs.

use std::path::Path;

use anyhow::{Result, ensure};
use baton_crds::WorkerPoolSpec;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::engine::external::http::HttpClient;
use crate::engine::external::lora_host::{LOAD_TIMEOUT, MAX_RANK};
use crate::engine_args::{Reserved, find_flag};

pub const RESERVED: &[Reserved] = &[Reserved {
    flags: &["--max-host-loras", "--max-loaded-loras"],
    advice: "the worker decides which of model.adapters stay loaded",
}];

/// They change what PEFT computes, and SGLang does not read them.
const IGNORED_SETTINGS: [&str; 4] = [
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
];

pub fn enable(spec: &WorkerPoolSpec, command: &mut Command) {
    command.arg("--enable-lora");
    for (flag, default) in [
        ("--max-lora-rank", MAX_RANK.to_string()),
        ("--lora-target-modules", "all".into()),
    ] {
        if find_flag(spec, &[flag]).is_none() {
            command.args([flag, &default]);
        }
    }
}

pub fn check(config: &Value) -> Result<()> {
    for name in IGNORED_SETTINGS {
        let is_unset = [json!(null), json!(false), json!([]), json!({})].contains(&config[name]);
        ensure!(is_unset, "it has {name}, which SGLang would ignore");
    }
    Ok(())
}

/// Returns SGLang's name for it. The blocks of one load are of no use to the next, so each has its
/// own name in events.
pub async fn load(http: &HttpClient, digest: &str, folder: &Path) -> Result<String> {
    let name = format!("{digest}-{:08x}", fastrand::u32(..));
    call(
        http,
        "/load_lora_adapter",
        json!({"lora_name": name, "lora_path": folder}),
    )
    .await?;
    Ok(name)
}

pub async fn unload(http: &HttpClient, name: &str) -> Result<()> {
    call(http, "/unload_lora_adapter", json!({"lora_name": name})).await
}

async fn call(http: &HttpClient, route: &str, body: Value) -> Result<()> {
    let response = http
        .post(route)
        .json(&body)
        .timeout(LOAD_TIMEOUT)
        .send()
        .await?;
    let status = response.status();
    let answer: Value = response.json().await.unwrap_or_default();
    let cause = answer["error_message"]
        .as_str()
        .unwrap_or("it gave no reason");
    ensure!(status.is_success(), "SGLang answered {status}: {cause}");
    Ok(())
}
