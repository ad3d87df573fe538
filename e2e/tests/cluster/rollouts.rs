//! Pools change while requests flow.

use std::cell::Cell;

use baton_e2e::{TinyModel, eventually, merged};
use serde_json::{Value, json};

use crate::kubectl::*;

const POOL: &str = "workerpool/tiny";
const FAMILIES: u64 = 12;

pub async fn test() {
    the_cache_outlasts_a_scale_down_and_a_rollout().await;
    for change in [
        json!({"kvCache": {"blockSize": 32}}),
        json!({"model": {"path": "/models/2"}}),
    ] {
        under_load(patch(POOL, change)).await;
    }
    without_a_spare_gpu_the_status_says_what_to_set().await;
}

async fn ask(request: Value) -> Value {
    let answer = post(
        "tiny",
        "completions",
        merged(request, json!({"model": "m"})),
    )
    .await;
    answer.unwrap_or_else(|error| panic!("a request failed: {error}"))
}

/// Returns when `change` is over and its old pods have gone.
async fn under_load(change: impl Future<Output = ()>) {
    let is_over = Cell::new(false);
    let client = async || {
        while !is_over.get() {
            assert_eq!(
                ask(TinyModel::request(fastrand::u64(..), 10, 1000)).await["usage"]["completion_tokens"],
                1000
            );
        }
    };
    let changing = async {
        change.await;
        await_old_pods().await;
        is_over.set(true);
    };
    tokio::join!(client(), client(), changing);
}

async fn await_old_pods() {
    let all = async || {
        get(&format!("pods -l {TINY_PODS}")).await["items"]
            .as_array()
            .unwrap()
            .len()
    };
    eventually("the old pods have gone", async || {
        (json!(all().await) == get(POOL).await["spec"]["replicas"]).then_some(())
    })
    .await;
}

async fn hit_rate() -> f64 {
    let answers = futures::future::join_all(
        (0..FAMILIES).map(|family| ask(TinyModel::request(family, 801, 1))),
    )
    .await;
    let cached = answers.iter().map(|answer| {
        answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_f64()
            .unwrap()
    });
    cached.sum::<f64>() / (FAMILIES * 800) as f64
}

async fn the_cache_outlasts_a_scale_down_and_a_rollout() {
    patch(POOL, json!({"replicas": 3})).await;
    assert_eq!(hit_rate().await, 0.0);
    let before = hit_rate().await;
    assert!(before > 0.5);
    let topology: Value =
        serde_json::from_str(&baton("status tiny --json").await.unwrap()).unwrap();
    let heat = |worker: &Value| worker["heat"].as_f64().unwrap() as u64;
    let workers = topology["workers"].as_array().unwrap();

    patch(POOL, json!({"replicas": 2})).await;
    await_old_pods().await;
    let survivors = pod_names(TINY_PODS).await;
    let gone = workers
        .iter()
        .find(|worker| !survivors.iter().any(|pod| worker["id"] == **pod))
        .unwrap();
    assert!(
        workers
            .iter()
            .all(|worker| heat(gone) <= heat(worker) * 21 / 20),
        "{topology:#}"
    );
    assert!(hit_rate().await >= 0.8 * before);

    under_load(patch(POOL, json!({"engine": {"threads": 2}}))).await;
    assert!(
        pod_names(TINY_PODS)
            .await
            .iter()
            .all(|pod| !survivors.contains(pod))
    );
    assert!(hit_rate().await >= 0.8 * before);

    under_load(patch(POOL, json!({"replicas": 1}))).await;
    assert!(hit_rate().await >= 0.8 * before);
}

async fn without_a_spare_gpu_the_status_says_what_to_set() {
    let node = get(&format!("pods -l {TINY_PODS}")).await["items"][0]["spec"]["nodeName"]
        .as_str()
        .unwrap()
        .to_owned();
    let gpus = json!({"nvidia.com/gpu": "8"});
    let status = json!({"status": {"capacity": gpus, "allocatable": gpus}});
    run(&format!(
        "kubectl patch node {node} --subresource status --type merge -p {status}"
    ))
    .await;
    let mut pod = get(POOL).await["spec"]["podTemplate"]["spec"].take();
    (pod["containers"][0]["resources"], pod["nodeSelector"]) = (
        json!({"limits": gpus}),
        json!({"kubernetes.io/hostname": node}),
    );
    patch(POOL, json!({"podTemplate": {"spec": pod}})).await;

    run(&format!(
        "kubectl patch {POOL} --type merge -p {}",
        json!({"spec": {"engine": {"threads": 1}}})
    ))
    .await;
    assert!(
        await_reason(POOL, "NoSpareGpu")
            .await
            .contains("spec.rollout.maxUnavailable")
    );
    patch("router/tiny", json!({"waitForWorkerSeconds": 60})).await;
    under_load(patch(POOL, json!({"rollout": {"maxUnavailable": 1}}))).await;
}
