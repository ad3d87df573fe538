//! Keeps one child process running.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio_util::sync::CancellationToken;

/// How long streams under way may take to finish when `baton up` stops.
const STOP_GRACE: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub trait Job: Send {
    fn name(&self) -> &str;
    /// Adds the subcommand, its arguments and its environment.
    fn configure(&self, command: &mut Command);
    /// Runs from when the child is listening until it exits, and is then dropped.
    fn attend(
        &mut self,
        addresses: Vec<SocketAddr>,
        input: &mut ChildStdin,
    ) -> impl Future<Output = ()> + Send;
}

/// Restarts the child until `stopping`. Fails only if the child refuses its first start, which a restart cannot mend.
pub async fn supervise(mut job: impl Job, stopping: CancellationToken) -> Result<()> {
    let (mut has_served, mut pause) = (false, FIRST_PAUSE);
    while !stopping.is_cancelled() {
        let mut command = Command::new(std::env::current_exe()?);
        job.configure(&mut command);
        // Its own process group keeps a Ctrl-C from reaching it before we know that we are stopping.
        command
            .args(["--supervised", "--host", "127.0.0.1", "--id", job.name()])
            .process_group(0);
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let mut child = spawned.with_context(|| format!("cannot start {}", job.name()))?;
        let (mut input, output) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .expect("both are piped");
        let started = Instant::now();
        let attend = async {
            if let Ok(Some(line)) = BufReader::new(output).lines().next_line().await
                && let Ok(addresses) = serde_json::from_str(&line)
            {
                has_served = true;
                job.attend(addresses, &mut input).await;
            }
            std::future::pending().await
        };
        let status = tokio::select! {
            status = child.wait() => status?,
            never = attend => never,
            () = stopping.cancelled() => return stop(child).await,
        };
        if !has_served && status.code().is_some_and(|code| code != 0) {
            bail!("{} could not start; its error is above", job.name());
        }
        pause = if started.elapsed() > LONGEST_PAUSE {
            FIRST_PAUSE
        } else {
            pause
        };
        tracing::warn!(child = job.name(), %status, "restarting");
        stopping
            .run_until_cancelled(tokio::time::sleep(pause))
            .await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    Ok(())
}

async fn stop(mut child: Child) -> Result<()> {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
        let _ = kill_process(pid, Signal::TERM);
    }
    if tokio::time::timeout(STOP_GRACE, child.wait())
        .await
        .is_err()
    {
        child.kill().await?;
    }
    Ok(())
}
