//! Pools change while requests flow.

use std::cell::Cell;

use baton_e2e::{TinyModel, merged};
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
            let answer = ask(TinyModel::request(fastrand::u64(..), 10, 1000)).await;
            assert_eq!(answer["usage"]["completion_tokens"], 1000);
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
    eventually("the old pods have gone", async || {
        let pods = count_pods(TINY_PODS).await;
        (get(POOL).await["spec"]["replicas"] == pods).then_some(())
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
    let workers = topology("tiny").await.workers;

    patch(POOL, json!({"replicas": 2})).await;
    await_old_pods().await;
    let survivors = pod_names(TINY_PODS).await;
    let gone = workers
        .iter()
        .find(|worker| !survivors.contains(&worker.id))
        .unwrap();
    // Heat decays, so two workers that were within 5% of each other may have changed places.
    for worker in &workers {
        assert!(gone.heat <= worker.heat * 1.05, "{workers:#?}");
    }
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
    let node = node_of_first_pod(TINY_PODS).await;
    let gpus = json!({"nvidia.com/gpu": "8"});
    let status = json!({"status": {"capacity": gpus, "allocatable": gpus}});
    run(&format!(
        "kubectl patch node {node} --subresource status --type merge -p {status}"
    ))
    .await;
    let mut pod = get(POOL).await["spec"]["podTemplate"]["spec"].take();
    pod["containers"][0]["resources"] = json!({"limits": gpus});
    pod["nodeSelector"] = json!({"kubernetes.io/hostname": node});
    patch(POOL, json!({"podTemplate": {"spec": pod}})).await;

    begin_patch(POOL, json!({"engine": {"threads": 1}})).await;
    assert!(
        await_reason(POOL, "NoSpareGpu")
            .await
            .contains("spec.rollout.maxUnavailable")
    );
    patch("router/tiny", json!({"waitForWorkerSeconds": 60})).await;
    under_load(patch(POOL, json!({"rollout": {"maxUnavailable": 1}}))).await;
}
