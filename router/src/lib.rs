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
mod metrics;
mod server;
mod text;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::RouterSpec;
use baton_protocol::FleetToken;
use futures::future::LocalBoxFuture;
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
    control_tokens: baton_crds::ControlTokensInMessages,
    /// Turns at parsing and tokenising large bodies, so that they leave cores to the streams.
    heavy_work: Arc<Semaphore>,
}

impl App {
    fn start(options: Options) -> Result<Self> {
        let mut keys = None;
        if options.spec.api_keys_secret_ref.is_some() {
            let folder = options
                .api_keys
                .context("apiKeysSecretRef is set, but --api-keys is not")?;
            keys = Some(api::ApiKeys::follow(folder)?);
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Ok(Self {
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
            control_tokens: options.spec.control_tokens_in_messages,
            admission: admission::Admission::default(),
            worker_wait: Duration::from_secs(options.spec.wait_for_worker_seconds.into()),
            heavy_work: Arc::new(Semaphore::new((cores - 1).max(1))),
        })
    }
}

pub struct Router {
    app: Arc<App>,
    listener: TcpListener,
    admin_listener: TcpListener,
}

impl Router {
    /// Boxed, so that its code is compiled in this crate and not in the binary's.
    pub fn start(options: Options) -> LocalBoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            Ok(Self {
                listener: bind(options.listen).await?,
                admin_listener: bind(options.admin_listen).await?,
                app: Arc::new(App::start(options)?),
            })
        })
    }

    /// The serving address and the admin address.
    pub fn addresses(&self) -> std::io::Result<[SocketAddr; 2]> {
        Ok([
            self.listener.local_addr()?,
            self.admin_listener.local_addr()?,
        ])
    }

    /// Serves until `shutdown`, and then for up to `drain_limit`, until the streams under way have
    /// finished.
    pub fn serve<'a>(
        self,
        shutdown: impl Future<Output = ()> + 'a,
        drain_limit: Duration,
    ) -> LocalBoxFuture<'a, ()> {
        self.serve_boxed(Box::pin(shutdown), drain_limit)
    }

    /// Boxed and not generic, for the same reason as [`Self::start`].
    fn serve_boxed(
        self,
        shutdown: LocalBoxFuture<'_, ()>,
        drain_limit: Duration,
    ) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            let stopping = CancellationToken::new();
            let deadline = async {
                shutdown.await;
                stopping.cancel();
                tokio::time::sleep(drain_limit).await;
                tracing::warn!("stopping with streams under way");
            };
            let api_routes = api::routes(self.app.clone());
            let admin_routes = admin::routes(self.app);
            tokio::select! {
                () = server::serve(self.listener, api_routes, stopping.cancelled()) => {}
                () = server::serve(self.admin_listener, admin_routes, std::future::pending()) => {}
                () = deadline => {}
            }
        })
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))
}
