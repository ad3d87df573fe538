//! The Secret with a namespace's fleet token. The Routers and pools there own it together, so it is
//! deleted with the last of them.

use std::collections::BTreeMap;

use baton_crds::names::{FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET};
use baton_protocol::FleetToken;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::ensure_owner_lives;
use crate::children::{MANAGED_BY_LABEL, MANAGER, Owner};
use crate::failure::{Failure, is_conflict};

/// Beyond this many owners only Routers are added, since every reconcile reads the whole list.
const ENOUGH_OWNERS: usize = 16;

pub async fn ensure<K: Owner>(client: &Client, resource: &K) -> Result<(), Failure> {
    let namespace = resource.namespace().unwrap_or_default();
    let secrets = Api::<Secret>::namespaced(client.clone(), &namespace);
    let owner = resource
        .owner_ref(&())
        .expect("a stored resource has a name and a uid");
    let metadata = ObjectMeta {
        name: Some(FLEET_TOKEN_SECRET.into()),
        labels: Some([(MANAGED_BY_LABEL.into(), MANAGER.into())].into()),
        owner_references: Some(vec![owner.clone()]),
        ..Default::default()
    };
    if let Some(secret) = secrets.get_metadata_opt(FLEET_TOKEN_SECRET).await? {
        if !should_become_an_owner(resource, &secret) {
            return Ok(());
        }
    } else {
        ensure_owner_lives(client, &namespace, &json!(owner)).await?;
        let entries = BTreeMap::from([(FLEET_TOKEN_KEY.into(), FleetToken::generate()?)]);
        let secret = Secret {
            metadata: metadata.clone(),
            string_data: Some(entries),
            ..Default::default()
        };
        match secrets.create(&PostParams::default(), &secret).await {
            Ok(_) => return Ok(()),
            // Another resource of the namespace got there first.
            Err(error) if is_conflict(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    // A strategic patch adds to the list of owners.
    let patch = Patch::Strategic(json!({"metadata": metadata}));
    secrets
        .patch_metadata(FLEET_TOKEN_SECRET, &PatchParams::default(), &patch)
        .await?;
    Ok(())
}

fn should_become_an_owner<K: Owner>(resource: &K, secret: &PartialObjectMeta<Secret>) -> bool {
    let owners = secret.owner_references();
    let uid = resource.uid().unwrap_or_default();
    let is_owner = owners.iter().any(|owner| owner.uid == uid);
    // A Secret that the user made is theirs to delete.
    let is_the_operators =
        secret.labels().get(MANAGED_BY_LABEL).map(String::as_str) == Some(MANAGER);
    let has_room = owners.len() < ENOUGH_OWNERS || !resource.is_pool();
    !is_owner && is_the_operators && has_room
}
