//! Sorts blocks into classes, whose chances of reuse are learned apart.

use baton_protocol::Tokens;

/// Where each range of use counts starts. In a conversation, a block's count tells the turn.
const USE_RANGES: [u8; 8] = [0, 1, 2, 3, 4, 6, 12, 64];
/// Where each range of a prompt's new tokens starts.
const ADDED_RANGES: [usize; 10] = [0, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768];

/// New blocks and known ones each have a class for every pair of ranges.
pub const CLASSES: usize = 2 * USE_RANGES.len() * ADDED_RANGES.len();

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Class(u8);

impl Class {
    /// A known block goes by how many prompts have had it, and a new one by how many have had the
    /// prefix that it extends. Both also go by how much their prompt has added.
    pub fn of(earlier_uses: u8, uses_of_prefix: u8, added: Tokens) -> Self {
        let range_of = |uses| USE_RANGES.partition_point(|start| *start <= uses) - 1;
        let uses = match earlier_uses {
            0 => USE_RANGES.len() + range_of(uses_of_prefix),
            _ => range_of(earlier_uses),
        };
        let added = ADDED_RANGES.partition_point(|start| *start <= added.0) - 1;
        Self((uses * ADDED_RANGES.len() + added) as u8)
    }

    /// Below [`CLASSES`].
    pub fn index(self) -> usize {
        self.0.into()
    }
}
