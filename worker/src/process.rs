//! A worker's process from start to end: it joins its group, starts its engine, serves and drains.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_protocol::FleetToken;
use baton_protocol::wire::{Device, TextFiles};
use futures::future::{LocalBoxFuture, join_all};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::command::Commands;
use crate::engine::{self, RankSetup, Setup};
use crate::group::{Follower, Group, Joining, Leader, Readiness};
use crate::health::HealthServer;
use crate::lora::{self, Copies, Library, List};
use crate::options::{Membership, Options};
use crate::reporter::Reporter;
use crate::service::Service;
use crate::settings::check_settings;
use crate::stall_detector::{HUNG_AFTER_SECONDS, StallDetector};
use crate::store::Store;
use crate::{hello, limits, text_files};

/// A worker whose engine is ready. Its gRPC port opens only now, which shows that it can serve.
pub struct Worker {
    /// One for each data-parallel rank on this node.
    services: Vec<(Service, TcpListener)>,
    stall_detectors: Vec<StallDetector>,
    token: FleetToken,
    group: Group,
    engine: JoinHandle<Result<()>>,
}

impl Worker {
    /// This and [`Self::serve`] are boxed, so that they are compiled in this crate, not the
    /// binary's.
    pub fn start(options: Options) -> LocalBoxFuture<'static, Result<Self>> {
        Box::pin(Self::start_unboxed(options))
    }

    async fn start_unboxed(mut options: Options) -> Result<Self> {
        check_settings(&options.spec)?;
        let commit = options.commit.as_deref();
        let folder = options.hub.model_folder_at(&options.spec, commit).await?;
        let memory_problem = limits::fit(&mut options.spec, &folder)?;
        if let Some(problem) = &memory_problem {
            tracing::warn!(problem, "the caches do not fit");
        }
        let spec = &options.spec;
        let text_files = Arc::new(text_files::read(&folder, spec)?.files);

        let mut gpus = Vec::new();
        if spec.engine.kind.is_external() {
            gpus = options.gpu_share.devices(spec.gpus);
        }
        let count = engine::split(spec)?.ranks_of(0).len();
        let ranks = (0..count).map(|index| RankSetup::new(spec, &gpus, index, count));
        let ranks: Vec<RankSetup> = ranks.collect();
        let group = form_group(&options, gpus, &ranks[0].reporter).await?;
        tokio::select! {
            error = group.broken() => Err(error),
            worker = Self::start_in(group.clone(), &options, &folder, text_files, ranks, memory_problem) => worker,
        }
    }

    async fn start_in(
        group: Group,
        options: &Options,
        folder: &Path,
        text_files: Arc<TextFiles>,
        ranks: Vec<RankSetup>,
        memory_problem: Option<String>,
    ) -> Result<Self> {
        let setup = Setup {
            spec: &options.spec,
            folder,
            host: options.host,
            gpu_share: options.gpu_share,
            shared_pool_password: options.pool_password.as_deref(),
            token: &options.token,
            group: &group,
        };
        let channels = ranks.iter().map(|rank| {
            (
                rank.reporter.clone(),
                rank.outputs.clone(),
                rank.commands.clone(),
            )
        });
        let channels: Vec<_> = channels.collect();
        let copies = options.spec.model.adapters.as_ref().map(|_| {
            Copies::new(
                options.adapter_copies.clone(),
                options.hub.clone(),
                group.followers(),
            )
        });
        let mut started = engine::start(&setup, ranks).await?;
        let mut loras = None;
        match (copies, &group, started.lora_host) {
            (Some(copies), Group::Follower(follower), _) => {
                tokio::spawn(copies.serve(follower.clone()));
            }
            (Some(copies), Group::Leader(_), Some(host)) => {
                let reporters = channels.iter().map(|(reporter, ..)| reporter.clone());
                let library = Library::new(host, copies, reporters.collect());
                tokio::select! {
                    listed = list_loras(library.clone(), options, folder) => listed?,
                    stopped = &mut started.handle => return Err(engine_failure(stopped?)),
                }
                loras = Some(library);
            }
            _ => {}
        }

        let mut readiness = Readiness {
            weights_digest: started.weights_digest,
            ..Readiness::default()
        };
        if let Some(store) = started.part_store {
            // Nothing reads these commands, since only the leader ends leases.
            let (commands, _) = Commands::channel();
            readiness.transfer_port =
                Some(serve_pulls(store, options.transfer_listen, commands).await?);
        }
        let split = engine::split(&options.spec)?;
        let numbers = split.ranks_of(group.member());
        // Routers learn the other ranks' ports from rank 0, so any will do.
        let any_port = SocketAddr::new(options.listen.ip(), 0);
        let mut listeners = Vec::new();
        for _ in numbers
            .clone()
            .take(started.ranks.len())
            .filter(|rank| *rank > 0)
        {
            let listener = bind(any_port).await?;
            readiness.rank_ports.push(listener.local_addr()?.port());
            listeners.push(listener);
        }
        let others = tokio::select! {
            others = group.await_all_ready(readiness.clone()) => others?,
            stopped = &mut started.handle => return Err(engine_failure(stopped?)),
        };
        if group.member() == 0 {
            listeners.insert(0, bind(options.listen).await?);
        }

        let mut services = Vec::new();
        let mut stall_detectors = Vec::new();
        for ((number, rank), (reporter, outputs, commands)) in
            numbers.zip(started.ranks).zip(channels)
        {
            let address = if number == 0 {
                options.transfer_listen
            } else {
                any_port
            };
            let transfer_port = serve_pulls(rank.store.clone(), address, commands.clone()).await?;
            let mut hello = hello::of_rank(
                options,
                &rank.description,
                folder,
                &text_files,
                transfer_port,
            );
            hello.memory_problem = memory_problem.clone().unwrap_or_default();
            hello.data_parallel_rank = (split.data > 1).then_some(number as u32);
            if number == 0 {
                hello::add_group(&mut hello, &readiness, group.followers(), &others);
            }
            let max_tokens = rank.description.max_tokens;
            tracing::info!(role = ?options.spec.role, max_tokens, "ready");
            stall_detectors.push(commands.stall_detector.clone());
            services.push(Service::new(
                hello,
                text_files.clone(),
                rank,
                loras.clone(),
                reporter,
                outputs,
                commands,
            ));
        }
        Ok(Self {
            services: services.into_iter().zip(listeners).collect(),
            stall_detectors,
            token: options.token.clone(),
            group,
            engine: started.handle,
        })
    }

    /// Where discovery is to find it. `None` for a follower.
    pub fn address(&self) -> std::io::Result<Option<SocketAddr>> {
        let first = self.services.first().filter(|_| self.group.member() == 0);
        first.map(|(_, listener)| listener.local_addr()).transpose()
    }

    pub fn report_readiness_to(&self, server: &HealthServer) {
        server.engine_has_started(&self.stall_detectors);
    }

    /// Serves until `shutdown`, or that of another member, and then for up to `drain_limit`, until
    /// its requests have finished.
    pub fn serve(
        self,
        shutdown: LocalBoxFuture<'static, ()>,
        drain_limit: Duration,
    ) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(self.serve_unboxed(shutdown, drain_limit))
    }

    async fn serve_unboxed(
        self,
        shutdown: LocalBoxFuture<'static, ()>,
        drain_limit: Duration,
    ) -> Result<()> {
        let (services, listeners): (Vec<Service>, Vec<_>) = self.services.into_iter().unzip();
        let drained = async {
            tokio::select! {
                () = shutdown => self.group.leave(),
                () = self.group.leaving() => tracing::info!("draining, since another member stops"),
            }
            join_all(services.iter().map(|service| service.drain(drain_limit))).await;
            self.group.await_all_drained().await;
        };
        let mut servers: FuturesUnordered<_> = services
            .iter()
            .zip(listeners)
            .map(|(service, listener)| service.clone().serve(listener, self.token.clone()))
            .collect();
        let detectors = self.stall_detectors.iter();
        let mut hangs: FuturesUnordered<_> = detectors.map(StallDetector::until_hung).collect();
        tokio::select! {
            // A group that has drained then breaks up, which is no failure.
            biased;
            () = drained => Ok(()),
            stopped = self.engine => Err(engine_failure(stopped?)),
            error = self.group.broken() => Err(error),
            Some(served) = servers.next() => served,
            Some(()) = hangs.next() => {
                bail!("the engine has made no progress for {HUNG_AFTER_SECONDS} s")
            }
        }
    }
}

fn engine_failure(outcome: Result<()>) -> anyhow::Error {
    const STOPPED: &str = "the engine stopped";
    match outcome {
        Ok(()) => anyhow::anyhow!(STOPPED),
        Err(error) => error.context(STOPPED),
    }
}

/// Returns when every member has the model, and may start its engine.
async fn form_group(options: &Options, gpus: Vec<Device>, reporter: &Reporter) -> Result<Group> {
    let nodes = options.spec.pods_per_worker();
    match &options.membership {
        _ if nodes == 1 => Ok(Group::Leader(Arc::default())),
        Membership::Leader(leading) => {
            let Options {
                id, host, token, ..
            } = options;
            let leader = Leader::gather(leading, id, *host, nodes, token, reporter).await?;
            Ok(Group::Leader(Arc::new(leader)))
        }
        Membership::Follower(following) => {
            let joining = Joining {
                leader: following.leader.clone(),
                member: following.member,
                id: options.id.clone(),
                pid: std::process::id(),
                topology: options.topology(gpus),
            };
            let follower = Follower::join(following, joining, &options.token).await;
            Ok(Group::Follower(follower))
        }
    }
}

async fn list_loras(library: Arc<Library>, options: &Options, model_folder: &Path) -> Result<()> {
    let list = match &options.adapters_file {
        Some(file) => List::File(file.clone()),
        None => List::Fixed(options.spec.model.listed_adapters().to_vec()),
    };
    lora::start(library, list, options.hub.clone(), model_folder).await
}

/// Returns the port.
async fn serve_pulls(store: Store, address: SocketAddr, commands: Commands) -> Result<u16> {
    let listener = bind(address).await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(store.serve(listener, commands));
    Ok(port)
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))
}
