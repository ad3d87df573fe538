//! Before a pool loses pods, ranks them so that Kubernetes removes those whose caches are least used.

use baton_crds::names::{POOL_LABEL, ROUTER_LABEL};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::build::ROLLOUT_ANNOTATION;
use crate::reconcile::Context;

const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// Whether applying `wanted` makes Kubernetes choose among the pods.
pub fn has_choice(live: &Deployment, wanted: &Value) -> bool {
    let running = live
        .status
        .as_ref()
        .and_then(|status| status.ready_replicas)
        .unwrap_or(0);
    let (before, after) = (
        live.spec
            .as_ref()
            .and_then(|spec| spec.replicas)
            .unwrap_or(1),
        &wanted["spec"]["replicas"],
    );
    let rolls = json!(live.annotations().get(ROLLOUT_ANNOTATION))
        != wanted["metadata"]["annotations"][ROLLOUT_ANNOTATION];
    running > 1
        && (rolls
            || after
                .as_i64()
                .is_some_and(|after| (1..before.into()).contains(&after)))
}

pub async fn mark(context: &Context, live: &Deployment, router: &str) -> anyhow::Result<()> {
    let pods = Api::<Pod>::namespaced(
        context.client.clone(),
        &live.namespace().unwrap_or_default(),
    );
    let routers = pods
        .list(&ListParams::default().labels(&format!("{ROUTER_LABEL}={router}")))
        .await?;
    let topology = context.observations.topology(&routers.items).await?;
    for (rank, pod) in coldest_first(
        &topology,
        live.labels().get(POOL_LABEL).map_or("", String::as_str),
    )
    .enumerate()
    {
        let cost = json!({"metadata": {"annotations": {DELETION_COST: (rank + 1).to_string()}}});
        pods.patch_metadata(pod, &PatchParams::default(), &Patch::Merge(cost))
            .await?;
    }
    Ok(())
}

fn coldest_first<'a>(topology: &'a Value, pool: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let mut workers: Vec<_> = topology["workers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|worker| worker["pool"] == pool)
        .collect();
    workers.sort_by_key(|worker| {
        (
            worker["heat"].as_f64().unwrap_or(0.0) as u64,
            worker["cached_blocks"]["device"].as_u64(),
        )
    });
    workers
        .into_iter()
        .filter_map(|worker| worker["id"].as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuse_ranks_workers_and_then_what_they_hold() {
        let worker = |id, pool, heat, blocks| json!({"id": id, "pool": pool, "heat": heat, "cached_blocks": {"device": blocks}});
        let workers = [
            worker("hot", "p", 90.0, 1),
            worker("full", "p", 0.0, 9),
            worker("other", "q", 0.0, 0),
            worker("empty", "p", 0.0, 0),
        ];
        assert_eq!(
            Vec::from_iter(coldest_first(&json!({"workers": workers}), "p")),
            ["empty", "full", "hot"]
        );
    }
}
