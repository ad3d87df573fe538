//! One tier, with the deadlines that keep it from ever being worse than no cache.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_protocol::BlockHash;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::batch::{Batch, Stop, Target};
use super::health::Health;
use super::offload::{Job, Order, Queue};
use super::remote::{Disconnected, Remote};
use super::shelf::Shelf;
use super::{Event, Level, Listener, Status};
use crate::{BlockSource, OpenBlock};

/// A read gets as long as computing its blocks would take, within these bounds. A load may also fall behind
/// computing by the first of them.
const SHORTEST_DEADLINE: Duration = Duration::from_millis(250);
const LONGEST_DEADLINE: Duration = Duration::from_secs(1);
/// A write that makes no progress for this long has stalled.
const WRITE_DEADLINE: Duration = Duration::from_secs(2);
/// By level: the bytes of one read, and the speed that is assumed until one has been measured.
const BATCH_BYTES: [usize; 3] = [128 << 20, 16 << 20, 4 << 20];
const GUESSED_BYTES_A_SECOND: [f64; 3] = [5e9, 1e9, 5e8];

#[derive(Clone)]
pub(super) enum Backend {
    Shelf(Arc<Shelf>),
    Remote(Arc<Remote>),
    /// With the reason.
    Absent(String),
}

pub(super) struct Tier {
    pub level: Level,
    pub queue: Queue,
    pub backend: Backend,
    batch_blocks: usize,
    health: Mutex<Health>,
    /// Held while a job is written, so that a clear can wait for it.
    writing: tokio::sync::Mutex<()>,
    listener: Listener,
}

impl Tier {
    pub fn start(
        level: Level,
        backend: Backend,
        block_bytes: usize,
        listener: Listener,
    ) -> Arc<Self> {
        let tier = Arc::new(Self {
            level,
            queue: Queue::new(listener.clone()),
            backend,
            batch_blocks: (BATCH_BYTES[level as usize] / block_bytes.max(1)).clamp(1, 1024),
            health: Mutex::new(Health::new(
                block_bytes as f64 / GUESSED_BYTES_A_SECOND[level as usize],
            )),
            writing: Default::default(),
            listener,
        });
        tokio::spawn(tier.clone().write_jobs());
        tier
    }

    /// Whether it is known to have the block. Of the shared pool, that is never known.
    pub fn holds(&self, hash: BlockHash) -> bool {
        matches!(&self.backend, Backend::Shelf(shelf) if shelf.slots.contains(hash))
    }

    pub fn may_supply(&self, hash: BlockHash) -> bool {
        let may_hold = self.holds(hash)
            || matches!(&self.backend, Backend::Remote(remote) if remote.problem().is_none());
        may_hold && self.health.lock().block_seconds(Instant::now()).is_finite()
    }

    /// How many leading blocks the shared pool has, if this is it.
    pub async fn count_remote(&self, hashes: &[BlockHash]) -> usize {
        match &self.backend {
            Backend::Remote(remote)
                if hashes.first().is_some_and(|first| self.may_supply(*first)) =>
            {
                remote.count_prefix(hashes, SHORTEST_DEADLINE).await
            }
            _ => 0,
        }
    }

    pub fn status(&self) -> Status {
        let (capacity, absence) = match &self.backend {
            Backend::Shelf(shelf) => (shelf.slots.capacity(), None),
            Backend::Remote(remote) => (0, remote.problem()),
            Backend::Absent(cause) => (0, Some(cause.clone())),
        };
        let (health, now) = (self.health.lock(), Instant::now());
        let block_seconds = if absence.is_some() {
            f64::INFINITY
        } else {
            health.block_seconds(now)
        };
        Status {
            level: self.level,
            capacity,
            block_seconds,
            problem: absence.or(health.problem(now)),
        }
    }

    pub async fn load(
        self: &Arc<Self>,
        prompt: &[BlockHash],
        present: usize,
        empty: &mut VecDeque<OpenBlock>,
        recompute: Duration,
    ) -> Vec<OpenBlock> {
        let (mut loaded, started) = (Vec::new(), Instant::now());
        if empty.is_empty()
            || !prompt
                .get(present)
                .is_some_and(|hash| self.may_supply(*hash))
        {
            return loaded;
        }
        let (_kept_from_eviction, mut batch_blocks) = match &self.backend {
            Backend::Shelf(shelf) => (Some(shelf.slots.hold(prompt)), self.batch_blocks),
            // Most prompts are not in the pool, and one key tells.
            _ => (None, 1),
        };
        loop {
            let wanted = &prompt[present + loaded.len()..];
            let count = wanted.len().min(empty.len()).min(batch_blocks);
            if count == 0
                || started.elapsed()
                    > recompute.saturating_mul(loaded.len() as u32) + SHORTEST_DEADLINE
            {
                break;
            }
            let batch = Batch::lend(&wanted[..count], empty);
            let deadline = recompute
                .saturating_mul(count as u32)
                .clamp(SHORTEST_DEADLINE, LONGEST_DEADLINE);
            let outcome = self.read(batch.targets.clone(), deadline).await;
            loaded.extend(batch.into_filled());
            batch_blocks = self.batch_blocks;
            self.note_read(&outcome);
            match outcome {
                Ok(()) => {}
                Err(Stop::Missing | Stop::Stalled) => break,
                // A server's refusal says nothing about the blocks, which other workers use too.
                Err(Stop::Failed(_)) if self.level == Level::SharedPool => break,
                Err(Stop::Damaged | Stop::Failed(_)) => {
                    self.remove(&prompt[present + loaded.len()..]).await;
                    break;
                }
            }
        }
        self.health
            .lock()
            .record(loaded.len(), started.elapsed(), recompute, Instant::now());
        loaded
    }

    async fn read(
        self: &Arc<Self>,
        targets: Arc<[Target]>,
        deadline: Duration,
    ) -> Result<(), Stop> {
        match self.backend.clone() {
            Backend::Absent(_) => Err(Stop::Missing),
            Backend::Remote(remote) => remote.read(&targets, deadline).await,
            Backend::Shelf(shelf) => {
                let mut reading = spawn_blocking(move || shelf.read(&targets));
                if let Ok(outcome) = timeout(deadline, &mut reading).await {
                    return outcome.unwrap_or(Err(Stop::Missing));
                }
                self.health.lock().overdue += 1;
                let tier = self.clone();
                tokio::spawn(async move {
                    drop(reading.await);
                    tier.health.lock().overdue -= 1;
                });
                Err(Stop::Stalled)
            }
        }
    }

    /// Removes a bad block and the rest of its prompt. Damage seldom stops at one block, and the
    /// request is about to compute them all, so its offload stores a sound copy of each.
    async fn remove(&self, hashes: &[BlockHash]) {
        match self.backend.clone() {
            Backend::Shelf(shelf) => {
                let hashes = hashes.to_vec();
                let removing = spawn_blocking(move || shelf.remove(&hashes));
                let _ = timeout(SHORTEST_DEADLINE, removing).await;
            }
            Backend::Remote(remote) => remote.remove(hashes, LONGEST_DEADLINE).await,
            Backend::Absent(_) => {}
        }
    }

    fn note_read(&self, outcome: &Result<(), Stop>) {
        self.health.lock().read_error = match outcome {
            Err(Stop::Failed(error)) => Some(format!("cannot read: {error}")),
            _ => None,
        };
        if let Err(Stop::Damaged) = outcome {
            tracing::warn!(
                tier = self.level.name(),
                "a block failed verification, and is computed instead"
            );
            (self.listener)(Event::Rejected);
        }
    }

    pub fn offload(&self, order: Arc<Order>, blocks: Arc<dyn BlockSource>) {
        if self.health.lock().overdue == 0 {
            self.queue.push(order, blocks);
        }
    }

    async fn write_jobs(self: Arc<Self>) {
        loop {
            let job = self.queue.first().await;
            let _writing = self.writing.lock().await;
            if !job.is_abandoned() {
                match self.write_watched(&job).await {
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
        // They would fail one by one, each holding device blocks until its turn.
        self.queue.abandon_all();
    }

    async fn write_watched(&self, job: &Arc<Job>) -> Result<usize> {
        let mut writing = std::pin::pin!(self.write(job.clone()));
        loop {
            let before = job.progress.load(Relaxed);
            match timeout(WRITE_DEADLINE, &mut writing).await {
                Ok(written) => return written,
                Err(_) if job.progress.load(Relaxed) == before => break,
                Err(_) => {}
            }
        }
        self.health.lock().overdue += 1;
        self.queue.abandon_all();
        let written = writing.await;
        self.health.lock().overdue -= 1;
        written
    }

    /// Gives how many blocks were written.
    async fn write(&self, job: Arc<Job>) -> Result<usize> {
        match self.backend.clone() {
            Backend::Shelf(shelf) => {
                let batch_blocks = self.batch_blocks;
                Ok(spawn_blocking(move || shelf.write(&job, batch_blocks)).await??)
            }
            Backend::Remote(remote) => remote.write(&job, self.batch_blocks).await,
            Backend::Absent(_) => Ok(0),
        }
    }

    pub async fn clear(&self) -> Result<()> {
        self.queue.abandon_all();
        let _writing = self.writing.lock().await;
        match self.backend.clone() {
            Backend::Shelf(shelf) => Ok(spawn_blocking(move || shelf.clear()).await??),
            Backend::Remote(remote) => remote.clear().await,
            Backend::Absent(_) => Ok(()),
        }
    }
}
