//! A group's follower: it finds its leader, and keeps its link to it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_protocol::FleetToken;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::calls::IncomingCall;
use super::link::{self, HEARTBEAT, Lifecycle, Receiver, SILENCE_LIMIT, Sender};
use super::messages::{FromFollower, FromLeader, Joining, Readiness, Rendezvous, Topic};
use crate::reporter::FollowerReport;

const RETRY: Duration = Duration::from_millis(200);
const LEADER: usize = 0;

/// How a follower finds its leader.
pub struct Following {
    pub member: usize,
    pub leader: String,
    /// It has the leader's address, once that is known.
    pub address_file: PathBuf,
}

pub struct Follower {
    pub(super) member: usize,
    pub(super) rendezvous: Rendezvous,
    pub(super) lifecycle: Lifecycle,
    sender: Sender<FromFollower>,
    /// By topic.
    calls: [tokio::sync::Mutex<mpsc::UnboundedReceiver<IncomingCall>>; 2],
    serving: CancellationToken,
    stopped: CancellationToken,
}

/// A link on which the leader has said to start.
struct Joined {
    sender: Sender<FromFollower>,
    receiver: Receiver<FromLeader>,
    rendezvous: Rendezvous,
}

impl Follower {
    /// Tries until the leader has all of its followers.
    pub async fn join(following: &Following, joining: Joining, token: &FleetToken) -> Arc<Self> {
        let mut logged_problem = None;
        let joined = loop {
            // While the token is being changed, its leader may have either.
            let previous = token.previous().filter(|_| fastrand::bool());
            let problem =
                match try_to_join(following, &joining, previous.as_ref().unwrap_or(token)).await {
                    Ok(joined) => break joined,
                    Err(error) => format!("{error:#}"),
                };
            if logged_problem.as_ref() != Some(&problem) {
                tracing::info!(leader = following.leader, problem, "waiting for its leader");
                logged_problem = Some(problem);
            }
            sleep(RETRY).await;
        };
        let (for_blocks, block_calls) = mpsc::unbounded_channel();
        let (for_loras, lora_calls) = mpsc::unbounded_channel();
        let follower = Arc::new(Self {
            member: following.member,
            rendezvous: joined.rendezvous,
            lifecycle: Lifecycle::default(),
            sender: joined.sender,
            calls: [block_calls.into(), lora_calls.into()],
            serving: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        let running = follower.clone();
        tokio::spawn(async move {
            let Err(error) = tokio::select! {
                ended = running.read(joined.receiver, [for_blocks, for_loras]) => ended,
                never = running.keep_informed() => match never {},
            };
            let leader = joining.leader;
            let cause = format!("it has lost its leader {leader}: {error:#}");
            running.lifecycle.fail(cause);
        });
        follower
    }

    /// `None` once the link has ended.
    pub async fn next_call(&self, topic: Topic) -> Option<IncomingCall> {
        self.calls[topic as usize].lock().await.recv().await
    }

    pub fn report(&self, report: FollowerReport) {
        self.send(FromFollower::Report(report));
    }

    pub(super) async fn await_all_ready(&self, own: Readiness) {
        self.send(FromFollower::Ready(own));
        self.serving.cancelled().await;
    }

    pub(super) async fn await_all_drained(&self) {
        self.send(FromFollower::Drained);
        self.stopped.cancelled().await;
    }

    /// If the link has broken, its task reports that.
    fn send(&self, message: FromFollower) {
        let _ = self.sender.send(message);
    }

    async fn read(
        &self,
        mut receiver: Receiver<FromLeader>,
        incoming: [mpsc::UnboundedSender<IncomingCall>; 2],
    ) -> Result<Infallible> {
        let unanswered = Arc::new(Mutex::new(HashMap::<u64, CancellationToken>::new()));
        loop {
            match receiver.next().await? {
                FromLeader::Refused(_) | FromLeader::Start(_) => bail!("it has started again"),
                FromLeader::Heartbeat(others) => self.lifecycle.note_processes(LEADER, others),
                FromLeader::Serving => self.serving.cancel(),
                FromLeader::Leaving => self.lifecycle.leaving.cancel(),
                FromLeader::Stop => self.stopped.cancel(),
                FromLeader::Call { id, topic, request } => {
                    let cancelled = CancellationToken::new();
                    unanswered.lock().insert(id, cancelled.clone());
                    let _ = incoming[topic as usize].send(IncomingCall {
                        id,
                        request,
                        sender: self.sender.clone(),
                        unanswered: unanswered.clone(),
                        cancelled,
                    });
                }
                FromLeader::Cancel { id } => {
                    if let Some(call) = unanswered.lock().get(&id) {
                        call.cancel();
                    }
                }
            }
        }
    }

    async fn keep_informed(&self) -> Infallible {
        loop {
            self.send(FromFollower::Heartbeat(self.lifecycle.own_processes()));
            if self.lifecycle.leaving.is_cancelled() {
                self.send(FromFollower::Leaving);
            }
            sleep(HEARTBEAT).await;
        }
    }
}

async fn try_to_join(
    following: &Following,
    joining: &Joining,
    token: &FleetToken,
) -> Result<Joined> {
    let address = tokio::fs::read_to_string(&following.address_file).await;
    let address: Option<SocketAddr> = address.ok().and_then(|text| text.trim().parse().ok());
    let address = address.context("it has no address yet")?;
    let mut stream = timeout(SILENCE_LIMIT, TcpStream::connect(address)).await??;
    stream.write_all(&token.digest()).await?;
    let (sender, mut receiver) = link::open(stream)?;
    let _ = sender.send(FromFollower::Join(joining.clone()));
    loop {
        match receiver.next().await? {
            FromLeader::Start(rendezvous) => {
                return Ok(Joined {
                    sender,
                    receiver,
                    rendezvous,
                });
            }
            FromLeader::Refused(cause) => bail!("it refuses: {cause}"),
            _ => {
                let _ = sender.send(FromFollower::Heartbeat(Default::default()));
            }
        }
    }
}
