//! SGLang's `/encode`. SGLang pools a model as its architecture usually is, and does not read the
//! model's own settings, so the two are compared here.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use baton_crds::WorkerPoolSpec;
use baton_model::python_json;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::engine::external::adapter::EmbeddingInput;
use crate::engine::external::errors::successful;
use crate::engine::external::http::HttpClient;
use crate::engine_args::find_flag;

/// Where sentence-transformers lists the steps from tokens to a vector.
const MODULES: &str = "modules.json";
const SWITCH: &str = "--is-embedding";
const REMEDY: &str = "so its vectors would be wrong; serve it on VLLM";
/// Older files have a switch for each way of pooling. Beside it is SGLang's name for that way.
const POOLING_SWITCHES: [(&str, &str); 3] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_lasttoken", "last"),
];

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

#[derive(Deserialize)]
struct Answer {
    embedding: Vec<f32>,
}

/// Does nothing unless the model's files or the pool's `args` say that it embeds.
pub fn enable(spec: &WorkerPoolSpec, folder: &Path, command: &mut Command) {
    if !folder.join(MODULES).exists() && find_flag(spec, &[SWITCH]).is_none() {
        return;
    }
    command.arg(SWITCH);
    // `/encode` takes no salt, so tenants would share cached blocks.
    command.arg("--disable-radix-cache");
    // In an encoder each token also depends on those after it.
    command.args(["--chunked-prefill-size", "-1"]);
    // llguidance refuses a tokenizer that has no end token.
    command.args(["--grammar-backend", "none"]);
}

/// Fails if it embeds, but otherwise than the model's files say.
pub async fn is_all_it_does(http: &HttpClient, folder: &Path) -> Result<bool> {
    let info: Value = serde_json::from_str(&http.get("/model_info").await?)?;
    let embeds = info["is_generation"] == false;
    if embeds && folder.join(MODULES).exists() {
        check_modules(folder, &info["embedding"])?;
    }
    Ok(embeds)
}

fn check_modules(folder: &Path, plan: &Value) -> Result<()> {
    // What it does for a model that it has no plan for.
    let used = plan["pooling"]
        .as_str()
        .filter(|way| *way != "model_defined")
        .unwrap_or("last");
    let reads_dense_layers = plan["family"]
        .as_str()
        .is_some_and(|name| name.contains("gemma"));
    for module in read::<Vec<Module>>(&folder.join(MODULES))? {
        if module.r#type.ends_with(".Pooling") {
            let wanted = pooling_of(&read(&folder.join(module.path).join("config.json"))?);
            ensure!(
                wanted == used,
                "the model's pooling is {wanted}, but SGLang's is {used}, {REMEDY}"
            );
        }
        ensure!(
            reads_dense_layers || !module.r#type.ends_with(".Dense"),
            "the model ends in a dense layer that SGLang leaves out, {REMEDY}"
        );
    }
    Ok(())
}

fn pooling_of(config: &Value) -> String {
    if let Some(mode) = config["pooling_mode"].as_str() {
        return mode.replace("lasttoken", "last");
    }
    let chosen = POOLING_SWITCHES
        .iter()
        .find(|(switch, _)| config[switch] == true);
    chosen
        .map_or("of another kind", |(_, name)| name)
        .to_owned()
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let cannot_read = || format!("cannot read {}", path.display());
    serde_json::from_str(&python_json::read(path).with_context(cannot_read)?)
        .with_context(cannot_read)
}

pub async fn send(http: &HttpClient, input: EmbeddingInput<'_>) -> Result<Vec<f32>> {
    let body = json!({
        "input_ids": input.prompt,
        "lora_path": input.lora.map(|lora| &lora.name),
        "priority": input.priority,
    });
    let response = successful(http.post("/encode").json(&body).send().await?).await?;
    Ok(response.json::<Answer>().await?.embedding)
}
