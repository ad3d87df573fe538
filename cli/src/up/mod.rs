//! `baton up`: the manifests of a cluster, as processes on this machine.

mod children;
mod locate;
mod manifests;
mod supervisor;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_crds::names::{ADMIN_PORT, READINESS_PATH, SERVING_PORT};
use baton_crds::{Role, WorkerPool};
use baton_protocol::FleetToken;
use baton_router::KeyTable;
use baton_router::discovery::{Membership, Pool};
use baton_worker::GpuShare;
use baton_worker::download::{Hub, commit_of};
use kube::ResourceExt;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::children::{PoolSettings, RouterChild, RouterPorts, WorkerChild};
use self::manifests::Stack;
use self::supervisor::supervise;
use crate::probe::Prober;

#[derive(clap::Args)]
pub struct Arguments {
    /// A manifest, a folder of them, or - for standard input. Without it, the built-in quickstart
    #[arg(short, long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The serving port, or 0 for any free one
    #[arg(long, default_value_t = SERVING_PORT)]
    port: u16,
    /// The port for health, metrics and inspection, or 0 for any free one
    #[arg(long, default_value_t = ADMIN_PORT)]
    admin_port: u16,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    baton_logging::start("up")?;
    let stack = Stack::read(&arguments.files)?;
    let shutdown = crate::process::shutdown_signal()?;
    let scratch = tempfile::Builder::new()
        .prefix("baton-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir()?;
    let mut children = JoinSet::new();
    let stopping = CancellationToken::new();
    let serve = async {
        let ports = start(&stack, &arguments, scratch.path(), &mut children, &stopping).await?;
        tokio::select! {
            Some(failed) = children.join_next() => failed?,
            Err(error) = greet(&stack, ports) => Err(error),
        }
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        () = shutdown => Ok(()),
    };
    stopping.cancel();
    children.join_all().await;
    outcome
}

/// Returns the router's ports, which change when it has bound them.
async fn start(
    stack: &Stack,
    arguments: &Arguments,
    scratch: &Path,
    children: &mut JoinSet<Result<()>>,
    stopping: &CancellationToken,
) -> Result<watch::Receiver<RouterPorts>> {
    let token_file = scratch.join("fleet-token");
    std::fs::write(&token_file, FleetToken::generate()?)?;
    let api_keys = write_api_keys(stack, scratch)?;
    let mut pools = Vec::new();
    let mut commits = Commits::new();
    for pool in &stack.pools {
        let settings = prepare_pool(stack, pool, scratch, &mut commits).await;
        let settings = settings.with_context(|| format!("WorkerPool {}", pool.name_any()))?;
        pools.push((pool.spec.first_replicas(), settings));
    }

    let membership = watch::Sender::new(membership_without_workers(stack)?);
    let (ports, bound_ports) = watch::channel(RouterPorts {
        serving: arguments.port,
        admin: arguments.admin_port,
    });
    let router = RouterChild {
        name: stack.router.name_any(),
        spec: stack.router.spec.for_process(),
        token_file: token_file.clone(),
        api_keys,
        ports,
        membership: membership.subscribe(),
    };
    children.spawn(supervise(router, stopping.clone()));

    let gpus_of = |WorkerPool { spec, .. }: &WorkerPool| {
        usize::from(spec.gpus) * spec.pods_per_worker() * spec.first_replicas() as usize
    };
    let mut gpu_share = GpuShare {
        first: 0,
        of: stack.pools.iter().map(gpus_of).sum(),
    };
    for (replicas, pool) in pools {
        for replica in 0..replicas {
            let leader = format!("{}-{replica}", pool.name);
            for member in 0..pool.spec.pods_per_worker() {
                let worker = WorkerChild {
                    name: match member {
                        0 => leader.clone(),
                        _ => format!("{leader}.{member}"),
                    },
                    member,
                    leader: leader.clone(),
                    scratch: scratch.join("workers").join(&leader),
                    pool: pool.clone(),
                    gpu_share,
                    token_file: token_file.clone(),
                    membership: membership.clone(),
                };
                children.spawn(supervise(worker, stopping.clone()));
                gpu_share.first += usize::from(pool.spec.gpus);
            }
        }
    }
    Ok(bound_ports)
}

fn membership_without_workers(stack: &Stack) -> Result<Membership> {
    let mut membership = Membership {
        tenants: Some(stack.router.spec.tenants.clone()),
        targets: stack.router.spec.targets,
        ..Membership::default()
    };
    for pool in &stack.pools {
        membership.pools.push(Pool {
            name: pool.name_any(),
            model: pool.spec.model.name.clone(),
            role: pool.spec.role,
            adapters: pool.spec.model.adapter_names(),
            canary_percent: pool.spec.canary.map(|canary| canary.percent),
            awaited: pool.spec.first_replicas() as usize
                * baton_worker::data_parallel_ranks(&pool.spec)?,
        });
    }
    Ok(membership)
}

fn write_api_keys(stack: &Stack, scratch: &Path) -> Result<Option<PathBuf>> {
    let Some(reference) = &stack.router.spec.api_keys_secret_ref else {
        return Ok(None);
    };
    let folder = scratch.join("api-keys");
    std::fs::create_dir(&folder)?;
    let keys = stack
        .secret(&reference.name)
        .context("spec.apiKeysSecretRef")?;
    if let Some(problem) = KeyTable::new(keys).problem {
        bail!("Secret {}: {problem}", reference.name);
    }
    for (tenant, key) in keys {
        std::fs::write(folder.join(tenant), key)?;
    }
    Ok(Some(folder))
}

/// What each `MODEL@REVISION` stands for in this run, so that its pools agree.
type Commits = HashMap<String, String>;

/// Downloads the model here, once, and points the workers at its folder. So a worker that is
/// restarted serves the same commit.
async fn prepare_pool(
    stack: &Stack,
    pool: &WorkerPool,
    scratch: &Path,
    commits: &mut Commits,
) -> Result<PoolSettings> {
    let mut spec = pool.spec.for_process();
    spec.model.adapters.clone_from(&pool.spec.model.adapters);
    baton_worker::check_settings(&spec)?;
    let mut shared_pool_password = None;
    if let Some(shared_pool) = &spec.kv_cache.pool
        && let Some(reference) = &shared_pool.password_secret_ref
    {
        let password = stack.secret_text(reference);
        shared_pool_password = Some(password.context("spec.kvCache.pool.passwordSecretRef")?);
    }
    if let Some(disk) = &mut spec.kv_cache.disk {
        // Like an emptyDir, it outlasts a worker's restart, but not the run.
        let folder = disk.path.get_or_insert_with(|| scratch.to_owned());
        check_disk_folder(folder)?;
    }
    let mut hub = Hub::from_env();
    if let Some(reference) = &spec.model.token_secret_ref {
        let token = stack.secret_text(reference);
        hub.token = Some(token.context("spec.model.tokenSecretRef")?);
    }
    if pool.spec.first_replicas() > 0 {
        let revision = format!("{}@{}", spec.model.name, spec.model.revision_or_main());
        let commit = commits.get(&revision).map(String::as_str);
        let folder = hub.model_folder_at(&spec, commit).await?;
        if spec.model.path.is_none()
            && let Some(commit) = commit_of(&folder)
        {
            commits.insert(revision, commit.to_owned());
        }
        spec.model.path = Some(folder);
    }
    Ok(PoolSettings {
        name: pool.name_any(),
        spec,
        shared_pool_password,
        hub_token: hub.token,
    })
}

/// A worker takes any trouble with its disk for a degraded tier. But a path through a file is a
/// mistake in the manifest.
fn check_disk_folder(folder: &Path) -> Result<()> {
    match std::fs::metadata(folder.join(baton_blocks::tiers::DISK_SUBFOLDER)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => {
            Err(error).with_context(|| format!("cannot use {} for kvCache.disk", folder.display()))
        }
        _ => Ok(()),
    }
}

/// Prints how to use the stack, once it is ready.
async fn greet(stack: &Stack, mut ports: watch::Receiver<RouterPorts>) -> Result<()> {
    if ports.changed().await.is_err() {
        // The router did not start, and its supervisor reports that.
        return Ok(());
    }
    let ports = *ports.borrow();
    let serving = SocketAddr::from((Ipv4Addr::LOCALHOST, ports.serving));
    let admin = SocketAddr::from((Ipv4Addr::LOCALHOST, ports.admin));
    let prober = Prober::new()?;
    while prober.check(admin, READINESS_PATH).await.is_err() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    println!(
        "\nBaton is serving on http://{serving} (admin: http://{admin}). Stop it with Ctrl-C.\n"
    );
    if let Some(command) = example_request(stack, serving) {
        println!("{command}\n");
    }
    Ok(())
}

/// A `curl` command, if any pool can generate.
fn example_request(stack: &Stack, serving: SocketAddr) -> Option<String> {
    let mut pools = stack.pools.iter();
    let pool = pools.find(|pool| pool.spec.role != Role::Prefill)?;
    let body = json!({
        "model": pool.spec.model.name,
        "stream": true,
        "temperature": 0,
        "max_tokens": 64,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
    });
    let body = body.to_string().replace('\'', r"'\''");
    let mut headers = "-H 'Content-Type: application/json'".to_owned();
    if stack.router.spec.api_keys_secret_ref.is_some() {
        headers += r#" -H "Authorization: Bearer $API_KEY""#;
    }
    let url = format!("http://{serving}/v1/chat/completions");
    Some(format!("curl -N {url} {headers} -d '{body}'"))
}
