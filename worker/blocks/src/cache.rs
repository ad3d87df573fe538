//! A fixed number of block slots, with reference counts, lookup by hash and least-recently-used eviction.
//!
//! ```text
//! free ──allocate──▶ OpenBlock ──seal──▶ SealedBlock ──last drop──▶ cached ──evict──▶ OpenBlock
//!                                             ▲────────lookup─────────┘
//! ```

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_protocol::BlockHash;
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::GpuRegion;
use crate::arena::{Arena, Place};

/// A change to the set of blocks that a lookup can find.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Stored(BlockHash),
    Removed(BlockHash),
}

#[derive(Clone)]
pub struct BlockCache(Arc<Shared>);

struct Shared {
    arena: Arena,
    capacity: usize,
    /// The state's own count, to read without its lock.
    held: Arc<AtomicUsize>,
    state: Mutex<State>,
}

struct State {
    /// One more than the capacity. The last closes the ring of cached slots: its `newer` is the oldest.
    slots: Vec<Slot>,
    free: Vec<usize>,
    by_hash: HashMap<BlockHash, usize>,
    held: Arc<AtomicUsize>,
    listener: Box<dyn FnMut(Change) + Send>,
}

#[derive(Clone)]
struct Slot {
    references: u32,
    name: Option<BlockHash>,
    /// Whether the block stays after its last guard drops. Only such blocks are announced.
    cached: bool,
    older: usize,
    newer: usize,
}

impl BlockCache {
    /// With `block_bytes` 0 the pool only keeps accounts. `listener` hears every change in order, under
    /// the pool's lock, so it must not use the pool, and nor may the holder of a lock that it takes. [`Self::held`] and
    /// [`Self::capacity`] take no lock.
    pub fn new(
        capacity: usize,
        block_bytes: usize,
        listener: impl FnMut(Change) + Send + 'static,
    ) -> io::Result<Self> {
        Self::at(Place::Host, capacity, block_bytes, listener)
    }

    pub fn at(
        place: Place,
        capacity: usize,
        block_bytes: usize,
        listener: impl FnMut(Change) + Send + 'static,
    ) -> io::Result<Self> {
        let arena = Arena::new(place, capacity, block_bytes)?;
        let slot = Slot {
            references: 0,
            name: None,
            cached: false,
            older: capacity,
            newer: capacity,
        };
        let state = State {
            slots: vec![slot; capacity + 1],
            free: (0..capacity).rev().collect(),
            by_hash: HashMap::new(),
            held: Arc::default(),
            listener: Box::new(listener),
        };
        Ok(Self(Arc::new(Shared {
            arena,
            capacity,
            held: state.held.clone(),
            state: Mutex::new(state),
        })))
    }

    /// About `bytes` of blocks, and at least one, that belong to no cache.
    pub fn scratch(bytes: usize, block_bytes: usize) -> io::Result<Vec<OpenBlock>> {
        let count = bytes.div_ceil(block_bytes.max(4096));
        Ok(Self::new(count, block_bytes, |_| {})?
            .allocate(count)
            .expect("the pool is new"))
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

    /// Blocks that have a guard, and so cannot be evicted.
    pub fn held(&self) -> usize {
        self.0.held.load(Relaxed)
    }

    /// Takes `count` blocks, evicting as needed, or nothing if too many are held.
    pub fn allocate(&self, count: usize) -> Option<Vec<OpenBlock>> {
        let mut state = self.0.state.lock();
        (count <= self.0.capacity - self.held()).then(|| {
            (0..count)
                .map(|_| OpenBlock {
                    guard: self.guard(state.take_slot()),
                    draft: Vec::new(),
                })
                .collect()
        })
    }

    pub fn get(&self, hash: BlockHash) -> Option<SealedBlock> {
        let slot = self.0.state.lock().acquire(hash)?;
        Some(SealedBlock(self.guard(slot)))
    }

    /// The longest prefix of `hashes` that the pool has.
    pub fn lookup(&self, hashes: &[BlockHash]) -> Chain {
        let mut state = self.0.state.lock();
        Chain(
            hashes
                .iter()
                .map_while(|hash| state.acquire(*hash))
                .map(|slot| SealedBlock(self.guard(slot)))
                .collect(),
        )
    }

    /// The length of that prefix, without holding it or counting as a use.
    pub fn count_prefix(&self, hashes: &[BlockHash]) -> usize {
        let state = self.0.state.lock();
        hashes
            .iter()
            .take_while(|hash| state.by_hash.contains_key(*hash))
            .count()
    }

    /// Those of `hashes` that the pool has, gaps or not.
    pub(crate) fn hold(&self, hashes: &[BlockHash]) -> Chain {
        hashes.iter().filter_map(|hash| self.get(*hash)).collect()
    }

    pub(crate) fn contains(&self, hash: BlockHash) -> bool {
        self.count_prefix(&[hash]) == 1
    }

    /// No lookup finds the block again. Those who hold it can still read it.
    pub(crate) fn forget(&self, hash: BlockHash) {
        let mut state = self.0.state.lock();
        if let Some(slot) = state.by_hash.get(&hash).copied() {
            state.forget(slot);
        }
    }

    /// Forgets every block.
    pub fn clear(&self) {
        let mut state = self.0.state.lock();
        (0..self.0.capacity)
            .rev()
            .for_each(|slot| state.forget(slot));
    }

    fn guard(&self, slot: usize) -> Guard {
        Guard {
            pool: self.clone(),
            slot,
        }
    }
}

impl State {
    fn take_slot(&mut self) -> usize {
        let slot = self.free.pop().unwrap_or_else(|| {
            let oldest = self.slots[self.ring()].newer;
            self.unlink(oldest);
            self.unname(oldest);
            oldest
        });
        self.slots[slot].references = 1;
        self.held.fetch_add(1, Relaxed);
        slot
    }

    fn acquire(&mut self, hash: BlockHash) -> Option<usize> {
        let slot = *self.by_hash.get(&hash)?;
        if self.slots[slot].references == 0 {
            self.unlink(slot);
            self.held.fetch_add(1, Relaxed);
        }
        self.slots[slot].references += 1;
        Some(slot)
    }

    fn release(&mut self, slot: usize) {
        self.slots[slot].references -= 1;
        if self.slots[slot].references > 0 {
            return;
        }
        self.held.fetch_sub(1, Relaxed);
        if self.slots[slot].cached {
            let ring = self.ring();
            let newest = std::mem::replace(&mut self.slots[ring].older, slot);
            self.slots[newest].newer = slot;
            (self.slots[slot].older, self.slots[slot].newer) = (newest, ring);
        } else {
            self.unname(slot);
            self.free.push(slot);
        }
    }

    fn forget(&mut self, slot: usize) {
        if self.slots[slot].cached && self.slots[slot].references == 0 {
            self.unlink(slot);
            self.free.push(slot);
        }
        self.unname(slot);
    }

    fn unname(&mut self, slot: usize) {
        let Some(hash) = self.slots[slot].name.take() else {
            return;
        };
        self.by_hash.remove(&hash);
        if std::mem::take(&mut self.slots[slot].cached) {
            (self.listener)(Change::Removed(hash));
        }
    }

    fn unlink(&mut self, slot: usize) {
        let Slot { older, newer, .. } = self.slots[slot];
        self.slots[older].newer = newer;
        self.slots[newer].older = older;
    }

    fn ring(&self) -> usize {
        self.slots.len() - 1
    }
}

/// One reference to a slot.
pub(crate) struct Guard {
    pool: BlockCache,
    slot: usize,
}

impl Guard {
    pub fn arena(&self) -> &Arena {
        &self.pool.0.arena
    }

    pub fn slot(&self) -> usize {
        self.slot
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.pool.0.state.lock().release(self.slot);
    }
}

/// A block that is being written. Dropping it frees the slot.
pub struct OpenBlock {
    pub(crate) guard: Guard,
    pub(crate) draft: Vec<u8>,
}

impl OpenBlock {
    /// Makes the block reusable. If the pool has that hash already, this copy is freed and that one returned.
    pub fn seal(self, hash: BlockHash) -> SealedBlock {
        self.name(hash, true)
    }

    /// Makes a partial block findable for as long as it is held. It is never cached or announced.
    pub fn seal_partial(self, hash: BlockHash) -> SealedBlock {
        self.name(hash, false)
    }

    /// Makes the block read-only, for its holder alone.
    pub fn seal_private(self) -> SealedBlock {
        SealedBlock(self.guard)
    }

    fn name(self, hash: BlockHash, cached: bool) -> SealedBlock {
        let mut state = self.guard.pool.0.state.lock();
        if let Some(twin) = state.acquire(hash) {
            drop(state);
            return SealedBlock(self.guard.pool.guard(twin));
        }
        state.by_hash.insert(hash, self.guard.slot);
        let slot = &mut state.slots[self.guard.slot];
        (slot.name, slot.cached) = (Some(hash), cached);
        if cached {
            (state.listener)(Change::Stored(hash));
        }
        drop(state);
        SealedBlock(self.guard)
    }
}

/// A block that can only be read. Cloning takes a reference; dropping the last one makes it evictable.
pub struct SealedBlock(pub(crate) Guard);

impl Clone for SealedBlock {
    fn clone(&self) -> Self {
        self.0.pool.0.state.lock().slots[self.0.slot].references += 1;
        Self(self.0.pool.guard(self.0.slot))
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
        while self.0.pop().is_some() {}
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

    fn pool(capacity: usize) -> (BlockCache, Arc<Mutex<Vec<Change>>>) {
        let changes = Arc::<Mutex<Vec<Change>>>::default();
        let heard = changes.clone();
        (
            BlockCache::new(capacity, 16, move |change| heard.lock().push(change)).unwrap(),
            changes,
        )
    }

    fn store(pool: &BlockCache, hashes: &[BlockHash]) -> Chain {
        let mut chain = Chain::default();
        for (mut block, hash) in pool.allocate(hashes.len()).unwrap().into_iter().zip(hashes) {
            block.bytes_mut().copy_from_slice(&hash.0);
            chain.push(block.seal(*hash));
        }
        chain
    }

    #[test]
    fn a_released_prefix_is_found_again_with_its_bytes() {
        let (pool, _) = pool(4);
        let names = hashes(1, 4);
        drop(store(&pool, &names[..3]));
        assert_eq!(pool.held(), 0);
        let found = pool.lookup(&names);
        assert_eq!((found.len(), pool.held()), (3, 3));
        assert!(
            found
                .iter()
                .zip(&names)
                .all(|(block, hash)| block.bytes() == hash.0)
        );
    }

    #[test]
    fn eviction_takes_the_leaves_of_the_oldest_chain() {
        let (pool, changes) = pool(5);
        let (recent, old) = (hashes(1, 2), hashes(2, 3));
        drop(store(&pool, &recent));
        drop(store(&pool, &old));
        drop(pool.lookup(&recent));
        changes.lock().clear();
        let _taken = pool.allocate(2).unwrap();
        assert_eq!(
            *changes.lock(),
            [Change::Removed(old[2]), Change::Removed(old[1])]
        );
    }

    #[test]
    fn held_blocks_are_never_evicted_and_a_failed_allocation_evicts_nothing() {
        let (pool, _) = pool(3);
        let held = store(&pool, &hashes(1, 2));
        let shared = held.clone();
        drop((held, store(&pool, &hashes(2, 1))));
        assert!(pool.allocate(2).is_none());
        assert_eq!(pool.count_prefix(&hashes(2, 1)), 1);
        drop(shared);
        assert!(pool.allocate(3).is_some());
    }

    #[test]
    fn a_block_computed_twice_is_kept_once() {
        let (pool, changes) = pool(2);
        let _both = (store(&pool, &hashes(1, 1)), store(&pool, &hashes(1, 1)));
        assert_eq!((pool.held(), changes.lock().len()), (1, 1));
    }

    /// A worker reads it under the lock that its listener takes.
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
        let pool = BlockCache::new(1, 16, listener).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| store(&pool, &hashes(1, 1)));
            listening.recv().unwrap();
            count.send(pool.held()).unwrap();
        });
        assert_eq!(heard.recv().unwrap(), Ok(1));
    }

    #[test]
    fn a_partial_block_lasts_only_while_it_is_held() {
        let (pool, changes) = pool(1);
        let hash = hashes(1, 1)[0];
        let partial = pool.allocate(1).unwrap().remove(0).seal_partial(hash);
        assert!(pool.get(hash).is_some());
        drop(partial);
        assert!(pool.get(hash).is_none() && changes.lock().is_empty());
    }
}
