//! The router: speaks OpenAI's API, and sends each request to where its blocks are.
//!
//! ```text
//! discovery ──▶ fleet (links, index, booked load) ◀── placement
//!                 ▲
//! api ──▶ text ──▶ generation                 admin ──▶ topology, explain, metrics
//! ```

mod admin;
mod api;
pub mod discovery;
pub mod explain;
mod fleet;
mod generation;
pub mod index;
mod metrics;
pub mod placement;
mod text;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use baton_crds::RouterSpec;
use baton_protocol::FleetToken;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use crate::admin::TOKEN_HEADER;
use crate::discovery::Membership;
pub use crate::fleet::Cleared;

/// Inside Kubernetes' default grace period of 30 s, with the pod's pre-stop pause.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

pub struct Options {
    /// Names this replica in request ids.
    pub replica: String,
    pub spec: RouterSpec,
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub token: FleetToken,
    /// Whether the admin routes answer without the fleet token.
    pub open_admin: bool,
    /// Where the Secret of `apiKeysSecretRef` is mounted.
    pub api_keys: Option<PathBuf>,
    /// `None` until discovery has looked once.
    pub membership: watch::Receiver<Option<Membership>>,
}

/// What every handler shares.
struct App {
    replica: String,
    fleet: Arc<fleet::Fleet>,
    keys: Option<Arc<api::ApiKeys>>,
    admin_token: Option<FleetToken>,
    explanations: explain::Archive,
    metrics: metrics::Metrics,
}

pub struct Router {
    app: Arc<App>,
    listener: TcpListener,
    admin_listener: TcpListener,
}

impl Router {
    pub async fn start(options: Options) -> Result<Self> {
        let bind =
            async |address| TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"));
        let (listener, admin_listener) = (bind(options.listen).await?, bind(options.admin_listen).await?);
        let keys = match options.spec.api_keys_secret_ref {
            Some(_) => {
                Some(api::ApiKeys::follow(options.api_keys.context("apiKeysSecretRef is set, but --api-keys is not")?)?)
            }
            None => None,
        };
        let app = App {
            replica: options.replica,
            fleet: fleet::Fleet::start(
                options.membership,
                options.token.clone(),
                options.spec.placement.disaggregation,
            ),
            keys,
            admin_token: (!options.open_admin).then_some(options.token),
            explanations: explain::Archive::default(),
            metrics: metrics::Metrics::default(),
        };
        Ok(Self { app: Arc::new(app), listener, admin_listener })
    }

    /// The serving address and the admin address.
    pub fn addresses(&self) -> std::io::Result<[SocketAddr; 2]> {
        Ok([self.listener.local_addr()?, self.admin_listener.local_addr()?])
    }

    /// Serves until `shutdown`, and then until the streams under way have finished.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let stopping = CancellationToken::new();
        // Without this, a stream's small writes wait up to 40 ms for an acknowledgement.
        let listener = self.listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let serving = axum::serve(listener, api::routes(self.app.clone()))
            .with_graceful_shutdown(stopping.clone().cancelled_owned());
        let deadline = async {
            shutdown.await;
            stopping.cancel();
            tokio::time::sleep(DRAIN_LIMIT).await;
            tracing::warn!("stopping with streams under way");
        };
        tokio::select! {
            served = serving => Ok(served?),
            served = axum::serve(self.admin_listener, admin::routes(self.app)) => Ok(served?),
            () = deadline => Ok(()),
        }
    }
}
