//! The commands that pods run, and that `baton up` runs as its children.
//!
//! A supervised child prints each [`Announcement`] as one line of JSON. It exits when its standard
//! input closes, so that none outlives a parent that was killed. A router reads its membership there.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::names::{
    ADMIN_PORT, HEALTH_PORT_VARIABLE, HOST_VARIABLE, POOL_PASSWORD_VARIABLE, SERVING_PORT,
    TRANSFER_PORT, WORKER_PORT,
};
use baton_protocol::FleetToken;
use baton_router::discovery::{Membership, kubernetes};
use baton_worker::HealthServer;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::logging;

/// What a supervised child tells `baton up`, in this order.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Announcement {
    /// Where it answers health checks.
    Health { health: SocketAddr },
    /// It has started. A router gives its serving and admin addresses, and a worker its gRPC address.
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
    /// A folder with one file a tenant, which holds its key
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
    /// The node that this worker runs on
    #[arg(long, env = "BATON_NODE", default_value = "")]
    node: String,
    /// Its zone. By default, routers take it from discovery
    #[arg(long, env = "BATON_ZONE", default_value = "")]
    zone: String,
    /// Under `baton up`: the GPUs that earlier workers ask for, and that all do
    #[arg(long, hide = true, num_args = 2)]
    gpu_share: Vec<usize>,
}

#[derive(Args)]
pub struct FolderArguments {
    folder: PathBuf,
    /// The user and group that workers run as
    #[arg(long)]
    owner: u32,
}

impl Common {
    fn start<Spec: DeserializeOwned>(&self) -> Result<(Spec, FleetToken)> {
        logging::start(&self.id)?;
        allow_many_connections();
        let spec =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&self.spec));
        Ok((
            spec.context("cannot use the spec")?,
            FleetToken::from_file(self.fleet_token_file.clone())?,
        ))
    }

    /// In a pod, a server listens on every address of the pod's family, so that port forwarding reaches it.
    fn address(&self, port: u16) -> SocketAddr {
        match self.host {
            host if host.is_loopback() => (host, port).into(),
            IpAddr::V4(_) => ([0u8; 4], port).into(),
            IpAddr::V6(_) => ([0u8; 16], port).into(),
        }
    }

    /// Leaves time for a pre-stop pause and for the exit itself.
    fn drain_limit(&self) -> Duration {
        Duration::from_secs(self.grace_seconds.saturating_sub(5))
    }

    fn announce(&self, announcement: Announcement) {
        if self.supervised {
            println!("{}", serde_json::json!(announcement));
        }
    }
}

/// Listens from the call on, not from the first poll.
pub fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The usual soft limit of 1,024 files is below what a router's queue holds.
fn allow_many_connections() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no maximum, and refuses more than this.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum.or(current.max(Some(10_240))),
            maximum,
        },
    );
}

fn follow_parent(on_line: impl FnMut(String) + Send + 'static) {
    std::thread::spawn(|| {
        std::io::stdin()
            .lines()
            .map_while(Result::ok)
            .for_each(on_line);
        std::process::exit(0);
    });
}

async fn cluster() -> Result<kube::Client> {
    kube::Client::try_default()
        .await
        .context("cannot find a cluster; to run without one, use `baton up`")
}

pub async fn run_operator(arguments: OperatorArguments) -> Result<()> {
    logging::start("operator")?;
    let images = baton_operator::Images {
        default: arguments.image,
        pull_policy: arguments.image_pull_policy,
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
    candidate
        .run(
            scope.client.clone(),
            || baton_operator::run(scope.clone(), images.clone()),
            shutdown_signal()?,
        )
        .await;
    Ok(())
}

pub async fn run_router(arguments: RouterArguments) -> Result<()> {
    let RouterArguments {
        common,
        router,
        port,
        admin_port,
        api_keys,
    } = arguments;
    let (spec, token) = common.start()?;
    let shutdown = shutdown_signal()?;
    let membership = match router.filter(|_| !common.supervised) {
        Some(router) => kubernetes::follow(cluster().await?, &router),
        None => {
            let (sender, receiver) = watch::channel(None);
            follow_parent(
                move |line| match serde_json::from_str::<Membership>(&line) {
                    Ok(membership) => drop(sender.send_replace(Some(membership))),
                    Err(error) => tracing::warn!(%error, "cannot read the membership"),
                },
            );
            receiver
        }
    };
    let router = baton_router::Router::start(baton_router::Options {
        replica: common.id.clone(),
        spec,
        listen: common.address(port),
        admin_listen: common.address(admin_port),
        token,
        open_admin: common.supervised,
        api_keys,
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
    let WorkerArguments {
        common,
        port,
        transfer_port,
        health_port,
        node,
        zone,
        gpu_share,
    } = arguments;
    let gpu_share = gpu_share.try_into().map_or_else(
        |_| Default::default(),
        |[first, of]: [usize; 2]| baton_worker::GpuShare { first, of },
    );
    let (spec, token) = common.start()?;
    let mut shutdown = Box::pin(shutdown_signal()?);
    if common.supervised {
        follow_parent(drop);
    }
    let health_server = health_port
        .map(|port| HealthServer::listen(common.address(port)))
        .transpose()?;
    if let Some(server) = &health_server {
        let health = server.address();
        common.announce(Announcement::Health { health });
    }
    let (listen, transfer_listen) = (common.address(port), common.address(transfer_port));
    let hub = baton_worker::download::Hub::from_env();
    let pool_password = std::env::var(POOL_PASSWORD_VARIABLE).ok();
    // A Secret made from a file often ends in a line break.
    let pool_password =
        pool_password.map(|password| password.trim_end_matches(['\r', '\n']).to_owned());
    let options = baton_worker::Options {
        spec,
        host: common.host,
        gpu_share,
        listen,
        transfer_listen,
        token,
        hub,
        pool_password,
        node,
        zone,
    };
    let worker = tokio::select! {
        worker = baton_worker::Worker::start(options) => worker?,
        () = &mut shutdown => return Ok(()),
    };
    if let Some(server) = &health_server {
        worker.report_readiness_to(server);
    }
    common.announce(Announcement::Listening(vec![worker.address()?]));
    worker.serve(shutdown, common.drain_limit()).await
}

/// A node's folder belongs to root. Workers get one subfolder, and the rest stays as it is.
pub fn prepare_folder(FolderArguments { folder, owner }: FolderArguments) -> Result<()> {
    let folder = folder.join(baton_blocks::tiers::DISK_SUBFOLDER);
    let prepare = || {
        if !folder.exists() {
            std::fs::create_dir_all(&folder)?;
            std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o770))?;
        }
        std::os::unix::fs::lchown(&folder, Some(owner), Some(owner))
    };
    // The worker can serve without the tier, and will report it as degraded.
    if let Err(error) = prepare() {
        eprintln!(
            "cannot prepare {} for kvCache.disk: {error}",
            folder.display()
        );
    }
    Ok(())
}

pub fn install(destination: &Path) -> Result<()> {
    let copied = std::env::current_exe().and_then(|binary| std::fs::copy(binary, destination));
    copied
        .map(drop)
        .with_context(|| format!("cannot write {}", destination.display()))
}
