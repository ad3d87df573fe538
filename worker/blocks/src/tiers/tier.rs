//! One tier, with the deadlines that keep it from ever being worse than no cache. This is the edge
//! that waits for I/O, and the only file of the tiers that reads a clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_protocol::BlockHash;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use super::batch::{Batch, ReadError, Target};
use super::health::Health;
use super::level::{Event, Level, Listener};
use super::local::LocalTier;
use super::offload::{Offload, PendingWrite, WriteQueue};
use super::shared_pool::{Disconnected, SharedPool};
use crate::cache::OpenBlock;
use crate::source::BlockSource;

/// A read gets as long as computing its blocks would take, within these bounds.
const SHORTEST_DEADLINE: Duration = Duration::from_millis(250);
const LONGEST_DEADLINE: Duration = Duration::from_secs(1);
/// A load ends when computing its blocks would have been sooner by this much.
const MAX_LAG: Duration = Duration::from_millis(250);
/// A write that makes no progress for this long has stalled.
const WRITE_DEADLINE: Duration = Duration::from_secs(2);
const MAX_BATCH_BLOCKS: usize = 1024;

/// The most that one read or write moves.
fn batch_bytes(level: Level) -> usize {
    match level {
        Level::Host => 128 << 20,
        Level::Disk => 16 << 20,
        Level::SharedPool => 4 << 20,
    }
}

/// Assumed until a load has been measured.
fn guessed_bytes_per_second(level: Level) -> f64 {
    match level {
        Level::Host => 5e9,
        Level::Disk => 1e9,
        Level::SharedPool => 5e8,
    }
}

#[derive(Clone)]
pub(super) enum Backend {
    Local(Arc<LocalTier>),
    SharedPool(Arc<SharedPool>),
    /// It could not be opened.
    Absent {
        problem: String,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Status {
    pub level: Level,
    /// In blocks. 0 for the shared pool, whose size only its server knows.
    pub capacity: usize,
    /// To load one block. Infinite while loads skip the tier.
    pub block_seconds: f64,
    /// Why it is degraded.
    pub problem: Option<String>,
}

pub(super) struct Tier {
    pub level: Level,
    pub queue: WriteQueue,
    pub backend: Backend,
    batch_blocks: usize,
    health: Mutex<Health>,
    /// Held during a write, so that a clear can wait for it.
    writing: tokio::sync::Mutex<()>,
    listener: Listener,
}

impl Tier {
    pub fn start(
        level: Level,
        backend: Backend,
        block_bytes: usize,
        listener: &Listener,
    ) -> Arc<Self> {
        let batch_blocks = batch_bytes(level) / block_bytes.max(1);
        let guessed_block_seconds = block_bytes as f64 / guessed_bytes_per_second(level);
        let tier = Arc::new(Self {
            level,
            queue: WriteQueue::new(listener.clone()),
            backend,
            batch_blocks: batch_blocks.clamp(1, MAX_BATCH_BLOCKS),
            health: Mutex::new(Health::new(guessed_block_seconds)),
            writing: Default::default(),
            listener: listener.clone(),
        });
        tokio::spawn(tier.clone().run_writes());
        tier
    }

    /// Whether it is known to have the block. Of the shared pool, that is never known.
    pub fn holds(&self, hash: BlockHash) -> bool {
        matches!(&self.backend, Backend::Local(local) if local.slots.contains(hash))
    }

    pub fn may_supply(&self, hash: BlockHash) -> bool {
        let may_hold = match &self.backend {
            Backend::Local(local) => local.slots.contains(hash),
            Backend::SharedPool(shared_pool) => shared_pool.problem().is_none(),
            Backend::Absent { .. } => false,
        };
        may_hold && self.health.lock().block_seconds().is_some()
    }

    /// How many leading blocks the shared pool has, if this is it.
    pub async fn count_in_shared_pool(&self, hashes: &[BlockHash]) -> usize {
        if let Backend::SharedPool(shared_pool) = &self.backend
            && let Some(first) = hashes.first()
            && self.may_supply(*first)
        {
            return shared_pool.count_prefix(hashes, SHORTEST_DEADLINE).await;
        }
        0
    }

    pub fn status(&self) -> Status {
        let health = self.health.lock();
        let mut status = Status {
            level: self.level,
            capacity: 0,
            block_seconds: health.block_seconds().unwrap_or(f64::INFINITY),
            problem: health.problem(),
        };
        drop(health);
        let outage = match &self.backend {
            Backend::Local(local) => {
                status.capacity = local.slots.capacity();
                None
            }
            Backend::SharedPool(shared_pool) => shared_pool.problem(),
            Backend::Absent { problem } => Some(problem.clone()),
        };
        if outage.is_some() {
            status.block_seconds = f64::INFINITY;
            status.problem = outage;
        }
        status
    }

    /// Fills blocks of `empty` with `prompt[present..]`, batch by batch, and gives those that it
    /// filled.
    pub async fn load(
        self: &Arc<Self>,
        prompt: &[BlockHash],
        present: usize,
        empty: &mut VecDeque<OpenBlock>,
        recompute: Duration,
    ) -> Vec<OpenBlock> {
        let may_have_next = prompt
            .get(present)
            .is_some_and(|hash| self.may_supply(*hash));
        if empty.is_empty() || !may_have_next {
            return Vec::new();
        }
        let started = Instant::now();
        let _kept_from_eviction = match &self.backend {
            Backend::Local(local) => Some(local.slots.hold(prompt)),
            Backend::SharedPool(_) | Backend::Absent { .. } => None,
        };
        let time_to_compute = |blocks: usize| recompute.saturating_mul(blocks as u32);
        let mut loaded = Vec::new();
        while started.elapsed() <= time_to_compute(loaded.len()) + MAX_LAG {
            let wanted = &prompt[present + loaded.len()..];
            // Most prompts are not in the shared pool, and one key tells.
            let is_probe = self.level == Level::SharedPool && loaded.is_empty();
            let batch_blocks = if is_probe { 1 } else { self.batch_blocks };
            let count = wanted.len().min(empty.len()).min(batch_blocks);
            if count == 0 {
                break;
            }
            let batch = Batch::lend(&wanted[..count], empty);
            let deadline = time_to_compute(count).clamp(SHORTEST_DEADLINE, LONGEST_DEADLINE);
            let outcome = self.read(batch.targets.clone(), deadline).await;
            loaded.extend(batch.into_filled());
            self.note_read(&outcome);
            if let Err(error) = outcome {
                if self.means_a_bad_block(&error) {
                    self.remove(&prompt[present + loaded.len()..]).await;
                }
                break;
            }
        }
        self.note_load(loaded.len(), started, recompute);
        loaded
    }

    async fn read(
        self: &Arc<Self>,
        targets: Arc<[Target]>,
        deadline: Duration,
    ) -> Result<(), ReadError> {
        let local = match self.backend.clone() {
            Backend::Local(local) => local,
            Backend::SharedPool(shared_pool) => return shared_pool.read(&targets, deadline).await,
            Backend::Absent { .. } => return Err(ReadError::Missing),
        };
        let mut reading = spawn_blocking(move || local.read(&targets));
        if let Ok(outcome) = timeout(deadline, &mut reading).await {
            return outcome.unwrap_or(Err(ReadError::Missing));
        }
        self.health.lock().overdue += 1;
        let tier = self.clone();
        tokio::spawn(async move {
            let _ = reading.await;
            tier.health.lock().overdue -= 1;
        });
        Err(ReadError::Stalled)
    }

    fn note_read(&self, outcome: &Result<(), ReadError>) {
        self.health.lock().read_error = match outcome {
            Err(ReadError::Failed(error)) => Some(format!("cannot read: {error}")),
            _ => None,
        };
        if let Err(ReadError::Damaged) = outcome {
            let tier = self.level.name();
            tracing::warn!(tier, "a block failed verification, and is computed instead");
            (self.listener)(Event::Rejected);
        }
    }

    fn means_a_bad_block(&self, error: &ReadError) -> bool {
        match error {
            ReadError::Damaged => true,
            // A server's refusal says nothing about the blocks, which other workers use too.
            ReadError::Failed(_) => self.level != Level::SharedPool,
            ReadError::Missing | ReadError::Stalled => false,
        }
    }

    /// Removes a bad block and the rest of its prompt. Damage seldom stops at one block, and the
    /// request is about to compute them all, so its offload stores a sound copy of each.
    async fn remove(&self, hashes: &[BlockHash]) {
        match self.backend.clone() {
            Backend::Local(local) => {
                let hashes = hashes.to_vec();
                let removing = spawn_blocking(move || local.remove(&hashes));
                let _ = timeout(SHORTEST_DEADLINE, removing).await;
            }
            Backend::SharedPool(shared_pool) => shared_pool.remove(hashes, LONGEST_DEADLINE).await,
            Backend::Absent { .. } => {}
        }
    }

    fn note_load(self: &Arc<Self>, blocks: usize, started: Instant, recompute: Duration) {
        let now = Instant::now();
        let mut health = self.health.lock();
        health.record(blocks, now - started, recompute, now.into_std());
        if let Some(retry_at) = health.retry_at() {
            let tier = self.clone();
            tokio::spawn(async move {
                sleep_until(retry_at.into()).await;
                tier.health.lock().advance_to(retry_at);
            });
        }
    }

    pub fn offload(&self, offload: Arc<Offload>, blocks: Arc<dyn BlockSource>) {
        let has_stalled = self.health.lock().overdue > 0;
        if !has_stalled {
            self.queue.push(offload, blocks);
        }
    }

    async fn run_writes(self: Arc<Self>) {
        loop {
            let write = self.queue.first().await;
            let _writing = self.writing.lock().await;
            if !write.is_abandoned() {
                match self.write_with_watchdog(&write).await {
                    Ok(0) => {}
                    Ok(_) => self.health.lock().write_error = None,
                    Err(error) => self.note_write_error(&error),
                }
            }
            self.queue.finish_first();
        }
    }

    fn note_write_error(&self, error: &anyhow::Error) {
        if !error.is::<Disconnected>() {
            let problem = format!("cannot write: {error:#}");
            let before = self.health.lock().write_error.replace(problem.clone());
            if before.is_none() {
                let tier = self.level.name();
                tracing::warn!(tier, problem, "blocks are not being stored");
            }
        }
        // The queued writes would fail one by one, each holding device blocks until its turn.
        self.queue.abandon_all();
    }

    /// If the write stalls, all device blocks are given back, and the tier is skipped until it
    /// returns.
    async fn write_with_watchdog(&self, write: &Arc<PendingWrite>) -> Result<usize> {
        let mut writing = std::pin::pin!(self.write(write.clone()));
        loop {
            let progress = write.progress();
            if let Ok(written) = timeout(WRITE_DEADLINE, &mut writing).await {
                return written;
            }
            if write.progress() == progress {
                break;
            }
        }
        self.health.lock().overdue += 1;
        self.queue.abandon_all();
        let written = writing.await;
        self.health.lock().overdue -= 1;
        written
    }

    /// Gives how many blocks were written.
    async fn write(&self, write: Arc<PendingWrite>) -> Result<usize> {
        let batch_blocks = self.batch_blocks;
        match self.backend.clone() {
            Backend::Local(local) => {
                Ok(spawn_blocking(move || local.write(&write, batch_blocks)).await??)
            }
            Backend::SharedPool(shared_pool) => shared_pool.write(&write, batch_blocks).await,
            Backend::Absent { .. } => Ok(0),
        }
    }

    pub async fn clear(&self) -> Result<()> {
        self.queue.abandon_all();
        let _writing = self.writing.lock().await;
        match self.backend.clone() {
            Backend::Local(local) => Ok(spawn_blocking(move || local.clear()).await??),
            Backend::SharedPool(shared_pool) => shared_pool.clear().await,
            Backend::Absent { .. } => Ok(()),
        }
    }
}
