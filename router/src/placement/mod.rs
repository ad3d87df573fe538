//! Chooses the workers for a request: one pure function that estimates seconds from the rates that
//! workers measure. The live router and `baton simulate` both call it.

mod load;
mod shortlist;
#[cfg(test)]
mod tests;

use std::time::Duration;

use baton_crds::Disaggregation;
use baton_protocol::wire::{Rates, Role};
use serde::{Deserialize, Serialize};

pub use self::load::{Ledger, Pressure};
pub use self::shortlist::{Sketch, shortlist};

/// A decode worker that is short of blocks has this long to come for its prefill's.
pub const LEASE: Duration = Duration::from_secs(10);

/// Each second of prefill costs one more, in the wait of requests that arrive behind it and in the
/// blocks that its copy of the prefix evicts.
const RECOMPUTE_SURCHARGE: f64 = 1.0;
/// A pulled prefix is a second copy too. This share of its prefill time stands for the blocks that it evicts.
const COPY_SURCHARGE: f64 = 0.5;
/// What a second spread over an answer counts for, beside a second before the first token.
const DECODE_WEIGHT: f64 = 0.05;
/// How much longer than measured a transfer takes between GPUs that reach each other, within a node, within a zone
/// and between zones.
const DISTANCE_FACTORS: [f64; 4] = [0.1, 0.5, 1.0, 4.0];
/// Decode workers that are tried with every prefill worker. Trying all pairs would be quadratic.
const DECODE_SHORTLIST: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Job {
    pub prompt_tokens: u32,
    /// The most that the answer may have.
    pub output_tokens: u32,
    pub disaggregation: Disaggregation,
    /// Whether a worker may pull a prefix from a peer.
    pub pulls: bool,
}

/// A worker that could take the request. Nodes, zones and identities are numbers that are only compared.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub role: Role,
    pub rates: &'a Rates,
    pub pressure: Pressure,
    /// Leading prompt tokens that it holds on the device, with its host tier, and with its disk too.
    pub cached: [u32; 3],
    /// Workers exchange blocks only if this is equal.
    pub identity: u64,
    /// Whether peers can pull what it holds.
    pub lends: bool,
    /// Equal for workers whose GPUs can map each other's memory, and 0 without a GPU.
    pub gpu_island: u64,
    pub node: u64,
    pub zone: u64,
}

/// Workers are indices into the candidates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Plan {
    pub decode: usize,
    pub prefill: Option<usize>,
    /// Where the worker that computes the prompt pulls a longer prefix from.
    pub peer: Option<usize>,
    /// Prompt tokens that are expected to be computed.
    pub uncached_tokens: u32,
    pub cost: Cost,
}

/// In seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// Waiting for earlier prompts, and for blocks.
    pub queue: f64,
    /// Computing uncached tokens, with the surcharge.
    pub prefill: f64,
    /// Loading from a lower tier or a peer.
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
pub fn place(job: &Job, candidates: &[Candidate], keep: usize) -> Vec<Plan> {
    let job = &Job {
        output_tokens: usual_output_tokens(candidates).min(job.output_tokens),
        ..*job
    };
    let sources = Sources::new(job, candidates);
    let with_role = |prefills: bool| {
        (0..candidates.len())
            .filter(move |index| (candidates[*index].role == Role::Prefill) == prefills)
    };
    let prefills: Vec<_> = with_role(true)
        .filter(|_| job.disaggregation != Disaggregation::Never)
        .map(|index| (index, prompt_work(job, &candidates[index], &sources)))
        .collect();

    let mut plans = Cheapest::new(keep);
    if !prefills.is_empty() {
        let mut shortlist = Cheapest::new(DECODE_SHORTLIST);
        for index in with_role(false).filter(|index| {
            prefills
                .iter()
                .any(|(other, _)| candidates[*other].identity == candidates[*index].identity)
        }) {
            let cost = receiving_cost(job, &candidates[index]);
            shortlist.offer(cost.total(), (index, cost));
        }
        for (decode, receiving) in shortlist.into_items() {
            for (prefill, work) in prefills
                .iter()
                .filter(|(other, _)| candidates[*other].identity == candidates[decode].identity)
            {
                let cost = Cost {
                    queue: work.cost.queue.max(receiving.queue),
                    // The decode worker needs one step of its own for the first token.
                    transfer: receiving.transfer
                        * distance(&candidates[*prefill], &candidates[decode])
                        + candidates[decode].rates.step_seconds,
                    decode: receiving.decode,
                    ..work.cost
                };
                plans.offer(
                    cost.total(),
                    Plan {
                        decode,
                        prefill: Some(*prefill),
                        peer: work.peer,
                        uncached_tokens: work.uncached_tokens,
                        cost,
                    },
                );
            }
        }
    }
    if job.disaggregation != Disaggregation::Always || plans.is_empty() {
        for decode in with_role(false) {
            let worker = &candidates[decode];
            let PromptWork {
                peer,
                uncached_tokens,
                mut cost,
            } = prompt_work(job, worker, &sources);
            let stall = f64::from(uncached_tokens)
                * worker.rates.token_seconds
                * f64::from(worker.pressure.decodes);
            cost.decode = DECODE_WEIGHT * (decode_seconds(job, worker) + stall);
            plans.offer(
                cost.total(),
                Plan {
                    decode,
                    prefill: None,
                    peer,
                    uncached_tokens,
                    cost,
                },
            );
        }
    }
    plans.into_items().collect()
}

/// Whether [`place`] has anything to weigh among workers of these roles and identities. If not, the router
/// hashes nothing and looks nothing up.
pub fn has_choice(
    disaggregation: Disaggregation,
    workers: impl Iterator<Item = (Role, u64)> + Clone,
) -> bool {
    let decodes = workers.clone().filter(|(role, _)| *role != Role::Prefill);
    let several_decodes = decodes.clone().nth(1).is_some();
    if disaggregation == Disaggregation::Never
        || (several_decodes && disaggregation == Disaggregation::Auto)
    {
        return several_decodes;
    }
    let prefills = workers.filter(|(role, _)| *role == Role::Prefill);
    let pairs = prefills
        .flat_map(|(_, identity)| decodes.clone().filter(move |(_, other)| *other == identity));
    match pairs.take(2).count() {
        0 => several_decodes,
        1 => disaggregation == Disaggregation::Auto,
        _ => true,
    }
}

/// One figure for all workers. An answer is as long wherever it is generated, and each worker's own mean is noisy.
fn usual_output_tokens(candidates: &[Candidate]) -> u32 {
    let decodes = candidates
        .iter()
        .filter(|worker| worker.role != Role::Prefill);
    let (sum, count) = decodes.fold((0.0, 0.0), |(sum, count), worker| {
        (sum + worker.rates.mean_output_tokens, count + 1.0)
    });
    (sum / count) as u32
}

struct PromptWork {
    peer: Option<usize>,
    uncached_tokens: u32,
    cost: Cost,
}

/// How many leading tokens `worker` would take from its own tiers, and the seconds to load them.
fn own_prefix(worker: &Candidate) -> (u32, f64) {
    let Candidate {
        rates,
        cached: [device, host, disk],
        ..
    } = *worker;
    let (mut found, mut load) = (device, 0.0);
    for (reach, token_seconds) in [
        (host, rates.host_token_seconds),
        (disk, rates.disk_token_seconds),
    ] {
        if reach > found && token_seconds < rates.token_seconds {
            load += f64::from(reach - found) * token_seconds;
            found = reach;
        }
    }
    (found, load)
}

/// What it takes for `worker` to have the whole prompt's KV.
fn prompt_work(job: &Job, worker: &Candidate, sources: &Sources) -> PromptWork {
    let rates = worker.rates;
    let (mut found, mut load) = own_prefix(worker);
    let pull = sources
        .best_for(worker, found)
        .filter(|(_, reach, seconds)| *seconds < f64::from(reach - found) * rates.token_seconds)
        .map(|(peer, reach, seconds)| {
            (
                peer,
                reach,
                seconds + f64::from(reach - found) * rates.token_seconds * COPY_SURCHARGE,
            )
        });
    if let Some((_, reach, seconds)) = pull {
        (found, load) = (reach, load + seconds);
    }
    let uncached_tokens = job.prompt_tokens - found;
    let queue = queue_seconds(job, worker);
    PromptWork {
        peer: pull.map(|(peer, ..)| peer),
        uncached_tokens,
        cost: Cost {
            queue,
            prefill: f64::from(uncached_tokens) * rates.token_seconds * (1.0 + RECOMPUTE_SURCHARGE),
            load,
            ..Cost::default()
        },
    }
}

/// What it takes for `worker` to decode from a hand-over, before the distance is known.
fn receiving_cost(job: &Job, worker: &Candidate) -> Cost {
    let stalled_by_prompts =
        worker.pressure.queued_prefill_tokens as f64 * worker.rates.token_seconds;
    let (found, load) = own_prefix(worker);
    Cost {
        queue: wait_for_blocks(job, worker) + load,
        transfer: f64::from(job.prompt_tokens - found) * worker.rates.transfer_token_seconds,
        decode: DECODE_WEIGHT * (decode_seconds(job, worker) + stalled_by_prompts),
        ..Cost::default()
    }
}

fn queue_seconds(job: &Job, worker: &Candidate) -> f64 {
    worker.pressure.queued_prefill_tokens as f64 * worker.rates.token_seconds
        + wait_for_blocks(job, worker)
}

fn step_seconds(worker: &Candidate) -> f64 {
    let Candidate {
        rates, pressure, ..
    } = worker;
    rates.step_seconds
        + f64::from(pressure.decodes) * rates.token_seconds
        + pressure.decode_tokens as f64 * rates.context_token_seconds
}

/// The answer's own steps, and what it adds to the steps of everything that it shares them with.
fn decode_seconds(job: &Job, worker: &Candidate) -> f64 {
    let added = worker.rates.token_seconds
        + f64::from(job.prompt_tokens) * worker.rates.context_token_seconds;
    f64::from(job.output_tokens)
        * (step_seconds(worker) + added * f64::from(worker.pressure.decodes + 1))
}

/// A full worker frees all of its blocks in about the time of one answer.
fn wait_for_blocks(job: &Job, worker: &Candidate) -> f64 {
    let Pressure {
        held_tokens,
        capacity_tokens,
        ..
    } = worker.pressure;
    match (held_tokens + u64::from(job.prompt_tokens)).saturating_sub(capacity_tokens) {
        _ if capacity_tokens == 0 => 0.0,
        0 => 0.0,
        lacking => {
            lacking as f64 / capacity_tokens as f64
                * f64::from(job.output_tokens)
                * step_seconds(worker)
        }
    }
}

fn distance(from: &Candidate, to: &Candidate) -> f64 {
    let differs = [
        from.gpu_island == 0 || from.gpu_island != to.gpu_island,
        from.node != to.node,
        from.zone != to.zone,
    ];
    DISTANCE_FACTORS[differs
        .iter()
        .rposition(|differs| *differs)
        .map_or(0, |level| level + 1)]
}

/// The peers worth pulling from: the one with the longest prefix, for each identity and zone.
struct Sources<'a>(Vec<Source<'a>>);

struct Source<'a> {
    index: usize,
    peer: &'a Candidate<'a>,
    reach: u32,
    /// For the peer to load its prefix from its own tiers.
    load: f64,
}

impl<'a> Sources<'a> {
    fn new(job: &Job, candidates: &'a [Candidate<'a>]) -> Self {
        let mut longest: Vec<Source> = Vec::new();
        for (index, peer) in candidates
            .iter()
            .enumerate()
            .filter(|(_, peer)| job.pulls && peer.lends && peer.cached[2] > 0)
        {
            let (reach, load) = own_prefix(peer);
            let source = Source {
                index,
                peer,
                reach,
                load,
            };
            match longest
                .iter_mut()
                .find(|best| (best.peer.identity, best.peer.zone) == (peer.identity, peer.zone))
            {
                Some(best) if (best.reach, load) < (reach, best.load) => *best = source,
                Some(_) => {}
                None => longest.push(source),
            }
        }
        Self(longest)
    }

    /// The peer that saves `worker` the most, how far its prefix reaches, and the pull's seconds.
    fn best_for(&self, worker: &Candidate, found: u32) -> Option<(usize, u32, f64)> {
        let useful = self
            .0
            .iter()
            .filter(|source| source.peer.identity == worker.identity && source.reach > found);
        let pulls = useful.map(
            |Source {
                 index,
                 peer,
                 reach,
                 load,
             }| {
                let moving = f64::from(reach - found)
                    * worker.rates.transfer_token_seconds
                    * distance(peer, worker);
                // The request misses a step while it pulls.
                (*index, *reach, load + moving + worker.rates.step_seconds)
            },
        );
        let saving = |(_, reach, seconds): &(usize, u32, f64)| {
            f64::from(*reach) * worker.rates.token_seconds - seconds
        };
        pulls.max_by(|a, b| saving(a).total_cmp(&saving(b)))
    }
}

/// Keeps the few cheapest of what it is offered, in order.
struct Cheapest<T> {
    keep: usize,
    items: Vec<(f64, T)>,
    /// The dearest cost that it has, once it is full. Most offers are turned down by this alone.
    bar: Option<f64>,
}

impl<T> Cheapest<T> {
    fn new(keep: usize) -> Self {
        Self {
            keep,
            items: Vec::with_capacity(keep + 1),
            bar: None,
        }
    }

    #[inline]
    fn offer(&mut self, cost: f64, item: T) {
        if self.bar.is_none_or(|bar| cost < bar) {
            self.take(cost, item);
        }
    }

    #[cold]
    fn take(&mut self, cost: f64, item: T) {
        self.items.insert(
            self.items.partition_point(|(other, _)| *other <= cost),
            (cost, item),
        );
        self.items.truncate(self.keep);
        self.bar = self
            .items
            .last()
            .filter(|_| self.items.len() == self.keep)
            .map(|(dearest, _)| *dearest);
    }

    fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    fn into_items(self) -> impl Iterator<Item = T> {
        self.items.into_iter().map(|(_, item)| item)
    }
}
