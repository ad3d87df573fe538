//! A fixed number of block slots, with reference counts, lookup by hash and eviction.
//!
//! ```text
//! free ──allocate──▶ OpenBlock ──seal──▶ SealedBlock ──last drop──▶ cached ──evict──▶ OpenBlock
//!                                             ▲────────lookup─────────┘
//! ```

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_protocol::{BlockHash, Rank};
use parking_lot::Mutex;

use crate::arena::{Arena, Place};
use crate::gpu::GpuRegion;
use crate::slots::{Change, Retention, SlotTable};

/// Scratch blocks count as at least this large, so that empty ones come in a bounded number.
const MIN_SCRATCH_BLOCK_BYTES: usize = 4096;

/// Clones are handles to the same cache.
#[derive(Clone)]
pub struct BlockCache(Arc<Shared>);

struct Shared {
    arena: Arena,
    capacity: usize,
    table: Mutex<SlotTable>,
    /// The table's count, to read without its lock.
    held: AtomicUsize,
}

impl BlockCache {
    /// With `block_bytes` 0 the cache only keeps accounts.
    ///
    /// `listener` hears every change, in order, under the cache's lock. It must only push the
    /// change into a queue: it may not wait, use the cache, or take any other lock.
    pub fn new(
        capacity: usize,
        block_bytes: usize,
        listener: impl FnMut(Change) + Send + 'static,
    ) -> io::Result<Self> {
        Self::at(Place::Host, capacity, block_bytes, listener)
    }

    /// As [`Self::new`], in any memory.
    pub fn at(
        place: Place,
        capacity: usize,
        block_bytes: usize,
        listener: impl FnMut(Change) + Send + 'static,
    ) -> io::Result<Self> {
        Ok(Self(Arc::new(Shared {
            arena: Arena::new(place, capacity, block_bytes)?,
            capacity,
            table: Mutex::new(SlotTable::new(capacity, Box::new(listener))),
            held: AtomicUsize::new(0),
        })))
    }

    /// About `bytes` of blocks, and at least one, that no lookup can find.
    pub fn scratch(bytes: usize, block_bytes: usize) -> io::Result<Vec<OpenBlock>> {
        let count = bytes.div_ceil(block_bytes.max(MIN_SCRATCH_BLOCK_BYTES));
        let cache = Self::new(count, block_bytes, |_| {})?;
        Ok(cache.allocate(count).expect("the cache is new"))
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub fn block_bytes(&self) -> usize {
        self.0.arena.slot_bytes
    }

    pub(crate) fn gpu(&self) -> Option<&GpuRegion> {
        self.0.arena.gpu()
    }

    /// For the forward pass, which finds a block by its slot.
    pub fn gpu_memory(&self) -> Option<Arc<baton_cuda::Memory>> {
        self.gpu().map(|region| region.memory.clone())
    }

    /// How many blocks have a guard, and so cannot be evicted.
    pub fn held(&self) -> usize {
        self.0.held.load(Relaxed)
    }

    /// Takes `count` blocks, evicting as needed, or nothing if too many are held.
    pub fn allocate(&self, count: usize) -> Option<Vec<OpenBlock>> {
        self.with_table(|table| {
            if count > self.capacity() - table.held() {
                return None;
            }
            Some(
                (0..count)
                    .map(|_| self.open(table.acquire_empty()))
                    .collect(),
            )
        })
    }

    pub(crate) fn allocate_one(&self) -> Option<OpenBlock> {
        self.allocate(1)?.pop()
    }

    pub fn get(&self, hash: BlockHash) -> Option<SealedBlock> {
        let slot = self.with_table(|table| table.acquire(hash))?;
        Some(self.sealed(slot))
    }

    /// The longest prefix of `hashes` that the cache has.
    pub fn lookup(&self, hashes: &[BlockHash]) -> Chain {
        self.with_table(|table| {
            let slots = hashes.iter().map_while(|hash| table.acquire(*hash));
            slots.map(|slot| self.sealed(slot)).collect()
        })
    }

    /// For a cache that only keeps accounts: holds as long a prefix as fits, adding what it lacks.
    pub fn store(&self, hashes: &[BlockHash]) -> Chain {
        let mut chain = self.lookup(hashes);
        let missing = &hashes[chain.len()..];
        let room = missing.len().min(self.capacity() - self.held());
        for (block, hash) in self.allocate(room).into_iter().flatten().zip(missing) {
            chain.push(block.seal(*hash));
        }
        chain
    }

    /// The length of that prefix, without holding it.
    pub fn count_prefix(&self, hashes: &[BlockHash]) -> usize {
        let table = self.0.table.lock();
        hashes
            .iter()
            .take_while(|hash| table.contains(**hash))
            .count()
    }

    /// Those of `hashes` that the cache has, gaps or not.
    pub(crate) fn hold(&self, hashes: &[BlockHash]) -> Chain {
        hashes.iter().filter_map(|hash| self.get(*hash)).collect()
    }

    pub(crate) fn contains(&self, hash: BlockHash) -> bool {
        self.0.table.lock().contains(hash)
    }

    /// No lookup finds the block again. Those who hold it can still read it.
    pub(crate) fn forget(&self, hash: BlockHash) {
        self.with_table(|table| table.forget(hash));
    }

    /// Forgets every block.
    pub fn clear(&self) {
        self.with_table(SlotTable::forget_all);
    }

    /// Every change goes through here. No guard may be dropped in `change`, since that takes the
    /// lock.
    fn with_table<T>(&self, change: impl FnOnce(&mut SlotTable) -> T) -> T {
        let mut table = self.0.table.lock();
        let result = change(&mut table);
        self.0.held.store(table.held(), Relaxed);
        result
    }

    /// Each of these two takes over a reference that has been counted.
    fn open(&self, slot: usize) -> OpenBlock {
        let cache = self.clone();
        OpenBlock {
            guard: Guard { cache, slot },
        }
    }

    fn sealed(&self, slot: usize) -> SealedBlock {
        let cache = self.clone();
        SealedBlock {
            guard: Guard { cache, slot },
        }
    }
}

/// One reference to a slot.
pub(crate) struct Guard {
    cache: BlockCache,
    slot: usize,
}

impl Guard {
    pub fn cache(&self) -> &BlockCache {
        &self.cache
    }

    pub fn arena(&self) -> &Arena {
        &self.cache.0.arena
    }

    /// Where the slot starts in the arena, in bytes.
    pub fn offset(&self) -> usize {
        self.slot * self.arena().slot_bytes
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.cache.with_table(|table| table.release(self.slot));
    }
}

/// A block that is being written. Dropping it frees the slot.
pub struct OpenBlock {
    pub(crate) guard: Guard,
}

impl OpenBlock {
    pub fn slot(&self) -> usize {
        self.guard.slot
    }

    /// Makes the block reusable. If the cache has that hash already, this copy is freed and that
    /// one returned.
    pub fn seal(self, hash: BlockHash) -> SealedBlock {
        self.seal_as(hash, Retention::Cached)
    }

    /// Makes a partial block findable for as long as it is held. It is never cached or announced.
    pub fn seal_partial(self, hash: BlockHash) -> SealedBlock {
        self.seal_as(hash, Retention::WhileHeld)
    }

    /// Makes the block read-only, for its holder alone.
    pub fn seal_private(self) -> SealedBlock {
        SealedBlock { guard: self.guard }
    }

    fn seal_as(self, hash: BlockHash, retention: Retention) -> SealedBlock {
        let cache = &self.guard.cache;
        let existing = cache.with_table(|table| {
            let existing = table.acquire(hash);
            if existing.is_none() {
                table.set_name(self.guard.slot, hash, retention);
            }
            existing
        });
        match existing {
            Some(slot) => cache.sealed(slot),
            None => SealedBlock { guard: self.guard },
        }
    }
}

/// A block that can only be read. Cloning takes a reference; dropping the last one makes it
/// evictable.
pub struct SealedBlock {
    pub(crate) guard: Guard,
}

impl SealedBlock {
    pub fn slot(&self) -> usize {
        self.guard.slot
    }
}

impl Clone for SealedBlock {
    fn clone(&self) -> Self {
        let Guard { cache, slot } = &self.guard;
        cache.with_table(|table| table.add_reference(*slot));
        cache.sealed(*slot)
    }
}

/// The leading blocks of a sequence. It releases them last to first, so that eviction takes leaves
/// first and a cached prefix stays whole.
#[derive(Default, Clone)]
pub struct Chain(Vec<SealedBlock>);

impl Chain {
    pub fn push(&mut self, block: SealedBlock) {
        self.0.push(block);
    }

    /// Counts as a use of its blocks. Each keeps the highest rank that it has been given.
    pub fn raise(&self, ranks: impl Iterator<Item = Rank>) {
        let Some(first) = self.first() else { return };
        first.guard.cache.with_table(|table| {
            for (block, rank) in self.iter().zip(ranks) {
                table.raise(block.slot(), rank);
            }
        });
    }
}

impl FromIterator<SealedBlock> for Chain {
    fn from_iter<I: IntoIterator<Item = SealedBlock>>(blocks: I) -> Self {
        Self(blocks.into_iter().collect())
    }
}

impl std::ops::Deref for Chain {
    type Target = [SealedBlock];

    fn deref(&self) -> &[SealedBlock] {
        &self.0
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(last) = self.0.pop() {
            drop(last);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hashes(family: u32, count: u32) -> Vec<BlockHash> {
        BlockHash([0; 16])
            .child(&[family])
            .chain(&Vec::from_iter(0..count), 1)
    }

    fn recording_cache(capacity: usize) -> (BlockCache, Arc<Mutex<Vec<Change>>>) {
        let changes = Arc::<Mutex<Vec<Change>>>::default();
        let heard = changes.clone();
        let listener = move |change| heard.lock().push(change);
        (BlockCache::new(capacity, 16, listener).unwrap(), changes)
    }

    fn store(cache: &BlockCache, hashes: &[BlockHash]) -> Chain {
        let mut chain = Chain::default();
        for (mut block, hash) in cache
            .allocate(hashes.len())
            .unwrap()
            .into_iter()
            .zip(hashes)
        {
            block.bytes_mut().copy_from_slice(&hash.0);
            chain.push(block.seal(*hash));
        }
        chain
    }

    #[test]
    fn a_released_prefix_is_found_again_with_its_bytes() {
        let (cache, _) = recording_cache(4);
        let names = hashes(1, 4);
        drop(store(&cache, &names[..3]));
        assert_eq!(cache.held(), 0);
        let found = cache.lookup(&names);
        assert_eq!(found.len(), 3);
        assert_eq!(cache.held(), 3);
        for (block, hash) in found.iter().zip(&names) {
            assert_eq!(block.bytes(), hash.0);
        }
    }

    #[test]
    fn eviction_takes_the_leaves_of_the_oldest_chain() {
        let (cache, changes) = recording_cache(5);
        let recent = hashes(1, 2);
        let old = hashes(2, 3);
        drop(store(&cache, &recent));
        drop(store(&cache, &old));
        drop(cache.lookup(&recent));
        changes.lock().clear();
        let _taken = cache.allocate(2).unwrap();
        assert_eq!(
            *changes.lock(),
            [Change::Removed(old[2]), Change::Removed(old[1])]
        );
    }

    #[test]
    fn held_blocks_are_never_evicted_and_a_failed_allocation_evicts_nothing() {
        let (cache, _) = recording_cache(3);
        let held = store(&cache, &hashes(1, 2));
        let shared = held.clone();
        drop(held);
        drop(store(&cache, &hashes(2, 1)));
        assert!(cache.allocate(2).is_none());
        assert_eq!(cache.count_prefix(&hashes(2, 1)), 1);
        drop(shared);
        assert!(cache.allocate(3).is_some());
    }

    #[test]
    fn a_block_computed_twice_is_kept_once() {
        let (cache, changes) = recording_cache(2);
        let _first = store(&cache, &hashes(1, 1));
        let _second = store(&cache, &hashes(1, 1));
        assert_eq!(cache.held(), 1);
        assert_eq!(changes.lock().len(), 1);
    }

    #[test]
    fn the_count_of_held_blocks_does_not_wait_for_a_listener() {
        let (entered, listening) = std::sync::mpsc::channel();
        let (count, counted) = std::sync::mpsc::channel();
        let (verdict, heard) = std::sync::mpsc::channel();
        let listener = move |_| {
            entered.send(()).unwrap();
            verdict
                .send(counted.recv_timeout(std::time::Duration::from_secs(10)))
                .unwrap();
        };
        let cache = BlockCache::new(1, 16, listener).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| store(&cache, &hashes(1, 1)));
            listening.recv().unwrap();
            count.send(cache.held()).unwrap();
        });
        assert_eq!(heard.recv().unwrap(), Ok(1));
    }

    #[test]
    fn a_partial_block_lasts_only_while_it_is_held() {
        let (cache, changes) = recording_cache(1);
        let hash = hashes(1, 1)[0];
        let partial = cache.allocate(1).unwrap().remove(0).seal_partial(hash);
        assert!(cache.get(hash).is_some());
        drop(partial);
        assert!(cache.get(hash).is_none() && changes.lock().is_empty());
    }
}
