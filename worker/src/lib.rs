//! A worker: the gRPC service, an engine behind it, and the store that moves its KV blocks.
//!
//! ```text
//! routers ◀─gRPC─▶ service ──commands──▶ engine ──fetch──▶ store ◀─TCP─▶ other workers
//!                     ▲                    │                 │
//!                     └── outputs, state ──┴─────────────────┘
//! ```

pub mod download;
mod engine;
mod outputs;
mod publisher;
pub mod scheduler;
mod schema;
mod service;
mod settings;
mod stall_detector;
mod store;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::{Role, WorkerPoolSpec};
use baton_protocol::{FleetToken, wire};
use tokio::net::TcpListener;

pub use crate::engine::GpuShare;
pub use crate::engine::simulated::Timing;
use crate::publisher::Publisher;
pub use crate::settings::check_settings;

/// All TLS comes from `ring`, which kube uses too and which builds in seconds.
pub fn choose_tls_provider() {
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, which the default provider needs a long C build for"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub struct Options {
    pub spec: WorkerPoolSpec,
    /// Where other workers reach this one.
    pub host: IpAddr,
    pub gpu_share: GpuShare,
    pub listen: SocketAddr,
    pub transfer_listen: SocketAddr,
    pub token: FleetToken,
    pub hub: download::Hub,
    /// From `kvCache.pool.passwordSecretRef`.
    pub pool_password: Option<String>,
    pub node: String,
    pub zone: String,
}

/// A worker whose engine is ready. Its ports open only now, so an open port means that it can serve.
pub struct Worker {
    listener: TcpListener,
    service: service::Service,
    token: FleetToken,
    engine: tokio::task::JoinHandle<Result<()>>,
}

impl Worker {
    pub async fn start(options: Options) -> Result<Self> {
        let Options { spec, token, .. } = options;
        check_settings(&spec)?;
        let folder = options.hub.model_folder(&spec).await?;
        let text_files = download::read_text_files(&folder)?;
        let publisher = Publisher::start();
        let (outputs, (commands, inbox)) =
            (outputs::Outputs::default(), engine::Commands::channel());
        let setup = engine::Setup {
            spec: &spec,
            folder: &folder,
            host: options.host,
            gpu_share: options.gpu_share,
            pool_password: options.pool_password.as_deref(),
            token: &token,
            publisher: &publisher,
            outputs: &outputs,
            commands: &commands,
            inbox,
        };
        let engine::Running {
            description,
            store,
            handle: engine,
        } = engine::start(setup).await?;

        let stall_detector = commands.stall_detector.clone();
        publisher.before_publishing(move |load| load.stalled = stall_detector.is_stalled());
        let bind = async |address| {
            TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}"))
        };
        let (listener, transfer_listener) = (
            bind(options.listen).await?,
            bind(options.transfer_listen).await?,
        );
        let hello = wire::Hello {
            incarnation: fastrand::u64(1..),
            role: match spec.role {
                Role::Prefill => wire::Role::Prefill,
                Role::Decode => wire::Role::Decode,
                Role::Both => wire::Role::Both,
            }
            .into(),
            model: Some(wire::Model {
                name: spec.model.name,
                weights_digest: description.weights_digest.to_vec(),
                text_digest: text_files.digest().to_vec(),
                vocab_size: description.vocab_size as u32,
                max_tokens: description.max_tokens as u32,
            }),
            cache_identity: Some(description.cache_identity.clone()),
            cache_groups: description.cache_groups.clone(),
            keeps_its_blocks: !description.lends_blocks,
            topology: Some(wire::Topology {
                node: options.node,
                zone: options.zone,
                devices: description.devices.clone(),
            }),
            transfer_port: transfer_listener.local_addr()?.port().into(),
            pid: std::process::id(),
        };
        tokio::spawn(store.clone().serve(transfer_listener, commands.clone()));
        tracing::info!(role = ?spec.role, max_tokens = description.max_tokens, "ready");
        let service = service::Service::new(service::Parts {
            hello,
            guides: schema::SchemaCompiler::new(description.vocab_size),
            description,
            text_files,
            publisher,
            store,
            outputs,
            commands,
            succession: Default::default(),
        });
        Ok(Self {
            listener,
            service,
            token,
            engine,
        })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until `shutdown`, and then for up to `drain_limit`, until the requests under way have finished.
    pub async fn serve(
        self,
        shutdown: impl Future<Output = ()>,
        drain_limit: Duration,
    ) -> Result<()> {
        let drained = async {
            shutdown.await;
            self.service.drain(drain_limit).await;
        };
        tokio::select! {
            served = self.service.clone().serve(self.listener, self.token) => served,
            stopped = self.engine => stopped?.context("the engine stopped"),
            () = drained => Ok(()),
        }
    }
}
