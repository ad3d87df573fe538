//! Other people's clients, unchanged, against the real model. `python` and `aiperf` on PATH must have `clients/requirements.txt`.

use baton_e2e::{Up, pool, router, run, smollm2_folder};
use serde_json::{Value, json};
use tokio::process::Command;

#[tokio::test]
async fn the_official_openai_client_works() {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"a": "key-a"}});
    let with_keys = router(json!({"apiKeysSecretRef": {"name": "keys"}}));
    let stack = Up::start(&[
        with_keys,
        secret,
        pool("w", smollm2_folder().await, json!({})),
    ])
    .await;
    let mut python = Command::new("python");
    python
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/clients/openai_client.py"
        ))
        .env("NO_PROXY", "127.0.0.1");
    run(python
        .env("OPENAI_BASE_URL", format!("{}/v1", stack.url))
        .env("OPENAI_API_KEY", "key-a"))
    .await
    .unwrap();
}

#[tokio::test]
async fn aiperf_completes_every_request() {
    let (model, results) = (smollm2_folder().await, tempfile::tempdir().unwrap());
    let stack = Up::start(&[router(json!({})), pool("w", &model, json!({}))]).await;
    let flags = "profile --model m --endpoint-type chat --streaming --concurrency 4 --request-count 12 --isl 60 --osl 16 \
                 --extra-inputs ignore_eos:true --use-server-token-count --ui-type none --no-gpu-telemetry --no-server-metrics";
    let mut aiperf = Command::new("aiperf");
    aiperf
        .args(flags.split_whitespace())
        .args(["--url", &stack.url, "--tokenizer"])
        .arg(&model);
    aiperf
        .arg("--artifact-dir")
        .arg(results.path())
        .current_dir(results.path())
        .env("NO_PROXY", "127.0.0.1");
    run(&mut aiperf).await.unwrap();
    let report = std::fs::read(results.path().join("profile_export_aiperf.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_eq!(
        [
            &report["request_count"]["avg"],
            &report["output_sequence_length"]["avg"]
        ],
        [12.0, 16.0],
        "{report}"
    );
}
