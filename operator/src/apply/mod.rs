//! Server-side apply, for children that differ from what they should be.

mod edits;

use baton_crds::names::{POOL_LABEL, ROUTER_LABEL};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::build::{MANAGED_BY, digest};

pub const FIELD_MANAGER: &str = "baton-operator";
/// Shows when a field has been dropped from a child, which comparing the remaining fields cannot.
const APPLIED_ANNOTATION: &str = "serving.baton.dev/applied";

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", api_message(.0))]
    Api(#[from] kube::Error),
    #[error("the {kind} {name} exists and belongs to something else")]
    Taken { kind: String, name: String },
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

fn api_message(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

/// Returns the child as it now is.
pub async fn apply(client: &Client, mut child: Value) -> Result<Value, Failure> {
    child["metadata"]["annotations"][APPLIED_ANNOTATION] = digest(&child).into();
    let text = |pointer| {
        child
            .pointer(pointer)
            .and_then(Value::as_str)
            .expect("the builders set it")
    };
    let (group, version) = text("/apiVersion")
        .split_once('/')
        .unwrap_or(("", text("/apiVersion")));
    let (kind, name) = (text("/kind"), text("/metadata/name"));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    let api = Api::<DynamicObject>::namespaced_with(
        client.clone(),
        text("/metadata/namespace"),
        &resource,
    );
    let forced = PatchParams::apply(FIELD_MANAGER).force();
    if let Some(live) = api.get_opt(name).await? {
        let live = serde_json::to_value(live)?;
        if !may_adopt(&live, &child) {
            return Err(Failure::Taken {
                kind: kind.to_owned(),
                name: name.to_owned(),
            });
        } else if let Some(managers) = edits::claimed(&live) {
            let claim = json!({"metadata": {"managedFields": managers, "resourceVersion": live["metadata"]["resourceVersion"]}});
            api.patch(name, &PatchParams::default(), &Patch::Merge(claim))
                .await?;
        } else if covers(&live, &child) {
            return Ok(live);
        } else if live["metadata"]["annotations"][APPLIED_ANNOTATION]
            == child["metadata"]["annotations"][APPLIED_ANNOTATION]
        {
            // The API server respells some values, such as 0.5 CPUs, so only it can tell whether they differ.
            let rehearsed = api
                .patch(name, &forced.clone().dry_run(), &Patch::Apply(&child))
                .await?;
            if without_managers(serde_json::to_value(rehearsed)?) == without_managers(live.clone())
            {
                return Ok(live);
            }
        }
    }
    tracing::info!(kind, name, "applying");
    Ok(serde_json::to_value(
        api.patch(name, &forced, &Patch::Apply(&child)).await?,
    )?)
}

fn without_managers(mut object: Value) -> Value {
    object["metadata"]["managedFields"].take();
    object
}

/// Only what was made for a resource of this kind and name, since it will be deleted with the resource.
fn may_adopt(live: &Value, child: &Value) -> bool {
    let same_label =
        |label: &str| live["metadata"]["labels"][label] == child["metadata"]["labels"][label];
    let owner = &child["metadata"]["ownerReferences"][0]["uid"];
    let mut owners = live["metadata"]["ownerReferences"]
        .as_array()
        .into_iter()
        .flatten();
    owners.any(|known| known["uid"] == *owner)
        || [MANAGED_BY.0, POOL_LABEL, ROUTER_LABEL]
            .into_iter()
            .all(same_label)
}

/// Whether `live` has everything in `wanted`. The API server adds defaults, so equality would never hold.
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
