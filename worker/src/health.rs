//! Tells the kubelet, or `baton up`, whether the worker is alive and whether it can serve.
//!
//! `/healthz` answers from before the download until the end of the drain, so that neither is taken
//! for a fault. It falls silent when the process is frozen or its runtime is stuck. `/readyz` also
//! needs an engine that has started and is not stalled.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use baton_crds::names::{LIVENESS_PATH, READINESS_PATH};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::stall_detector::StallDetector;

/// One for each of its ranks on this node, once the engine has started.
type Engine = Arc<OnceLock<Vec<StallDetector>>>;

/// Dropping it closes the port. So a worker that has failed, and then hangs on its way out, is
/// killed like a frozen one.
pub struct HealthServer {
    address: SocketAddr,
    engine: Engine,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl HealthServer {
    pub fn listen(address: SocketAddr) -> Result<Self> {
        let listener = std::net::TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let engine = Engine::default();
        let routes = axum::Router::new()
            .route(LIVENESS_PATH, get(async || "ok\n"))
            .route(READINESS_PATH, get(readiness))
            .with_state(engine.clone());
        let server = axum::serve(TcpListener::from_std(listener)?, routes);
        Ok(Self {
            address,
            engine,
            _task: AbortOnDropHandle::new(tokio::spawn(server.into_future())),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn engine_has_started(&self, stall_detectors: &[StallDetector]) {
        self.engine.get_or_init(|| stall_detectors.to_vec());
    }
}

async fn readiness(State(engine): State<Engine>) -> (StatusCode, &'static str) {
    match engine.get() {
        None => (StatusCode::SERVICE_UNAVAILABLE, "it is starting\n"),
        Some(ranks) if ranks.iter().any(StallDetector::is_stalled) => {
            (StatusCode::SERVICE_UNAVAILABLE, "its engine is stalled\n")
        }
        Some(_) => (StatusCode::OK, "ok\n"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_worker_is_alive_throughout_and_ready_while_its_engine_is() {
        let server = HealthServer::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let client = crate::tls::local_http_client().build().unwrap();
        let passes = async |path: &str| {
            let url = format!("http://{}{path}", server.address());
            client.get(url).send().await.unwrap().status().is_success()
        };
        assert!(passes(LIVENESS_PATH).await);
        assert!(!passes(READINESS_PATH).await);

        let stall_detector = StallDetector::default();
        server.engine_has_started(std::slice::from_ref(&stall_detector));
        assert!(passes(READINESS_PATH).await);

        stall_detector.record_progress();
        while !stall_detector.is_stalled() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        assert!(passes(LIVENESS_PATH).await);
        assert!(!passes(READINESS_PATH).await);

        stall_detector.mark_idle_unless(|| false);
        assert!(passes(READINESS_PATH).await);
    }
}
