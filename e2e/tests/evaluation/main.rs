//! Evaluators and load generators, unchanged, against the real model. `python` and `guidellm` on
//! PATH must have `requirements.txt`, PyTorch and transformers.

use std::path::Path;

use baton_e2e::{Up, pool, router, run, smollm2_folder};
use serde_json::{Value, json};
use tokio::process::Command;

const SCRIPT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/evaluation/likelihoods.py"
);

fn offline(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).env("HF_HOME", folder);
    command.envs([("NO_PROXY", "127.0.0.1"), ("HF_HUB_OFFLINE", "1")]);
    command
}

#[tokio::test]
async fn lm_evals_likelihoods_are_those_of_transformers() {
    let model = smollm2_folder().await;
    let stack = Up::start(&[router(json!({})), pool("w", &model, json!({}))]).await;
    let folder = tempfile::tempdir().unwrap();
    let mut python = offline("python", folder.path());
    let printed = run(python.args([SCRIPT, &stack.url]).arg(model)).await;
    println!("{}", printed.unwrap());
}

#[tokio::test]
async fn guidellm_finishes_a_run() {
    let model = smollm2_folder().await;
    let stack = Up::start(&[router(json!({})), pool("w", &model, json!({}))]).await;
    let folder = tempfile::tempdir().unwrap();
    let mut guidellm = offline("guidellm", folder.path());
    guidellm.args(["run", "--disable-progress"]);
    for (flag, value) in [
        (
            "--backend",
            &*format!("kind=openai_http,target={}", stack.url),
        ),
        (
            "--tokenizer",
            &format!("kind=hf_auto,model={}", model.display()),
        ),
        ("--profile", "kind=concurrent,streams=2"),
        ("--constraint", "kind=max_requests,count=8"),
        (
            "--data",
            "kind=synthetic_text,prompt_tokens=40,output_tokens=8",
        ),
        ("--output", "kind=json,path=report.json"),
    ] {
        guidellm.args([flag, value]);
    }
    run(&mut guidellm).await.unwrap();

    let report = std::fs::read(folder.path().join("report.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    let metrics = &report["benchmarks"][0]["metrics"];
    assert_eq!(metrics["request_totals"]["successful"], 8);
    assert_eq!(metrics["output_token_count"]["successful"]["mean"], 8.0);
}
