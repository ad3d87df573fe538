//! all-MiniLM-L6-v2 on real vLLM and SGLang, against the vectors that `record.py` gave.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_e2e::{Api, Reply, Signal, Up, hub_folder, merged, pool, router, run, signal};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

#[derive(Deserialize)]
struct Case {
    text: String,
    token_ids: Vec<u32>,
    mean: Vec<f32>,
    cls: Vec<f32>,
}

fn cases() -> Vec<Case> {
    serde_json::from_str(include_str!("../../reference/minilm.json")).unwrap()
}

fn manifests(folder: &Path, engine: Value, replicas: u32) -> [Value; 2] {
    let spec = json!({"engine": engine, "replicas": replicas});
    [router(json!({})), pool("w", folder, spec)]
}

async fn embed(api: &Api, request: Value) -> Reply {
    let body = merged(json!({"model": "m"}), request);
    api.post("/v1/embeddings", body.to_string()).await
}

fn vectors(reply: &Reply) -> Vec<Vec<f32>> {
    assert_eq!(reply.status, 200, "{}", reply.raw);
    let entries = reply.parts[0]["data"].as_array().unwrap().iter();
    let each = entries.enumerate().map(|(index, entry)| {
        assert_eq!(entry["index"], index);
        let Some(text) = entry["embedding"].as_str() else {
            return Vec::deserialize(&entry["embedding"]).unwrap();
        };
        let bytes = BASE64_STANDARD.decode(text).unwrap();
        let (numbers, _) = bytes.as_chunks();
        numbers.iter().map(|n| f32::from_le_bytes(*n)).collect()
    });
    each.collect()
}

#[track_caller]
fn assert_close(reply: &Reply, expected: &[&[f32]]) {
    let actual = vectors(reply);
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!(actual.len(), expected.len());
        let differences = actual.iter().zip(*expected).map(|(a, b)| (a - b).abs());
        let largest = differences.fold(0.0, f32::max);
        assert!(largest < 1e-3, "{largest}");
    }
}

async fn takes_every_form(api: &Api, expected: &[&[f32]]) {
    let cases = cases();
    let texts = Value::from_iter(cases.iter().map(|case| case.text.as_str()));
    let ids = Value::from_iter(cases.iter().map(|case| &case.token_ids[..]));
    let tokens: usize = cases.iter().map(|case| case.token_ids.len()).sum();
    for request in [
        json!({"input": texts}),
        json!({"input": ids}),
        json!({"input": texts, "encoding_format": "base64"}),
    ] {
        let reply = embed(api, request).await;
        assert_close(&reply, expected);
        assert_eq!(reply.usage()["prompt_tokens"], tokens);
    }
    for single in [&texts[0], &ids[0]] {
        assert_close(&embed(api, json!({"input": single})).await, &expected[..1]);
    }

    let first = &expected[0][..64];
    let length = first.iter().map(|x| x * x).sum::<f32>().sqrt();
    let shortened = Vec::from_iter(first.iter().map(|x| x / length));
    let reply = embed(api, json!({"input": texts[0], "dimensions": 64})).await;
    assert_close(&reply, &[&shortened]);

    let context = api.workers().await[0]["max_tokens"].as_u64().unwrap() as usize;
    assert_eq!(
        vectors(&embed(api, json!({"input": vec![7; context]})).await).len(),
        1
    );
    for (request, cause) in [
        (json!({"input": vec![7; context + 1]}), "maximum context"),
        (json!({"input": "a", "dimensions": 385}), "at most 384"),
        (json!({"input": [40_000]}), "vocabulary"),
    ] {
        let reply = embed(api, request).await;
        assert_eq!(reply.status, 400, "{}", reply.raw);
        assert!(reply.error().contains(cause), "{}", reply.raw);
    }
    let refused = api.try_ask(json!({"prompt": "a"})).await;
    assert!(
        refused.error().contains("/v1/embeddings"),
        "{}",
        refused.raw
    );
}

#[tokio::test]
async fn on_vllm_with_a_worker_killed() {
    let engine = json!({"kind": "VLLM", "args": ["--dtype=float32", "--max-model-len=256"]});
    let stack = Up::start(&manifests(&hub_folder(MODEL).await, engine, 2)).await;
    let cases = cases();
    let expected = Vec::from_iter(cases.iter().map(|case| &case.mean[..]));
    takes_every_form(&stack, &expected).await;

    let texts = cases.iter().map(|case| case.text.as_str());
    let many = json!({"input": Value::from_iter(texts.cycle().take(300))});
    let kill = async {
        let is_busy = |worker: &Value| worker["running"].as_u64() > Some(1);
        let worker = stack.worker_when("w-0", is_busy).await;
        signal(worker["pid"].as_u64().unwrap(), Signal::KILL);
    };
    let (reply, ()) = tokio::join!(embed(&stack, many), kill);
    assert_close(&reply, &expected.repeat(100));
    assert!(stack.metric("baton_takeovers").await > 0.0);
}

#[tokio::test]
async fn on_sglang_only_if_it_pools_as_the_model_says() {
    let original = hub_folder(MODEL).await;
    let engine = json!({"kind": "SGLang", "args": ["--dtype=float32", "--context-length=256"]});
    let log = Up::refusal(&manifests(&original, engine.clone(), 1)).await;
    assert!(
        log.contains("pooling is mean, but SGLang's is cls"),
        "{log}"
    );

    let folder = tempfile::tempdir().unwrap();
    let mut copy = Command::new("cp");
    run(copy.arg("-rLT").arg(original).arg(folder.path()))
        .await
        .unwrap();
    let by_first_token = json!({"pooling_mode_cls_token": true}).to_string();
    std::fs::write(folder.path().join("1_Pooling/config.json"), by_first_token).unwrap();
    let stack = Up::start(&manifests(folder.path(), engine, 1)).await;
    let cases = cases();
    let expected = Vec::from_iter(cases.iter().map(|case| &case.cls[..]));
    takes_every_form(&stack, &expected).await;
}
