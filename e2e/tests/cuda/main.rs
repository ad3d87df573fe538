//! The GPU path without a GPU: NVRTC is real, and `cuda/emulator.cpp` stands in for the driver and
//! cuBLAS, running the kernels' own source. `e2e/run cuda` puts both on the library path.

mod engine_cache;

use std::path::{Path, PathBuf};

use baton_cuda::{Target, compile};
use baton_e2e::conformance::scores_a_text_as_it_generated_it;
use baton_e2e::{Reply, TinyModel, Up, baton, merged, pool, router, run};
use futures::future::join_all;
use serde_json::{Value, json};

#[test]
fn every_kernel_compiles_for_ampere_and_hopper() {
    let source = baton_model::kernel_source(&[2, 4, 8]);
    for capability in [80, 90] {
        let cubin = compile(&source, Target::Cubin(capability)).unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
    }
    assert!(
        compile("__global__ void f() { nonsense; }", Target::Cubin(90))
            .unwrap_err()
            .to_string()
            .contains("nonsense")
    );
}

#[tokio::test]
async fn baton_check_passes() {
    let printed = run(baton().args(["check", "--device", "cuda", "--quick"]))
        .await
        .unwrap();
    assert!(
        printed.contains("the CPU's logits") && printed.contains("by TCP and by CUDA IPC"),
        "{printed}"
    );
}

/// The folder on the library path that has it.
fn home_of(library: &str) -> PathBuf {
    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap();
    let mut homes = std::env::split_paths(&libraries);
    homes.find(|home| home.join(library).exists()).unwrap()
}

/// Puts a library into `folder` under the `name`, with any of NVRTC's helpers that are beside it.
fn provide(folder: &Path, library: &str, name: &str) {
    let home = home_of(library);
    std::os::unix::fs::symlink(home.join(library), folder.join(name)).unwrap();
    for entry in std::fs::read_dir(&home).unwrap() {
        let file = entry.unwrap().file_name();
        if file.to_string_lossy().contains("builtins") {
            std::os::unix::fs::symlink(home.join(&file), folder.join(file)).unwrap();
        }
    }
}

#[tokio::test]
async fn a_missing_library_is_named_and_those_of_cuda_13_are_found() {
    let folder = tempfile::tempdir().unwrap();
    let check = async || {
        let mut command = baton();
        command.args(["check", "--device", "cuda", "--quick"]);
        run(command.env("LD_LIBRARY_PATH", folder.path())).await
    };
    for library in ["libcuda.so.1", "libnvrtc.so.12", "libcublas.so.12"] {
        let error = check().await.unwrap_err();
        assert!(error.contains(&format!("{library}) is missing")), "{error}");
        provide(folder.path(), library, &library.replace(".12", ".13"));
    }
    check().await.unwrap();
}

fn on_gpu(name: &str, model: &TinyModel, changes: Value) -> Value {
    pool(name, model, merged(json!({"gpus": 1}), changes))
}

fn ids(replies: &[Reply]) -> Vec<Vec<u32>> {
    replies.iter().map(Reply::token_ids).collect()
}

#[tokio::test]
async fn a_gpu_worker_answers_alike_from_every_tier_and_in_a_batch() {
    let model = TinyModel::heavy(1);
    let cache = json!({"kvCache": {"host": "1Mi", "disk": {"size": "1Mi"}}});
    let stack = Up::start(&[router(json!({})), on_gpu("w", &model, cache)]).await;
    let request = |family| TinyModel::request(family, 50, 4);
    let first = stack.ask(request(1)).await;
    for (cleared, outcome) in [("device", "reused_host"), ("device,host", "reused_disk")] {
        stack.at_rest(1).await;
        stack.clear(&format!("?tier={cleared}")).await;
        let again = stack.ask(request(1)).await;
        assert_eq!(again.token_ids(), first.token_ids());
        assert_eq!(stack.explain(&again).await["tokens"][outcome], 48);
    }
    let batch = join_all([1, 2, 3].map(|family| stack.ask(request(family)))).await;
    assert_eq!(batch[0].token_ids(), first.token_ids());
    let forced = stack
        .ask(merged(request(1), json!({"logit_bias": {"65": 100}})))
        .await;
    assert_eq!(forced.text(), "AAAA");

    let worker = stack.workers().await.remove(0);
    assert!(
        worker["capacity_blocks"].as_u64() > Some(20_000),
        "the arena takes the free memory"
    );
    assert_eq!(worker["devices"][0]["name"], "Emulated GPU");
    assert_eq!(worker["devices"][0]["pci_address"], "0000:f0:00.0");
    let status = run(baton().args(["status", "--url", &stack.admin_url]))
        .await
        .unwrap();
    assert!(status.contains("Emulated GPU"), "{status}");
}

#[tokio::test]
async fn a_gpu_worker_scores_a_prompt() {
    let model = TinyModel::new(1);
    let stack = Up::start(&[router(json!({})), on_gpu("w", &model, small("Both"))]).await;
    scores_a_text_as_it_generated_it(&stack, TinyModel::request(1, 124, 10), 0.05).await;
}

#[tokio::test]
async fn a_gpu_worker_applies_each_requests_own_options_in_a_batch() {
    let model = TinyModel::new(1);
    let stack = Up::start(&[router(json!({})), on_gpu("w", &model, small("Both"))]).await;
    let ask = |options| {
        let request = json!({"prompt": "a", "max_tokens": 8, "temperature": 0});
        stack.ask(merged(request, options))
    };
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"const": [1]}}});
    let (penalised, constrained, prolonged, scored) = tokio::join!(
        ask(json!({"logit_bias": {"65": 100, "66": 50}, "repetition_penalty": 4})),
        ask(json!({"response_format": schema, "logit_bias": {"65": 100, "32": -100}})),
        ask(json!({"logit_bias": {"256": 100, "65": 50}, "min_tokens": 3})),
        ask(json!({"logprobs": 5, "ignore_eos": true})),
    );
    assert_eq!(penalised.text(), "ABAAAAAA");
    assert_eq!(constrained.text(), "[1]");
    assert_eq!(prolonged.text(), "AAA");

    let logprobs = &scored.parts[0]["choices"][0]["logprobs"];
    for position in 0..8 {
        let top = logprobs["top_logprobs"][position].as_object().unwrap();
        let values = top.values().map(|logprob| logprob.as_f64().unwrap());
        let best = values.reduce(f64::max).unwrap();
        assert!(top.len() > 1 && best < 0.0, "{logprobs}");
        assert_eq!(logprobs["token_logprobs"][position], best);
    }
}

#[tokio::test]
async fn slow_copies_show_in_the_learned_rate() {
    const DELAY_SECONDS: f64 = 0.2;
    const PROMPT_TOKENS: usize = 32;
    let model = TinyModel::new(1);
    let manifests = split(&model);
    let stack = Up::start_with(&manifests, |command| {
        command.env("EMULATED_GPUS_ARE_APART", "1");
        command.env(
            "EMULATED_COPY_DELAY_MILLIS",
            (DELAY_SECONDS * 1e3).to_string(),
        );
    });
    let stack = stack.await;
    stack.ask(TinyModel::request(1, PROMPT_TOKENS, 1)).await;
    let decode = stack.at_rest(2).await.remove(0);
    let rate = decode["rates"]["transfer_token_seconds"].as_f64().unwrap();
    // One transfer moves the estimate a quarter of the way.
    assert!(rate * PROMPT_TOKENS as f64 >= DELAY_SECONDS / 4.0, "{rate}");
}

fn small(role: &str) -> Value {
    json!({"role": role, "kvCache": {"device": "1Mi"}})
}

fn split(model: &TinyModel) -> [Value; 3] {
    [
        router(json!({"placement": {"disaggregation": "Always"}})),
        on_gpu("d", model, small("Decode")),
        on_gpu("p", model, small("Prefill")),
    ]
}

#[tokio::test]
async fn the_hand_over_goes_by_ipc_between_neighbours_and_by_tcp_otherwise() {
    let model = TinyModel::new(1);
    let requests = || {
        [15, 33].map(|length| {
            merged(
                TinyModel::request(1, length, 4),
                json!({"cache_salt": length.to_string()}),
            )
        })
    };
    let alone = Up::start(&[router(json!({})), on_gpu("w", &model, small("Both"))]).await;
    let expected = ids(&join_all(requests().map(|request| alone.ask(request))).await);
    let manifests = split(&model);
    for are_apart in [false, true] {
        let stack = Up::start_with(&manifests, |command| {
            command.env("RUST_LOG", "info,baton_worker=debug");
            if are_apart {
                command.env("EMULATED_GPUS_ARE_APART", "1");
            }
        });
        let stack = stack.await;
        assert_eq!(
            ids(&join_all(requests().map(|request| stack.ask(request))).await),
            expected
        );
        let workers = stack.at_rest(4).await;
        assert_eq!(workers[0]["totals"]["received_blocks"], 4);
        assert_eq!(workers[0]["totals"]["prefilled_tokens"], 2);
        assert_ne!(
            workers[0]["devices"][0]["uuid"],
            workers[1]["devices"][0]["uuid"]
        );
        assert!(
            stack
                .process
                .log()
                .contains(&format!("is_mapped={}", !are_apart))
        );
    }
}
