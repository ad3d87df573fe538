//! Workers that span nodes. A pool's Deployment runs their leaders, and this gives each leader its
//! followers. One loop looks after all pools, since groups take turns at being scheduled.

mod group;
#[cfg(test)]
mod tests;
mod turns;
mod upkeep;

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

pub use self::group::Group;
use self::upkeep::Repair;
use crate::failure::Failure;
use crate::pod::group::{
    ADMITTED_ANNOTATION, GATE, GROUP_LABEL, LEADER_ANNOTATION, NODES_LABEL, REFUSAL_ANNOTATION,
    follower,
};

/// A pass's own writes come back as events. Waiting a little lets one pass take them all.
const DEBOUNCE: Duration = Duration::from_millis(300);
/// While a group is incomplete. No event tells of a turn that has run out, or of quota.
const RETRY: Duration = Duration::from_secs(5);

/// `pods` and `changes` cover the operator's scope. It runs until it is dropped.
pub async fn run(client: Client, pods: Api<Pod>, changes: Api<PartialObjectMeta<Pod>>) {
    let config = watcher::Config::default().labels(NODES_LABEL);
    let mut events = watcher(changes, config).default_backoff().boxed();
    let mut is_settled = true;
    loop {
        tokio::select! {
            _ = events.next() => {}
            () = tokio::time::sleep(RETRY), if !is_settled => {}
        }
        tokio::time::sleep(DEBOUNCE).await;
        while events.next().now_or_never().flatten().is_some() {}
        is_settled = pass(&client, &pods).await.unwrap_or_else(|error| {
            tracing::warn!(error = format!("{error:#}"), "cannot look after groups");
            false
        });
    }
}

/// Returns whether every group is complete.
async fn pass(client: &Client, pods: &Api<Pod>) -> Result<bool> {
    // Not from a cache, which might not show the last pass's writes yet.
    let pods = pods
        .list(&ListParams::default().labels(NODES_LABEL))
        .await?;
    let groups = Group::all_in(&pods.items);
    let mut is_settled = groups
        .iter()
        .all(|group| group.is_over() || group.is_placed());
    let mut has_new_followers = false;
    for group in &groups {
        for repair in upkeep::repairs(group) {
            match carry_out(client, group, &repair).await {
                Ok(()) => has_new_followers |= matches!(repair, Repair::Create { .. }),
                Err(error) => {
                    let leader = group.leader.name_any();
                    tracing::warn!(
                        leader,
                        error = format!("{error:#}"),
                        "cannot repair a group"
                    );
                    is_settled = false;
                }
            }
        }
    }
    // The next pass will see since when those have waited.
    if has_new_followers {
        return Ok(false);
    }
    let turn = turns::next(&groups, jiff::Timestamp::now());
    if let Some(group) = turn.gives_way {
        let leader = group.leader.name_any();
        tracing::info!(
            leader,
            "removing a group that is half placed, so that another can try"
        );
        delete(client, group.leader).await?;
    }
    if let Some(group) = turn.admitted {
        admit(client, group.leader).await?;
    }
    Ok(is_settled)
}

fn api_of(client: &Client, pod: &Pod) -> Api<Pod> {
    Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default())
}

async fn carry_out(client: &Client, group: &Group<'_>, repair: &Repair<'_>) -> Result<()> {
    match repair {
        Repair::Delete(pod) => delete(client, pod).await,
        Repair::TellAddress { follower, address } => {
            annotate(
                client,
                follower,
                LEADER_ANNOTATION,
                Some(address.to_string()),
            )
            .await
        }
        Repair::Create { member } => {
            let created = create_follower(client, group, *member).await;
            // The pool's status shows it.
            let refusal = created.as_ref().err().map(|error| format!("{error:#}"));
            if refusal.is_some() != group.refusal().is_some() {
                annotate(client, group.leader, REFUSAL_ANNOTATION, refusal).await?;
            }
            created
        }
    }
}

async fn delete(client: &Client, pod: &Pod) -> Result<()> {
    let api = api_of(client, pod);
    api.delete(&pod.name_any(), &DeleteParams::default())
        .await?;
    Ok(())
}

async fn annotate(client: &Client, pod: &Pod, name: &str, value: Option<String>) -> Result<()> {
    patch(
        client,
        pod,
        json!({"metadata": {"annotations": {name: value}}}),
    )
    .await
}

async fn admit(client: &Client, leader: &Pod) -> Result<()> {
    let changes = json!({
        "metadata": {
            "annotations": {ADMITTED_ANNOTATION: jiff::Timestamp::now().to_string()},
            "labels": {GROUP_LABEL: leader.name_any()},
        },
        "spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]},
    });
    patch(client, leader, changes).await
}

async fn patch(client: &Client, pod: &Pod, changes: Value) -> Result<()> {
    let api = api_of(client, pod);
    let changes = Patch::Strategic(changes);
    api.patch_metadata(&pod.name_any(), &PatchParams::default(), &changes)
        .await?;
    Ok(())
}

/// From its leader's template, not from that pod, which webhooks may have changed. Both are JSON,
/// because a `podTemplate` may bring fields that our Kubernetes types lack.
async fn create_follower(client: &Client, group: &Group<'_>, member: usize) -> Result<()> {
    let namespace = group.leader.namespace().unwrap_or_default();
    let api = |kind| Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &kind);
    let replica_set = group
        .replica_set()
        .context("its leader has no ReplicaSet")?;
    let replica_sets = api(ApiResource::erase::<ReplicaSet>(&()));
    let mut replica_set = replica_sets.get(replica_set).await.map_err(Failure::Api)?;
    let template = replica_set.data["spec"]["template"].take();
    let pod = follower(template, group.leader, member, group.leader_address());
    let pods = api(ApiResource::erase::<Pod>(&()));
    let created = pods
        .create(&Default::default(), &serde_json::from_value(pod)?)
        .await;
    // Without the cause behind it, which says the same.
    created.map_err(|error| anyhow::anyhow!("{}", Failure::Api(error)))?;
    Ok(())
}
