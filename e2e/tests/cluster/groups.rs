//! Workers that span both nodes, on the Simulated engine.

use std::cell::Cell;

use baton_e2e::{TinyModel, merged};
use baton_protocol::topology::{Worker, WorkerState};
use serde_json::{Value, json};

use crate::kubectl::*;

const POOL: &str = "workerpool/wide";
const ALL_PODS: &str = "serving.baton.dev/nodes";
/// A made-up resource that stands for a node's GPUs. Each node has two.
const SLOT: &str = "example.com/slot";

/// Each of its pods takes one of a node's slots.
fn pool(name: &str, changes: Value) -> Value {
    let mut pool = simulated_pool(name, "wide", merged(json!({"nodes": 2}), changes));
    let template = &mut pool["spec"]["podTemplate"];
    template["metadata"] = json!({"labels": {"scheduling.x-k8s.io/pod-group": name}});
    template["spec"]["containers"][0]["resources"] = json!({"limits": {SLOT: "1"}});
    pool
}

async fn set_slots_per_node(count: u32) {
    for node in run("kubectl get nodes -o name").await.lines() {
        let slots = json!({SLOT: count.to_string()});
        let status = json!({"status": {"capacity": slots, "allocatable": slots}});
        run(&format!(
            "kubectl patch {node} --subresource status --type merge -p {status}"
        ))
        .await;
    }
}

pub async fn test() {
    set_slots_per_node(2).await;
    let router = resource("Router", "wide", json!({}));
    let changes = json!({"replicas": 2, "rollout": {"maxSurge": 0, "maxUnavailable": 1}});
    apply(list([router, pool("wide", changes)])).await.unwrap();
    await_reason("router/wide", "RolledOut").await;
    await_reason(POOL, "RolledOut").await;
    they_form_and_show_their_members().await;

    under_load(async {
        only_one_group_may_be_disrupted_and_it_heals().await;
        let leader = ready_groups().await.remove(0).id;
        run(&format!("kubectl delete pod {leader}")).await;
        let before = ready_groups().await;
        patch(POOL, json!({"kvCache": {"blockSize": 32}})).await;
        let after = ready_groups().await;
        assert!(
            after
                .iter()
                .all(|new| before.iter().all(|old| old.id != new.id))
        );
    })
    .await;

    groups_that_do_not_all_fit_do_not_block_each_other().await;
    run("kubectl delete router/wide workerpool/wide workerpool/too-wide").await;
    eventually("all members are gone", async || {
        (count_pods(ALL_PODS).await == 0).then_some(())
    })
    .await;
}

/// Waits until the pool has two, and no other pods.
async fn ready_groups() -> Vec<Worker> {
    eventually("both groups serve", async || {
        let mut workers = topology("wide").await.workers;
        workers.retain(|worker| worker.state == WorkerState::Ready);
        let is_counted = get(POOL).await["status"]["readyReplicas"] == 2;
        (workers.len() == 2 && is_counted && count_pods(ALL_PODS).await == 4).then_some(workers)
    })
    .await
}

async fn under_load(changes: impl Future<Output = ()>) {
    let is_over = Cell::new(false);
    let client = async || {
        while !is_over.get() {
            let request = merged(
                TinyModel::request(fastrand::u64(..), 10, 150),
                json!({"model": "m"}),
            );
            let answer = post("wide", "completions", request).await;
            assert_eq!(answer.unwrap()["usage"]["completion_tokens"], 150);
        }
    };
    let changing = async {
        changes.await;
        is_over.set(true);
    };
    tokio::join!(client(), client(), changing);
}

async fn they_form_and_show_their_members() {
    let status = baton("status wide").await.unwrap();
    for group in ready_groups().await {
        let [follower] = &group.followers[..] else {
            panic!("{group:?}");
        };
        let pod = get(&format!("pod/{}", follower.id)).await;
        assert_eq!(pod["spec"]["nodeName"], follower.node);
        assert_eq!(pod["metadata"]["ownerReferences"][0]["name"], group.id);
        assert_eq!(
            pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"],
            "wide"
        );
        assert!(status.contains(&follower.id), "{status}");
    }
}

async fn evict(pod: &str) -> Result<String, String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction");
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    attempt(
        &format!("kubectl create --raw {path} -f -"),
        &eviction.to_string(),
    )
    .await
}

async fn only_one_group_may_be_disrupted_and_it_heals() {
    let [first, second] = &ready_groups().await[..] else {
        unreachable!();
    };
    // Otherwise the first group could heal before the second is tried.
    set_slots_per_node(0).await;
    eventually("a follower is evicted", async || {
        evict(&first.followers[0].id).await.ok()
    })
    .await;
    for pod in [&second.id, &second.followers[0].id] {
        assert!(evict(pod).await.unwrap_err().contains("disruption budget"));
    }
    set_slots_per_node(2).await;
    eventually("its leader has another follower", async || {
        let mut groups = ready_groups().await.into_iter();
        groups.find(|group| group.id == first.id && group.followers[0].id != first.followers[0].id)
    })
    .await;
    assert_eq!(restarts_of(&first.id).await, 1);
    assert_eq!(restarts_of(&second.id).await, 0);
}

/// A group of five takes all four slots, and can never start.
async fn groups_that_do_not_all_fit_do_not_block_each_other() {
    patch(POOL, json!({"replicas": 0})).await;
    apply(pool("too-wide", json!({"nodes": 5}))).await.unwrap();
    eventually("the status says what is lacking", async || {
        let message = await_reason("workerpool/too-wide", "Unschedulable").await;
        (message.contains("has nodes for 4 of its 5 pods") && message.contains(SLOT)).then_some(())
    })
    .await;
    // Left to the scheduler, three leaders would take three slots, and only one group would start.
    begin_patch(POOL, json!({"replicas": 3})).await;
    eventually("two groups serve", async || {
        (get(POOL).await["status"]["readyReplicas"] == 2).then_some(())
    })
    .await;
}
