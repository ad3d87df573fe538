//! Keeps one child process running.

use std::net::SocketAddr;
use std::process::{ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_crds::names::LIVENESS_PATH;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::probe::Prober;
use crate::process::Announcement;

/// How long streams under way may take to finish when `baton up` stops.
const STOP_GRACE: Duration = Duration::from_secs(4);
/// The pause before a restart doubles while the child keeps ending early.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// As in a pod, a child is killed after about 30 s without an answer.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
const MAX_FAILED_CHECKS: u32 = 6;

/// A router or a worker, across its restarts.
pub trait Supervised: Send {
    fn name(&self) -> &str;
    /// Adds the subcommand, its arguments and its environment.
    fn configure(&self, command: &mut Command);
    /// Runs from when the child is listening. It is dropped when the child exits.
    fn while_listening(
        &mut self,
        addresses: Vec<SocketAddr>,
        input: &mut ChildStdin,
    ) -> impl Future<Output = ()> + Send;
}

/// Restarts the child until `stopping`. It fails only if the child refuses its first start, which a
/// restart cannot mend.
pub async fn supervise(mut supervised: impl Supervised, stopping: CancellationToken) -> Result<()> {
    let prober = Prober::new()?;
    let name = supervised.name().to_owned();
    let mut has_ever_listened = false;
    let mut pause = FIRST_PAUSE;
    while !stopping.is_cancelled() {
        let mut child = spawn(&supervised).with_context(|| format!("cannot start {name}"))?;
        let mut input = child.stdin.take().expect("it is piped");
        let mut output = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let started = Instant::now();
        let health_address = OnceLock::new();
        let follow_announcements = async {
            while let Ok(Some(line)) = output.next_line().await {
                match serde_json::from_str(&line) {
                    Ok(Announcement::Health { health }) => {
                        health_address.get_or_init(|| health);
                    }
                    Ok(Announcement::Listening(addresses)) => {
                        has_ever_listened = true;
                        supervised.while_listening(addresses, &mut input).await;
                    }
                    Err(_) => {}
                }
            }
            std::future::pending().await
        };
        let status: ExitStatus = tokio::select! {
            status = child.wait() => status?,
            never = follow_announcements => never,
            () = until_unresponsive(&name, &health_address, &prober) => {
                tracing::warn!(child = name, "killing it, because it does not answer");
                child.start_kill()?;
                child.wait().await?
            }
            () = stopping.cancelled() => return stop(child).await,
        };
        // A child that was killed has no exit code.
        if !has_ever_listened && status.code().is_some_and(|code| code != 0) {
            bail!("{name} could not start; its error is above");
        }
        if started.elapsed() > LONGEST_PAUSE {
            pause = FIRST_PAUSE;
        }
        tracing::warn!(child = name, %status, "restarting");
        stopping.run_until_cancelled(sleep(pause)).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    Ok(())
}

fn spawn(supervised: &impl Supervised) -> std::io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    supervised.configure(&mut command);
    command
        .args(["--supervised", "--host", "127.0.0.1"])
        .args(["--id", supervised.name()])
        // Its own process group keeps a Ctrl-C from reaching it before we know that we are
        // stopping.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
}

/// It counts checks, not time, so that a pause of `baton up` itself is not held against the child.
async fn until_unresponsive(name: &str, health_address: &OnceLock<SocketAddr>, prober: &Prober) {
    let mut checks = interval_at(Instant::now() + CHECK_PERIOD, CHECK_PERIOD);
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
    if timeout(STOP_GRACE, child.wait()).await.is_err() {
        child.kill().await?;
    }
    Ok(())
}
