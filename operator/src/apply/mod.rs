//! Server-side apply, for children that differ from what they should be.
//!
//! It works on JSON, because a `podTemplate` may bring fields that our Kubernetes types lack.

mod edits;

use baton_crds::names::{POOL_LABEL, ROUTER_LABEL};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::children::{Child, MANAGED_BY_LABEL, MANAGER};
use crate::failure::Failure;

/// Holds a digest of what was applied. It shows when a field has been dropped from a child, which
/// comparing the remaining fields cannot.
const APPLIED_ANNOTATION: &str = "serving.baton.dev/applied";

/// Returns the child as it now is.
pub async fn apply(client: &Client, child: Child) -> Result<Value, Failure> {
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &child.namespace, &child.kind);
    let name = &child.name;
    let kind = &child.kind.kind;
    let mut wanted = child.object;
    wanted["metadata"]["annotations"][APPLIED_ANNOTATION] = digest(&wanted).into();

    if let Some(live) = api.get_opt(name).await? {
        let live = serde_json::to_value(live)?;
        if !may_adopt(&live, &wanted) {
            return Err(Failure::NameTaken {
                kind: kind.clone(),
                name: name.clone(),
            });
        }
        if let Some(managed_fields) = edits::claim(&live) {
            let claim = json!({"metadata": {
                "managedFields": managed_fields,
                "resourceVersion": live["metadata"]["resourceVersion"],
            }});
            api.patch(name, &PatchParams::default(), &Patch::Merge(claim))
                .await?;
        } else if covers(&live, &wanted) || would_change_nothing(&api, name, &live, &wanted).await?
        {
            return Ok(live);
        }
    } else {
        ensure_owner_lives(
            client,
            &child.namespace,
            &wanted["metadata"]["ownerReferences"][0],
        )
        .await?;
    }
    tracing::info!(kind, name, "applying");
    let forced = PatchParams::apply(MANAGER).force();
    let applied = api.patch(name, &forced, &Patch::Apply(&wanted)).await?;
    Ok(serde_json::to_value(applied)?)
}

/// To be called before a missing child is made. The garbage collector may have removed it, and the
/// news of that may come before the news of its owner's deletion.
pub async fn ensure_owner_lives(
    client: &Client,
    namespace: &str,
    reference: &Value,
) -> Result<(), Failure> {
    let reference = OwnerReference::deserialize(reference)?;
    let kind = ApiResource::from_gvk(&GroupVersionKind::from(reference.clone()));
    let owners = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind);
    let owner = owners
        .get_opt(&reference.name)
        .await?
        .map(|owner| owner.metadata);
    match owner {
        Some(owner) if owner.uid == Some(reference.uid) && owner.deletion_timestamp.is_none() => {
            Ok(())
        }
        _ => Err(Failure::OwnerGone),
    }
}

pub fn digest(object: &Value) -> String {
    blake3::hash(object.to_string().as_bytes()).to_hex()[..16].to_owned()
}

/// Asks the API server, by a dry run. It respells some values, such as 0.5 CPUs, so only it can
/// tell. A digest that differs is no change in itself: another release may order fields otherwise.
async fn would_change_nothing(
    api: &Api<DynamicObject>,
    name: &str,
    live: &Value,
    wanted: &Value,
) -> Result<bool, Failure> {
    let Some(live_digest) = live["metadata"]["annotations"].get(APPLIED_ANNOTATION) else {
        return Ok(false);
    };
    let mut wanted = wanted.clone();
    wanted["metadata"]["annotations"][APPLIED_ANNOTATION] = live_digest.clone();
    let dry_run = PatchParams::apply(MANAGER).force().dry_run();
    let outcome = api.patch(name, &dry_run, &Patch::Apply(&wanted)).await?;
    let mut outcome = serde_json::to_value(outcome)?;
    outcome["metadata"]["managedFields"] = live["metadata"]["managedFields"].clone();
    Ok(outcome == *live)
}

/// Only what was made for a resource of this kind and name, since it will be deleted with the
/// resource.
fn may_adopt(live: &Value, wanted: &Value) -> bool {
    let live = &live["metadata"];
    let wanted = &wanted["metadata"];
    let mut live_owners = live["ownerReferences"].as_array().into_iter().flatten();
    let is_owned = live_owners.any(|owner| owner["uid"] == wanted["ownerReferences"][0]["uid"]);
    let has_our_labels = [MANAGED_BY_LABEL, POOL_LABEL, ROUTER_LABEL]
        .iter()
        .all(|label| live["labels"][label] == wanted["labels"][label]);
    is_owned || has_our_labels
}

/// Whether `live` has everything in `wanted`. The API server adds defaults, so they are never
/// equal.
fn covers(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, value)| covers(&live[key], value)),
        (Value::Array(items), Value::Array(wanted)) => {
            items.len() == wanted.len() && items.iter().zip(wanted).all(|(a, b)| covers(a, b))
        }
        _ => live == wanted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_difference_but_edits_are() {
        let wanted = json!({"ports": [{"port": 80}], "replicas": 1});
        assert!(covers(
            &json!({"ports": [{"port": 80, "protocol": "TCP"}], "replicas": 1, "paused": false}),
            &wanted
        ));
        assert!(!covers(
            &json!({"ports": [{"port": 80}], "replicas": 2}),
            &wanted
        ));
        assert!(!covers(
            &json!({"ports": [{"port": 80}, {"port": 81}], "replicas": 1}),
            &wanted
        ));
        assert!(!covers(&json!({"replicas": 1}), &wanted));
    }
}
