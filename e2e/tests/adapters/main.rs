//! LoRA adapters on real vLLM and SGLang, beside PEFT. `e2e/run adapters` runs this in a network
//! namespace, and names a Python that has PEFT in `BATON_E2E_PEFT_PYTHON`.

use std::path::Path;

use baton_e2e::conformance::{Subject, at_rest};
use baton_e2e::{Api, Reply, TinyLora, TinyModel, merged, run};
use serde_json::{Value, json};
use tokio::process::Command;

const WORKER: &str = "w-0";
const STORED_TOKENS: u64 = 192;

fn request(model: &str) -> Value {
    merged(TinyModel::request(1, 196, 12), json!({"model": model}))
}

/// For each of `adapters` in `folder`. The name `m` is the model alone.
async fn peft_ids(model: &Path, folder: &Path, adapters: &[&str]) -> Vec<Vec<u32>> {
    let mut python = Command::new(std::env::var("BATON_E2E_PEFT_PYTHON").unwrap());
    python.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/adapters/peft_ids.py"
    ));
    python.arg(model).arg(request("").to_string());
    for name in adapters {
        python.arg(if *name == "m" {
            "".into()
        } else {
            folder.join(name)
        });
    }
    serde_json::from_str(&run(&mut python).await.unwrap()).unwrap()
}

fn adapter<'a>(worker: &'a Value, name: &str) -> &'a Value {
    let mut adapters = worker["adapters"].as_array().unwrap().iter();
    adapters.find(|adapter| adapter["name"] == name).unwrap()
}

async fn ask(api: &Api, model: &str, expected: &[u32], cached_tokens: u64) -> Reply {
    let reply = api.ask(request(model)).await;
    assert_eq!(reply.token_ids(), expected, "{model}");
    assert_eq!(reply.cached_tokens(), cached_tokens, "{model}");
    at_rest(api, WORKER).await;
    reply
}

/// `changes` are made to every pool. With `splits`, a prefill worker computes the prompts.
async fn check(subject: fn(&TinyModel) -> Subject, changes: Value, splits: bool) {
    let model = TinyModel::for_transformers(json!({}));
    let subject = subject(&model);
    let folder = tempfile::tempdir().unwrap();
    let too_large = TinyLora {
        rank: 128,
        ..TinyLora::new(9)
    };
    let adapters = [
        TinyLora::new(1).save(&folder, "a"),
        too_large.save(&folder, "too-large"),
        TinyLora::new(2).save(&folder, "b"),
    ];
    TinyLora::new(3).save(&folder, "next");
    let names = ["m", "a", "b"];
    let mut expected = peft_ids(model.as_ref(), folder.path(), &["m", "a", "b", "next"]).await;
    let after_change = expected.pop().unwrap();
    assert!(
        expected[0] != expected[1] && expected[1] != expected[2] && expected[1] != after_change
    );

    // In 16 bits, rounding would decide a random model's choices.
    let common =
        json!({"model": {"adapters": adapters}, "engine": {"args": ["--dtype", "float32"]}});
    let common = merged(common, changes);
    let with_a_tier = json!({"kvCache": {"host": "16Mi"}});
    let mut pools = vec![subject.pool("w", merged(common.clone(), with_a_tier))];
    if splits {
        pools.push(subject.pool("prefill", merged(common, json!({"role": "Prefill"}))));
    }
    let stack = subject
        .start(json!({"disaggregation": "Always"}), &pools)
        .await;
    let before = at_rest(&stack, WORKER).await;
    let problem = adapter(&before, "too-large")["problem"].as_str().unwrap();
    assert!(problem.contains("rank"), "{problem}");
    assert_eq!(stack.try_ask(request("too-large")).await.status, 503);

    for cached_tokens in [0, STORED_TOKENS] {
        for (name, expected) in names.iter().zip(&expected) {
            ask(&stack, name, expected, cached_tokens).await;
        }
    }
    let has_each_prompt_thrice = |worker: &Value| {
        worker["cached_blocks"]["device"] == 3 * 12
            && worker["cached_blocks"]["host"] == 3 * 12
            && worker["totals"]["received_blocks"] == if splits { 3 * 12 } else { 0 }
    };
    stack.worker_when(WORKER, has_each_prompt_thrice).await;
    assert_eq!(stack.clear("?pool=w&tier=device").await.status, 200);
    for (name, expected) in names.iter().zip(&expected) {
        let reply = ask(&stack, name, expected, STORED_TOKENS).await;
        assert_eq!(
            stack.explain(&reply).await["tokens"]["reused_host"],
            STORED_TOKENS
        );
    }

    TinyLora::new(3).save(&folder, "a");
    let has_new_weights = |worker: &Value| {
        let now = adapter(worker, "a");
        now["problem"] == "" && now["digest"] != adapter(&before, "a")["digest"]
    };
    let after = stack.worker_when(WORKER, has_new_weights).await;
    assert_eq!(after["pid"], before["pid"]);
    ask(&stack, "a", &after_change, 0).await;
    ask(&stack, "b", &expected[2], STORED_TOKENS).await;

    // The first weights have been unloaded meanwhile, and the host tier still has their blocks.
    TinyLora::new(1).save(&folder, "a");
    let is_back =
        |worker: &Value| adapter(worker, "a")["digest"] == adapter(&before, "a")["digest"];
    stack.worker_when(WORKER, is_back).await;
    ask(&stack, "a", &expected[1], STORED_TOKENS).await;
}

fn vllm(model: &TinyModel) -> Subject {
    Subject::vllm(model, TinyModel::BLOCK_BYTES)
}

fn sglang(model: &TinyModel) -> Subject {
    Subject::sglang(model, TinyModel::BLOCK_BYTES)
}

#[tokio::test]
async fn on_vllm_with_a_hand_over() {
    check(vllm, json!({}), true).await;
}

#[tokio::test]
async fn on_vllm_on_two_nodes() {
    check(vllm, json!({"nodes": 2}), false).await;
}

#[tokio::test]
async fn on_sglang_with_a_hand_over() {
    check(sglang, json!({}), true).await;
}
