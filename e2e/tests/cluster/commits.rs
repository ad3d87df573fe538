//! A pool stays on one commit of its model while the Hub's `main` moves.

use std::net::{IpAddr, UdpSocket};

use baton_e2e::TinyModel;
use baton_e2e::hub::MockHub;
use serde_json::json;

use crate::kubectl::*;

const POOL: &str = "workerpool/hub";
const PODS: &str = "serving.baton.dev/pool=hub";

pub async fn test() {
    let hub = MockHub::start_on(address_that_nodes_reach().await).await;
    let first = hub.push_folder(TinyModel::new(1));
    let endpoint = json!({"name": "HF_ENDPOINT", "value": hub.url});
    let pool = json!({
        "router": "hub",
        "model": {"name": MockHub::MODEL},
        "engine": {"threads": 1},
        "rollout": {"maxSurge": 2},
        "podTemplate": {"spec": {"containers": [{"name": "worker", "env": [endpoint]}]}},
    });
    let router = resource("Router", "hub", json!({}));
    apply(list([router, resource("WorkerPool", "hub", pool)]))
        .await
        .unwrap();
    assert_all_serve(1, &first).await;

    // No pod is left that could remember the commit.
    let second = hub.push_folder(TinyModel::new(2));
    patch(POOL, json!({"replicas": 0})).await;
    let has_no_pod = async || (count_pods(PODS).await == 0).then_some(());
    eventually("the pool is empty", has_no_pod).await;
    patch(POOL, json!({"replicas": 2})).await;
    assert_all_serve(2, &first).await;

    run("kubectl rollout restart deployment/hub-workers").await;
    run("kubectl rollout status deployment/hub-workers --timeout 180s").await;
    assert_all_serve(2, &second).await;
    run("kubectl delete router/hub workerpool/hub").await;
}

/// This machine's address on its route to a node. Connecting a UDP socket sends nothing.
async fn address_that_nodes_reach() -> IpAddr {
    let nodes = get("nodes").await;
    let node = nodes["items"][0]["status"]["addresses"][0]["address"].as_str();
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect((node.unwrap(), 1)).unwrap();
    socket.local_addr().unwrap().ip()
}

async fn assert_all_serve(count: usize, commit: &str) {
    await_reason(POOL, "RolledOut").await;
    await_reason("router/hub", "RolledOut").await;
    let workers = eventually("the router has exactly the pool's pods", async || {
        let pods = pod_names(PODS).await;
        let workers = topology("hub").await.workers;
        let are_current = workers.iter().all(|worker| pods.contains(&worker.id));
        (are_current && workers.len() == count).then_some(workers)
    })
    .await;
    for worker in workers {
        assert_eq!(worker.commit.as_deref(), Some(commit));
    }
    eventually("the status shows the commit", async || {
        (get(POOL).await["status"]["commit"] == commit).then_some(())
    })
    .await;
}
