//! A group's leader: it gathers its followers, and keeps a link to each.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use baton_protocol::FleetToken;
use serde::Serialize;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::calls::{Call, Hold, OpenCalls};
use super::link::{self, HEARTBEAT, Lifecycle, Receiver, SILENCE_LIMIT, Sender};
use super::messages::{FromFollower, FromLeader, Joining, Readiness, Rendezvous, Topic};
use crate::atomic_file;
use crate::reporter::Reporter;

/// The engine binds its ports minutes after they are chosen. These are never given to outgoing
/// connections meanwhile.
const RENDEZVOUS_PORTS: Range<u16> = 20_000..30_000;
const MAX_PORT_DRAWS: usize = 100;

/// How a leader is found.
pub struct Leading {
    pub listen: SocketAddr,
    /// Under `baton up`: where to write the address that it listens on.
    pub address_file: Option<PathBuf>,
}

#[derive(Default)]
pub struct Leader {
    pub(super) followers: Vec<Arc<FollowerLink>>,
    pub(super) rendezvous: Option<Rendezvous>,
    pub(super) lifecycle: Arc<Lifecycle>,
}

pub struct FollowerLink {
    pub joining: Joining,
    /// As the leader sees it.
    pub host: IpAddr,
    sender: Sender<FromLeader>,
    calls: OpenCalls,
    readiness: watch::Sender<Option<Readiness>>,
    drained: CancellationToken,
}

/// Who may join.
#[derive(Clone)]
struct Expected {
    leader: String,
    nodes: usize,
    token: FleetToken,
}

impl Leader {
    /// Returns when all followers have joined, and have been told to start. What they say of their
    /// blocks goes to `reporter`.
    pub async fn gather(
        leading: &Leading,
        id: &str,
        host: IpAddr,
        nodes: usize,
        token: &FleetToken,
        reporter: &Reporter,
    ) -> Result<Self> {
        let listener = TcpListener::bind(leading.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", leading.listen))?;
        if let Some(file) = &leading.address_file {
            atomic_file::write(file, listener.local_addr()?.to_string().as_bytes())?;
        }
        tracing::info!(followers = nodes - 1, "waiting for its followers");
        let expected = Expected {
            leader: id.to_owned(),
            nodes,
            token: token.clone(),
        };
        let lifecycle = Arc::<Lifecycle>::default();
        let mut joined = BTreeMap::new();
        let mut greetings = JoinSet::new();
        let mut links = JoinSet::new();
        while joined.len() < nodes - 1 {
            tokio::select! {
                biased;
                // Until the engine starts, a follower can be replaced.
                Some(Ok((member, error))) = links.join_next() => {
                    tracing::warn!("{error:#}");
                    joined.remove(&member);
                }
                Some(Ok(greeted)) = greetings.join_next() => {
                    let Ok((follower, receiver)): Result<(Arc<FollowerLink>, _)> = greeted else {
                        continue;
                    };
                    let member = follower.joining.member;
                    // It tries again, and by then the one that it replaces has been found lost.
                    if joined.contains_key(&member) {
                        continue;
                    }
                    joined.insert(member, follower.clone());
                    links.spawn(follower.run(receiver, lifecycle.clone(), reporter.clone()));
                }
                Ok((stream, _)) = listener.accept() => {
                    greetings.spawn(FollowerLink::greet(stream, expected.clone()));
                }
            }
        }

        let rendezvous = Rendezvous {
            host,
            port: free_ports(host)?,
            key: FleetToken::generate()?,
        };
        for follower in joined.values() {
            follower.send(FromLeader::Start(rendezvous.clone()));
        }
        let watched = lifecycle.clone();
        tokio::spawn(async move {
            while let Some(Ok((_, error))) = links.join_next().await {
                watched.fail(format!("{error:#}"));
            }
        });
        Ok(Self {
            followers: joined.into_values().collect(),
            rendezvous: Some(rendezvous),
            lifecycle,
        })
    }

    pub(super) async fn await_all_ready(&self, own: &Readiness) -> Result<Vec<Readiness>> {
        let mut all = Vec::new();
        for follower in &self.followers {
            let mut updates = follower.readiness.subscribe();
            let readiness = updates.wait_for(Option::is_some).await?.clone();
            let readiness = readiness.unwrap_or_default();
            ensure!(
                readiness.weights_digest.is_none()
                    || readiness.weights_digest == own.weights_digest,
                "its follower {} has other weights; the model's files must be the same on every node",
                follower.joining.id
            );
            all.push(readiness);
        }
        for follower in &self.followers {
            follower.send(FromLeader::Serving);
        }
        Ok(all)
    }

    pub(super) async fn await_all_drained(&self) {
        for follower in &self.followers {
            follower.drained.cancelled().await;
        }
        for follower in &self.followers {
            follower.send(FromLeader::Stop);
        }
        // A follower closes its link when it has read that.
        if !self.followers.is_empty() {
            self.lifecycle.broken().await;
        }
    }
}

/// The first of [`Rendezvous::PORTS`] in a row.
fn free_ports(host: IpAddr) -> Result<u16> {
    let is_free = |port| std::net::TcpListener::bind((host, port)).is_ok();
    let mut draws = std::iter::repeat_with(|| fastrand::u16(RENDEZVOUS_PORTS)).take(MAX_PORT_DRAWS);
    let first = draws.find(|first| (*first..first + Rendezvous::PORTS).all(is_free));
    first.with_context(|| format!("{host} has no free ports for the engine"))
}

impl FollowerLink {
    /// See [`OpenCalls::begin`]. The follower begins a topic's calls in the order in which they are made.
    pub fn call(&self, topic: Topic, request: &impl Serialize, hold: Option<Hold>) -> Call {
        self.calls.begin(&self.sender, topic, request, hold)
    }

    /// If the link has broken, its task reports that.
    fn send(&self, message: FromLeader) {
        let _ = self.sender.send(message);
    }

    async fn greet(
        mut stream: TcpStream,
        expected: Expected,
    ) -> Result<(Arc<Self>, Receiver<FromFollower>)> {
        let host = stream.peer_addr()?.ip();
        let mut digest = [0; 32];
        timeout(SILENCE_LIMIT, stream.read_exact(&mut digest)).await??;
        let (sender, mut receiver) = link::open(stream)?;
        let refuse = |cause: String| {
            let _ = sender.send(FromLeader::Refused(cause.clone()));
            anyhow::anyhow!(cause)
        };
        if !expected.token.accepts_digest(digest) {
            return Err(refuse("the fleet token is wrong".into()));
        }
        let FromFollower::Join(joining) = receiver.next().await? else {
            bail!("it did not introduce itself");
        };
        if joining.leader != expected.leader || !(1..expected.nodes).contains(&joining.member) {
            let Expected { leader, nodes, .. } = expected;
            return Err(refuse(format!("this is {leader}, with {nodes} nodes")));
        }
        let link = Self {
            joining,
            host,
            sender,
            calls: OpenCalls::default(),
            readiness: watch::Sender::new(None),
            drained: CancellationToken::new(),
        };
        Ok((Arc::new(link), receiver))
    }

    /// Returns the follower's number, and why its link has ended.
    async fn run(
        self: Arc<Self>,
        receiver: Receiver<FromFollower>,
        lifecycle: Arc<Lifecycle>,
        reporter: Reporter,
    ) -> (usize, anyhow::Error) {
        let Err(error) = tokio::select! {
            ended = self.read(receiver, &lifecycle, &reporter) => ended,
            never = self.keep_informed(&lifecycle) => match never {},
        };
        let Joining { member, id, .. } = &self.joining;
        (
            *member,
            error.context(format!("it has lost its follower {id}")),
        )
    }

    async fn read(
        &self,
        mut receiver: Receiver<FromFollower>,
        lifecycle: &Lifecycle,
        reporter: &Reporter,
    ) -> Result<Infallible> {
        let member = self.joining.member;
        loop {
            match receiver.next().await? {
                FromFollower::Join(_) => bail!("it has joined twice"),
                FromFollower::Heartbeat(processes) => lifecycle.note_processes(member, processes),
                FromFollower::Ready(readiness) => {
                    self.readiness.send_replace(Some(readiness));
                }
                FromFollower::Report(report) => reporter.add_follower_report(member, report),
                FromFollower::Leaving => lifecycle.leaving.cancel(),
                FromFollower::Drained => self.drained.cancel(),
                FromFollower::Answer { id, outcome } => self.calls.end(id, outcome),
            }
        }
    }

    async fn keep_informed(&self, lifecycle: &Lifecycle) -> Infallible {
        loop {
            let others = lifecycle.processes_except(self.joining.member);
            let processes = others.with_other_node(lifecycle.own_processes());
            self.send(FromLeader::Heartbeat(processes));
            if lifecycle.leaving.is_cancelled() {
                self.send(FromLeader::Leaving);
            }
            sleep(HEARTBEAT).await;
        }
    }
}
