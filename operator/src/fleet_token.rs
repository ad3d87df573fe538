//! The Secret with a namespace's fleet token. The Routers and pools there own it, so it goes with the last.

use baton_crds::names::{FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET};
use baton_protocol::FleetToken;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::Failure;
use crate::build::{MANAGED_BY, Workload};

/// Beyond this many owners only Routers are added, since every reconcile reads the whole list.
const ENOUGH_OWNERS: usize = 16;

pub async fn ensure<K: Workload>(client: &Client, resource: &K) -> Result<(), Failure> {
    let secrets =
        Api::<Secret>::namespaced(client.clone(), &resource.namespace().unwrap_or_default());
    let owner = resource
        .owner_ref(&())
        .expect("a stored resource has a name and a uid");
    let metadata = json!({"name": FLEET_TOKEN_SECRET, "labels": {MANAGED_BY.0: MANAGED_BY.1}, "ownerReferences": [owner]});
    match secrets.get_metadata_opt(FLEET_TOKEN_SECRET).await? {
        Some(secret)
            if secret
                .owner_references()
                .iter()
                .any(|known| known.uid == owner.uid) =>
        {
            return Ok(());
        }
        // A Secret that the user made is theirs to delete.
        Some(secret)
            if secret
                .labels()
                .get(MANAGED_BY.0)
                .is_none_or(|manager| manager != MANAGED_BY.1) =>
        {
            return Ok(());
        }
        Some(secret)
            if secret.owner_references().len() >= ENOUGH_OWNERS && resource.router().is_some() =>
        {
            return Ok(());
        }
        Some(_) => {}
        None => {
            let secret = json!({"metadata": metadata, "stringData": {FLEET_TOKEN_KEY: FleetToken::generate()?}});
            match secrets
                .create(&PostParams::default(), &serde_json::from_value(secret)?)
                .await
            {
                // Another resource of the namespace got there first.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                created => return Ok(created.map(drop)?),
            }
        }
    }
    secrets
        .patch_metadata(
            FLEET_TOKEN_SECRET,
            &PatchParams::default(),
            &Patch::Strategic(json!({"metadata": metadata})),
        )
        .await?;
    Ok(())
}
