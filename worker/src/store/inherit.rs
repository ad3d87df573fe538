//! Passes hot prefixes from a worker that leaves to those that stay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_blocks::tiers::Level;
use baton_blocks::{BlockCache, BlockSource, Chain, OpenBlock};
use baton_protocol::BlockHash;
use baton_protocol::wire::Source;

use super::Store;
use crate::scheduler::Fetch;

/// How much is pulled at a time, on its way to the host or the disk.
const SCRATCH_BYTES: usize = 32 << 20;
const WRITE_PATIENCE: Duration = Duration::from_secs(2);

/// A stretch of a prompt. The tiers have what is before it.
struct Stretch {
    first: usize,
    blocks: Chain,
    block_bytes: usize,
}

impl BlockSource for Stretch {
    fn count(&self) -> usize {
        self.first + self.blocks.len()
    }

    fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> std::io::Result<()> {
        let shifted = targets
            .into_iter()
            .map(|(index, target)| Some((index.checked_sub(self.first)?, target)));
        self.blocks.copy_all(
            shifted
                .collect::<Option<_>>()
                .ok_or(std::io::ErrorKind::NotFound)?,
        )
    }
}

impl Store {
    pub fn note_prompt(&self, hashes: &[BlockHash]) {
        self.0.hot.lock().record(hashes);
    }

    /// The prompts that it has served, hottest first, each as far as it still has them. A second call gives none.
    pub fn take_offer(&self) -> Vec<Vec<BlockHash>> {
        let mut prompts = std::mem::take(&mut *self.0.hot.lock()).into_hottest();
        prompts.retain_mut(|hashes| {
            let on_device = self.0.device.count_prefix(hashes);
            hashes.truncate(on_device + self.0.tiers.count_prefix(&hashes[on_device..]));
            !hashes.is_empty()
        });
        prompts
    }

    /// Pulls them into the host and the disk if there are any, or else into the device. It evicts at most a quarter of
    /// a cache for them.
    pub async fn adopt(&self, source: &Source, prefixes: Vec<Vec<BlockHash>>) {
        let tiers = self
            .0
            .tiers
            .statuses()
            .into_iter()
            .filter(|tier| tier.level != Level::SharedPool && tier.problem.is_none());
        let below = tiers.map(|tier| tier.capacity).max();
        let capacity = below.unwrap_or(self.0.device.capacity());
        let mut room = capacity
            .saturating_sub(self.0.publisher.count_blocks(below.is_some()))
            .max(capacity / 4);
        let mut tried = 0;
        for hashes in &prefixes {
            let adopted = match below {
                Some(_) => self.adopt_below(source, hashes, room).await,
                None => self.adopt_on_device(source, hashes, room).await,
            };
            tried += 1;
            match adopted {
                Some(blocks) if blocks < room => room -= blocks,
                _ => break,
            }
        }
        prefixes[..tried]
            .iter()
            .rev()
            .for_each(|hashes| self.touch(hashes));
    }

    /// Counts as a use in every tier, so that the last one touched is evicted last.
    fn touch(&self, hashes: &[BlockHash]) {
        self.note_prompt(hashes);
        drop(self.0.device.lookup(hashes));
        let (first, block_bytes) = (
            self.0.tiers.count_prefix(hashes),
            self.0.device.block_bytes(),
        );
        self.0.tiers.offload(
            hashes,
            Arc::new(Stretch {
                first,
                blocks: Chain::default(),
                block_bytes,
            }),
            first,
            Instant::now(),
        );
    }

    /// Each gives how many blocks it took, or `None` if the rest is not worth trying.
    async fn adopt_on_device(
        &self,
        source: &Source,
        hashes: &[BlockHash],
        room: usize,
    ) -> Option<usize> {
        let mut held = self.0.device.lookup(hashes);
        let (found, empty) = (
            held.len(),
            self.0
                .device
                .allocate(room.min(hashes.len() - held.len()))?,
        );
        let filled = self.pull_into(source, hashes, found, empty).await?;
        filled
            .into_iter()
            .zip(&hashes[found..])
            .for_each(|(block, hash)| held.push(block.seal(*hash)));
        Some(held.len() - found)
    }

    async fn adopt_below(
        &self,
        source: &Source,
        hashes: &[BlockHash],
        room: usize,
    ) -> Option<usize> {
        let (found, block_bytes) = (
            self.0.tiers.count_prefix(hashes),
            self.0.device.block_bytes(),
        );
        let (hashes, mut first) = (&hashes[..hashes.len().min(found + room)], found);
        while first < hashes.len() {
            let empty = BlockCache::scratch(
                SCRATCH_BYTES.min((hashes.len() - first) * block_bytes.max(4096)),
                block_bytes,
            )
            .ok()?;
            let blocks = self
                .pull_into(source, hashes, first, empty)
                .await?
                .into_iter()
                .map(OpenBlock::seal_private);
            let stretch = Arc::new(Stretch {
                first,
                blocks: blocks.collect(),
                block_bytes,
            });
            if stretch.blocks.is_empty() {
                break;
            }
            self.0
                .tiers
                .offload(hashes, stretch.clone(), first, Instant::now());
            first = stretch.count();
            let written = async {
                while Arc::strong_count(&stretch) > 1 {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::time::timeout(WRITE_PATIENCE, written).await.ok()?;
        }
        Some(first - found)
    }

    async fn pull_into(
        &self,
        source: &Source,
        hashes: &[BlockHash],
        found: usize,
        empty: Vec<OpenBlock>,
    ) -> Option<Vec<OpenBlock>> {
        let until = hashes.len().min(found + empty.len());
        let mut fetch = Fetch::unscheduled(hashes[..until].to_vec(), found, empty, None);
        self.pull(&mut fetch, source, until)
            .await
            .then_some(fetch.filled)
    }
}
