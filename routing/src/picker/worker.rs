//! What the picker knows of one worker.

use std::num::NonZeroU32;

use baton_protocol::BlockSize;
use baton_protocol::wire::{Load, Role};

use crate::index::{PerTier, Slot};
use crate::ledger::Ledger;
use crate::placement::{Candidate, LoadSketch, Location, WorkerKind};

/// Names one set of weights and text files. A request goes only to workers of its revision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RevisionId(NonZeroU32);

impl RevisionId {
    pub const FIRST: Self = Self(NonZeroU32::MIN);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// What stays the same for as long as a worker runs.
#[derive(Debug, Clone, Copy)]
pub struct Profile {
    pub revision: RevisionId,
    pub role: Role,
    /// Equal for the workers of one pool.
    pub pool: u64,
    /// The most tokens that it takes, prompt and output together.
    pub context: u32,
    /// Peers exchange blocks only if this is equal.
    pub identity: u64,
    /// Workers of one family can hand over, even if their identities differ.
    pub family: Option<u64>,
    /// Whether peers can pull what it holds.
    pub serves_pulls: bool,
    pub location: Location,
}

impl Profile {
    pub fn kind(&self) -> WorkerKind {
        WorkerKind {
            role: self.role,
            identity: self.identity,
            family: self.family,
        }
    }
}

/// A worker's latest state.
pub struct Report<'a> {
    pub load: &'a Load,
    /// The tickets that `load` counts for the first time.
    pub accepted: &'a [u64],
    pub block_size: Option<BlockSize>,
    pub takes_requests: bool,
    /// If not, it is placed by load alone.
    pub is_index_reliable: bool,
}

pub struct Worker {
    pub profile: Profile,
    pub ledger: Ledger,
    takes_requests: bool,
    /// `None` while it is placed by load alone.
    indexed_block_size: Option<BlockSize>,
}

/// What is read of every worker for every request. It is kept small, and apart from the rest, so
/// that a thousand of them fit in a CPU's cache.
#[derive(Clone, Copy, Default)]
pub struct RoutingSummary {
    /// `None` while it takes no requests.
    pub revision: Option<RevisionId>,
    pub context: u32,
    pub indexed_block_size: Option<BlockSize>,
    /// Half of the identity. A collision costs only a lookup that was not needed.
    pub short_identity: u32,
    pub short_family: Option<u32>,
    pub sketch: LoadSketch,
}

/// What a worker must offer to take a request.
#[derive(Debug, Clone, Copy)]
pub struct Fit {
    pub revision: RevisionId,
    /// The tokens that a decode worker must have left for the answer.
    pub room: u32,
}

impl Worker {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            ledger: Ledger::default(),
            takes_requests: false,
            indexed_block_size: None,
        }
    }

    pub fn report(&mut self, report: &Report) {
        self.ledger
            .report(report.load, report.block_size, report.accepted);
        self.takes_requests = report.takes_requests;
        self.indexed_block_size = report.block_size.filter(|_| report.is_index_reliable);
    }

    pub fn candidate(&self, slot: Slot, cached: PerTier<u32>) -> Candidate<'_> {
        Candidate {
            slot,
            role: self.profile.role,
            pool: self.profile.pool,
            rates: self.ledger.rates(),
            prefilled_tokens: self.ledger.prefilled_tokens(),
            pressure: self.ledger.pressure(),
            capacity_tokens: self.ledger.capacity_tokens(),
            cached,
            adapter_seconds: 0.0,
            identity: self.profile.identity,
            family: self.profile.family,
            serves_pulls: self.profile.serves_pulls,
            location: self.profile.location,
        }
    }

    pub fn summary(&self, slot: Slot) -> RoutingSummary {
        RoutingSummary {
            revision: self.takes_requests.then_some(self.profile.revision),
            context: self.profile.context,
            indexed_block_size: self.indexed_block_size,
            short_identity: self.profile.identity as u32,
            short_family: self.profile.family.map(|family| family as u32),
            sketch: LoadSketch::of(&self.candidate(slot, PerTier::default())),
        }
    }
}

impl RoutingSummary {
    pub fn is_prefill(&self) -> bool {
        self.sketch.role == Role::Prefill
    }

    #[inline]
    pub fn can_take(&self, prompt_tokens: u32, fit: Fit) -> bool {
        let output_tokens = if self.is_prefill() { 1 } else { fit.room };
        self.revision == Some(fit.revision) && prompt_tokens + output_tokens <= self.context
    }
}
