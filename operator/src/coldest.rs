//! Before a pool loses pods, ranks them so that Kubernetes removes those whose caches are least
//! used.

use baton_crds::names::ROUTER_LABEL;
use baton_protocol::topology::{Topology, Worker};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;

use crate::observe::Observer;

/// A ReplicaSet removes its cheapest pods first. A pod without this annotation costs 0.
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// `pods` are those of the pool's namespace.
pub async fn rank(
    pods: &Api<Pod>,
    observer: &Observer,
    router: &str,
    pool: &str,
) -> anyhow::Result<()> {
    let of_router = ListParams::default().labels(&format!("{ROUTER_LABEL}={router}"));
    let routers = pods.list(&of_router).await?;
    let topology = observer.topology(&routers.items).await?;
    for (cost, worker) in (1..).zip(coldest_first(&topology, pool)) {
        let patch = json!({"metadata": {"annotations": {DELETION_COST: cost.to_string()}}});
        pods.patch_metadata(&worker.id, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
    }
    Ok(())
}

fn coldest_first<'a>(topology: &'a Topology, pool: &str) -> Vec<&'a Worker> {
    let mut workers: Vec<_> = topology.workers.iter().collect();
    workers.retain(|worker| worker.pool == pool);
    workers.sort_by(|a, b| {
        let by_blocks = a.cached_blocks.device.cmp(&b.cached_blocks.device);
        a.heat.total_cmp(&b.heat).then(by_blocks)
    });
    workers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuse_ranks_workers_and_then_what_they_hold() {
        let topology = json!({"workers": [
            {"id": "hot", "pool": "p", "heat": 90.0, "cached_blocks": {"device": 1}},
            {"id": "full", "pool": "p", "heat": 0.0, "cached_blocks": {"device": 9}},
            {"id": "other", "pool": "q", "heat": 0.0, "cached_blocks": {"device": 0}},
            {"id": "empty", "pool": "p", "heat": 0.0, "cached_blocks": {"device": 0}},
        ]});
        let topology = serde_json::from_value(topology).unwrap();
        let ranked = coldest_first(&topology, "p");
        let ids: Vec<_> = ranked.iter().map(|worker| &worker.id).collect();
        assert_eq!(ids, ["empty", "full", "hot"]);
    }
}
