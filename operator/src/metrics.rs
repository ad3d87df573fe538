//! `GET /metrics`: whether this replica leads, and how many replicas each resource has and should
//! have. Routers cannot report that, since they see neither a pod that never starts nor their own
//! absence.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use baton_crds::{Role, Router, Status, WorkerPool};
use baton_protocol::open_metrics::{CONTENT_TYPE, escape_label};
use kube::ResourceExt;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::Store;
use parking_lot::Mutex;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

type Labels = Vec<(&'static str, String)>;

/// Holds the resources while this replica leads.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Option<Resources>>>);

#[derive(Clone)]
pub struct Resources {
    pub routers: Store<DeserializeGuard<Router>>,
    pub pools: Store<DeserializeGuard<WorkerPool>>,
}

/// Dropping it ends the report.
pub struct Leading(Metrics);

impl Drop for Leading {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

impl Metrics {
    pub fn report_on(&self, resources: Resources) -> Leading {
        *self.0.lock() = Some(resources);
        Leading(self.clone())
    }

    pub async fn serve(self, listener: TcpListener) {
        let routes = axum::Router::new()
            .route("/metrics", get(respond))
            .with_state(self);
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::warn!(%error, "cannot serve metrics");
        }
    }
}

async fn respond(State(metrics): State<Metrics>) -> impl IntoResponse {
    let resources = metrics.0.lock().clone();
    let mut registry = Registry::with_prefix("baton_operator");
    let leader = Gauge::<i64>::default();
    leader.set(resources.is_some().into());
    registry.register("leader", "1 on the replica that reconciles", leader);
    if let Some(resources) = resources {
        add_replicas(&mut registry, &resources);
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], text)
}

fn add_replicas(registry: &mut Registry, resources: &Resources) {
    let [desired, ready] = [
        (
            "desired_replicas",
            "Routers or workers that there should be",
        ),
        ("ready_replicas", "Routers or workers that are ready"),
    ]
    .map(|(name, help)| {
        let family = Family::<Labels, Gauge>::default();
        registry.register(name, help, family.clone());
        family
    });
    let add = |labels: Labels, status: Option<&Status>| {
        if let Some(status) = status
            && let Some(wanted) = status.desired_replicas
        {
            desired.get_or_create(&labels).set(wanted.into());
            ready
                .get_or_create(&labels)
                .set(status.ready_replicas.into());
        }
    };
    for router in resources
        .routers
        .state()
        .iter()
        .flat_map(|guarded| &guarded.0)
    {
        let labels = vec![
            ("namespace", router.namespace().unwrap_or_default()),
            ("router", router.name_any()),
            ("role", "router".into()),
        ];
        add(labels, router.status.as_ref());
    }
    for pool in resources
        .pools
        .state()
        .iter()
        .flat_map(|guarded| &guarded.0)
    {
        let role = if pool.spec.role == Role::Prefill {
            "prefill"
        } else {
            "decode"
        };
        let labels = vec![
            ("namespace", pool.namespace().unwrap_or_default()),
            ("router", escape_label(&pool.spec.router)),
            ("role", role.into()),
            ("pool", pool.name_any()),
            ("model", escape_label(&pool.spec.model.name)),
        ];
        add(labels, pool.status.as_ref());
    }
}
