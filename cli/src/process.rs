//! The commands that pods run, and that `baton up` runs as its children.
//!
//! A supervised child prints each [`Announcement`] as one line of JSON. It exits when its standard
//! input closes, so that none outlives a parent that was killed. A router reads its membership
//! there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::WorkerPoolSpec;
use baton_crds::names::{
    ADAPTER_COPIES_VARIABLE, ADAPTERS_FILE_VARIABLE, ADMIN_PORT,
    ENGINE_CHOOSES_BLOCK_SIZE_VARIABLE, GROUP_PORT, HEALTH_PORT_VARIABLE, HOST_VARIABLE,
    LEADER_FILE_VARIABLE, LEADER_VARIABLE, MEMBER_VARIABLE, POOL_PASSWORD_VARIABLE, SERVING_PORT,
    TRANSFER_PORT, WORKER_PORT,
};
use baton_protocol::FleetToken;
use baton_router::discovery::{Membership, kubernetes};
use baton_worker::{Following, GpuShare, HealthServer, Leading};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// The end of the grace period is left for a pod's pre-stop pause and for the exit itself.
const SECONDS_TO_EXIT: u64 = 5;
/// macOS reports no hard limit on open files, and refuses a soft limit above this.
const MACOS_MAX_FILES: u64 = 10_240;

/// What a supervised child tells `baton up`, in this order.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Announcement {
    /// Where it answers health checks.
    Health { health: SocketAddr },
    /// It has started. A router gives its serving and admin addresses, a worker its gRPC
    /// address, and a follower none.
    Listening(Vec<SocketAddr>),
}

#[derive(Args)]
pub struct OperatorArguments {
    /// The image that router and worker pods run by default
    #[arg(long, env = "BATON_IMAGE")]
    image: String,
    /// Their pull policy
    #[arg(long, env = "BATON_IMAGE_PULL_POLICY", default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// The image for the Native engine with GPUs. By default, --image with -cuda added to its tag
    #[arg(long, env = "BATON_CUDA_IMAGE")]
    cuda_image: Option<String>,
    /// Replace running pods that have another image, unless their resource names it
    #[arg(long, env = "BATON_UPGRADE_PODS")]
    upgrade_pods: bool,
    /// Leave pods' user and group to the cluster, as OpenShift asks
    #[arg(long, env = "BATON_NO_FIXED_USER")]
    no_fixed_user: bool,
    /// The port for /metrics. By default, there is none
    #[arg(long, env = "BATON_METRICS_PORT")]
    metrics_port: Option<u16>,
    /// The address that it listens on
    #[arg(long, env = HOST_VARIABLE, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The one namespace to look after. By default, all
    #[arg(long)]
    namespace: Option<String>,
    /// The Lease, in the operator's own namespace, by which its replicas choose a leader
    #[arg(long, default_value = "baton-operator")]
    lease: String,
    /// This replica's name
    #[arg(long, env = "HOSTNAME", default_value = "operator")]
    id: String,
}

#[derive(Args)]
struct Common {
    /// The resource's spec, as JSON
    #[arg(long, env = "BATON_SPEC")]
    spec: String,
    /// This replica's name
    #[arg(long, env = "BATON_ID")]
    id: String,
    /// The address to listen on
    #[arg(long, env = HOST_VARIABLE, default_value = "127.0.0.1")]
    host: IpAddr,
    /// A file that holds the fleet token
    #[arg(long, env = "BATON_FLEET_TOKEN_FILE")]
    fleet_token_file: PathBuf,
    /// How long it has from SIGTERM until it is killed
    #[arg(long, env = "BATON_GRACE_SECONDS", default_value_t = 30)]
    grace_seconds: u64,
    /// Run as a child of `baton up`
    #[arg(long, hide = true)]
    supervised: bool,
}

#[derive(Args)]
pub struct RouterArguments {
    #[command(flatten)]
    common: Common,
    /// The Router whose pools to serve, in this pod's namespace
    #[arg(long, env = "BATON_ROUTER", required_unless_present = "supervised")]
    router: Option<String>,
    /// The serving port
    #[arg(long, default_value_t = SERVING_PORT)]
    port: u16,
    /// The port for health, metrics and inspection
    #[arg(long, default_value_t = ADMIN_PORT)]
    admin_port: u16,
    /// A folder with one file per tenant, which holds its keys
    #[arg(long, env = "BATON_API_KEYS")]
    api_keys: Option<PathBuf>,
}

#[derive(Args)]
pub struct WorkerArguments {
    #[command(flatten)]
    common: Common,
    /// The gRPC port
    #[arg(long, default_value_t = WORKER_PORT)]
    port: u16,
    /// The port that serves KV blocks to other workers
    #[arg(long, default_value_t = TRANSFER_PORT)]
    transfer_port: u16,
    /// The port for /healthz and /readyz. By default, there is none
    #[arg(long, env = HEALTH_PORT_VARIABLE)]
    health_port: Option<u16>,
    /// With several nodes: the port on which a leader waits for its followers
    #[arg(long, default_value_t = GROUP_PORT)]
    group_port: u16,
    /// With several nodes: this pod's number among them. The leader is 0
    #[arg(long, env = MEMBER_VARIABLE, default_value_t = 0)]
    member: usize,
    /// For a follower: its leader's name
    #[arg(long, env = LEADER_VARIABLE)]
    leader: Option<String>,
    /// A file from which followers read their leader's address. A leader that is given one writes it
    #[arg(long, env = LEADER_FILE_VARIABLE)]
    leader_file: Option<PathBuf>,
    /// A file that lists the pool's adapters as JSON, in place of the spec. It may change
    #[arg(long, env = ADAPTERS_FILE_VARIABLE)]
    adapters_file: Option<PathBuf>,
    /// A folder of its own, for copies of the adapters that are loaded. By default, the temporary one
    #[arg(long, env = ADAPTER_COPIES_VARIABLE)]
    adapter_copies: Option<PathBuf>,
    /// The node that this worker runs on
    #[arg(long, env = "BATON_NODE", default_value = "")]
    node: String,
    /// Its zone. By default, routers take it from discovery
    #[arg(long, env = "BATON_ZONE", default_value = "")]
    zone: String,
    /// Under `baton up`: how many GPUs the workers before this one ask for, and how many all do
    #[arg(long, hide = true, num_args = 2)]
    gpu_share: Vec<usize>,
}

impl Common {
    fn set_up_process(&self) -> Result<()> {
        baton_logging::start(&self.id)?;
        allow_many_connections();
        Ok(())
    }

    fn fleet_token(&self) -> Result<FleetToken> {
        Ok(FleetToken::from_file(self.fleet_token_file.clone())?)
    }

    fn address(&self, port: u16) -> SocketAddr {
        listening_address(self.host, port)
    }

    fn drain_limit(&self) -> Duration {
        Duration::from_secs(self.grace_seconds.saturating_sub(SECONDS_TO_EXIT))
    }

    fn announce(&self, announcement: Announcement) {
        if self.supervised {
            println!("{}", serde_json::json!(announcement));
        }
    }
}

/// In a pod, a server listens on every address of the pod's family, so that port forwarding reaches
/// it.
fn listening_address(host: IpAddr, port: u16) -> SocketAddr {
    match host {
        host if host.is_loopback() => (host, port).into(),
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
    }
}

/// Ends on SIGTERM or SIGINT. It listens from the call on, not from the first poll.
pub fn shutdown_signal() -> Result<Pin<Box<dyn Future<Output = ()> + Send>>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(Box::pin(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }))
}

/// The usual soft limit of 1,024 files is below what a router's queue holds.
fn allow_many_connections() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = match maximum {
        Some(maximum) => maximum,
        None => current.unwrap_or(0).max(MACOS_MAX_FILES),
    };
    let current = Some(raised);
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// Passes on each line that `baton up` sends, and ends the process when `baton up` has gone.
fn follow_parent(mut on_line: impl FnMut(String) + Send + 'static) {
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            on_line(line);
        }
        std::process::exit(0);
    });
}

fn membership_from_parent() -> watch::Receiver<Option<Membership>> {
    let (sender, receiver) = watch::channel(None);
    follow_parent(move |line| match serde_json::from_str(&line) {
        Ok(membership) => {
            sender.send_replace(Some(membership));
        }
        Err(error) => tracing::warn!(%error, "cannot read the membership"),
    });
    receiver
}

pub fn parse_spec<Spec: DeserializeOwned>(json: &str) -> Result<Spec> {
    let mut json = serde_json::Deserializer::from_str(json);
    serde_path_to_error::deserialize(&mut json).context("cannot use the spec")
}

async fn cluster() -> Result<kube::Client> {
    kube::Client::try_default()
        .await
        .context("cannot find a cluster; to run without one, use `baton up`")
}

pub async fn run_operator(arguments: OperatorArguments) -> Result<()> {
    baton_logging::start("operator")?;
    let image = baton_operator::OperatorImage {
        name: arguments.image,
        pull_policy: arguments.image_pull_policy,
        cuda_name: arguments.cuda_image,
        has_fixed_user: !arguments.no_fixed_user,
        upgrades_pods: arguments.upgrade_pods,
    };
    let scope = baton_operator::Scope {
        client: cluster().await?,
        namespace: arguments.namespace,
    };
    let identity = format!("{}_{:08x}", arguments.id, fastrand::u32(..));
    let candidate = baton_operator::Candidate {
        lease: arguments.lease,
        identity,
    };
    let mut metrics_listener = None;
    if let Some(port) = arguments.metrics_port {
        let address = listening_address(arguments.host, port);
        let listener = tokio::net::TcpListener::bind(address).await;
        metrics_listener = Some(listener.with_context(|| format!("cannot listen on {address}"))?);
    }
    baton_operator::run(
        candidate,
        scope,
        image,
        metrics_listener,
        shutdown_signal()?,
    )
    .await;
    Ok(())
}

pub async fn run_router(arguments: RouterArguments) -> Result<()> {
    let common = &arguments.common;
    common.set_up_process()?;
    let spec = parse_spec(&common.spec)?;
    let token = common.fleet_token()?;
    let shutdown = shutdown_signal()?;
    let membership = match &arguments.router {
        Some(router) if !common.supervised => kubernetes::follow(cluster().await?, router),
        _ => membership_from_parent(),
    };
    let router = baton_router::Router::start(baton_router::Options {
        replica: common.id.clone(),
        spec,
        listen: common.address(arguments.port),
        admin_listen: common.address(arguments.admin_port),
        token,
        open_admin: common.supervised,
        api_keys: arguments.api_keys,
        membership,
    })
    .await?;
    let [serving, admin] = router.addresses()?;
    common.announce(Announcement::Health { health: admin });
    common.announce(Announcement::Listening(vec![serving, admin]));
    router.serve(shutdown, common.drain_limit()).await;
    Ok(())
}

pub async fn run_worker(arguments: WorkerArguments) -> Result<()> {
    let common = &arguments.common;
    common.set_up_process()?;
    let gpu_share = match arguments.gpu_share[..] {
        [first, of] => GpuShare { first, of },
        _ => GpuShare::default(),
    };
    let mut spec: WorkerPoolSpec = parse_spec(&common.spec)?;
    if std::env::var_os(ENGINE_CHOOSES_BLOCK_SIZE_VARIABLE).is_some() {
        spec.kv_cache.block_size = None;
    }
    let mut options = baton_worker::Options {
        id: common.id.clone(),
        membership: place_in_group(&arguments)?,
        spec,
        commit: None,
        host: common.host,
        gpu_share,
        listen: common.address(arguments.port),
        transfer_listen: common.address(arguments.transfer_port),
        token: common.fleet_token()?,
        hub: baton_worker::download::Hub::from_env(),
        pool_password: shared_pool_password(),
        adapters_file: arguments.adapters_file,
        adapter_copies: arguments.adapter_copies.unwrap_or_else(std::env::temp_dir),
        node: arguments.node,
        zone: arguments.zone,
    };
    let mut shutdown = shutdown_signal()?;
    if common.supervised {
        follow_parent(|_line| {});
    }
    let mut health_server = None;
    if let Some(port) = arguments.health_port {
        let server = HealthServer::listen(common.address(port))?;
        let health = server.address();
        common.announce(Announcement::Health { health });
        health_server = Some(server);
    }
    let start = async {
        options.commit = crate::commit::await_decision().await?;
        baton_worker::Worker::start(options).await
    };
    let worker = tokio::select! {
        worker = start => worker?,
        () = &mut shutdown => return Ok(()),
    };
    if let Some(server) = &health_server {
        worker.report_readiness_to(server);
    }
    common.announce(Announcement::Listening(Vec::from_iter(worker.address()?)));
    worker.serve(shutdown, common.drain_limit()).await
}

fn place_in_group(arguments: &WorkerArguments) -> Result<baton_worker::Membership> {
    let address_file = arguments.leader_file.clone();
    if arguments.member == 0 {
        return Ok(baton_worker::Membership::Leader(Leading {
            listen: arguments.common.address(arguments.group_port),
            address_file,
        }));
    }
    Ok(baton_worker::Membership::Follower(Following {
        member: arguments.member,
        leader: arguments
            .leader
            .clone()
            .context("a follower needs --leader")?,
        address_file: address_file.context("a follower needs --leader-file")?,
    }))
}

fn shared_pool_password() -> Option<String> {
    let password = std::env::var(POOL_PASSWORD_VARIABLE).ok()?;
    // A Secret made from a file often ends in a line break.
    Some(password.trim_end_matches(['\r', '\n']).to_owned())
}
