//! Brings a pool's list of adapters to its running workers, through a ConfigMap that they mount.

use baton_crds::Adapter;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::{apply, digest};
use crate::children::{Child, MANAGED_BY_LABEL, MANAGER, Owner, child_metadata};
use crate::failure::Failure;
use crate::pod::worker::ADAPTERS_KEY;

/// On a worker's pod: a digest of the list.
const LIST_ANNOTATION: &str = "serving.baton.dev/adapter-list";

pub async fn publish<K: Owner>(client: &Client, pool: &K) -> Result<(), Failure> {
    let namespace = pool.namespace().unwrap_or_default();
    let name = pool.adapters_name();
    let adapters: &[Adapter] = match pool.adapters() {
        Some(adapters) => adapters,
        // Workers that had adapters go on reading the list until their next rollout.
        None if is_published(client, &namespace, &name).await? => &[],
        None => return Ok(()),
    };
    let list = json!(adapters);
    let config_map = ConfigMap {
        metadata: child_metadata(pool, name),
        data: Some([(ADAPTERS_KEY.into(), list.to_string())].into()),
        ..Default::default()
    };
    apply(client, Child::new(config_map)).await?;

    // A change of its pod makes the kubelet refresh the file at once, and not within a minute or
    // two. So a failure here costs only time.
    let version = digest(&list);
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
    let leaders = ListParams::default().match_any().labels(&pool.selector());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {LIST_ANNOTATION: version}}}));
    for pod in pods.list_metadata(&leaders).await? {
        if pod.annotations().get(LIST_ANNOTATION) != Some(&version)
            && let Err(error) = pods
                .patch_metadata(&pod.name_any(), &PatchParams::default(), &patch)
                .await
        {
            tracing::warn!(%error, pod = pod.name_any(), "cannot tell a pod of new adapters");
        }
    }
    Ok(())
}

async fn is_published(client: &Client, namespace: &str, name: &str) -> Result<bool, Failure> {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let live = config_maps.get_metadata_opt(name).await?;
    Ok(live.is_some_and(|live| {
        live.labels()
            .get(MANAGED_BY_LABEL)
            .is_some_and(|by| by == MANAGER)
    }))
}
