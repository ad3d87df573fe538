//! The tiers below the device: host memory, disk and a shared pool. An engine calls
//! [`Tiers::offload`] with the prompt blocks that it has, and [`Tiers::load`] for those that it
//! lacks. Neither can fail: a block that is absent, late or damaged is left for the engine to
//! compute.

mod batch;
mod disk;
mod health;
mod level;
mod local;
mod medium;
mod offload;
mod shared_pool;
#[cfg(test)]
mod tests;
mod tier;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_cuda::Gpu;
use baton_protocol::{BlockHash, Identity};

pub use self::disk::{DiskConfig, SUBFOLDER as DISK_SUBFOLDER, capacity as disk_capacity};
use self::level::Listener;
pub use self::level::{Event, Level};
use self::local::LocalTier;
use self::offload::Offload;
pub use self::shared_pool::Server;
use self::shared_pool::SharedPool;
pub use self::tier::Status;
use self::tier::{Backend, Tier};
use crate::arena::Place;
use crate::cache::OpenBlock;
use crate::source::BlockSource;

pub struct Config {
    pub identity: Identity,
    pub block_bytes: usize,
    /// Where the device blocks are, if on a GPU. The host tier is then page-locked.
    pub gpu: Option<Arc<Gpu>>,
    pub host_blocks: Option<usize>,
    pub disk: Option<DiskConfig>,
    pub shared_pool: Option<Server>,
}

/// The default has no tiers, and needs no runtime.
#[derive(Clone, Default)]
pub struct Tiers {
    /// Nearest first.
    tiers: Arc<[Arc<Tier>]>,
    clears_under_way: Arc<AtomicUsize>,
}

impl Tiers {
    /// Reads the disk's index, and leaves the shared pool to connect in the background. It must be
    /// called inside a runtime.
    ///
    /// `listener` may be called under a tier's lock. It must only push the event into a queue: it
    /// may not wait, use the tiers, or take any other lock.
    pub fn start(config: Config, listener: impl Fn(Event) + Send + Sync + 'static) -> Result<Self> {
        let Config {
            identity,
            block_bytes,
            ..
        } = config;
        let listener: Listener = Arc::new(listener);
        let mut tiers = Vec::new();
        let mut add =
            |level, backend| tiers.push(Tier::start(level, backend, block_bytes, &listener));
        if let Some(capacity) = config.host_blocks {
            let place = config
                .gpu
                .as_ref()
                .map_or(Place::Host, Place::PageLockedFor);
            let host = LocalTier::new(
                Level::Host,
                identity,
                place,
                capacity,
                block_bytes,
                &listener,
            )
            .context("cannot allocate kvCache.host")?;
            add(Level::Host, Backend::Local(Arc::new(host)));
        }
        if let Some(disk) = config.disk {
            let backend = match disk::open(&disk, identity, block_bytes, &listener) {
                Ok(opened) => Backend::Local(Arc::new(opened)),
                Err(error) => {
                    let problem = format!("cannot use {}: {error}", disk.folder.display());
                    tracing::warn!(problem, "going on without the disk tier");
                    Backend::Absent { problem }
                }
            };
            add(Level::Disk, backend);
        }
        if let Some(server) = config.shared_pool {
            let shared_pool = SharedPool::start(server, identity);
            add(Level::SharedPool, Backend::SharedPool(shared_pool));
        }
        Ok(Self {
            tiers: tiers.into(),
            clears_under_way: Arc::default(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.tiers.is_empty()
    }

    /// How far a load from `present` on is expected to get. It asks the shared pool.
    pub async fn reach(&self, prompt: &[BlockHash], present: usize) -> usize {
        let mut reach = present + self.count_prefix(&prompt[present..]);
        for tier in self.tiers.iter() {
            reach += tier.count_in_shared_pool(&prompt[reach..]).await;
        }
        reach
    }

    /// Whether [`Self::load`] is worth a call for a run that starts with this block. It does no
    /// I/O.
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

    /// Fills blocks of `empty` with `prompt[present..]`, for as long as some tier down to
    /// `farthest` has the next one and beats `recompute`, the time to compute a block. The other
    /// blocks stay in `empty`, even if a read stalls or the load is cancelled.
    pub async fn load(
        &self,
        prompt: &[BlockHash],
        present: usize,
        empty: &mut VecDeque<OpenBlock>,
        farthest: Level,
        recompute: Duration,
    ) -> Vec<(Level, OpenBlock)> {
        let mut loaded = Vec::new();
        for tier in self.tiers.iter().filter(|tier| tier.level <= farthest) {
            // What is about to be cleared must not come back through the device.
            if self.clears_under_way.load(SeqCst) > 0 {
                continue;
            }
            let blocks = tier
                .load(prompt, present + loaded.len(), empty, recompute)
                .await;
            loaded.extend(blocks.into_iter().map(|block| (tier.level, block)));
        }
        loaded
    }

    /// Starts to copy `blocks[from..]` to every tier that lacks them. `blocks` are the first of the
    /// `prompt`.
    pub fn offload(
        &self,
        prompt: &[BlockHash],
        blocks: Arc<dyn BlockSource>,
        from: usize,
        now: Instant,
    ) {
        let is_stored = |hash| self.tiers.iter().any(|tier| tier.holds(hash));
        let offload = Arc::new(Offload::new(
            &prompt[..blocks.count()],
            from,
            now,
            is_stored,
        ));
        for tier in self.tiers.iter() {
            tier.offload(offload.clone(), blocks.clone());
        }
    }

    /// Gives up the copies that hold device blocks, and says whether there were any.
    pub fn release_device_blocks(&self) -> bool {
        let mut released = false;
        for tier in self.tiers.iter() {
            released |= tier.queue.abandon_all();
        }
        released
    }

    /// As [`Self::release_device_blocks`], but only for copies that are at least `age` old at
    /// `now`.
    pub fn release_old_device_blocks(&self, age: Duration, now: Instant) -> bool {
        let mut released = false;
        for tier in self.tiers.iter() {
            released |= tier.queue.abandon_older_than(age, now);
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

/// Nothing is loaded from any tier while this lives.
pub struct Clearing(Tiers);

impl Clearing {
    /// Empties the tiers, and drops the copies on their way there. One that fails does not spare
    /// the others.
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
        let clears: Vec<_> = chosen.map(clear).collect();
        let outcomes = futures::future::join_all(clears).await;
        outcomes.into_iter().collect()
    }
}

impl Drop for Clearing {
    fn drop(&mut self) {
        self.0.clears_under_way.fetch_sub(1, SeqCst);
    }
}
