//! The GPU path without a GPU: NVRTC is real, and `cuda/emulator.cpp` stands in for the driver and
//! cuBLAS, running the kernels' own source. `e2e/run cuda` puts both on the library path.

use baton_cuda::{COPY_SOURCE, Target, compile};
use baton_e2e::{Reply, TinyModel, Up, baton, merged, pool, router, run};
use futures::future::join_all;
use serde_json::{Value, json};

#[test]
fn every_kernel_compiles_for_ampere_and_hopper() {
    for source in [baton_model::KERNEL_SOURCE, COPY_SOURCE] {
        for capability in [80, 90] {
            assert!(
                compile(source, Target::Cubin(capability))
                    .unwrap()
                    .starts_with(b"\x7fELF")
            );
        }
    }
    assert!(
        compile("__global__ void f() { nonsense; }", Target::Cubin(90))
            .unwrap_err()
            .to_string()
            .contains("nonsense")
    );
}

#[test]
fn the_stored_ptx_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../worker/cuda/src/copy.ptx");
    let ptx = String::from_utf8(compile(COPY_SOURCE, Target::Ptx(75)).unwrap()).unwrap();
    let ptx = format!("{}\n", ptx.trim_end_matches(['\0', '\n']));
    if std::env::var_os("BATON_REGENERATE").is_some() {
        std::fs::write(path, &ptx).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == ptx,
        "run `BATON_REGENERATE=1 e2e/run cuda`"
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

#[tokio::test]
async fn a_missing_library_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap();
    for name in ["libcuda.so.1", "libnvrtc.so.12", "libcublas.so.12"] {
        let error = run(baton()
            .args(["check", "--device", "cuda"])
            .env("LD_LIBRARY_PATH", folder.path()))
        .await
        .unwrap_err();
        assert!(error.contains(&format!("({name}) is missing")), "{error}");
        let home = std::env::split_paths(&libraries)
            .find(|home| home.join(name).exists())
            .unwrap();
        let wanted = std::fs::read_dir(&home)
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        for file in
            wanted.filter(|file| file == name || file.to_string_lossy().contains("builtins"))
        {
            std::os::unix::fs::symlink(home.join(&file), folder.path().join(file)).unwrap();
        }
    }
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
    let small = |role| json!({"role": role, "kvCache": {"device": "1Mi"}});
    let alone = Up::start(&[router(json!({})), on_gpu("w", &model, small("Both"))]).await;
    let expected = ids(&join_all(requests().map(|request| alone.ask(request))).await);
    for are_apart in [false, true] {
        let always = router(json!({"placement": {"disaggregation": "Always"}}));
        let manifests = [
            always,
            on_gpu("d", &model, small("Decode")),
            on_gpu("p", &model, small("Prefill")),
        ];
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
