//! What the picker is asked, and what it answers.

use baton_protocol::{BlockHash, BlockSize, Blocks, Ticket};

use super::worker::{Fit, RoutingSummary};
use crate::index::Slot;
use crate::placement::{Job, Plan};

pub struct Query<'a> {
    pub job: Job,
    pub fit: Fit,
    /// In order.
    pub avoided: &'a [Slot],
    /// For a request with an adapter: by slot, its cost on each worker that has it.
    pub adapter_costs: Option<&'a [Option<f64>]>,
    /// May be empty. The picker asks for the block sizes that it needs.
    pub hashed: &'a [HashedPrompt],
    /// Ties go to the first worker from this slot on, which wraps around. Routers that agreed on
    /// one worker would all send to it at once.
    pub rotation: usize,
    pub tickets: Tickets,
    /// How many of the next cheapest plans to give, to explain the choice.
    pub runners_up: usize,
}

impl Query<'_> {
    #[inline]
    pub(super) fn allows(&self, slot: Slot, summary: &RoutingSummary) -> bool {
        summary.can_take(self.job.prompt_tokens, self.fit)
            && self.avoided.binary_search(&slot).is_err()
            && self.adapter_seconds(slot).is_some()
    }

    /// `None` if the worker lacks the request's adapter.
    #[inline]
    pub(super) fn adapter_seconds(&self, slot: Slot) -> Option<f64> {
        match self.adapter_costs {
            Some(costs) => *costs.get(slot.index())?,
            None => Some(0.0),
        }
    }
}

/// The hashes of the prompt's blocks that may be reused, for one block size.
pub struct HashedPrompt {
    pub block_size: BlockSize,
    pub hashes: Vec<BlockHash>,
}

/// The names under which the load is booked on each worker.
#[derive(Clone, Copy)]
pub struct Tickets {
    pub decode: Ticket,
    pub prefill: Ticket,
}

/// The chosen plan. Its load counts until its workers report the tickets, or they are released.
#[derive(Debug)]
pub struct Booking {
    pub plan: Plan,
    pub peer: Option<Peer>,
    pub runners_up: Vec<Plan>,
    pub basis: Basis,
    /// The longest prefix that any candidate held, in tokens.
    pub longest_held: u32,
}

/// The plan's peer, with how much of the prompt it is believed to hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Peer {
    pub slot: Slot,
    pub blocks: Blocks,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Basis {
    CacheAndLoad,
    OnlyPlan,
    /// No worker's cache is known.
    LoadAlone,
}

/// Nothing has been booked.
#[derive(Debug, PartialEq)]
pub enum Unpicked {
    NoWorker,
    /// Ask again with the prompt hashed for this size. Hashing is slow, and is left to the caller
    /// so that other requests need not wait for it.
    NeedsHashes(BlockSize),
}
