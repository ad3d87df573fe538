//! Estimates each way to serve a request in seconds, and ranks them.

mod adapters;
mod cheapest;
mod estimate;
mod noise;
mod peers;
mod shortlist;
#[cfg(test)]
mod tests;

use std::iter::zip;

use baton_crds::Disaggregation;
use baton_protocol::wire::Role;
use serde::{Deserialize, Serialize};

pub use self::adapters::{AdapterOffer, adapter_costs};
use self::cheapest::Cheapest;
use self::estimate::{COPY_SURCHARGE, RECOMPUTE_SURCHARGE, STALLED_SHARE, decode_weight};
pub use self::estimate::{Candidate, Job, Location};
use self::noise::rates_without_noise;
use self::peers::Peers;
pub use self::shortlist::{LoadSketch, Shortlist};
use crate::index::Slot;

/// Decode workers that are tried with every prefill worker. Trying all pairs would be quadratic.
const DECODES_TO_PAIR: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Plan {
    pub decode: Slot,
    pub prefill: Option<Slot>,
    /// Where the worker that computes the prompt pulls a longer prefix from.
    pub peer: Option<Slot>,
    /// Prompt tokens that are expected to be computed.
    pub uncached_tokens: u32,
    pub cost: Cost,
}

impl Plan {
    /// The worker that computes the prompt.
    pub fn prompt_worker(&self) -> Slot {
        self.prefill.unwrap_or(self.decode)
    }
}

/// In seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// Waiting for earlier prompts, and for blocks.
    pub queue: f64,
    /// Computing uncached tokens, with the surcharge.
    pub prefill: f64,
    /// Loading blocks from a lower tier or a peer, and loading the request's adapter.
    pub load: f64,
    /// The hand-over from prefill to decode.
    pub transfer: f64,
    /// Generating this answer and slowing the others, weighted.
    pub decode: f64,
}

impl Cost {
    pub fn total(&self) -> f64 {
        self.queue + self.prefill + self.load + self.transfer + self.decode
    }
}

/// The `keep` cheapest plans, cheapest first, and none if no candidate can decode. Ties go to the
/// earlier candidate.
pub fn place(
    job: &Job,
    candidates: &[Candidate],
    answers_per_worker: f64,
    keep: usize,
) -> Vec<Plan> {
    let rates = rates_without_noise(candidates);
    let candidates = &zip(candidates, &rates)
        .map(|(worker, rates)| Candidate { rates, ..*worker })
        .collect::<Vec<_>>();
    let job = &Job {
        output_tokens: usual_output_tokens(candidates).min(job.output_tokens),
        ..*job
    };
    let peers = Peers::new(job, candidates);
    let decode_weight = decode_weight(answers_per_worker);
    let mut plans = Cheapest::new(keep);
    if job.disaggregation != Disaggregation::Never {
        offer_split_plans(job, candidates, &peers, decode_weight, &mut plans);
    }
    if job.disaggregation != Disaggregation::Always || plans.is_empty() {
        for worker in decode_workers(candidates) {
            let plan = unsplit_plan(job, worker, &peers, decode_weight);
            plans.offer(plan.cost.total(), plan);
        }
    }
    plans.into_items().collect()
}

fn decode_workers<'a>(candidates: &'a [Candidate<'a>]) -> impl Iterator<Item = &'a Candidate<'a>> {
    candidates.iter().filter(|worker| !worker.is_prefill())
}

/// One figure for all workers. An answer is as long wherever it is generated, and each worker's own
/// mean is noisy.
fn usual_output_tokens(candidates: &[Candidate]) -> u32 {
    let means = decode_workers(candidates).map(|worker| worker.rates.mean_output_tokens);
    let workers = decode_workers(candidates).count().max(1);
    (means.sum::<f64>() / workers as f64) as u32
}

fn unsplit_plan(job: &Job, worker: &Candidate, peers: &Peers, decode_weight: f64) -> Plan {
    let work = PromptWork::on(worker, job, peers);
    let stalled_decodes = worker.compute_seconds(work.uncached_tokens)
        * f64::from(worker.pressure.decodes)
        * STALLED_SHARE;
    Plan {
        decode: worker.slot,
        prefill: None,
        peer: work.peer,
        uncached_tokens: work.uncached_tokens,
        cost: Cost {
            decode: decode_weight * (worker.decode_seconds(job) + stalled_decodes),
            ..work.cost
        },
    }
}

fn offer_split_plans(
    job: &Job,
    candidates: &[Candidate],
    peers: &Peers,
    decode_weight: f64,
    plans: &mut Cheapest<Plan>,
) {
    let prefills: Vec<_> = candidates
        .iter()
        .filter(|worker| worker.is_prefill())
        .map(|worker| PromptWork::on(worker, job, peers))
        .collect();
    if prefills.is_empty() {
        return;
    }
    let compatible_with = |decode: &Candidate| {
        let kind = decode.kind();
        prefills
            .iter()
            .filter(move |prefill| prefill.worker.kind().pairs_with(&kind))
    };
    let mut receivers = Cheapest::new(DECODES_TO_PAIR);
    for worker in decode_workers(candidates) {
        if compatible_with(worker).next().is_some() {
            let receiver = Receiver::on(worker, job, decode_weight);
            receivers.offer(receiver.cost.total(), receiver);
        }
    }
    for receiver in receivers.into_items() {
        for prefill in compatible_with(receiver.worker) {
            let plan = split_plan(prefill, &receiver);
            plans.offer(plan.cost.total(), plan);
        }
    }
}

fn split_plan(prefill: &PromptWork, receiver: &Receiver) -> Plan {
    let decode = receiver.worker;
    let distance = prefill.worker.location.transfer_factor(&decode.location);
    Plan {
        decode: decode.slot,
        prefill: Some(prefill.worker.slot),
        peer: prefill.peer,
        uncached_tokens: prefill.uncached_tokens,
        cost: Cost {
            queue: prefill.cost.queue.max(receiver.cost.queue),
            // The decode worker needs one step of its own for the first token.
            transfer: receiver.cost.transfer * distance + decode.rates.step_seconds,
            load: prefill.cost.load + receiver.cost.load,
            decode: receiver.cost.decode,
            ..prefill.cost
        },
    }
}

/// What it takes for a worker to have the whole prompt's KV.
struct PromptWork<'a> {
    worker: &'a Candidate<'a>,
    peer: Option<Slot>,
    uncached_tokens: u32,
    cost: Cost,
}

impl<'a> PromptWork<'a> {
    fn on(worker: &'a Candidate<'a>, job: &Job, peers: &Peers) -> Self {
        let mut prefix = worker.own_prefix();
        let mut peer = None;
        if let Some(pull) = peers.best_pull(worker, prefix.tokens) {
            let saved_seconds = worker.compute_seconds(pull.tokens - prefix.tokens);
            if pull.seconds < saved_seconds {
                peer = Some(pull.peer);
                prefix.tokens = pull.tokens;
                prefix.load_seconds += pull.seconds + saved_seconds * COPY_SURCHARGE;
            }
        }
        let uncached_tokens = job.prompt_tokens - prefix.tokens;
        Self {
            worker,
            peer,
            uncached_tokens,
            cost: Cost {
                queue: worker.queue_seconds(job),
                prefill: worker.compute_seconds(uncached_tokens) * (1.0 + RECOMPUTE_SURCHARGE),
                load: prefix.load_seconds + worker.adapter_seconds,
                ..Cost::default()
            },
        }
    }
}

/// What it takes for a worker to decode from a hand-over, before the distance is known.
struct Receiver<'a> {
    worker: &'a Candidate<'a>,
    cost: Cost,
}

impl<'a> Receiver<'a> {
    fn on(worker: &'a Candidate<'a>, job: &Job, decode_weight: f64) -> Self {
        let prefix = worker.own_prefix();
        let missing_tokens = job.prompt_tokens - prefix.tokens;
        let stalled_by_prompts = worker.queued_prefill_seconds();
        let cost = Cost {
            queue: worker.wait_for_blocks(job) + prefix.load_seconds,
            load: worker.adapter_seconds,
            transfer: f64::from(missing_tokens) * worker.rates.transfer_token_seconds,
            decode: decode_weight * (worker.decode_seconds(job) + stalled_by_prompts),
            ..Cost::default()
        };
        Self { worker, cost }
    }
}

/// What decides which plans a worker can be part of.
#[derive(Clone, Copy)]
pub struct WorkerKind {
    pub role: Role,
    pub identity: u64,
    pub family: Option<u64>,
}

impl WorkerKind {
    /// Whether one can hand a prompt's blocks over to the other. An older worker names no family,
    /// but may well have the same identity.
    pub fn pairs_with(&self, other: &Self) -> bool {
        self.identity == other.identity || (self.family.is_some() && self.family == other.family)
    }
}

impl Candidate<'_> {
    fn kind(&self) -> WorkerKind {
        WorkerKind {
            role: self.role,
            identity: self.identity,
            family: self.family,
        }
    }
}

/// Whether [`place`] has anything to weigh among such workers. If not, nothing need be hashed or
/// looked up.
pub fn has_choice(
    disaggregation: Disaggregation,
    workers: impl Iterator<Item = WorkerKind> + Clone,
) -> bool {
    let decodes = workers.clone().filter(|kind| kind.role != Role::Prefill);
    let has_several_decodes = decodes.clone().nth(1).is_some();
    // Counts only up to two.
    let count_pairs = || {
        let prefills = workers.filter(|kind| kind.role == Role::Prefill);
        let pairs = prefills.flat_map(|prefill| {
            decodes
                .clone()
                .filter(move |decode| decode.pairs_with(&prefill))
        });
        pairs.take(2).count()
    };
    match disaggregation {
        Disaggregation::Never => has_several_decodes,
        Disaggregation::Auto => has_several_decodes || count_pairs() > 0,
        Disaggregation::Always => match count_pairs() {
            0 => has_several_decodes,
            pairs => pairs > 1,
        },
    }
}
