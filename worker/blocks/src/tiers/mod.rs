//! The tiers below the device: host memory, disk and a shared pool. An engine calls [`Tiers::offload`] with
//! the prompt blocks that it has, and [`Tiers::load`] for those that it lacks. Neither can fail: a block that
//! is absent, late or damaged is left for the engine to compute.

mod batch;
mod disk;
mod health;
mod offload;
mod remote;
mod shelf;
#[cfg(test)]
mod tests;
mod tier;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_cuda::Gpu;
use baton_protocol::{BlockHash, Identity};

pub use self::disk::SUBFOLDER as DISK_SUBFOLDER;
pub use self::remote::Server;
use self::shelf::Shelf;
use self::tier::{Backend, Tier};
use crate::{BlockSource, Change, OpenBlock, Place};

/// Nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Host,
    Disk,
    SharedPool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// Only for host and disk. It is heard under the tier's lock.
    Changed(Level, Change),
    /// A block that no tier held has been copied to one.
    Offloaded,
    /// A block failed verification, and has been removed.
    Rejected,
    /// Copies have let go of device blocks.
    Released,
}

type Listener = Arc<dyn Fn(Event) + Send + Sync>;

pub struct Config {
    pub identity: Identity,
    pub block_bytes: usize,
    /// Where the device blocks are, if on a GPU. The host tier is then pinned.
    pub gpu: Option<Arc<Gpu>>,
    pub host_blocks: Option<usize>,
    /// A folder, and how many blocks this worker may keep in it.
    pub disk: Option<(PathBuf, usize)>,
    pub pool: Option<Server>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Status {
    pub level: Level,
    /// 0 for the shared pool.
    pub capacity: usize,
    /// To load one block. Infinite while loads skip the tier.
    pub block_seconds: f64,
    /// Why it is degraded.
    pub problem: Option<String>,
}

/// The default has no tiers, and needs no runtime.
#[derive(Clone, Default)]
pub struct Tiers {
    tiers: Arc<[Arc<Tier>]>,
    clears_under_way: Arc<AtomicUsize>,
}

/// How many blocks a disk tier of `bytes` holds, with its index.
pub fn disk_capacity(bytes: u64, block_bytes: usize) -> usize {
    disk::capacity(bytes, block_bytes)
}

impl Tiers {
    /// Reads the disk's index, and leaves the pool to connect in the background. It must be called inside a runtime.
    pub fn start(config: Config, listener: impl Fn(Event) + Send + Sync + 'static) -> Result<Self> {
        let Config {
            identity,
            block_bytes,
            gpu,
            host_blocks,
            disk,
            pool,
        } = config;
        let listener: Listener = Arc::new(listener);
        let mut backends = Vec::new();
        if let Some(capacity) = host_blocks {
            let place = gpu.as_ref().map_or(Place::Host, Place::PinnedFor);
            let shelf = Shelf::new(
                Level::Host,
                identity,
                place,
                capacity,
                block_bytes,
                &listener,
            );
            backends.push((
                Level::Host,
                Backend::Shelf(Arc::new(shelf.context("cannot allocate kvCache.host")?)),
            ));
        }
        if let Some((folder, capacity)) = disk {
            let backend = match disk::open(&folder, identity, block_bytes, capacity, &listener) {
                Ok(shelf) => Backend::Shelf(Arc::new(shelf)),
                Err(error) => {
                    let problem = format!("cannot use {}: {error}", folder.display());
                    tracing::warn!(problem, "going on without the disk tier");
                    Backend::Absent(problem)
                }
            };
            backends.push((Level::Disk, backend));
        }
        if let Some(server) = pool {
            backends.push((
                Level::SharedPool,
                Backend::Remote(remote::Remote::start(server, identity)),
            ));
        }
        Ok(Self::of(backends, block_bytes, &listener))
    }

    fn of(backends: Vec<(Level, Backend)>, block_bytes: usize, listener: &Listener) -> Self {
        let start = |(level, backend)| Tier::start(level, backend, block_bytes, listener.clone());
        Self {
            tiers: backends.into_iter().map(start).collect(),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tiers.is_empty()
    }

    /// How far a load from `present` on is expected to get. It asks the shared pool.
    pub async fn reach(&self, prompt: &[BlockHash], present: usize) -> usize {
        let mut reach = present + self.count_prefix(&prompt[present..]);
        for tier in self.tiers.iter() {
            reach += tier.count_remote(&prompt[reach..]).await;
        }
        reach
    }

    /// Whether [`Self::load`] is worth a call for a run that starts with this block. It does no I/O.
    pub fn may_supply(&self, hash: BlockHash) -> bool {
        self.tiers.iter().any(|tier| tier.may_supply(hash))
    }

    /// How many leading blocks are on this worker's host or disk, and could be loaded now.
    pub fn count_prefix(&self, hashes: &[BlockHash]) -> usize {
        let is_stored = |hash: &&BlockHash| {
            self.tiers
                .iter()
                .any(|tier| tier.holds(**hash) && tier.may_supply(**hash))
        };
        hashes.iter().take_while(is_stored).count()
    }

    /// Fills blocks of `empty` with `prompt[present..]`, for as long as some tier down to `farthest` has the next
    /// one and beats `recompute`, the time to compute a block. The other blocks stay in `empty`, even if a read stalls or the
    /// load is cancelled.
    pub async fn load(
        &self,
        prompt: &[BlockHash],
        present: usize,
        empty: &mut VecDeque<OpenBlock>,
        farthest: Level,
        recompute: Duration,
    ) -> Vec<(Level, OpenBlock)> {
        let mut loaded = Vec::new();
        for tier in self
            .tiers
            .iter()
            .filter(|tier| tier.level as u8 <= farthest as u8)
        {
            // What is about to be cleared must not come back through the device.
            if self.clears_under_way.load(SeqCst) == 0 {
                let blocks = tier
                    .load(prompt, present + loaded.len(), empty, recompute)
                    .await;
                loaded.extend(blocks.into_iter().map(|block| (tier.level, block)));
            }
        }
        loaded
    }

    /// Starts to copy `blocks[from..]` to every tier that lacks them. `blocks` are the first of the `prompt`.
    pub fn offload(
        &self,
        prompt: &[BlockHash],
        blocks: Arc<dyn BlockSource>,
        from: usize,
        now: Instant,
    ) {
        let is_stored = |hash: &BlockHash| self.tiers.iter().any(|tier| tier.holds(*hash));
        let order = offload::Order::new(&prompt[..blocks.count()], from, now, is_stored);
        self.tiers
            .iter()
            .for_each(|tier| tier.offload(order.clone(), blocks.clone()));
    }

    /// Gives up the copies that hold device blocks, and says whether there were any.
    pub fn release_device_blocks(&self) -> bool {
        let mut released = false;
        for tier in self.tiers.iter() {
            released |= tier.queue.abandon_all();
        }
        released
    }

    /// As [`Self::release_device_blocks`], but only for copies that are at least `age` old at `now`.
    pub fn release_old_device_blocks(&self, age: Duration, now: Instant) -> bool {
        let mut released = false;
        for tier in self.tiers.iter() {
            released |= tier
                .queue
                .abandon(|order| now.duration_since(order.queued) >= age);
        }
        released
    }

    /// Nothing is loaded until the guard drops. Take it before the device is cleared.
    pub fn begin_clear(&self) -> Clearing {
        self.clears_under_way.fetch_add(1, SeqCst);
        Clearing(self.clone())
    }

    pub fn statuses(&self) -> Vec<Status> {
        self.tiers.iter().map(|tier| tier.status()).collect()
    }
}

pub struct Clearing(Tiers);

impl Clearing {
    /// Empties the tiers, and drops the copies on their way there. One that fails does not spare the others.
    pub async fn clear(&self, levels: &[Level]) -> Result<()> {
        let chosen = self
            .0
            .tiers
            .iter()
            .filter(|tier| levels.contains(&tier.level));
        let clear = async |tier: &Arc<Tier>| {
            tier.clear()
                .await
                .with_context(|| format!("cannot clear the {} tier", tier.level.name()))
        };
        futures::future::join_all(chosen.map(clear).collect::<Vec<_>>())
            .await
            .into_iter()
            .collect()
    }
}

impl Drop for Clearing {
    fn drop(&mut self) {
        self.0.clears_under_way.fetch_sub(1, SeqCst);
    }
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Host, Self::Disk, Self::SharedPool];

    pub fn name(self) -> &'static str {
        ["host", "disk", "pool"][self as usize]
    }
}
