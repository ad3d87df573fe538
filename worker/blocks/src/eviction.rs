//! Which cached block is evicted next: the one with the lowest rank, and of equal ones the first to
//! have been let go.
//!
//! A rank only rises, and is given to a whole prefix at once, never lower to a block than to those
//! after it. Holders let go last block first. So a block is evicted after all that follow it.

use std::collections::BTreeMap;

use baton_protocol::Rank;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    /// `None` for a block that no request has used, such as one that was found on disk.
    rank: Option<Rank>,
    release: u64,
}

pub(crate) struct EvictionOrder {
    /// By slot.
    positions: Vec<Position>,
    /// The slots that are cached and not held.
    queue: BTreeMap<Position, usize>,
    releases: u64,
}

impl EvictionOrder {
    pub fn new(capacity: usize) -> Self {
        Self {
            positions: vec![Position::default(); capacity],
            queue: BTreeMap::new(),
            releases: 0,
        }
    }

    /// For a slot that gets another block.
    pub fn reset(&mut self, slot: usize) {
        self.positions[slot].rank = None;
    }

    /// The slot must be held.
    pub fn raise(&mut self, slot: usize, rank: Rank) {
        let known = &mut self.positions[slot].rank;
        *known = Some(rank).max(*known);
    }

    /// Adds a slot whose last holder has just let go.
    pub fn insert(&mut self, slot: usize) {
        self.releases += 1;
        self.positions[slot].release = self.releases;
        self.queue.insert(self.positions[slot], slot);
    }

    /// The slot must be in the order.
    pub fn remove(&mut self, slot: usize) {
        self.queue.remove(&self.positions[slot]);
    }

    /// Removes the slot that should be evicted, if there is any.
    pub fn pop(&mut self) -> Option<usize> {
        self.queue.pop_first().map(|(_, slot)| slot)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use baton_protocol::wire::{self, HintSpan, Tier};
    use baton_protocol::{BlockHash, BlockSize, EvictionHint};

    use super::*;
    use crate::{BlockCache, Chain};

    #[test]
    fn slots_leave_in_the_order_of_their_last_insertion() {
        let mut order = EvictionOrder::new(4);
        for slot in [2, 0, 3, 1] {
            order.insert(slot);
        }
        order.remove(3);
        order.remove(2);
        order.insert(2);
        let popped: Vec<_> = std::iter::from_fn(|| order.pop()).collect();
        assert_eq!(popped, [0, 1, 2]);
    }

    /// One span for each block.
    fn hint(seconds: impl IntoIterator<Item = f32>) -> EvictionHint {
        let spans = (1..).zip(seconds).map(|(end, device_seconds)| HintSpan {
            end,
            device_seconds,
            ..HintSpan::default()
        });
        let message = wire::EvictionHint {
            spans: spans.collect(),
        };
        EvictionHint::new(&message, BlockSize::new(1).unwrap())
    }

    #[test]
    fn a_hint_keeps_an_older_block_until_its_time_is_up() {
        let cache = BlockCache::new(2, 0, |_| {}).unwrap();
        let start = Instant::now();
        let store = |token: u32, at: u64, seconds: f32| {
            let hashes = BlockHash([0; 16]).chain(&[token], 1);
            let now = start + Duration::from_secs(at);
            cache
                .store(&hashes)
                .raise(hint([seconds]).ranks(Tier::Device, now));
            hashes[0]
        };
        let kept = store(1, 0, 60.0);
        for at in [10, 20, 70] {
            store(at as u32, at, 0.0);
            assert!(cache.contains(kept));
        }
        store(2, 80, 0.0);
        assert!(!cache.contains(kept));
    }

    #[test]
    fn prefixes_stay_whole_under_any_hints() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let cache = BlockCache::new(24, 0, |_| {}).unwrap();
            let start = Instant::now();
            let mut prompts: Vec<Vec<BlockHash>> = Vec::new();
            let mut held: Vec<Chain> = Vec::new();
            for _ in 0..300 {
                let tokens: Vec<_> = (0..random.usize(1..8)).map(|_| random.u32(..3)).collect();
                let prompt = BlockHash([0; 16]).chain(&tokens, 1);
                held.push(if random.u8(..4) == 0 {
                    cache.lookup(&prompt)
                } else {
                    cache.store(&prompt)
                });
                prompts.push(prompt);
                while held.len() > random.usize(..4) {
                    let chain = held.swap_remove(random.usize(..held.len()));
                    // Some holders give no hint, and not all read the clock in order.
                    if random.u8(..4) > 0 {
                        let now = start + Duration::from_secs(random.u64(..50));
                        let seconds = (0..random.usize(..8)).map(|_| random.i8(..).into());
                        chain.raise(hint(seconds).ranks(Tier::Device, now));
                    }
                }
                for prompt in prompts.iter().rev().take(40) {
                    let cached = prompt.iter().filter(|hash| cache.contains(**hash)).count();
                    assert_eq!(cache.count_prefix(prompt), cached, "seed {seed}");
                }
            }
        }
    }
}
