//! The operator. A reconcile builds a resource's [`children`] as plain data, with a [`pod`]
//! template in one of them. It then [`apply`]s those that differ, and writes a [`status`] that says
//! what the pods are doing.

mod adapters;
mod apply;
mod autoscale;
mod children;
mod coldest;
mod commits;
mod controllers;
mod diagnose;
mod events;
mod failure;
mod fleet_token;
mod groups;
mod leader;
mod metrics;
mod observe;
mod pod;
mod problem;
mod reconcile;
mod report;
mod rotation;
mod status;

use futures::future::LocalBoxFuture;
use tokio::net::TcpListener;

pub use crate::children::OperatorImage;
pub use crate::controllers::Scope;
pub use crate::leader::Candidate;

/// Reconciles both kinds whenever `candidate` leads, until `shutdown`.
///
/// Boxed, so that its code is compiled in this crate and not in the binary's.
pub fn run(
    candidate: Candidate,
    scope: Scope,
    image: OperatorImage,
    metrics_listener: Option<TcpListener>,
    shutdown: LocalBoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, ()> {
    Box::pin(async move {
        let metrics = metrics::Metrics::default();
        if let Some(listener) = metrics_listener {
            tokio::spawn(metrics.clone().serve(listener));
        }
        let lead = || controllers::run(scope.clone(), image.clone(), &metrics);
        candidate.run(scope.client.clone(), lead, shutdown).await;
    })
}
