//! `baton up`: the manifests of a cluster, as processes on this machine.

mod child;
mod jobs;
mod locate;
mod manifests;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use baton_crds::names::{ADMIN_PORT, SERVING_PORT};
use baton_crds::{Role, WorkerPool, WorkerPoolSpec};
use baton_protocol::FleetToken;
use baton_router::discovery::{Membership, Pool};
use baton_worker::download::Hub;
use kube::ResourceExt;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::child::supervise;
use self::jobs::{RouterJob, WorkerJob};
use self::manifests::Stack;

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
    crate::logging::start("up")?;
    let stack = Stack::read(&arguments.files)?;
    let shutdown = crate::process::shutdown_signal()?;
    let scratch = tempfile::Builder::new()
        .prefix("baton-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir()?;
    let (mut children, stopping) = (JoinSet::new(), CancellationToken::new());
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
) -> Result<watch::Receiver<[u16; 2]>> {
    let token_file = scratch.join("fleet-token");
    std::fs::write(&token_file, FleetToken::generate()?)?;
    let api_keys = write_api_keys(stack, scratch)?;
    let mut setups = Vec::new();
    for pool in &stack.pools {
        setups.push(
            worker_setup(stack, pool, scratch)
                .await
                .with_context(|| format!("WorkerPool {}", pool.name_any()))?,
        );
    }

    let pools = stack.pools.iter().map(|pool| Pool {
        name: pool.name_any(),
        model: pool.spec.model.name.clone(),
        role: pool.spec.role,
        awaited: pool.spec.replicas as usize,
    });
    let membership = watch::Sender::new(Membership {
        pools: pools.collect(),
        endpoints: Vec::new(),
    });
    let (ports, bound_ports) = watch::channel([arguments.port, arguments.admin_port]);
    let (name, spec) = (stack.router.name_any(), stack.router.spec.for_process());
    let router = RouterJob {
        name,
        spec,
        token_file: token_file.clone(),
        api_keys,
        ports,
        membership: membership.subscribe(),
    };
    children.spawn(supervise(router, stopping.clone()));
    let all_gpus = stack
        .pools
        .iter()
        .map(|pool| usize::from(pool.spec.gpus) * pool.spec.replicas as usize)
        .sum();
    let mut gpus_taken = 0;
    for (pool, (spec, pool_password)) in stack.pools.iter().zip(setups) {
        for replica in 0..pool.spec.replicas {
            let worker = WorkerJob {
                name: format!("{}-{replica}", pool.name_any()),
                pool: pool.name_any(),
                spec: spec.clone(),
                gpu_share: [gpus_taken, all_gpus],
                pool_password: pool_password.clone(),
                token_file: token_file.clone(),
                membership: membership.clone(),
            };
            gpus_taken += usize::from(pool.spec.gpus);
            children.spawn(supervise(worker, stopping.clone()));
        }
    }
    Ok(bound_ports)
}

fn write_api_keys(stack: &Stack, scratch: &Path) -> Result<Option<PathBuf>> {
    let Some(reference) = &stack.router.spec.api_keys_secret_ref else {
        return Ok(None);
    };
    let folder = scratch.join("api-keys");
    std::fs::create_dir(&folder)?;
    for (tenant, key) in stack
        .secret(&reference.name)
        .context("spec.apiKeysSecretRef")?
    {
        std::fs::write(folder.join(tenant), key)?;
    }
    Ok(Some(folder))
}

/// Downloads the model here, once and with one progress bar, and points the workers at the folder. Also gives the
/// shared pool's password.
async fn worker_setup(
    stack: &Stack,
    pool: &WorkerPool,
    scratch: &Path,
) -> Result<(WorkerPoolSpec, Option<String>)> {
    let mut spec = pool.spec.for_process();
    baton_worker::check_settings(&spec)?;
    let password = spec
        .kv_cache
        .pool
        .as_ref()
        .and_then(|pool| pool.password_secret_ref.as_ref());
    let password = password
        .map(|reference| stack.secret_text(reference))
        .transpose();
    let password = password.context("spec.kvCache.pool.passwordSecretRef")?;
    if let Some(disk) = &mut spec.kv_cache.disk {
        // Like an emptyDir, it outlasts a worker's restart, but not the run.
        let folder = disk.path.get_or_insert_with(|| scratch.to_owned());
        check_disk_folder(folder)?;
    }
    let mut hub = Hub::from_env();
    if let Some(reference) = &spec.model.token_secret_ref {
        hub.token = Some(
            stack
                .secret_text(reference)
                .context("spec.model.tokenSecretRef")?,
        );
    }
    if pool.spec.replicas > 0 {
        spec.model.path = Some(hub.model_folder(&spec).await?);
    }
    Ok((spec, password))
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
async fn greet(stack: &Stack, mut ports: watch::Receiver<[u16; 2]>) -> Result<()> {
    if ports.changed().await.is_err() {
        // The router did not start, and its supervisor reports that.
        return Ok(());
    }
    let [url, admin_url] = ports
        .borrow()
        .map(|port| format!("http://127.0.0.1:{port}"));
    let client = crate::admin::local_client()?;
    while !client
        .get(format!("{admin_url}/readyz"))
        .send()
        .await
        .is_ok_and(|response| response.status().is_success())
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    println!("\nBaton is serving on {url} (admin: {admin_url}). Stop it with Ctrl-C.\n");
    if let Some(pool) = stack
        .pools
        .iter()
        .find(|pool| pool.spec.role != Role::Prefill)
    {
        let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
        let body = json!({"model": pool.spec.model.name, "stream": true, "temperature": 0, "max_tokens": 64, "messages": messages});
        let key = if stack.router.spec.api_keys_secret_ref.is_some() {
            " -H \"Authorization: Bearer $API_KEY\""
        } else {
            ""
        };
        let quoted = body.to_string().replace('\'', r"'\''");
        println!(
            "curl -N {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d '{quoted}'\n"
        );
    }
    Ok(())
}
