//! Where the engine has a request's blocks.

use serde::{Deserialize, Serialize};

/// Blocks by the numbers that the engine gives them.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockTable {
    /// Consecutive blocks of the group that requests are routed by.
    pub blocks: Vec<usize>,
    pub(super) other_groups: Vec<Run>,
}

/// Consecutive blocks of one group, from the request's block number `first` on.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    group: usize,
    first: usize,
    blocks: Vec<usize>,
}

impl BlockTable {
    pub(super) fn of_one_group(blocks: Vec<usize>) -> Self {
        Self {
            blocks,
            other_groups: Vec::new(),
        }
    }

    /// The request's block number `index`.
    pub fn find_in_other_group(&self, group: usize, index: usize) -> Option<usize> {
        let run = self.other_groups.iter().find(|run| run.group == group)?;
        run.blocks.get(index.checked_sub(run.first)?).copied()
    }

    /// Of the blocks in all groups.
    pub fn count(&self) -> usize {
        let others = self.other_groups.iter().map(|run| run.blocks.len());
        self.blocks.len() + others.sum::<usize>()
    }
}
