//! Remembers which prompts have been asked for, so that a worker that leaves knows what to offer its peers.

use baton_protocol::BlockHash;
use hashbrown::HashMap;

/// Eight MiB. Beyond it, the older half is forgotten.
const HASHES_KEPT: usize = 1 << 19;
/// What an entry takes besides its hashes, in hashes.
const ENTRY_COST: usize = 8;

#[derive(Default)]
pub struct HotPrefixes {
    /// By last block.
    prompts: HashMap<BlockHash, Prompt>,
    size: usize,
    clock: u64,
}

struct Prompt {
    hashes: Vec<BlockHash>,
    uses: u32,
    last_used: u64,
}

impl HotPrefixes {
    /// A prompt replaces those that it extends, and inherits their uses.
    pub fn record(&mut self, hashes: &[BlockHash]) {
        let Some(last) = hashes.last() else { return };
        let mut uses = 1u32;
        for earlier in hashes.iter().filter_map(|hash| self.prompts.remove(hash)) {
            uses = uses.saturating_add(earlier.uses);
            self.size -= earlier.hashes.len() + ENTRY_COST;
        }
        (self.clock, self.size) = (self.clock + 1, self.size + hashes.len() + ENTRY_COST);
        self.prompts.insert(
            *last,
            Prompt {
                hashes: hashes.to_vec(),
                uses,
                last_used: self.clock,
            },
        );
        if self.size > HASHES_KEPT {
            let mut ages: Vec<_> = self
                .prompts
                .values()
                .map(|prompt| prompt.last_used)
                .collect();
            let median = *ages.select_nth_unstable(self.prompts.len() / 2).1;
            self.prompts.retain(|_, prompt| prompt.last_used >= median);
            self.size = self
                .prompts
                .values()
                .map(|prompt| prompt.hashes.len() + ENTRY_COST)
                .sum();
        }
    }

    /// The most used first, and of those the latest.
    pub fn into_hottest(self) -> Vec<Vec<BlockHash>> {
        let mut prompts: Vec<_> = self.prompts.into_values().collect();
        prompts.sort_unstable_by_key(|prompt| std::cmp::Reverse((prompt.uses, prompt.last_used)));
        prompts.into_iter().map(|prompt| prompt.hashes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompt(names: impl IntoIterator<Item = u128>) -> Vec<BlockHash> {
        names
            .into_iter()
            .map(|name| BlockHash(name.to_le_bytes()))
            .collect()
    }

    #[test]
    fn a_conversation_counts_once_with_all_its_turns() {
        let mut hot = HotPrefixes::default();
        [
            prompt([1]),
            prompt([1, 2]),
            prompt([7]),
            prompt([8]),
            prompt([]),
        ]
        .iter()
        .for_each(|hashes| hot.record(hashes));
        assert_eq!(
            hot.into_hottest(),
            [prompt([1, 2]), prompt([8]), prompt([7])]
        );
    }

    #[test]
    fn the_record_is_bounded() {
        let mut hot = HotPrefixes::default();
        (0..1000).for_each(|index| hot.record(&prompt(index * 1000..(index + 1) * 1000)));
        let kept = hot.into_hottest();
        assert!(kept.concat().len() <= HASHES_KEPT && kept[0] == prompt(999_000..1_000_000));
    }
}
