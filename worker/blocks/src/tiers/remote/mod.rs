//! The shared pool. A block is one string, whose key carries the format's version:
//!
//! ```text
//! baton:1:IDENTITY:STORAGE-KEY  →  the block | checksum u64, little-endian
//! ```

mod connection;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_protocol::{BlockHash, Identity};
use futures::future::{join_all, select_ok, try_join_all};
use redis::{RedisResult, Value, cmd};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

pub use self::connection::Server;
use self::connection::{Connection, Opened};
use super::batch::{Stop, Target};
use super::offload::Job;
use crate::checksum::checksum;

/// Each use renews it. It frees old revisions' blocks on a server that evicts nothing.
const LIFETIME_SECONDS: u64 = 24 * 3600;
/// For connecting, and for every command but a read, which has the deadline of its request.
const DEADLINE: Duration = Duration::from_millis(1500);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Even with writes waiting.
const SHORTEST_RETRY: Duration = Duration::from_millis(50);
/// Error codes which say that another server has taken over, or soon will.
const FAILOVER_CODES: [&str; 5] = ["READONLY", "MASTERDOWN", "CLUSTERDOWN", "MOVED", "LOADING"];

/// It needs no other report: [`Remote::problem`] gives it for as long as it lasts, and no longer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Disconnected(String);

pub(super) struct Remote {
    identity: Identity,
    prefix: String,
    /// The connection, or why there is none.
    link: watch::Sender<Result<Connection, String>>,
    wanted: Notify,
}

impl Remote {
    pub fn start(server: Server, identity: Identity) -> Arc<Self> {
        let link = watch::Sender::new(Err("it is not connected yet".into()));
        let remote = Arc::new(Self {
            identity,
            prefix: format!("baton:1:{}:", identity.name()),
            link,
            wanted: Notify::new(),
        });
        tokio::spawn(remote.clone().keep_connected(server));
        remote
    }

    pub fn problem(&self) -> Option<String> {
        self.link.borrow().as_ref().err().cloned()
    }

    async fn keep_connected(self: Arc<Self>, server: Server) {
        let mut cluster_nodes = Vec::new();
        loop {
            match open(&server, &cluster_nodes).await {
                Ok(Opened { connection, nodes }) => {
                    cluster_nodes = nodes;
                    self.use_until_it_fails(connection).await;
                }
                Err(error) => drop(self.disconnect(&error)),
            }
            sleep(SHORTEST_RETRY).await;
            let _ = timeout(RETRY_INTERVAL, self.wanted.notified()).await;
        }
    }

    async fn use_until_it_fails(&self, connection: Connection) {
        tracing::info!("connected to the shared pool");
        drop(self.link.send_replace(Ok(connection.clone())));
        let mut link = self.link.subscribe();
        while timeout(CHECK_INTERVAL, link.wait_for(Result::is_err))
            .await
            .is_err()
        {
            if let Err(error) = in_time(DEADLINE, connection.check()).await {
                self.disconnect(&error);
            }
        }
    }

    /// Any failure ends the connection, except that of a command which a sound primary refuses.
    async fn within<T>(
        &self,
        deadline: Duration,
        work: impl Future<Output = RedisResult<T>>,
    ) -> Result<T> {
        let error = match in_time(deadline, async { Ok(work.await) }).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => match error.code() {
                Some("OOM") => bail!("the server is full"),
                Some(code) if !FAILOVER_CODES.contains(&code) => return Err(error.into()),
                _ => error.into(),
            },
            Err(late) => late,
        };
        Err(self.disconnect(&error).into())
    }

    fn disconnect(&self, cause: &anyhow::Error) -> Disconnected {
        let problem = format!("it is not connected: {cause}");
        let before = self.link.send_replace(Err(problem.clone()));
        if before.err().as_ref() != Some(&problem) {
            tracing::warn!(problem, "going on without the shared pool");
        }
        Disconnected(problem)
    }

    /// Starts a connection if none is under way, and waits for that attempt.
    async fn connection(&self) -> Result<Connection> {
        let mut link = self.link.subscribe();
        if link.borrow_and_update().is_err() {
            self.wanted.notify_one();
            link.changed().await?;
        }
        Ok(link.borrow().clone().map_err(Disconnected)?)
    }

    fn key(&self, hash: BlockHash) -> String {
        format!(
            "{}{:032x}",
            self.prefix,
            u128::from_be_bytes(self.identity.key(hash).0)
        )
    }

    /// Bisects, on the assumption that the pool holds a prefix. A load finds any gap.
    pub async fn count_prefix(&self, hashes: &[BlockHash], deadline: Duration) -> usize {
        let Ok(connection) = self.link.borrow().clone() else {
            return 0;
        };
        let bisect = async {
            // Most prompts are not in the pool, so the first block is asked about first.
            let (mut fewest, mut most, mut next) = (0, hashes.len(), 0);
            while fewest < most {
                match connection
                    .query(cmd("EXISTS").arg(self.key(hashes[next])))
                    .await?
                {
                    true => fewest = next + 1,
                    false => most = next,
                }
                next = (fewest + most) / 2;
            }
            Ok(fewest)
        };
        self.within(deadline, bisect).await.unwrap_or(0)
    }

    pub async fn read(&self, targets: &[Target], deadline: Duration) -> Result<(), Stop> {
        let connection = self.link.borrow().clone().map_err(|_| Stop::Missing)?;
        let get = |hash: BlockHash| {
            let (connection, command) = (&connection, cmd("GET").arg(self.key(hash)).take());
            async move {
                match connection.query(&command).await {
                    Err(error) if error.code() == Some("WRONGTYPE") => Ok(Value::Okay),
                    other => other,
                }
            }
        };
        let gets: Vec<_> = targets.iter().map(|target| get(target.hash)).collect();
        let values =
            self.within(deadline, try_join_all(gets))
                .await
                .map_err(|error| match error.downcast() {
                    Ok(Disconnected(_)) => Stop::Missing,
                    Err(error) => Stop::Failed(error.to_string()),
                })?;
        for (target, value) in targets.iter().zip(values) {
            let stored = match &value {
                Value::Nil => return Err(Stop::Missing),
                Value::BulkString(stored) => stored,
                _ => return Err(Stop::Damaged),
            };
            let (bytes, sum) = stored.split_last_chunk().ok_or(Stop::Damaged)?;
            target.fill_with(|block| {
                let key = self.identity.key(target.hash);
                if bytes.len() != block.len() || u64::from_le_bytes(*sum) != checksum(key, bytes) {
                    return Err(Stop::Damaged);
                }
                block.copy_from_slice(bytes);
                Ok(true)
            })?;
        }
        Ok(())
    }

    /// If it fails, the next load finds the damage again.
    pub async fn remove(&self, hashes: &[BlockHash], deadline: Duration) {
        let Ok(connection) = self.link.borrow().clone() else {
            return;
        };
        let keys: Vec<_> = hashes.iter().map(|hash| self.key(*hash)).collect();
        let unlink = cmd("UNLINK").arg(keys).take();
        let _ = self.within(deadline, connection.query::<()>(&unlink)).await;
    }

    /// Renews the job's blocks that the pool has, and stores the others. Gives how many it stored.
    pub async fn write(&self, job: &Job, batch_blocks: usize) -> Result<usize> {
        let connection = &self.connection().await?;
        let indices: Vec<_> = (job.order.from..job.order.hashes.len()).collect();
        let store = |index: usize| async move {
            let (hash, mut value) = (job.order.hashes[index], Vec::new());
            let key = self.key(hash);
            if connection
                .query(cmd("EXPIRE").arg(&key).arg(LIFETIME_SECONDS))
                .await?
                || !job.copy(index, &mut value)
            {
                return Ok(0);
            }
            let sum = checksum(self.identity.key(hash), &value);
            value.extend(sum.to_le_bytes());
            let is_new = connection
                .query(
                    cmd("SET")
                        .arg(key)
                        .arg(value)
                        .arg("NX")
                        .arg("EX")
                        .arg(LIFETIME_SECONDS),
                )
                .await?;
            if is_new {
                job.note_stored(index);
            }
            Ok(usize::from(is_new))
        };
        let mut stored = 0;
        for batch in indices.chunks(batch_blocks) {
            let stores: Vec<_> = batch.iter().copied().map(store).collect();
            let all = async {
                join_all(stores)
                    .await
                    .into_iter()
                    .sum::<RedisResult<usize>>()
            };
            stored += self.within(DEADLINE, all).await?;
            job.progress.fetch_add(1, Relaxed);
        }
        Ok(stored)
    }

    /// Removes every block of this cache identity, whichever worker stored it.
    pub async fn clear(&self) -> Result<()> {
        let connection = &self.connection().await?;
        for slot in timeout(DEADLINE, connection.primaries()).await?? {
            let mut cursor = 0u64;
            loop {
                let scan = cmd("SCAN")
                    .arg(cursor)
                    .arg("MATCH")
                    .arg(format!("{}*", self.prefix))
                    .arg("COUNT")
                    .arg(1000)
                    .take();
                let (next, keys): (u64, Vec<Vec<u8>>) = self
                    .within(DEADLINE, connection.query_at(slot, &scan))
                    .await?;
                if !keys.is_empty() {
                    self.within(DEADLINE, connection.query::<()>(cmd("UNLINK").arg(keys)))
                        .await?;
                }
                if next == 0 {
                    break;
                }
                cursor = next;
            }
        }
        Ok(())
    }
}

/// The configured server comes first, since the nodes that a cluster had may have been replaced.
async fn open(server: &Server, cluster_nodes: &[Server]) -> Result<Opened> {
    let opened = in_time(DEADLINE, Connection::open(server)).await;
    if opened.is_ok() || cluster_nodes.is_empty() {
        return opened;
    }
    let attempts: Vec<_> = cluster_nodes
        .iter()
        .map(|node| Box::pin(Connection::open(node)))
        .collect();
    match in_time(DEADLINE, select_ok(attempts)).await {
        Ok((through_a_node, _slower_attempts)) => Ok(through_a_node),
        Err(_) => opened,
    }
}

async fn in_time<T>(deadline: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = timeout(deadline, work).await;
    outcome.context("the server did not answer in time")?
}
