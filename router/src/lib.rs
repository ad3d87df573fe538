//! The router: speaks OpenAI's and Anthropic's APIs, and sends each request to where its blocks are.
//!
//! ```text
//! api (dialects) ──▶ pipeline ──▶ fleet ──▶ discovery
//!                     ▲    │          │
//!         admin ──────┘    └─▶ text ◀─┘
//! ```
//!
//! An arrow is an import. The pipeline also writes to `metrics` and `explain`, which `admin` reads.
//! The fleet keeps `tenants` up to date.

mod admin;
mod api;
pub mod discovery;
pub mod explain;
mod fleet;
mod metrics;
mod pipeline;
mod server;
mod tenants;
mod text;
mod traffic;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::RouterSpec;
use baton_protocol::FleetToken;
use futures::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use crate::admin::TOKEN_HEADER;
use crate::discovery::Membership;
pub use crate::fleet::Cleared;
use crate::fleet::Fleet;
use crate::pipeline::{Pipeline, Services, Settings};
pub use crate::tenants::KeyTable;
use crate::tenants::{ApiKeys, Tenants};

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

pub struct Router {
    api_routes: axum::Router,
    admin_routes: axum::Router,
    listener: TcpListener,
    admin_listener: TcpListener,
}

impl Router {
    /// Boxed, so that its code is compiled in this crate and not in the binary's.
    pub fn start(options: Options) -> LocalBoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            let listener = bind(options.listen).await?;
            let admin_listener = bind(options.admin_listen).await?;
            let settings = pipeline_settings(&options.spec);
            let tenants = tenants(&options)?;
            let fleet = Fleet::start(
                options.membership,
                options.token.clone(),
                options.spec.placement.disaggregation,
                tenants,
                options.spec.targets.unwrap_or_default(),
            );
            let serving_port = listener.local_addr()?.port();
            let services = Arc::new(Services::new(options.replica, serving_port, fleet));
            let pipeline = Pipeline::new(services.clone(), settings);
            let admin_token = (!options.open_admin).then_some(options.token);
            Ok(Self {
                api_routes: api::routes(pipeline, &options.spec),
                admin_routes: admin::routes(services, admin_token),
                listener,
                admin_listener,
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
            let api = server::serve(self.listener, self.api_routes, stopping.cancelled());
            let never = std::future::pending();
            let admin = server::serve(self.admin_listener, self.admin_routes, never);
            tokio::select! {
                () = api => {}
                () = admin => {}
                () = deadline => {}
            }
        })
    }
}

fn tenants(options: &Options) -> Result<Tenants> {
    let mut keys = None;
    if options.spec.api_keys_secret_ref.is_some() {
        let folder = options.api_keys.clone();
        let folder = folder.context("apiKeysSecretRef is set, but --api-keys is not")?;
        keys = Some(ApiKeys::follow(folder)?);
    }
    Ok(Tenants::new(keys, &options.spec.tenants))
}

fn pipeline_settings(spec: &RouterSpec) -> Settings {
    Settings {
        worker_wait: Duration::from_secs(spec.wait_for_worker_seconds.into()),
        control_tokens: spec.control_tokens_in_messages,
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))
}
