//! Which workers hold which blocks, in which tier.

use baton_protocol::BlockHash;
use baton_protocol::wire::Tier;
use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

/// A worker's number in the index. Numbers are small and are used again.
pub type Slot = u16;

const TIERS: usize = Tier::ALL.len();
/// As many holders as fit beside the tag in 16 bytes.
const FEW: usize = 7;
/// The parts into which each round of a lookup divides a range.
const WAYS: usize = 4;

/// For each tier, how many leading blocks a worker can supply from that tier and the nearer ones.
pub type Depths = [u32; TIERS];

/// Keyed by [`BlockHash::short`]: half the memory, and a worker checks the full hash before it reuses a block.
#[derive(Default)]
pub struct Index {
    holders: [HashMap<u64, Holders>; TIERS],
    /// By slot, so that a worker can be forgotten without a pass over everyone's blocks.
    inventories: Vec<[Inventory; TIERS]>,
}

#[derive(Default)]
struct Inventory {
    keys: HashSet<u64>,
    /// The XOR of the keys, as workers report it.
    digest: u64,
}

enum Holders {
    Few(u8, [Slot; FEW]),
    /// A bit for each slot. Boxed twice to keep this type at 16 bytes.
    #[allow(clippy::box_collection)]
    Many(Box<Vec<u64>>),
}

impl Index {
    pub fn insert(&mut self, slot: Slot, tier: Tier, hash: BlockHash) {
        if self.inventories.len() <= usize::from(slot) {
            self.inventories
                .resize_with(usize::from(slot) + 1, Default::default);
        }
        let inventory = &mut self.inventories[usize::from(slot)][tier as usize];
        if inventory.keys.insert(hash.short()) {
            inventory.digest ^= hash.short();
            self.holders[tier as usize]
                .entry(hash.short())
                .or_insert(Holders::Few(0, [0; FEW]))
                .add(slot);
        }
    }

    pub fn remove(&mut self, slot: Slot, tier: Tier, hash: BlockHash) {
        let Some(inventory) = self
            .inventories
            .get_mut(usize::from(slot))
            .map(|held| &mut held[tier as usize])
        else {
            return;
        };
        if inventory.keys.remove(&hash.short()) {
            inventory.digest ^= hash.short();
            remove_holder(&mut self.holders[tier as usize], hash.short(), slot);
        }
    }

    pub fn forget(&mut self, slot: Slot) {
        let Some(inventory) = self.inventories.get_mut(usize::from(slot)) else {
            return;
        };
        for (holders, Inventory { keys, .. }) in
            self.holders.iter_mut().zip(std::mem::take(inventory))
        {
            keys.into_iter()
                .for_each(|key| remove_holder(holders, key, slot));
            if holders.len() <= holders.capacity() / 4 {
                holders.shrink_to_fit();
            }
        }
    }

    pub fn count(&self, slot: Slot, tier: Tier) -> usize {
        self.inventories
            .get(usize::from(slot))
            .map_or(0, |held| held[tier as usize].keys.len())
    }

    pub fn digests(&self, slot: Slot) -> [u64; TIERS] {
        self.inventories
            .get(usize::from(slot))
            .map_or([0; TIERS], |held| held.each_ref().map(|tier| tier.digest))
    }

    /// How much of `hashes` each worker holds, by slot. Slots beyond the result hold nothing.
    ///
    /// Every look at a large table misses the CPU's caches, so it narrows a range instead of walking, with several
    /// looks a round that wait for memory together. That is exact because tiers evict leaves first. Where a rejected
    /// block has left a gap, it may count past the gap.
    pub fn lookup(&self, hashes: &[BlockHash]) -> Vec<Depths> {
        let mut depths = vec![Depths::default(); self.inventories.len()];
        let words = self.inventories.len().div_ceil(64);
        for (tier, holders) in self
            .holders
            .iter()
            .enumerate()
            .filter(|(_, holders)| !holders.is_empty())
        {
            let Some(holding_any) = hashes.first().and_then(|hash| holders.get(&hash.short()))
            else {
                continue;
            };
            // Sets of workers, each with the fewest and the most blocks that they may hold.
            let mut undecided = vec![(holding_any.as_set(words), 1, hashes.len())];
            while let Some((mut workers, mut fewest, most)) = undecided.pop() {
                if fewest == most {
                    for slot in members(&workers) {
                        depths[slot][tier..]
                            .iter_mut()
                            .for_each(|depth| *depth = (most as u32).max(*depth));
                    }
                    continue;
                }
                let step = (most - fewest + 1).div_ceil(WAYS);
                let blocks = (fewest + step - 1..most).step_by(step);
                let looks: Vec<_> = blocks
                    .map(|block| (block, holders.get(&hashes[block].short())))
                    .collect();
                for (block, found) in looks.into_iter().chain([(most, None)]) {
                    let mut deeper =
                        found.map_or_else(|| vec![0; words], |found| found.as_set(words));
                    for (deeper, shallower) in deeper.iter_mut().zip(&mut workers) {
                        (*deeper, *shallower) = (*shallower & *deeper, *shallower & !*deeper);
                    }
                    let shallower = std::mem::replace(&mut workers, deeper);
                    if shallower.iter().any(|word| *word != 0) {
                        undecided.push((shallower, fewest, block));
                    }
                    if workers.iter().all(|word| *word == 0) {
                        break;
                    }
                    fewest = block + 1;
                }
            }
        }
        depths
    }
}

fn members(words: &[u64]) -> impl Iterator<Item = usize> {
    words.iter().enumerate().flat_map(|(word, bits)| {
        let rests = std::iter::successors(Some(*bits), |bits| Some(bits & bits.wrapping_sub(1)))
            .take_while(|bits| *bits != 0);
        rests.map(move |bits| word * 64 + bits.trailing_zeros() as usize)
    })
}

fn remove_holder(holders: &mut HashMap<u64, Holders>, key: u64, slot: Slot) {
    if let Entry::Occupied(mut entry) = holders.entry(key)
        && entry.get_mut().remove(slot) == 0
    {
        entry.remove();
    }
}

fn bit(slot: Slot) -> (usize, u64) {
    (usize::from(slot) / 64, 1 << (slot % 64))
}

impl Holders {
    fn add(&mut self, slot: Slot) {
        match self {
            Self::Few(count, slots) if usize::from(*count) < FEW => {
                slots[usize::from(*count)] = slot;
                *count += 1;
            }
            Self::Few(_, slots) => {
                let slots = *slots;
                *self = Self::Many(Box::default());
                slots
                    .into_iter()
                    .chain([slot])
                    .for_each(|slot| self.add(slot));
            }
            Self::Many(words) => {
                let (word, mask) = bit(slot);
                let length = words.len().max(word + 1);
                words.resize(length, 0);
                words[word] |= mask;
            }
        }
    }

    /// `slot` must be a holder. Returns how many are left.
    fn remove(&mut self, slot: Slot) -> usize {
        match self {
            Self::Few(count, slots) => {
                let place = slots
                    .iter()
                    .position(|holder| *holder == slot)
                    .expect("the inventory lists this holder");
                *count -= 1;
                slots[place] = slots[usize::from(*count)];
                usize::from(*count)
            }
            Self::Many(words) => {
                let (word, mask) = bit(slot);
                words[word] &= !mask;
                words.iter().map(|word| word.count_ones() as usize).sum()
            }
        }
    }

    /// A bit for each slot.
    fn as_set(&self, words: usize) -> Vec<u64> {
        let mut present = vec![0; words];
        match self {
            Self::Few(count, slots) => {
                slots[..usize::from(*count)]
                    .iter()
                    .map(|slot| bit(*slot))
                    .for_each(|(word, mask)| present[word] |= mask);
            }
            Self::Many(words) => present
                .iter_mut()
                .zip(words.iter())
                .for_each(|(present, word)| *present |= word),
        }
        present
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookups_match_a_naive_model_under_random_changes() {
        let hashes = BlockHash([0; 16]).chain(&[1; 11], 1);
        for (seed, slots) in [(1, 3), (2, 12), (3, 150)] {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut index, mut model) = (Index::default(), HashSet::new());
            for _ in 0..3000 {
                let (slot, tier, block) = (
                    random.u16(..slots),
                    Tier::ALL[random.usize(..TIERS)],
                    random.usize(..hashes.len()),
                );
                match random.u8(..50) {
                    0 => {
                        index.forget(slot);
                        model.retain(|(holder, _, _)| *holder != slot);
                    }
                    1..20 => {
                        for (block, hash) in hashes.iter().enumerate().skip(block) {
                            index.remove(slot, tier, *hash);
                            model.remove(&(slot, tier, block));
                        }
                    }
                    _ => {
                        for (block, hash) in hashes[..=block].iter().enumerate() {
                            index.insert(slot, tier, *hash);
                            model.insert((slot, tier, block));
                        }
                    }
                }
                let depths = index.lookup(&hashes);
                for slot in [slot, random.u16(..slots)] {
                    let holds = |farthest: usize, block| {
                        Tier::ALL[..=farthest]
                            .iter()
                            .any(|tier| model.contains(&(slot, *tier, block)))
                    };
                    let expected = [0, 1, 2].map(|tier| {
                        (0..hashes.len())
                            .take_while(|block| holds(tier, *block))
                            .count() as u32
                    });
                    assert_eq!(
                        depths.get(usize::from(slot)).copied().unwrap_or_default(),
                        expected
                    );
                }
            }
            (0..slots).for_each(|slot| index.forget(slot));
            assert!(
                index.holders.iter().all(|holders| holders.capacity() == 0),
                "memory outlived the workers"
            );
        }
    }
}
