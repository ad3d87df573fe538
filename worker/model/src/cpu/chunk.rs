//! One sequence's share of a step.

use std::ops::Range;

/// The next tokens of one sequence, and the blocks that hold its keys and values.
pub struct SequenceChunk<'a> {
    pub tokens: &'a [u32],
    /// The position of `tokens[0]`. The blocks hold everything before it.
    pub position: usize,
    /// The leading blocks, which are complete.
    pub sealed: Vec<&'a [u8]>,
    /// The blocks after those, which receive the new tokens.
    pub open: Vec<&'a mut [u8]>,
    /// For how many of its last tokens to compute the logits that follow them.
    pub logit_rows: usize,
}

impl SequenceChunk<'_> {
    pub(super) fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }

    #[inline(always)]
    pub(super) fn block(&self, index: usize) -> &[u8] {
        if index < self.sealed.len() {
            self.sealed[index]
        } else {
            self.open[index - self.sealed.len()]
        }
    }
}
