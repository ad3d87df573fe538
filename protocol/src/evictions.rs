//! A fixed-size record of evicted blocks, so that a miss can be told from a prompt that is new.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::BlockHash;

/// Each block has one place, which a later eviction may take over. Reading needs no lock.
pub struct RecentEvictions(Box<[AtomicU32]>);

impl RecentEvictions {
    pub fn new(places: usize) -> Self {
        Self((0..places).map(|_| AtomicU32::new(0)).collect())
    }

    pub fn record(&self, hash: BlockHash) {
        let (place, mark) = self.locate(hash);
        place.store(mark, Relaxed);
    }

    /// How many leading blocks were cached once. A remembered block vouches for all before it.
    pub fn known_prefix(&self, hashes: &[BlockHash]) -> usize {
        let remembered = |hash: &BlockHash| {
            let (place, mark) = self.locate(*hash);
            place.load(Relaxed) == mark
        };
        hashes
            .iter()
            .rposition(remembered)
            .map_or(0, |last| last + 1)
    }

    fn locate(&self, hash: BlockHash) -> (&AtomicU32, u32) {
        let bits = hash.short();
        (
            &self.0[bits as u32 as usize % self.0.len()],
            (bits >> 32) as u32 | 1,
        )
    }
}
