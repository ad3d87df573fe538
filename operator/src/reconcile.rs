//! One reconcile, for either kind.

use std::sync::Arc;
use std::time::Duration;

use baton_crds::Router;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::runtime::controller::Action;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::{FIELD_MANAGER, Failure, apply};
use crate::build::{self, Images, Workload};
use crate::fleet_token;
use crate::observe::Observations;
use crate::status::{self, Problem};

/// Watches bring most changes. This catches the children that are not watched.
const RESYNC: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(5);

pub struct Context {
    pub client: Client,
    pub images: Images,
    pub observations: Observations,
}

#[tracing::instrument(skip_all, fields(kind = %K::kind(&()), namespace = resource.namespace(), name = resource.name_any()))]
pub async fn reconcile<K: Workload>(
    resource: Arc<DeserializeGuard<K>>,
    context: Arc<Context>,
) -> Result<Action, Failure> {
    let resource = match &resource.0 {
        Ok(resource) if resource.meta().deletion_timestamp.is_none() => resource,
        Ok(_) => return Ok(Action::await_change()),
        Err(invalid) => {
            tracing::warn!(error = invalid.error, "cannot read the resource");
            return Ok(Action::await_change());
        }
    };
    let (client, namespace) = (&context.client, resource.namespace().unwrap_or_default());
    let live = Api::<Deployment>::namespaced(client.clone(), &namespace).get_opt(&resource.deployment_name()).await?;
    let applied = apply_children(resource, live.as_ref(), &context).await;
    let problem = match &applied {
        Ok(deployment) => diagnose(resource, deployment, client).await?,
        Err(failure) => Some(Problem { reason: "ApplyFailed", message: failure.to_string() }),
    };
    let findings = resource.router().and_then(|_| context.observations.of(&namespace, &resource.name_any()));
    let status =
        status::build(resource, applied.as_ref().ok().or(live.as_ref()), problem, findings, jiff::Timestamp::now());
    if resource.status() != Some(&status) {
        let patch = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "status": status});
        let api = Api::<K>::namespaced(client.clone(), &namespace);
        api.patch_status(&resource.name_any(), &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(patch))
            .await?;
    }
    applied.map(|_| Action::requeue(RESYNC))
}

pub fn retry<K: Workload>(resource: Arc<DeserializeGuard<K>>, failure: &Failure, _: Arc<Context>) -> Action {
    tracing::warn!(kind = %K::kind(&()), namespace = resource.namespace(), name = resource.name_any(), %failure, "reconcile failed");
    Action::requeue(RETRY)
}

async fn apply_children<K: Workload>(
    resource: &K,
    live: Option<&Deployment>,
    context: &Context,
) -> Result<Deployment, Failure> {
    fleet_token::ensure(&context.client, resource).await?;
    for child in build::supporting_children(resource) {
        apply(&context.client, child).await?;
    }
    let deployment = apply(&context.client, build::deployment(resource, &context.images, live)).await?;
    Ok(serde_json::from_value(deployment)?)
}

async fn diagnose<K: Workload>(
    resource: &K,
    deployment: &Deployment,
    client: &Client,
) -> Result<Option<Problem>, Failure> {
    let namespace = resource.namespace().unwrap_or_default();
    if let Some(router) = resource.router()
        && Api::<Router>::namespaced(client.clone(), &namespace).get_metadata_opt(router).await?.is_none()
    {
        return Ok(Some(Problem {
            reason: "RouterNotFound",
            message: format!("there is no Router named {router} in this namespace"),
        }));
    }
    if status::has_rolled_out(deployment) {
        return Ok(None);
    }
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace)
        .list(&ListParams::default().labels(&resource.selector()))
        .await?;
    Ok(Some(status::why_not_rolled_out(deployment, &pods.items)))
}
