//! How long a request would take on one worker, from the rates that the worker measures.

use baton_crds::Disaggregation;
use baton_protocol::wire::{Rates, Role};

use crate::index::{PerTier, Slot};
use crate::ledger::Pressure;

/// What each second of prefill costs on top, in the wait of requests that arrive behind it and in
/// the blocks that its copy of the prefix evicts.
pub const RECOMPUTE_SURCHARGE: f64 = 1.5;
/// A pulled prefix is a second copy too. This share of its prefill time stands for the blocks that
/// it evicts.
pub const COPY_SURCHARGE: f64 = 1.0;
/// What a second spread over an answer counts for beside a second before the first token, while
/// workers have at most one answer each.
const DECODE_WEIGHT: f64 = 0.3;
/// A prompt stalls the answers that are running, but some of them end before it does.
pub const STALLED_SHARE: f64 = 0.7;

/// With a fixed weight, the answers of a busy fleet would outweigh any queue. Long prompts would
/// then all go to the workers with the fewest answers, and wait there for each other.
pub fn decode_weight(answers_per_worker: f64) -> f64 {
    DECODE_WEIGHT / answers_per_worker.max(1.0)
}

/// How much longer than measured a transfer takes, by how far it goes.
const BETWEEN_LINKED_GPUS: f64 = 0.1;
const WITHIN_A_NODE: f64 = 0.5;
const WITHIN_A_ZONE: f64 = 1.0;
const BETWEEN_ZONES: f64 = 4.0;

/// The request to be placed.
#[derive(Debug, Clone, Copy)]
pub struct Job {
    pub prompt_tokens: u32,
    /// The most that the answer may have.
    pub output_tokens: u32,
    pub disaggregation: Disaggregation,
    /// Whether a worker may pull a prefix from a peer.
    pub may_pull: bool,
    /// Other requests do not wait for it.
    pub is_batch: bool,
}

/// Where a worker runs. The numbers are only compared.
#[derive(Debug, Clone, Copy, Default)]
pub struct Location {
    /// Equal for workers whose GPUs can map each other's memory.
    pub gpu_island: Option<u64>,
    pub node: u64,
    pub zone: u64,
}

impl Location {
    pub(super) fn transfer_factor(&self, other: &Self) -> f64 {
        if self.zone != other.zone {
            BETWEEN_ZONES
        } else if self.node != other.node {
            WITHIN_A_ZONE
        } else if self.gpu_island.is_some() && self.gpu_island == other.gpu_island {
            BETWEEN_LINKED_GPUS
        } else {
            WITHIN_A_NODE
        }
    }
}

/// A worker that could take the request.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub slot: Slot,
    pub role: Role,
    /// Equal for the workers of one pool.
    pub pool: u64,
    pub rates: &'a Rates,
    /// Since it started. The more there are, the better it knows its rates.
    pub prefilled_tokens: u64,
    pub pressure: Pressure,
    pub capacity_tokens: Option<u64>,
    /// Leading prompt tokens that it holds in each tier together with the nearer ones.
    pub cached: PerTier<u32>,
    /// What it costs to load the request's adapter there.
    pub adapter_seconds: f64,
    /// Peers exchange blocks only if this is equal.
    pub identity: u64,
    /// Workers of one family can hand over, even if their identities differ.
    pub family: Option<u64>,
    /// Whether peers can pull what it holds.
    pub serves_pulls: bool,
    pub location: Location,
}

/// Leading prompt tokens that need not be computed.
#[derive(Clone, Copy)]
pub struct Prefix {
    pub tokens: u32,
    /// To bring them to the device.
    pub load_seconds: f64,
}

impl Candidate<'_> {
    pub fn is_prefill(&self) -> bool {
        self.role == Role::Prefill
    }

    /// The leading prompt tokens that it holds in any tier.
    pub fn held_tokens(&self) -> u32 {
        self.cached.disk
    }

    /// What it would take from its own tiers. It skips a tier that is slower than computing.
    pub fn own_prefix(&self) -> Prefix {
        let mut prefix = Prefix {
            tokens: self.cached.device,
            load_seconds: 0.0,
        };
        let mut extend = |tokens: u32, token_seconds: f64| {
            if tokens > prefix.tokens && token_seconds < self.rates.token_seconds {
                prefix.load_seconds += f64::from(tokens - prefix.tokens) * token_seconds;
                prefix.tokens = tokens;
            }
        };
        extend(self.cached.host, self.rates.host_token_seconds);
        extend(self.cached.disk, self.rates.disk_token_seconds);
        prefix
    }

    pub fn compute_seconds(&self, tokens: u32) -> f64 {
        f64::from(tokens) * self.rates.token_seconds
    }

    pub fn queued_prefill_seconds(&self) -> f64 {
        self.pressure.queued_prefill_tokens as f64 * self.rates.token_seconds
    }

    /// The wait for earlier prompts, and for blocks.
    pub fn queue_seconds(&self, job: &Job) -> f64 {
        self.queued_prefill_seconds() + self.wait_for_blocks(job)
    }

    /// A full worker frees all of its blocks in about the time of one answer.
    pub fn wait_for_blocks(&self, job: &Job) -> f64 {
        let needed = self.pressure.held_tokens + u64::from(job.prompt_tokens);
        match self.capacity_tokens {
            Some(capacity) if needed > capacity => {
                let lacking_share = (needed - capacity) as f64 / capacity as f64;
                lacking_share * f64::from(job.output_tokens) * self.step_seconds()
            }
            _ => 0.0,
        }
    }

    /// The answer's own steps, and what it adds to the steps of everything that shares them.
    pub fn decode_seconds(&self, job: &Job) -> f64 {
        let added_per_step = self.rates.token_seconds
            + f64::from(job.prompt_tokens) * self.rates.context_token_seconds;
        let sharers = f64::from(self.pressure.decodes + 1);
        f64::from(job.output_tokens) * (self.step_seconds() + added_per_step * sharers)
    }

    fn step_seconds(&self) -> f64 {
        self.rates.step_seconds
            + f64::from(self.pressure.decodes) * self.rates.token_seconds
            + self.pressure.decode_tokens as f64 * self.rates.context_token_seconds
    }
}
