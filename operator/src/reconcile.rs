//! One reconcile, for either kind.

use std::sync::Arc;
use std::time::Duration;

use baton_crds::{Router, Status};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{self, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::runtime::controller::Action;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::{FIELD_MANAGER, Failure, apply};
use crate::build::{self, Images, Workload};
use crate::observe::Observations;
use crate::status::{self, Problem};
use crate::{coldest, diagnose, fleet_token};

/// Watches bring every change. This is for one that a broken watch has missed.
const RESYNC: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(5);

pub struct Context {
    pub client: Client,
    images: Images,
    pub observations: Observations,
    events: Recorder,
}

impl Context {
    pub fn new(client: Client, images: Images, observations: Observations) -> Self {
        Self {
            events: Recorder::new(client.clone(), FIELD_MANAGER.into()),
            client,
            images,
            observations,
        }
    }
}

#[tracing::instrument(skip_all, fields(kind = %K::kind(&()), namespace = resource.namespace(), resource = resource.name_any()))]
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
    let live = Api::<Deployment>::namespaced(client.clone(), &namespace)
        .get_opt(&resource.deployment_name())
        .await?;
    let applied = apply_children(resource, live.as_ref(), &context).await;
    let (problem, look_again) = match &applied {
        Ok(deployment) => examine(resource, deployment, client).await?,
        // The child changed under us, and the next try will see how.
        Err(Failure::Api(kube::Error::Api(status))) if status.code == 409 => {
            return Ok(Action::requeue(Duration::ZERO));
        }
        Err(failure) => (
            Some(Problem {
                reason: "ApplyFailed",
                message: failure.to_string(),
            }),
            RETRY,
        ),
    };
    let findings = resource
        .router()
        .and_then(|_| context.observations.of(&namespace, &resource.name_any()));
    let status = status::build(
        resource,
        applied.as_ref().ok().or(live.as_ref()),
        problem,
        findings,
        jiff::Timestamp::now(),
    );
    if resource.status() != Some(&status) {
        let patch =
            json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "status": status});
        let api = Api::<K>::namespaced(client.clone(), &namespace);
        api.patch_status(
            &resource.name_any(),
            &PatchParams::apply(FIELD_MANAGER).force(),
            &Patch::Apply(patch),
        )
        .await?;
        announce(resource, &status, &context.events).await;
    }
    applied.map(|_| Action::requeue(look_again))
}

/// An Event for each condition whose reason has changed, unless that is routine.
async fn announce<K: Workload>(resource: &K, status: &Status, events: &Recorder) {
    let earlier = resource
        .status()
        .map_or(&[][..], |status| &status.conditions);
    for condition in &status.conditions {
        let is_known = earlier
            .iter()
            .any(|old| (&old.type_, &old.reason) == (&condition.type_, &condition.reason));
        let is_routine = condition.reason == diagnose::PROGRESSING
            || (condition.status == "True" && condition.type_ != "Ready");
        if !is_known && !is_routine {
            let type_ = if condition.status == "True" {
                EventType::Normal
            } else {
                EventType::Warning
            };
            let (reason, note) = (condition.reason.clone(), Some(condition.message.clone()));
            let event = Event {
                type_,
                reason,
                note,
                action: "Reconcile".into(),
                secondary: None,
            };
            if let Err(error) = events.publish(&event, &resource.object_ref(&())).await {
                tracing::warn!(%error, "cannot record an event");
            }
        }
    }
}

pub fn retry<K: Workload>(
    resource: Arc<DeserializeGuard<K>>,
    failure: &Failure,
    _: Arc<Context>,
) -> Action {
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
    let wanted = build::deployment(resource, &context.images, live);
    if let Some((live, router)) = live
        .filter(|live| coldest::has_choice(live, &wanted))
        .zip(resource.router())
        && let Err(error) = coldest::mark(context, live, router).await
    {
        tracing::warn!(%error, "cannot tell which worker is coldest; Kubernetes will choose");
    }
    Ok(serde_json::from_value(
        apply(&context.client, wanted).await?,
    )?)
}

/// Why the resource is not ready, and when to look again.
async fn examine<K: Workload>(
    resource: &K,
    deployment: &Deployment,
    client: &Client,
) -> Result<(Option<Problem>, Duration), Failure> {
    let namespace = resource.namespace().unwrap_or_default();
    if let Some(router) = resource.router()
        && Api::<Router>::namespaced(client.clone(), &namespace)
            .get_metadata_opt(router)
            .await?
            .is_none()
    {
        let message = format!("there is no Router named {router} in this namespace");
        return Ok((
            Some(Problem {
                reason: "RouterNotFound",
                message,
            }),
            RESYNC,
        ));
    }
    if diagnose::has_rolled_out(deployment) {
        return Ok((None, RESYNC));
    }
    // The API server's cache will do, since a pod's next change brings another reconcile.
    let (cached, mut failed_mounts, mut look_again) =
        (ListParams::default().match_any(), Vec::new(), RESYNC);
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace)
        .list(&cached.labels(&resource.selector()))
        .await?
        .items;
    if pods.iter().any(diagnose::is_being_created) {
        let events = Api::<v1::Event>::namespaced(client.clone(), &namespace);
        (failed_mounts, look_again) = (
            events
                .list(&ListParams::default().fields("reason=FailedMount"))
                .await?
                .items,
            RETRY,
        );
    }
    Ok((
        Some(diagnose::why_not_rolled_out(
            deployment,
            &pods,
            &failed_mounts,
        )),
        look_again,
    ))
}
