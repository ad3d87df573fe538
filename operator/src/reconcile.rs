//! One reconcile, for either kind.

use std::sync::Arc;
use std::time::Duration;

use baton_crds::{Router, Status};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{self, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::runtime::controller::Action;
use kube::runtime::events::EventType;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::apply;
use crate::autoscale::Sizes;
use crate::children::{DeploymentPlan, MANAGER, OperatorImage, Owner, wanted_replicas};
use crate::failure::{Failure, is_conflict};
use crate::observe::Observer;
use crate::problem::{Problem, Reason};
use crate::status::Findings;
use crate::{adapters, coldest, commits, diagnose, events, fleet_token, status};

/// Watches bring every change. This is for one that a broken watch has missed.
const RESYNC: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(5);

pub struct Context {
    client: Client,
    image: OperatorImage,
    pub observer: Observer,
    pub sizes: Sizes,
}

impl Context {
    pub fn new(client: Client, image: OperatorImage) -> Self {
        Self {
            sizes: Sizes::default(),
            observer: Observer::new(client.clone()),
            client,
            image,
        }
    }
}

struct Applied {
    /// As it now is.
    deployment: Deployment,
    /// For a pool's status.
    commit: Option<String>,
}

struct Readiness {
    /// `None` if the resource is ready.
    problem: Option<Problem>,
    look_again_after: Duration,
}

#[tracing::instrument(
    skip_all,
    fields(
        kind = %K::kind(&()),
        namespace = resource.namespace(),
        resource = resource.name_any(),
    )
)]
pub async fn reconcile<K: Owner>(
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
    let namespace = resource.namespace().unwrap_or_default();
    let deployments = Api::<Deployment>::namespaced(context.client.clone(), &namespace);
    let live = deployments.get_opt(&resource.child_name()).await?;

    let sizing = resource.autoscaling().map(|limits| {
        let present = live
            .as_ref()
            .map_or(limits.limit(1), |live| wanted_replicas(live) as u32);
        context
            .sizes
            .of(resource.uid().unwrap_or_default(), present)
    });
    let sized = sizing
        .as_ref()
        .map(|sizing| resource.with_replicas(sizing.size as i32));
    let resource = sized.as_ref().unwrap_or(resource);

    let applied = apply_children(resource, live.as_ref(), &context).await;
    let readiness = match &applied {
        Ok(applied) => examine(resource, &applied.deployment, &context.client).await?,
        Err(Failure::OwnerGone) => return Ok(Action::await_change()),
        // Somebody else has changed the child, and the next try will see how.
        Err(Failure::Api(error)) if is_conflict(error) => {
            return Ok(Action::requeue(Duration::ZERO));
        }
        Err(failure) => Readiness {
            problem: Some(
                Problem::new(Reason::ApplyFailed, failure.to_string())
                    .lasting_if(failure.is_lasting()),
            ),
            look_again_after: RETRY,
        },
    };
    let (deployment, commit) = match &applied {
        Ok(applied) => (Some(&applied.deployment), applied.commit.clone()),
        Err(_) => (live.as_ref(), status::commit_of(resource)),
    };
    let findings = Findings {
        deployment,
        commit,
        sizing,
        operator_image: context.image.for_pods_of(resource),
        lacks_router: resource
            .router()
            .is_some_and(|router| context.observer.has_no_answer_from(&namespace, router)),
        why_not_ready: readiness.problem,
        report: context
            .observer
            .of_pool(resource)
            .filter(|_| resource.is_pool()),
        router_report: context
            .observer
            .of_router(resource)
            .filter(|_| !resource.is_pool()),
    };
    let status = status::build(resource, findings, jiff::Timestamp::now());
    if resource.status() != Some(&status) {
        write_status(resource, &status, &context.client).await?;
        record_events(resource, &status, &context.client).await;
    }
    applied?;
    Ok(Action::requeue(readiness.look_again_after))
}

pub fn retry<K: Owner>(
    resource: Arc<DeserializeGuard<K>>,
    failure: &Failure,
    _: Arc<Context>,
) -> Action {
    tracing::warn!(
        kind = %K::kind(&()),
        namespace = resource.namespace(),
        name = resource.name_any(),
        %failure,
        "reconcile failed"
    );
    Action::requeue(RETRY)
}

async fn apply_children<K: Owner>(
    resource: &K,
    live: Option<&Deployment>,
    context: &Context,
) -> Result<Applied, Failure> {
    let client = &context.client;
    fleet_token::ensure(client, resource).await?;
    for child in resource.supporting_children() {
        apply(client, child).await?;
    }
    if let Some(child) = resource.optional_child() {
        match apply(client, child).await {
            Ok(_) | Err(Failure::NameTaken { .. }) => {}
            Err(failure) => return Err(failure),
        }
    }
    if resource.is_pool() {
        adapters::publish(client, resource).await?;
    }
    let plan = DeploymentPlan::new(resource, &context.image, live);
    if let Some(live) = live
        && let Some(router) = resource.router()
        && plan.removes_some_pods_of(live)
    {
        let namespace = resource.namespace().unwrap_or_default();
        let pods = Api::namespaced(client.clone(), &namespace);
        let pool = resource.name_any();
        if let Err(error) = coldest::rank(&pods, &context.observer, router, &pool).await {
            tracing::warn!(%error, "cannot tell which worker is coldest; Kubernetes will choose");
        }
    }
    let deployment = apply(client, plan.into_child()).await?;
    let deployment = serde_json::from_value(deployment)?;
    let commit = if resource.is_pool() {
        commits::settle(client, resource, &deployment).await?
    } else {
        None
    };
    Ok(Applied { deployment, commit })
}

async fn examine<K: Owner>(
    resource: &K,
    deployment: &Deployment,
    client: &Client,
) -> Result<Readiness, Failure> {
    let namespace = resource.namespace().unwrap_or_default();
    let mut readiness = Readiness {
        problem: None,
        look_again_after: RESYNC,
    };
    if let Some(router) = resource.router() {
        let routers = Api::<Router>::namespaced(client.clone(), &namespace);
        if routers.get_metadata_opt(router).await?.is_none() {
            let message = format!("there is no Router named {router} in this namespace");
            readiness.problem = Some(Problem::new(Reason::RouterNotFound, message));
            return Ok(readiness);
        }
    }
    if diagnose::has_rolled_out(deployment) {
        return Ok(readiness);
    }

    // The API server's cache will do, since a pod's next change brings another reconcile.
    let from_cache = ListParams::default().match_any();
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace)
        .list(&from_cache.labels(&resource.selector_with_followers()))
        .await?
        .items;
    let mut failed_mounts = Vec::new();
    // A volume that cannot be mounted shows only in Events, which are not watched.
    if pods.iter().any(diagnose::is_being_created) {
        failed_mounts = Api::<v1::Event>::namespaced(client.clone(), &namespace)
            .list(&ListParams::default().fields("reason=FailedMount"))
            .await?
            .items;
        readiness.look_again_after = RETRY;
    }
    readiness.problem = Some(diagnose::why_not_rolled_out(
        deployment,
        &pods,
        &failed_mounts,
    ));
    Ok(readiness)
}

async fn write_status<K: Owner>(
    resource: &K,
    status: &Status,
    client: &Client,
) -> Result<(), Failure> {
    let api = Api::<K>::namespaced(client.clone(), &resource.namespace().unwrap_or_default());
    let patch = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "status": status});
    let forced = PatchParams::apply(MANAGER).force();
    api.patch_status(&resource.name_any(), &forced, &Patch::Apply(patch))
        .await?;
    Ok(())
}

async fn record_events<K: Owner>(resource: &K, status: &Status, client: &Client) {
    for condition in status::notable_changes(resource, status) {
        let type_ = if condition.status == "True" {
            EventType::Normal
        } else {
            EventType::Warning
        };
        events::record(
            client,
            resource,
            type_,
            &condition.reason,
            condition.message.clone(),
        )
        .await;
    }
}
