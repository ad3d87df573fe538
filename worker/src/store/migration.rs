//! Prefix migration: a worker offers its hottest prefixes, and others adopt them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_blocks::tiers::Level;
use baton_blocks::{BlockCache, BlockSource, Chain, OpenBlock};
use baton_protocol::wire::{Source, Tier};
use baton_protocol::{BlockHash, Blocks, EvictionHint};

use super::Store;
use crate::fetch::Fetch;
use crate::publisher::CachedBlocks;

/// How much is pulled at a time, on its way to the host or the disk.
const SCRATCH_BYTES: usize = 32 << 20;
/// What [`BlockCache::scratch`] counts for a block that is smaller.
const MIN_SCRATCH_BLOCK_BYTES: usize = 4096;
/// How long the tiers have to take one segment.
const WRITE_LIMIT: Duration = Duration::from_secs(2);

/// Consecutive blocks of a prompt, from block `first` on. The tiers have those before it.
struct Segment {
    first: usize,
    blocks: Chain,
    block_bytes: usize,
}

impl BlockSource for Segment {
    fn count(&self) -> usize {
        self.first + self.blocks.len()
    }

    fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn copy_all(&self, mut targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        for (index, _) in &mut targets {
            *index = index
                .checked_sub(self.first)
                .ok_or(io::ErrorKind::NotFound)?;
        }
        self.blocks.copy_all(targets)
    }
}

/// How many blocks a cache takes. It evicts at most a quarter of itself for them.
pub fn adoption_room(capacity: Blocks, used: Blocks) -> Blocks {
    Blocks(capacity.0.saturating_sub(used.0).max(capacity.0 / 4))
}

impl Store {
    pub fn note_prompt(&self, hashes: &[BlockHash]) {
        self.hot_prefixes.lock().record(hashes);
    }

    /// The prompts that this worker has served, hottest first, each as far as it still has them.
    pub fn offer(&self, limit: Blocks) -> Vec<Vec<BlockHash>> {
        // A copy, so that requests need not wait while it is sorted and looked up.
        let hot_prefixes = self.hot_prefixes.lock().clone();
        hot_prefixes.offer(limit, |hashes| {
            let on_device = self.device.count_prefix(hashes);
            Blocks(on_device + self.tiers.count_prefix(&hashes[on_device..]))
        })
    }

    /// Pulls prefixes into the host and the disk if there are any, or else into the device.
    pub async fn adopt(&self, source: &Source, prefixes: &[Vec<BlockHash>], cached: CachedBlocks) {
        let local_tier_capacity = self.largest_local_tier();
        let (capacity, used) = match local_tier_capacity {
            Some(capacity) => (capacity, cached.host.max(cached.disk)),
            None => (Blocks(self.device.capacity()), cached.device),
        };
        let mut room = adoption_room(capacity, used);
        let mut tried = 0;
        for hashes in prefixes {
            let adopted = match local_tier_capacity {
                Some(_) => self.adopt_into_tiers(source, hashes, room).await,
                None => self.adopt_into_device(source, hashes, room).await,
            };
            tried += 1;
            match adopted {
                Some(blocks) if blocks < room => room.0 -= blocks.0,
                _ => break,
            }
        }
        // The hottest is touched last, and so evicted last.
        for hashes in prefixes[..tried].iter().rev() {
            self.touch(hashes);
        }
    }

    /// The capacity of the host or the disk, leaving out one that is degraded.
    fn largest_local_tier(&self) -> Option<Blocks> {
        self.tiers
            .statuses()
            .into_iter()
            .filter(|tier| tier.level != Level::SharedPool && tier.problem.is_none())
            .map(|tier| Blocks(tier.capacity))
            .max()
    }

    /// Counts as a use of the prefix in every tier.
    fn touch(&self, hashes: &[BlockHash]) {
        self.note_prompt(hashes);
        count_as_used(&self.device.lookup(hashes));
        let first = self.tiers.count_prefix(hashes);
        let nothing_new = Segment {
            first,
            blocks: Chain::default(),
            block_bytes: self.device.block_bytes(),
        };
        self.tiers.offload(
            hashes,
            Arc::new(nothing_new),
            first,
            &EvictionHint::default(),
            Instant::now(),
        );
    }

    /// Returns how many blocks it took, or `None` if other prefixes are not worth trying.
    async fn adopt_into_device(
        &self,
        source: &Source,
        hashes: &[BlockHash],
        room: Blocks,
    ) -> Option<Blocks> {
        let mut prefix = self.device.lookup(hashes);
        let found = prefix.len();
        let empty = self.device.allocate(room.0.min(hashes.len() - found))?;
        let filled = self.pull_into(source, hashes, Blocks(found), empty).await?;
        for (block, hash) in filled.into_iter().zip(&hashes[found..]) {
            prefix.push(block.seal(*hash));
        }
        count_as_used(&prefix);
        Some(Blocks(prefix.len() - found))
    }

    /// Returns the same as [`Self::adopt_into_device`].
    async fn adopt_into_tiers(
        &self,
        source: &Source,
        hashes: &[BlockHash],
        room: Blocks,
    ) -> Option<Blocks> {
        let block_bytes = self.device.block_bytes();
        let found = self.tiers.count_prefix(hashes);
        let hashes = &hashes[..hashes.len().min(found + room.0)];
        let mut first = found;
        while first < hashes.len() {
            let bytes_left = (hashes.len() - first) * block_bytes.max(MIN_SCRATCH_BLOCK_BYTES);
            let empty = BlockCache::scratch(SCRATCH_BYTES.min(bytes_left), block_bytes).ok()?;
            let filled = self.pull_into(source, hashes, Blocks(first), empty).await?;
            if filled.is_empty() {
                break;
            }
            let segment = Arc::new(Segment {
                first,
                blocks: filled.into_iter().map(OpenBlock::seal_private).collect(),
                block_bytes,
            });
            self.tiers.offload(
                hashes,
                segment.clone(),
                first,
                &EvictionHint::default(),
                Instant::now(),
            );
            first = segment.count();
            tokio::time::timeout(WRITE_LIMIT, until_written(&segment))
                .await
                .ok()?;
        }
        Some(Blocks(first - found))
    }

    /// Returns the blocks that it filled, or `None` if the other worker has failed.
    async fn pull_into(
        &self,
        source: &Source,
        hashes: &[BlockHash],
        found: Blocks,
        empty: Vec<OpenBlock>,
    ) -> Option<Vec<OpenBlock>> {
        let until = hashes.len().min(found.0 + empty.len());
        let mut fetch = Fetch::new(hashes[..until].to_vec(), found, empty.into());
        let is_sound = self.pull(&mut fetch, source, Blocks(until), None).await;
        is_sound.then_some(fetch.filled)
    }
}

fn count_as_used(on_device: &Chain) {
    on_device.raise(EvictionHint::default().ranks(Tier::Device, Instant::now()));
}

/// Each tier drops its reference when it has written the segment.
async fn until_written(segment: &Arc<Segment>) {
    while Arc::strong_count(segment) > 1 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
