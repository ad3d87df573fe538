//! A conversation's fixed lots, which decide its pool and its revision on every router alike.

/// A hash of what all turns of a conversation have in common.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Conversation(pub blake3::Hash);

impl Conversation {
    /// From 0 to 99.
    pub(super) fn percentile(self) -> u32 {
        (self.uniform(&[]) * 100.0) as u32
    }

    /// The choice with the highest score wins, with a chance in proportion to its weight. When one
    /// weight grows, conversations move only to that choice. This is rendezvous hashing.
    pub(super) fn score(self, name: &[u8], weight: u32) -> f64 {
        self.uniform(name).ln() / f64::from(weight)
    }

    /// At least 0 and less than 1.
    fn uniform(self, name: &[u8]) -> f64 {
        let hash = blake3::keyed_hash(self.0.as_bytes(), name);
        let bytes = hash.as_bytes().first_chunk().expect("a hash has 32 bytes");
        f64::from(u32::from_le_bytes(*bytes)) / (f64::from(u32::MAX) + 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_moves_each_conversation_once_and_in_proportion() {
        let mut on_new = [0_u32; 3];
        for number in 0..4000_u32 {
            let conversation = Conversation(blake3::hash(&number.to_le_bytes()));
            let has_moved = [1, 2, 3]
                .map(|new| conversation.score(b"new", new) > conversation.score(b"old", 4 - new));
            assert!(has_moved.is_sorted());
            for (count, has_moved) in on_new.iter_mut().zip(has_moved) {
                *count += u32::from(has_moved);
            }
        }
        for (count, expected) in on_new.into_iter().zip([1000, 2000, 3000]) {
            assert!(count.abs_diff(expected) < 100, "{on_new:?}");
        }
    }
}
