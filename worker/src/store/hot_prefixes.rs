//! Remembers which prompts have been asked for, so that a worker knows what to offer its peers.

use baton_protocol::{BlockHash, Blocks};
use hashbrown::HashMap;

/// Eight MiB. Beyond it, the older half is forgotten.
const MAX_HASHES: usize = 1 << 19;
/// What an entry takes besides its hashes, in hashes.
const ENTRY_OVERHEAD: usize = 8;

#[derive(Default, Clone)]
pub struct HotPrefixes {
    /// By last block.
    prompts: HashMap<BlockHash, Prompt>,
    /// The sum of the prompts' sizes.
    size: usize,
    /// Counts the prompts recorded so far, and so orders them in time.
    recorded: u64,
}

#[derive(Clone)]
struct Prompt {
    hashes: Vec<BlockHash>,
    uses: u32,
    last_used: u64,
}

impl Prompt {
    fn size(&self) -> usize {
        self.hashes.len() + ENTRY_OVERHEAD
    }
}

impl HotPrefixes {
    /// A prompt replaces those that it extends, and their uses are added to its own.
    pub fn record(&mut self, hashes: &[BlockHash]) {
        let Some(last) = hashes.last() else { return };
        self.recorded += 1;
        let mut prompt = Prompt {
            hashes: hashes.to_vec(),
            uses: 1,
            last_used: self.recorded,
        };
        for hash in hashes {
            if let Some(earlier) = self.prompts.remove(hash) {
                prompt.uses = prompt.uses.saturating_add(earlier.uses);
                self.size -= earlier.size();
            }
        }
        self.size += prompt.size();
        self.prompts.insert(*last, prompt);
        if self.size > MAX_HASHES {
            self.forget_older_half();
        }
    }

    fn forget_older_half(&mut self) {
        let mut times: Vec<_> = self
            .prompts
            .values()
            .map(|prompt| prompt.last_used)
            .collect();
        let (_, &mut median, _) = times.select_nth_unstable(self.prompts.len() / 2);
        self.prompts.retain(|_, prompt| prompt.last_used >= median);
        self.size = self.prompts.values().map(Prompt::size).sum();
    }

    /// The hottest prompts, each as far as it is still `held`, up to `limit` in all.
    pub fn offer(
        self,
        limit: Blocks,
        held: impl Fn(&[BlockHash]) -> Blocks,
    ) -> Vec<Vec<BlockHash>> {
        let mut room = limit;
        let mut prompts = self.into_hottest();
        for hashes in &mut prompts {
            hashes.truncate(room.0);
            hashes.truncate(held(hashes).0);
            room.0 -= hashes.len();
        }
        prompts.retain(|hashes| !hashes.is_empty());
        prompts
    }

    /// The most used first, and of those the latest.
    fn into_hottest(self) -> Vec<Vec<BlockHash>> {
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
        for hashes in [
            prompt([1]),
            prompt([1, 2]),
            prompt([7]),
            prompt([8]),
            prompt([]),
        ] {
            hot.record(&hashes);
        }
        assert_eq!(
            hot.into_hottest(),
            [prompt([1, 2]), prompt([8]), prompt([7])]
        );
    }

    #[test]
    fn the_record_is_bounded() {
        let mut hot = HotPrefixes::default();
        for index in 0..1000 {
            hot.record(&prompt(index * 1000..(index + 1) * 1000));
        }
        let kept = hot.into_hottest();
        assert!(kept.concat().len() <= MAX_HASHES);
        assert_eq!(kept[0], prompt(999_000..1_000_000));
    }
}
