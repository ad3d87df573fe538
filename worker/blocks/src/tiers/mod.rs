//! The tiers below the device: host memory, disk and a shared pool. An engine calls
//! [`Tiers::offload`] with the prompt blocks that it has, and [`Tiers::load`] for those that it
//! lacks. Neither can fail: a block that is absent, late or damaged is left for the engine to
//! compute.

mod disk;
mod health;
mod level;
mod load;
mod local;
mod medium;
mod offload;
mod read;
mod shared_pool;
#[cfg(test)]
mod tests;
mod tier;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_cuda::Gpu;
use baton_protocol::{BlockHash, EvictionHint, Identity};
use tokio::task::spawn_blocking;

pub use self::disk::{DiskConfig, SUBFOLDER as DISK_SUBFOLDER, capacity as disk_capacity};
use self::level::Listener;
pub use self::level::{Event, Level};
pub use self::load::READ_THREADS;
use self::local::LocalTier;
use self::offload::Offload;
pub use self::shared_pool::Server;
use self::shared_pool::SharedPool;
pub use self::tier::Status;
use self::tier::{Backend, Tier};
use crate::arena::Place;
use crate::cache::Chain;
use crate::loan::Destination;
use crate::source::BlockSource;

pub struct Config {
    pub identity: Identity,
    pub block_bytes: usize,
    /// Any of the GPUs that the device blocks are on. The host tier is then page-locked for all.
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
        let mut add = |level, backend| {
            let gpu = config.gpu.clone();
            tiers.push(Tier::start(level, backend, block_bytes, gpu, &listener));
        };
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
            let shared_pool = SharedPool::start(server, identity, block_bytes);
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

    /// Fills the destination with `prompt[present..]`, for as long as some tier down to `farthest`
    /// has the next block and beats `recompute`, the time to compute one. It gives where each block
    /// came from.
    pub async fn load(
        &self,
        prompt: &[BlockHash],
        present: usize,
        mut destination: Destination<'_>,
        farthest: Level,
        recompute: Duration,
    ) -> Vec<Level> {
        let mut levels = Vec::new();
        for tier in self.tiers.iter().filter(|tier| tier.level <= farthest) {
            let next = present + levels.len();
            let may_have_next = prompt.get(next).is_some_and(|hash| tier.may_supply(*hash));
            // What is about to be cleared must not come back through the device.
            if !may_have_next || self.clears_under_way.load(SeqCst) > 0 {
                continue;
            }
            // Each tier has a loan of its own, so that a read left behind by one cannot write over
            // what the next has loaded.
            let Some(loan) = destination.lend(present..prompt.len()) else {
                break;
            };
            if next == loan.end {
                break;
            }
            let loading = tier.load(prompt, next..loan.end, &loan.targets, recompute);
            levels.extend(vec![tier.level; loading.await]);
        }
        levels
    }

    /// Keeps a prompt's blocks in the host tier.
    pub fn hold_on_host(&self, prompt: &[BlockHash]) -> Chain {
        let host = self.host();
        host.map(|host| host.slots.hold(prompt)).unwrap_or_default()
    }

    /// The leading blocks that the host tier has, verified where they lie. A damaged one is left
    /// for [`Self::load`] to find and remove.
    pub async fn find_on_host(&self, hashes: &[BlockHash]) -> Chain {
        let is_clearing = self.clears_under_way.load(SeqCst) > 0;
        let Some(host) = self.host().filter(|_| !is_clearing).cloned() else {
            return Chain::default();
        };
        let hashes = hashes.to_vec();
        let finding = spawn_blocking(move || host.find_verified(&hashes));
        finding.await.unwrap_or_default()
    }

    fn host(&self) -> Option<&Arc<LocalTier>> {
        let nearest = self.tiers.first()?;
        match &nearest.backend {
            Backend::Local(host) if nearest.level == Level::Host => Some(host),
            _ => None,
        }
    }

    /// Starts to copy `blocks[from..]` to every tier that lacks them. `blocks` are the first of the
    /// `prompt`. It counts as a use of them all.
    pub fn offload(
        &self,
        prompt: &[BlockHash],
        blocks: Arc<dyn BlockSource>,
        from: usize,
        hint: &EvictionHint,
        now: Instant,
    ) {
        let is_stored = |hash| self.tiers.iter().any(|tier| tier.holds(hash));
        let offload = Arc::new(Offload::new(
            &prompt[..blocks.count()],
            from,
            hint.clone(),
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
