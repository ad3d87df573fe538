//! Runs an engine so that none of its processes outlives the worker.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::process::{Child, Command};

const REAPER_SCRIPT: &str = include_str!("reaper.sh");

/// Dropping it kills the engine.
pub struct Supervisor {
    folder: TempDir,
    /// `None` in an image without a shell. There the end of the container ends the engine.
    reaper: Option<Child>,
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&path).map(|folder| folder.join(name));
    candidates.find(|candidate| candidate.is_file())
}

impl Supervisor {
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("engine-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let spawned = Command::new("sh")
            .args(["-c", REAPER_SCRIPT])
            .arg(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn();
        let reaper = match spawned {
            Ok(reaper) => Some(reaper),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error).context("cannot start `sh`"),
        };
        Ok(Self { folder, reaper })
    }

    /// For the connector's code and the sockets. Only this user can enter it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn spawn(&self, mut command: Command) -> Result<Child> {
        match &self.reaper {
            Some(reaper) => {
                let group = reaper.id().context("the reaper process has ended")?;
                command.process_group(group as i32)
            }
            None => command.kill_on_drop(true),
        };
        let program = command.as_std().get_program().to_owned();
        command
            .stdin(Stdio::null())
            // A supervised worker's standard output is for its parent.
            .stdout(std::io::stderr())
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))
    }
}
