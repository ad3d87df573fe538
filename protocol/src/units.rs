//! Numbers that must not be mistaken for each other. Messages carry them as plain integers.

use std::fmt;
use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

/// Names one request on one worker. The router chooses it at random, and never chooses 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

impl Ticket {
    /// Reads a field in which 0 means that there is no ticket.
    pub fn from_optional_field(field: u64) -> Option<Self> {
        (field != 0).then_some(Self(field))
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// A number of tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tokens(pub usize);

/// A number of KV blocks.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Blocks(pub usize);

/// How many tokens a block holds. It converts between [`Tokens`] and [`Blocks`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockSize(NonZeroUsize);

impl BlockSize {
    /// `None` for 0, which messages use for a size that is not known yet.
    pub fn new(tokens: usize) -> Option<Self> {
        NonZeroUsize::new(tokens).map(Self)
    }

    pub fn get(self) -> usize {
        self.0.get()
    }

    pub fn tokens_in(self, blocks: Blocks) -> Tokens {
        Tokens(blocks.0 * self.get())
    }

    /// Leaves out a partial last block.
    pub fn complete_blocks(self, tokens: Tokens) -> Blocks {
        Blocks(tokens.0 / self.get())
    }

    /// Counts a partial last block.
    pub fn blocks_to_hold(self, tokens: Tokens) -> Blocks {
        Blocks(tokens.0.div_ceil(self.get()))
    }
}
