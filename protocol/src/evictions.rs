//! A fixed-size record of evicted blocks, so that a miss can be told from a prompt that is new.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::hash::BlockHash;

/// A hash table of fingerprints. Each block has one slot, which a later eviction may overwrite.
/// Reading needs no lock.
pub struct RecentEvictions(Box<[AtomicU32]>);

impl RecentEvictions {
    pub fn new(slots: usize) -> Self {
        Self((0..slots).map(|_| AtomicU32::new(0)).collect())
    }

    pub fn record(&self, hash: BlockHash) {
        self.slot_of(hash).store(fingerprint(hash), Relaxed);
    }

    /// How many leading blocks were cached once. If a block was, so were all before it.
    pub fn known_prefix(&self, hashes: &[BlockHash]) -> usize {
        let was_evicted =
            |hash: &BlockHash| self.slot_of(*hash).load(Relaxed) == fingerprint(*hash);
        match hashes.iter().rposition(was_evicted) {
            Some(last) => last + 1,
            None => 0,
        }
    }

    fn slot_of(&self, hash: BlockHash) -> &AtomicU32 {
        let low_bits = hash.short() as u32;
        &self.0[low_bits as usize % self.0.len()]
    }
}

/// It is never 0, so it never matches an unused slot.
fn fingerprint(hash: BlockHash) -> u32 {
    let high_bits = (hash.short() >> 32) as u32;
    high_bits | 1
}
