//! The router: speaks OpenAI's API, and sends each request to where its blocks are.
//!
//! ```text
//! discovery ──▶ fleet (links, index, booked load) ◀── placement
//!                                  ▲
//! api ──▶ text ──▶ admission ──▶ generation   admin ──▶ topology, explain, metrics
//! ```

mod admin;
mod admission;
mod api;
pub mod discovery;
pub mod explain;
mod fleet;
mod generation;
pub mod index;
mod metrics;
pub mod placement;
mod server;
mod text;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::RouterSpec;
use baton_protocol::FleetToken;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

pub use crate::admin::TOKEN_HEADER;
use crate::discovery::Membership;
pub use crate::fleet::Cleared;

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
    admission: admission::Admission,
    worker_wait: Duration,
    /// Turns at parsing and tokenising large bodies, so that they leave cores to the streams.
    heavy_work: Arc<Semaphore>,
}

pub struct Router {
    app: Arc<App>,
    listener: TcpListener,
    admin_listener: TcpListener,
}

impl Router {
    pub async fn start(options: Options) -> Result<Self> {
        let bind = async |address| {
            TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}"))
        };
        let (listener, admin_listener) = (
            bind(options.listen).await?,
            bind(options.admin_listen).await?,
        );
        let keys = match options.spec.api_keys_secret_ref {
            Some(_) => {
                Some(api::ApiKeys::follow(options.api_keys.context(
                    "apiKeysSecretRef is set, but --api-keys is not",
                )?)?)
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
            admission: admission::Admission::default(),
            worker_wait: Duration::from_secs(options.spec.wait_for_worker_seconds.into()),
            heavy_work: Arc::new(Semaphore::new(
                std::thread::available_parallelism()
                    .map_or(1, |cores| cores.get() - 1)
                    .max(1),
            )),
        };
        Ok(Self {
            app: Arc::new(app),
            listener,
            admin_listener,
        })
    }

    /// The serving address and the admin address.
    pub fn addresses(&self) -> std::io::Result<[SocketAddr; 2]> {
        Ok([
            self.listener.local_addr()?,
            self.admin_listener.local_addr()?,
        ])
    }

    /// Serves until `shutdown`, and then for up to `drain_limit`, until the streams under way have finished.
    pub async fn serve(self, shutdown: impl Future<Output = ()>, drain_limit: Duration) {
        let stopping = CancellationToken::new();
        let deadline = async {
            shutdown.await;
            stopping.cancel();
            tokio::time::sleep(drain_limit).await;
            tracing::warn!("stopping with streams under way");
        };
        tokio::select! {
            () = server::serve(self.listener, api::routes(self.app.clone()), stopping.cancelled()) => {}
            () = server::serve(self.admin_listener, admin::routes(self.app), std::future::pending()) => {}
            () = deadline => {}
        }
    }
}
