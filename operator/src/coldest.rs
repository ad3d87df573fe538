//! Before a pool loses pods, ranks them so that Kubernetes removes those whose caches are least
//! used.

use std::collections::BTreeMap;

use baton_crds::names::ROUTER_LABEL;
use baton_protocol::topology::Topology;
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
    for (cost, pod) in (1..).zip(coldest_first(&topology, pool)) {
        let patch = json!({"metadata": {"annotations": {DELETION_COST: cost.to_string()}}});
        pods.patch_metadata(pod, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
    }
    Ok(())
}

/// A pod's data-parallel ranks count together.
fn coldest_first<'a>(topology: &'a Topology, pool: &str) -> Vec<&'a str> {
    let mut by_pod = BTreeMap::<&str, Usage>::new();
    for worker in topology.workers.iter().filter(|worker| worker.pool == pool) {
        let usage = by_pod.entry(worker.pod()).or_default();
        usage.heat += worker.heat;
        usage.blocks += worker.cached_blocks.device;
    }
    let mut pods = Vec::from_iter(by_pod);
    pods.sort_by(|(_, a), (_, b)| a.heat.total_cmp(&b.heat).then(a.blocks.cmp(&b.blocks)));
    pods.into_iter().map(|(pod, _)| pod).collect()
}

#[derive(Default)]
struct Usage {
    heat: f64,
    blocks: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuse_ranks_workers_and_then_what_they_hold() {
        let topology = json!({"workers": [
            {"id": "hot", "pool": "p", "heat": 0.0, "cached_blocks": {"device": 0}},
            {"id": "hot/1", "pool": "p", "heat": 90.0, "cached_blocks": {"device": 1}},
            {"id": "full", "pool": "p", "heat": 0.0, "cached_blocks": {"device": 9}},
            {"id": "other", "pool": "q", "heat": 0.0, "cached_blocks": {"device": 0}},
            {"id": "empty", "pool": "p", "heat": 0.0, "cached_blocks": {"device": 0}},
        ]});
        let topology = serde_json::from_value(topology).unwrap();
        assert_eq!(coldest_first(&topology, "p"), ["empty", "full", "hot"]);
    }
}
