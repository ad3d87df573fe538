//! Which workers hold which blocks, in which tier.

mod slots;

use std::ops;

use baton_protocol::wire::Tier;
use baton_protocol::{BlockHash, Blocks};
use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

pub use self::slots::Slot;
use self::slots::{Holders, SlotSet};

/// The parts into which each round of a lookup divides a range.
const WAYS: usize = 4;
/// Shrinking a table moves all of its entries while placement waits. One with more than this keeps
/// its room, for the workers that come next.
const MAX_ENTRIES_TO_SHRINK: usize = 1 << 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PerTier<T> {
    pub device: T,
    pub host: T,
    pub disk: T,
}

impl<T> PerTier<T> {
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> PerTier<U> {
        PerTier {
            device: convert(&self.device),
            host: convert(&self.host),
            disk: convert(&self.disk),
        }
    }
}

impl<T> ops::Index<Tier> for PerTier<T> {
    type Output = T;

    fn index(&self, tier: Tier) -> &T {
        match tier {
            Tier::Device => &self.device,
            Tier::Host => &self.host,
            Tier::Disk => &self.disk,
        }
    }
}

impl<T> ops::IndexMut<Tier> for PerTier<T> {
    fn index_mut(&mut self, tier: Tier) -> &mut T {
        match tier {
            Tier::Device => &mut self.device,
            Tier::Host => &mut self.host,
            Tier::Disk => &mut self.disk,
        }
    }
}

/// [`BlockHash::short`]. It takes half the memory, and a worker checks the full hash before it
/// reuses a block.
type Key = u64;

#[derive(Default)]
pub struct Index {
    holders: PerTier<HashMap<Key, Holders>>,
    /// By slot, so that a worker can be forgotten without a pass over everyone's blocks.
    inventories: Vec<PerTier<Inventory>>,
}

#[derive(Default)]
struct Inventory {
    keys: HashSet<Key>,
    /// The XOR of the keys, as workers report it.
    digest: u64,
}

/// Workers that each hold from `fewest` to `most` of a prompt's leading blocks.
struct DepthRange {
    workers: SlotSet,
    fewest: usize,
    most: usize,
}

impl Index {
    pub fn insert(&mut self, slot: Slot, tier: Tier, hash: BlockHash) {
        if self.inventories.len() <= slot.index() {
            self.inventories
                .resize_with(slot.index() + 1, PerTier::default);
        }
        let key = hash.short();
        let inventory = &mut self.inventories[slot.index()][tier];
        if inventory.keys.insert(key) {
            inventory.digest ^= key;
            self.holders[tier].entry(key).or_default().add(slot);
        }
    }

    pub fn remove(&mut self, slot: Slot, tier: Tier, hash: BlockHash) {
        let Some(inventories) = self.inventories.get_mut(slot.index()) else {
            return;
        };
        let key = hash.short();
        let inventory = &mut inventories[tier];
        if inventory.keys.remove(&key) {
            inventory.digest ^= key;
            remove_holder(&mut self.holders[tier], key, slot);
        }
    }

    /// Removes up to `limit` of a worker's blocks, and returns whether it has none left. A worker
    /// can have millions, so they go in parts, with placement in between.
    #[must_use]
    pub fn forget_some(&mut self, slot: Slot, limit: Blocks) -> bool {
        let Some(inventories) = self.inventories.get_mut(slot.index()) else {
            return true;
        };
        let mut allowance = limit.0;
        for tier in Tier::ALL {
            let inventory = &mut inventories[tier];
            let holders = &mut self.holders[tier];
            for key in inventory.keys.extract_if(|_| true).take(allowance) {
                inventory.digest ^= key;
                remove_holder(holders, key, slot);
                allowance -= 1;
            }
            if !inventory.keys.is_empty() {
                return false;
            }
            inventory.keys.shrink_to_fit();
            if holders.len() <= MAX_ENTRIES_TO_SHRINK.min(holders.capacity() / 4) {
                holders.shrink_to_fit();
            }
        }
        true
    }

    pub fn counts(&self, slot: Slot) -> PerTier<usize> {
        self.for_each_tier(slot, |inventory| inventory.keys.len())
    }

    pub fn digests(&self, slot: Slot) -> PerTier<u64> {
        self.for_each_tier(slot, |inventory| inventory.digest)
    }

    fn for_each_tier<T: Default>(&self, slot: Slot, figure: fn(&Inventory) -> T) -> PerTier<T> {
        match self.inventories.get(slot.index()) {
            Some(inventories) => inventories.map(figure),
            None => PerTier::default(),
        }
    }

    /// By slot, how many leading blocks of `hashes` a worker can supply from each tier together
    /// with the nearer ones. Slots beyond the result hold nothing.
    pub fn lookup(&self, hashes: &[BlockHash]) -> Vec<PerTier<u32>> {
        let mut depths = vec![PerTier::<u32>::default(); self.inventories.len()];
        for (nearness, tier) in Tier::ALL.into_iter().enumerate() {
            let this_and_farther = &Tier::ALL[nearness..];
            search(&self.holders[tier], hashes, |workers, depth| {
                for slot in workers.iter() {
                    let depths = &mut depths[slot.index()];
                    for tier in this_and_farther {
                        depths[*tier] = depths[*tier].max(depth);
                    }
                }
            });
        }
        depths
    }
}

/// Tells `found` of each set of workers that hold the same number of leading blocks.
///
/// Every probe of a large table misses the CPU's caches. So it narrows ranges instead of walking
/// the prompt, with several probes per round that wait for memory together. That is exact because
/// tiers evict leaves first. Where a rejected block has left a gap, it may count past the gap.
fn search(
    holders: &HashMap<Key, Holders>,
    hashes: &[BlockHash],
    mut found: impl FnMut(&SlotSet, u32),
) {
    let Some(holding_first) = hashes.first().and_then(|hash| holders.get(&hash.short())) else {
        return;
    };
    let mut undecided = vec![DepthRange {
        workers: holding_first.to_set(),
        fewest: 1,
        most: hashes.len(),
    }];
    while let Some(mut range) = undecided.pop() {
        if range.fewest == range.most {
            found(&range.workers, range.most as u32);
            continue;
        }
        let step = (range.most - range.fewest + 1).div_ceil(WAYS);
        let probes: Vec<_> = (range.fewest + step - 1..range.most)
            .step_by(step)
            .map(|block| (block, holders.get(&hashes[block].short())))
            .collect();
        for (block, holding_block) in probes {
            let deeper = match holding_block {
                Some(holding_block) => range.workers.take_those_in(holding_block),
                None => SlotSet::default(),
            };
            let shallower = std::mem::replace(&mut range.workers, deeper);
            if !shallower.is_empty() {
                undecided.push(DepthRange {
                    workers: shallower,
                    fewest: range.fewest,
                    most: block,
                });
            }
            range.fewest = block + 1;
            if range.workers.is_empty() {
                break;
            }
        }
        if !range.workers.is_empty() {
            undecided.push(range);
        }
    }
}

fn remove_holder(holders: &mut HashMap<Key, Holders>, key: Key, slot: Slot) {
    if let Entry::Occupied(mut entry) = holders.entry(key) {
        entry.get_mut().remove(slot);
        if entry.get().is_empty() {
            entry.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(PartialEq, Eq, Hash)]
    struct Held {
        slot: Slot,
        tier: Tier,
        block: usize,
    }

    fn naive_depths(model: &HashSet<Held>, slot: Slot) -> PerTier<u32> {
        let depth = |tiers: &[Tier]| {
            let holds = |&block: &usize| {
                let in_tier = |&tier: &Tier| model.contains(&Held { slot, tier, block });
                tiers.iter().any(in_tier)
            };
            (0..).take_while(holds).count() as u32
        };
        PerTier {
            device: depth(&[Tier::Device]),
            host: depth(&[Tier::Device, Tier::Host]),
            disk: depth(&Tier::ALL),
        }
    }

    fn forget(index: &mut Index, slot: Slot) {
        while !index.forget_some(slot, Blocks(5)) {}
    }

    #[test]
    fn lookups_match_a_naive_model_under_random_changes() {
        let hashes = BlockHash([0; 16]).chain(&[1; 11], 1);
        for slots in [3, 12, 150] {
            let mut random = fastrand::Rng::with_seed(slots.into());
            let mut index = Index::default();
            let mut model = HashSet::<Held>::new();
            for _ in 0..3000 {
                let slot = Slot(random.u16(..slots));
                let tier = random.choice(Tier::ALL).unwrap();
                let block = random.usize(..hashes.len());
                match random.u8(..50) {
                    0 => {
                        forget(&mut index, slot);
                        model.retain(|held| held.slot != slot);
                    }
                    1..20 => {
                        for (block, hash) in hashes.iter().enumerate().skip(block) {
                            index.remove(slot, tier, *hash);
                            model.remove(&Held { slot, tier, block });
                        }
                    }
                    _ => {
                        for (block, hash) in hashes[..=block].iter().enumerate() {
                            index.insert(slot, tier, *hash);
                            model.insert(Held { slot, tier, block });
                        }
                    }
                }
                let depths = index.lookup(&hashes);
                for slot in [slot, Slot(random.u16(..slots))] {
                    let found = depths.get(slot.index()).copied().unwrap_or_default();
                    assert_eq!(found, naive_depths(&model, slot));
                }
            }
            for slot in (0..slots).map(Slot) {
                forget(&mut index, slot);
                assert_eq!(index.digests(slot), PerTier::default());
            }
            let room = index.holders.map(HashMap::capacity);
            assert_eq!(room, PerTier::default(), "memory outlived the workers");
        }
    }
}
