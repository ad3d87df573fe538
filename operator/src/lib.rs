//! The operator. A reconcile builds a resource's children as plain data ([`build`]), applies those that
//! differ ([`apply`]), and reports what the pods are doing ([`status`]).

mod apply;
mod build;
mod coldest;
mod diagnose;
mod fleet_token;
mod leader;
mod observe;
mod reconcile;
mod status;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use baton_crds::names::FLEET_TOKEN_SECRET;
use baton_crds::{Router, WorkerPool};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Secret, Service, ServiceAccount};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::core::{DeserializeGuard, PartialObjectMeta as Meta};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

pub use crate::build::Images;
use crate::build::{MANAGED_BY, Workload};
pub use crate::leader::Candidate;
use crate::observe::Observations;
use crate::reconcile::{Context, reconcile, retry};

const CONCURRENCY: u16 = 16;
/// A reconcile's own writes come back as events, which one more reconcile can then take together.
const DEBOUNCE: Duration = Duration::from_millis(300);

/// The part of a cluster that an operator looks after.
#[derive(Clone)]
pub struct Scope {
    pub client: Client,
    /// Without one, all of them.
    pub namespace: Option<String>,
}

/// Reconciles both kinds until it is dropped.
pub async fn run(scope: Scope, images: Images) {
    let context = Arc::new(Context::new(
        scope.client.clone(),
        images,
        Observations::new(scope.client.clone()),
    ));
    let ((wake_pools, pool_news), (wake_routers, router_news)) = (unbounded(), unbounded());
    let pools = scope
        .controller::<WorkerPool>(pool_news)
        .owns(scope.api::<Meta<NetworkPolicy>>(), ours::<WorkerPool>());
    let known_pools = pools.store();
    // A pool's status says whether its Router exists.
    let pools = pools.watches(
        scope.api::<Meta<Router>>(),
        watcher::Config::default(),
        move |router| {
            let names_it = |pool: &WorkerPool| {
                pool.namespace() == router.namespace() && pool.spec.router == router.name_any()
            };
            let pools = known_pools
                .state()
                .into_iter()
                .filter(|pool| pool.0.as_ref().is_ok_and(names_it));
            pools
                .map(|pool| ObjectRef::from_obj(&*pool))
                .collect::<Vec<_>>()
        },
    );
    let routers = scope
        .controller::<Router>(router_news)
        .owns(scope.api::<Meta<ServiceAccount>>(), ours::<Router>())
        .owns(scope.api::<Meta<Role>>(), ours::<Router>())
        .owns(scope.api::<Meta<RoleBinding>>(), ours::<Router>());
    futures::join!(
        context.observations.follow(scope.api(), wake_pools.clone()),
        scope.wake_when_a_token_goes([wake_pools, wake_routers]),
        drive(pools, context.clone()),
        drive(routers, context.clone()),
    );
}

fn ours<K: Workload>() -> watcher::Config {
    watcher::Config::default().labels(&format!(
        "{}={},{}",
        MANAGED_BY.0,
        MANAGED_BY.1,
        K::POD_LABEL
    ))
}

impl Scope {
    fn api<
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + Debug
            + DeserializeOwned,
    >(
        &self,
    ) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// The guard keeps one malformed resource from breaking the watch of all the others.
    fn controller<K: Workload>(
        &self,
        news: UnboundedReceiver<()>,
    ) -> Controller<DeserializeGuard<K>> {
        Controller::new(self.api(), watcher::Config::default())
            .with_config(
                controller::Config::default()
                    .concurrency(CONCURRENCY)
                    .debounce(DEBOUNCE),
            )
            .reconcile_all_on(news)
            .owns(self.api::<Meta<Deployment>>(), ours::<K>())
            .owns(self.api::<Meta<Service>>(), ours::<K>())
            .owns(self.api::<Meta<PodDisruptionBudget>>(), ours::<K>())
            .watches(
                self.api::<Meta<Pod>>(),
                watcher::Config::default().labels(K::POD_LABEL),
                |pod| {
                    Some(ObjectRef::new(pod.labels().get(K::POD_LABEL)?).within(&pod.namespace()?))
                },
            )
    }

    async fn wake_when_a_token_goes(&self, controllers: [UnboundedSender<()>; 2]) {
        let by_name =
            watcher::Config::default().fields(&format!("metadata.name={FLEET_TOKEN_SECRET}"));
        let mut events = watcher(self.api::<Meta<Secret>>(), by_name)
            .default_backoff()
            .boxed();
        while let Some(event) = events.next().await {
            if let Ok(watcher::Event::Delete(_)) = event {
                controllers
                    .iter()
                    .for_each(|controller| _ = controller.unbounded_send(()));
            }
        }
    }
}

async fn drive<K: Workload>(controller: Controller<DeserializeGuard<K>>, context: Arc<Context>) {
    let report = async |outcome| {
        if let Err(controller::Error::QueueError(error)) = outcome {
            tracing::warn!(%error, "a watch failed");
        }
    };
    controller
        .run(reconcile, retry, context)
        .for_each(report)
        .await;
}
