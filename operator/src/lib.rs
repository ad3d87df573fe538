//! The operator. A reconcile builds a resource's children as plain data ([`build`]), applies those that
//! differ ([`apply`]), and reports what the pods are doing ([`status`]).

mod apply;
mod build;
mod fleet_token;
mod observe;
mod reconcile;
mod status;

use std::sync::Arc;

use baton_crds::{Router, WorkerPool};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::core::{DeserializeGuard, PartialObjectMeta};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::{Controller, controller, watcher};
use kube::{Api, Client, ResourceExt};

pub use crate::build::Images;
use crate::build::{MANAGED_BY, Workload};
use crate::reconcile::{Context, reconcile, retry};

const CONCURRENCY: u16 = 16;

/// Reconciles both kinds in every namespace, until the process ends.
pub async fn run(client: Client, images: Images) {
    let context = Arc::new(Context { client: client.clone(), images, observations: Default::default() });
    let pools = controller_for::<WorkerPool>(&client);
    let known_pools = pools.store();
    // A pool's status says whether its Router exists.
    let pools = pools.watches(
        Api::<PartialObjectMeta<Router>>::all(client.clone()),
        watcher::Config::default(),
        move |router| {
            let names_it =
                |pool: &WorkerPool| pool.namespace() == router.namespace() && pool.spec.router == router.name_any();
            let pools = known_pools.state().into_iter().filter(|pool| pool.0.as_ref().is_ok_and(names_it));
            pools.map(|pool| ObjectRef::from_obj(&*pool)).collect::<Vec<_>>()
        },
    );
    let (changed, news) = futures::channel::mpsc::unbounded();
    let pools = pools.reconcile_all_on(news);
    let observing = context.observations.clone().follow(client.clone(), Api::all(client.clone()), changed);
    futures::join!(observing, drive(pools, context.clone()), drive(controller_for::<Router>(&client), context));
}

/// The guard keeps one malformed resource from breaking the watch of all the others.
fn controller_for<K: Workload>(client: &Client) -> Controller<DeserializeGuard<K>> {
    let ours = watcher::Config::default().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1));
    let pods = watcher::Config::default().labels(K::POD_LABEL);
    Controller::new(Api::all(client.clone()), watcher::Config::default())
        .with_config(controller::Config::default().concurrency(CONCURRENCY))
        .owns(Api::<PartialObjectMeta<Deployment>>::all(client.clone()), ours.clone())
        .owns(Api::<PartialObjectMeta<Service>>::all(client.clone()), ours)
        .watches(Api::<PartialObjectMeta<Pod>>::all(client.clone()), pods, |pod| {
            Some(ObjectRef::new(pod.labels().get(K::POD_LABEL)?).within(&pod.namespace()?))
        })
}

async fn drive<K: Workload>(controller: Controller<DeserializeGuard<K>>, context: Arc<Context>) {
    let report = async |outcome| {
        if let Err(controller::Error::QueueError(error)) = outcome {
            tracing::warn!(%error, "a watch failed");
        }
    };
    controller.run(reconcile, retry, context).for_each(report).await;
}
