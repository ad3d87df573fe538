//! Runs vLLM so that none of its processes outlives the worker.

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow};
use baton_crds::WorkerPoolSpec;
use tokio::process::{Child, Command};

use super::arguments;
use crate::engine::gpus::GpuShare;

pub const CONNECTOR_SOCKET: &str = "connector";

const CONNECTOR: [(&str, &str); 5] = [
    (
        "__init__.py",
        include_str!("../../../connector/baton_connector/__init__.py"),
    ),
    (
        "connector.py",
        include_str!("../../../connector/baton_connector/connector.py"),
    ),
    (
        "describe.py",
        include_str!("../../../connector/baton_connector/describe.py"),
    ),
    (
        "link.py",
        include_str!("../../../connector/baton_connector/link.py"),
    ),
    (
        "relay.py",
        include_str!("../../../connector/baton_connector/relay.py"),
    ),
];
/// It leads vLLM's process group. However the worker ends, its input closes, and it takes the group with it.
const GUARD: &str = r#"read -r _; rm -rf "$0"; kill -s KILL 0"#;

/// A private folder for the connector and the sockets, and the guard that cleans up.
pub struct Home {
    pub folder: PathBuf,
    program: PathBuf,
    guard: Child,
}

pub fn free_port() -> Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?
        .local_addr()?
        .port())
}

impl Home {
    pub fn new() -> Result<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let program = std::env::split_paths(&path)
            .map(|folder| folder.join("vllm"))
            .find(|program| program.is_file());
        let program = program.context("engine.kind is VLLM, but there is no `vllm` on PATH")?;
        let private = PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new()
            .prefix("vllm-")
            .permissions(private)
            .tempdir()?
            .keep();
        let mut guard = Command::new("sh");
        guard
            .args(["-c", GUARD])
            .arg(&folder)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        let guard = guard.spawn().context("cannot start `sh`")?;
        let package = folder.join("python/baton_connector");
        std::fs::create_dir_all(&package)?;
        CONNECTOR
            .iter()
            .try_for_each(|(name, source)| std::fs::write(package.join(name), source))?;
        Ok(Self {
            folder,
            program,
            guard,
        })
    }

    /// `host` is where other workers reach this one.
    pub fn spawn(
        &self,
        spec: &WorkerPoolSpec,
        model: &Path,
        port: u16,
        host: IpAddr,
        share: GpuShare,
    ) -> Result<Child> {
        let inherited = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let python_path = [self.folder.join("python")]
            .into_iter()
            .chain(inherited.iter().flat_map(std::env::split_paths));
        let mut command = Command::new(&self.program);
        command.args(arguments::build(spec, model, &self.folder, port));
        command.env("PYTHONPATH", std::env::join_paths(python_path)?);
        command.env("BATON_CONNECTOR_SOCKET", self.folder.join(CONNECTOR_SOCKET));
        // For /reset_prefix_cache.
        command
            .env("VLLM_SERVER_DEV_MODE", "1")
            .env_remove("VLLM_API_KEY");
        if arguments::uses_nixl(spec) {
            command.env("VLLM_NIXL_SIDE_CHANNEL_HOST", host.to_string());
            command.env("VLLM_NIXL_SIDE_CHANNEL_PORT", free_port()?.to_string());
        } else {
            // Its processes talk only to each other.
            command.env("VLLM_HOST_IP", "127.0.0.1");
        }
        if share.of > usize::from(spec.gpus) && spec.gpus > 0 {
            let uuids: Vec<_> = (0..spec.gpus.into())
                .filter_map(|gpu| Some(share.facts(gpu)?.uuid))
                .collect();
            command.env("CUDA_VISIBLE_DEVICES", uuids.join(","));
        }
        // A supervised worker's standard output is for its parent.
        command.stdin(Stdio::null()).stdout(std::io::stderr());
        command.process_group(self.guard.id().context("the guard process has ended")? as i32);
        command
            .spawn()
            .with_context(|| format!("cannot start {}", self.program.display()))
    }
}

pub async fn exit_of(child: &mut Child) -> anyhow::Error {
    match child.wait().await {
        Ok(status) => anyhow!("vLLM has ended ({status}); its log is above"),
        Err(error) => error.into(),
    }
}
