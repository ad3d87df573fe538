//! Finds pools by their Services, workers by their EndpointSlices, and tenants and targets on the Router's own
//! Service.

use std::net::SocketAddr;

use baton_crds::names::{
    ADAPTERS_ANNOTATION, CANARY_ANNOTATION, MODEL_ANNOTATION, POOL_LABEL, ROLE_ANNOTATION,
    SERVES_LABEL, TARGETS_ANNOTATION, TENANTS_ANNOTATION,
};
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::reflector::Store;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use super::{Endpoint, Membership, Pool};

/// Follows the pools of `router` in the client's namespace. While the API server is away, the last
/// view stands.
pub fn follow(client: Client, router: &str) -> watch::Receiver<Option<Membership>> {
    let config = watcher::Config::default().labels(&format!("{SERVES_LABEL}={router}"));
    let (services, service_writer) = reflector::store();
    let (slices, slice_writer) = reflector::store();
    let service_events = watcher(
        Api::<Service>::default_namespaced(client.clone()),
        config.clone(),
    );
    let slice_events = watcher(Api::<EndpointSlice>::default_namespaced(client), config);
    let mut events = stream::select(
        service_events
            .default_backoff()
            .reflect(service_writer)
            .map(|event| event.map(drop))
            .boxed(),
        slice_events
            .default_backoff()
            .reflect(slice_writer)
            .map(|event| event.map(drop))
            .boxed(),
    );
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            if let Err(error) = event {
                tracing::warn!(%error, "cannot watch for workers; keeping those already known");
            } else if let Some(membership) = membership(&services, &slices) {
                sender.send_replace(Some(membership));
            }
        }
    });
    receiver
}

/// `None` until both kinds have been listed once.
fn membership(services: &Store<Service>, slices: &Store<EndpointSlice>) -> Option<Membership> {
    let are_listed = services.wait_until_ready().now_or_never().is_some()
        && slices.wait_until_ready().now_or_never().is_some();
    if !are_listed {
        return None;
    }
    let mut membership = Membership {
        tenants: Some(Vec::new()),
        targets: Some(Default::default()),
        ..Membership::default()
    };
    for service in services.state() {
        membership.pools.extend(pool(&service));
        if let Some(json) = service.annotations().get(TARGETS_ANNOTATION) {
            membership.targets = serde_json::from_str(json).ok();
        }
        if let Some(json) = service.annotations().get(TENANTS_ANNOTATION) {
            let tenants = serde_json::from_str(json);
            let warn = |error: &_| tracing::warn!(%error, "keeping the tenants that are known");
            membership.tenants = tenants.inspect_err(warn).ok();
        }
    }
    for slice in slices.state() {
        membership.endpoints.extend(endpoints(&slice));
    }
    Some(membership)
}

fn pool(service: &Service) -> Option<Pool> {
    let adapters = service.annotations().get(ADAPTERS_ANNOTATION);
    let canary = service.annotations().get(CANARY_ANNOTATION);
    Some(Pool {
        canary_percent: canary.and_then(|percent| percent.parse().ok()),
        adapters: adapters
            .and_then(|names| serde_json::from_str(names).ok())
            .unwrap_or_default(),
        name: service.labels().get(POOL_LABEL)?.clone(),
        model: service.annotations().get(MODEL_ANNOTATION)?.clone(),
        role: serde_json::from_value(service.annotations().get(ROLE_ANNOTATION)?.as_str().into())
            .ok()?,
        awaited: 0,
    })
}

/// Unready and terminating ones too: a worker says for itself whether it can serve.
fn endpoints(slice: &EndpointSlice) -> impl Iterator<Item = Endpoint> {
    slice.endpoints.iter().filter_map(|endpoint| {
        let port = slice
            .ports
            .as_ref()?
            .iter()
            .find(|port| port.name.as_deref() == Some("grpc"))?
            .port?;
        Some(Endpoint {
            id: endpoint.target_ref.as_ref()?.name.clone()?,
            pool: slice.labels().get(POOL_LABEL)?.clone(),
            address: SocketAddr::new(
                endpoint.addresses.first()?.parse().ok()?,
                port.try_into().ok()?,
            ),
            node: endpoint.node_name.clone().unwrap_or_default(),
            zone: endpoint.zone.clone().unwrap_or_default(),
        })
    })
}
