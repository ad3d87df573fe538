//! Keeps one child process running.

use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use baton_crds::names::LIVENESS_PATH;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use crate::probe::Prober;
use crate::process::Announcement;

/// How long streams under way may take to finish when `baton up` stops.
const STOP_GRACE: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// As in a pod, a child is killed after about 30 s without an answer.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
const MAX_FAILED_CHECKS: u32 = 6;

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
    let prober = Prober::new()?;
    let name = job.name().to_owned();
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
        let health_address = OnceLock::new();
        let attend = async {
            let mut lines = BufReader::new(output).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                match serde_json::from_str(&line) {
                    Ok(Announcement::Health { health }) => {
                        health_address.get_or_init(|| health);
                    }
                    Ok(Announcement::Listening(addresses)) => {
                        has_served = true;
                        job.attend(addresses, &mut input).await;
                    }
                    Err(_) => {}
                }
            }
            std::future::pending().await
        };
        let status = tokio::select! {
            status = child.wait() => status?,
            never = attend => never,
            () = until_unresponsive(&name, &health_address, &prober) => {
                tracing::warn!(child = name, "killing it, because it does not answer");
                child.start_kill()?;
                child.wait().await?
            }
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

/// It counts checks, not time, so that a pause of `baton up` itself is not held against the child.
async fn until_unresponsive(name: &str, health_address: &OnceLock<SocketAddr>, prober: &Prober) {
    let first_check = tokio::time::Instant::now() + CHECK_PERIOD;
    let mut checks = tokio::time::interval_at(first_check, CHECK_PERIOD);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut failed_checks = 0;
    while failed_checks < MAX_FAILED_CHECKS {
        checks.tick().await;
        let answers = match health_address.get() {
            Some(address) => prober.check(*address, LIVENESS_PATH).await.is_ok(),
            None => false,
        };
        if answers {
            failed_checks = 0;
        } else {
            failed_checks += 1;
            tracing::warn!(child = name, failed_checks, "it does not answer");
        }
    }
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
