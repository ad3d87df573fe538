//! The watches that decide when a Router or a WorkerPool is reconciled.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use baton_crds::names::{FLEET_TOKEN_SECRET, FOLLOWERS_SUFFIX};
use baton_crds::{Router, WorkerPool};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Service, ServiceAccount};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::core::{DeserializeGuard, PartialObjectMeta as Meta};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::children::{MANAGED_BY_LABEL, MANAGER, OperatorImage, Owner};
use crate::metrics::{Metrics, Resources};
use crate::reconcile::{Context, reconcile, retry};
use crate::{groups, rotation};

const CONCURRENCY: u16 = 16;
/// A reconcile's own writes come back as events. Waiting a little lets one reconcile take them all.
const DEBOUNCE: Duration = Duration::from_millis(300);

/// The part of a cluster that an operator looks after.
#[derive(Clone)]
pub struct Scope {
    pub client: Client,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
}

/// Reconciles both kinds until it is dropped.
pub async fn run(scope: Scope, image: OperatorImage, metrics: &Metrics) {
    let context = Arc::new(Context::new(scope.client.clone(), image));

    let (wake_pools, pool_wakeups) = unbounded();
    let pools = scope
        .controller::<WorkerPool>(pool_wakeups)
        .owns(
            scope.api::<Meta<NetworkPolicy>>(),
            children_of::<WorkerPool>(),
        )
        .owns(scope.api::<Meta<ConfigMap>>(), children_of::<WorkerPool>());
    let known_pools = pools.store();
    let pools_to_size = pools.store();
    // A pool's status says whether its Router exists.
    let pools = pools.watches(
        scope.api::<Meta<Router>>(),
        watcher::Config::default(),
        move |router| pools_of(&router, &known_pools),
    );

    let (wake_routers, router_wakeups) = unbounded();
    let routers = scope
        .controller::<Router>(router_wakeups)
        .owns(scope.api::<Meta<ServiceAccount>>(), children_of::<Router>())
        .owns(scope.api::<Meta<Role>>(), children_of::<Router>())
        .owns(scope.api::<Meta<RoleBinding>>(), children_of::<Router>());

    let _leading = metrics.report_on(Resources {
        routers: routers.store(),
        pools: pools.store(),
    });
    futures::join!(
        context
            .observer
            .follow(scope.api(), wake_pools.clone(), wake_routers.clone()),
        context.sizes.follow(
            &scope.client,
            &context.observer,
            pools_to_size,
            wake_pools.clone()
        ),
        scope.wake_when_a_token_is_deleted([wake_pools, wake_routers]),
        rotation::run(scope.client.clone(), scope.api()),
        groups::run(scope.client.clone(), scope.api(), scope.api()),
        drive(pools, context.clone()),
        drive(routers, context.clone()),
    );
}

fn children_of<K: Owner>() -> watcher::Config {
    let selector = format!("{MANAGED_BY_LABEL}={MANAGER},{}", K::LABEL);
    watcher::Config::default().labels(&selector)
}

fn pools_of(
    router: &Meta<Router>,
    known_pools: &Store<DeserializeGuard<WorkerPool>>,
) -> Vec<ObjectRef<DeserializeGuard<WorkerPool>>> {
    let mut found = Vec::new();
    for guarded in known_pools.state() {
        if let Ok(pool) = &guarded.0
            && pool.namespace() == router.namespace()
            && pool.spec.router == router.name_any()
        {
            found.push(ObjectRef::from_obj(&*guarded));
        }
    }
    found
}

impl Scope {
    fn api<K>(&self) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned,
    {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// The guard keeps one malformed resource from breaking the watch of all the others. Each of
    /// the `wakeups` reconciles every resource of the kind.
    fn controller<K: Owner>(
        &self,
        wakeups: UnboundedReceiver<()>,
    ) -> Controller<DeserializeGuard<K>> {
        let config = controller::Config::default()
            .concurrency(CONCURRENCY)
            .debounce(DEBOUNCE);
        let owner_of = |pod: Meta<Pod>| {
            let name = pod
                .labels()
                .get(K::LABEL)?
                .trim_end_matches(FOLLOWERS_SUFFIX);
            Some(ObjectRef::new(name).within(&pod.namespace()?))
        };
        Controller::new(self.api(), watcher::Config::default())
            .with_config(config)
            .reconcile_all_on(wakeups)
            .owns(self.api::<Meta<Deployment>>(), children_of::<K>())
            .owns(self.api::<Meta<Service>>(), children_of::<K>())
            .owns(self.api::<Meta<PodDisruptionBudget>>(), children_of::<K>())
            .watches(
                self.api::<Meta<Pod>>(),
                watcher::Config::default().labels(K::LABEL),
                owner_of,
            )
    }

    async fn wake_when_a_token_is_deleted(&self, controllers: [UnboundedSender<()>; 2]) {
        let by_name =
            watcher::Config::default().fields(&format!("metadata.name={FLEET_TOKEN_SECRET}"));
        let mut events = watcher(self.api::<Meta<Secret>>(), by_name)
            .default_backoff()
            .boxed();
        while let Some(event) = events.next().await {
            if let Ok(watcher::Event::Delete(_)) = event {
                for controller in &controllers {
                    let _ = controller.unbounded_send(());
                }
            }
        }
    }
}

async fn drive<K: Owner>(controller: Controller<DeserializeGuard<K>>, context: Arc<Context>) {
    let mut outcomes = std::pin::pin!(controller.run(reconcile, retry, context));
    while let Some(outcome) = outcomes.next().await {
        if let Err(controller::Error::QueueError(error)) = outcome {
            tracing::warn!(%error, "a watch failed");
        }
    }
}
