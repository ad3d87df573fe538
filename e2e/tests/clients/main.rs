//! Other people's clients and proxies, unchanged. `python` and `aiperf` on PATH must have
//! `clients/requirements.txt`, and `nginx` must be there too.

mod agents;
mod nginx;

use baton_e2e::{Up, pool, router, run, smollm2_folder};
use serde_json::{Value, json};
use tokio::process::Command;

const OPENAI_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/openai_client.py");
/// 12 requests, with 60 tokens in and 16 out.
const AIPERF_FLAGS: &str = "profile --model m --endpoint-type chat --streaming --concurrency 4 \
                            --request-count 12 --isl 60 --osl 16 --extra-inputs ignore_eos:true \
                            --use-server-token-count --ui-type none --no-gpu-telemetry \
                            --no-server-metrics";

fn secret() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"a": "key-a"},
    })
}

#[tokio::test]
async fn the_official_openai_client_works() {
    let stack = Up::start(&[
        router(json!({"apiKeysSecretRef": {"name": "keys"}})),
        secret(),
        pool("w", smollm2_folder().await, json!({})),
    ])
    .await;

    let mut python = Command::new("python");
    python
        .arg(OPENAI_SCRIPT)
        .env("NO_PROXY", "127.0.0.1")
        .env("OPENAI_BASE_URL", format!("{}/v1", stack.url))
        .env("OPENAI_API_KEY", "key-a");
    run(&mut python).await.unwrap();
}

#[tokio::test]
async fn aiperf_completes_every_request() {
    let model = smollm2_folder().await;
    let results = tempfile::tempdir().unwrap();
    let stack = Up::start(&[router(json!({})), pool("w", &model, json!({}))]).await;

    let mut aiperf = Command::new("aiperf");
    aiperf
        .args(AIPERF_FLAGS.split_whitespace())
        .args(["--url", &stack.url])
        .arg("--tokenizer")
        .arg(&model)
        .arg("--artifact-dir")
        .arg(results.path())
        .current_dir(results.path())
        .env("NO_PROXY", "127.0.0.1");
    run(&mut aiperf).await.unwrap();

    let report = std::fs::read(results.path().join("profile_export_aiperf.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_eq!(report["request_count"]["avg"], 12.0, "{report}");
    assert_eq!(report["output_sequence_length"]["avg"], 16.0, "{report}");
}
