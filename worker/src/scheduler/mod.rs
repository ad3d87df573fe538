//! Continuous batching with chunked prefill and preemption. It has no clock and does no I/O, so a live
//! engine and `baton simulate` drive the same code.
//!
//! ```text
//! waiting ──▶ fetching ──▶ running ──▶ finished, or leased (a prefill)
//!    ▲ └───────────────────▶ │
//!    └────── preempted ──────┘
//! ```

mod fetch;
mod sequence;
mod step_time;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_protocol::BlockHash;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::{Finish, Load, Output, Reuse, Source, Totals};

pub use self::fetch::Fetch;
pub use self::sequence::Sequence;
pub use self::step_time::{StepShape, StepTime};
use crate::schema::SchemaConstraint;
use crate::store::Lease;

pub(crate) const MAX_RUNNING: usize = 256;
/// Assumed until answers have been seen.
pub(crate) const FIRST_OUTPUT_GUESS: f64 = 128.0;
/// How long copies to the lower tiers may keep a waiting request from their blocks. They never hold up a running one.
const OFFLOAD_PATIENCE: Duration = Duration::from_millis(100);

pub struct Request {
    pub ticket: u64,
    pub prompt: Vec<u32>,
    pub root: BlockHash,
    /// Of the prompt's complete blocks.
    pub hashes: Vec<BlockHash>,
    pub work: Work,
    pub peer: Option<Source>,
    pub lease: Option<Lease>,
    pub guide: Option<Box<SchemaConstraint>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub block_size: usize,
    /// Prompt tokens a step. Smaller chunks stall running decodes for less time.
    pub chunk_tokens: usize,
    pub step_time: StepTime,
}

pub struct Scheduler {
    settings: Settings,
    pool: BlockCache,
    tiers: Tiers,
    waiting: VecDeque<Sequence>,
    fetching: Vec<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    /// Complete prefills, each with the time at which its lease ends.
    leased: Vec<(Sequence, Instant)>,
    fetches: Vec<Fetch>,
    totals: Totals,
    mean_output_tokens: f64,
}

impl Scheduler {
    pub fn new(pool: BlockCache, tiers: Tiers, settings: Settings) -> Self {
        Self {
            settings,
            pool,
            tiers,
            waiting: VecDeque::new(),
            fetching: Vec::new(),
            running: Vec::new(),
            leased: Vec::new(),
            fetches: Vec::new(),
            totals: Totals::default(),
            mean_output_tokens: FIRST_OUTPUT_GUESS,
        }
    }

    /// The request, with its output, must fit the empty pool.
    pub fn submit(&mut self, request: Request) {
        self.totals.requests += 1;
        let mut sequence = Sequence::new(request, self.totals.requests, self.settings.block_size);
        let on_device = self.pool.count_prefix(sequence.reusable_hashes());
        let below = self
            .tiers
            .count_prefix(&sequence.reusable_hashes()[on_device..]);
        (sequence.cached_on_arrival, sequence.is_stored) = (on_device + below, below > 0);
        self.waiting.push_back(sequence);
    }

    /// Drops a request at any stage, or ends its lease.
    pub fn cancel(&mut self, ticket: u64) {
        self.waiting.retain(|sequence| sequence.ticket != ticket);
        self.fetching.retain(|sequence| sequence.ticket != ticket);
        self.running.retain(|sequence| sequence.ticket != ticket);
        self.leased
            .retain(|(sequence, _)| sequence.ticket != ticket);
    }

    /// Requests under way offload nothing more. With `device`, its cache is emptied, and they add nothing to it.
    pub fn clear(&mut self, device: bool) {
        if device {
            self.pool.clear();
            // A prefill's blocks could no longer be found. Its decode worker computes them instead.
            self.waiting.retain(Sequence::generates);
            self.fetching.retain(Sequence::generates);
            self.running.retain(Sequence::generates);
            self.leased.clear();
        }
        for sequence in self
            .waiting
            .iter_mut()
            .chain(&mut self.fetching)
            .chain(&mut self.running)
        {
            sequence.withhold(device);
        }
    }

    /// Whether nothing can change until the next command.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.leased.is_empty()
    }

    /// Chooses the next step's work, if there is any. [`Self::complete`] must follow before any other change.
    pub fn plan(&mut self, now: Instant) -> Option<StepShape> {
        self.leased.retain(|(_, expiry)| *expiry > now);
        self.make_room_to_grow();
        let mut budget = self.settings.chunk_tokens;
        for sequence in &mut self.running {
            schedule(sequence, &self.pool, &mut budget);
        }
        self.admit(budget, now);
        let shape = self
            .running
            .iter()
            .fold(StepShape::default(), |shape, sequence| StepShape {
                tokens: shape.tokens + sequence.scheduled,
                context_tokens: shape.context_tokens
                    + if sequence.remaining() == 1 {
                        sequence.computed
                    } else {
                        0
                    },
            });
        (shape.tokens > 0).then_some(shape)
    }

    /// The fetches that planning has asked for.
    pub fn take_fetches(&mut self) -> Vec<Fetch> {
        std::mem::take(&mut self.fetches)
    }

    /// The sequences of the planned step.
    pub fn batch(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.running
            .iter_mut()
            .filter(|sequence| sequence.scheduled > 0)
    }

    /// Records a step. `sampled` has a token for each sequence of the batch that asked for one, in order.
    pub fn complete(&mut self, sampled: &[u32], now: Instant) -> Vec<Output> {
        let mut sampled = sampled.iter().copied();
        let mut outputs = Vec::new();
        let finished = self.running.extract_if(.., |sequence| {
            let (start, end) = (
                sequence.computed,
                sequence.computed + std::mem::take(&mut sequence.scheduled),
            );
            self.totals.prefilled_tokens +=
                end.min(sequence.prompt_length).saturating_sub(start) as u64;
            sequence.advance_to(end);
            sequence.offload(&self.tiers, now);
            let finish = match (sequence.remaining(), sequence.generates()) {
                (0, true) => {
                    let token = sampled
                        .next()
                        .expect("the engine samples for every sequence that asks");
                    self.totals.generated_tokens += 1;
                    let finish = sequence.push_token(token);
                    outputs.push(sequence.output(vec![token], finish));
                    finish
                }
                (0, false) => {
                    sequence.seal_rest();
                    outputs.push(sequence.output(Vec::new(), Finish::Prefilled));
                    Finish::Prefilled
                }
                _ => Finish::None,
            };
            sequence.lease.iter().for_each(Lease::announce_progress);
            finish != Finish::None
        });
        for sequence in finished {
            match sequence.work {
                Work::Prefill(prefill) => self.leased.push((
                    sequence,
                    now + Duration::from_millis(prefill.lease_millis.into()),
                )),
                Work::Decode(_) => {
                    let output_tokens = (sequence.tokens.len() - sequence.prompt_length) as f64;
                    self.mean_output_tokens += (output_tokens - self.mean_output_tokens) / 32.0;
                }
            }
        }
        outputs
    }

    pub fn learn(&mut self, shape: StepShape, took: Duration) {
        self.settings.step_time.learn(shape, took.as_secs_f64());
    }

    /// Takes a fetch back. Whatever it did not fill is computed.
    pub fn fetched(&mut self, fetch: Fetch) {
        let Some(index) = self
            .fetching
            .iter()
            .position(|sequence| sequence.ticket == fetch.ticket)
        else {
            return;
        };
        let mut sequence = self.fetching.swap_remove(index);
        let present = fetch.present();
        sequence.open = fetch.filled.into_iter().chain(fetch.empty).collect();
        if let Some(reuse) = sequence.growing_reuse() {
            *reuse = Reuse {
                device: reuse.device,
                ..fetch.reuse
            };
        }
        sequence.advance_to((present * self.settings.block_size).min(sequence.tokens.len() - 1));
        self.run(sequence);
    }

    /// Fills in the scheduler's part of the load.
    pub fn report(&self, load: &mut Load) {
        (load.queued_prefill_tokens, load.decodes, load.decode_tokens) = (0, 0, 0);
        for sequence in self
            .running
            .iter()
            .chain(&self.fetching)
            .chain(&self.waiting)
        {
            if sequence.remaining() > 1 && sequence.prefill_source().is_none() {
                load.queued_prefill_tokens += self.tokens_to_compute(sequence) as u64;
            }
            if sequence.generates() {
                load.decodes += 1;
                load.decode_tokens += sequence.tokens.len() as u64;
            }
        }
        load.running = (self.running.len() + self.fetching.len()) as u32;
        load.waiting = self.waiting.len() as u32;
        (load.held_blocks, load.capacity_blocks) =
            (self.pool.held() as u64, self.pool.capacity() as u64);
        let totals = load.totals.get_or_insert_default();
        let Totals {
            requests,
            prefilled_tokens,
            generated_tokens,
            preemptions,
            ..
        } = self.totals;
        *totals = Totals {
            requests,
            prefilled_tokens,
            generated_tokens,
            preemptions,
            ..*totals
        };
        let rates = load.rates.get_or_insert_default();
        self.settings.step_time.report(rates);
        rates.mean_output_tokens = self.mean_output_tokens;
    }

    fn tokens_to_compute(&self, sequence: &Sequence) -> usize {
        let from_peer = sequence
            .peer
            .as_ref()
            .map_or(0, |peer| peer.blocks as usize);
        let expected = sequence.cached_on_arrival.max(from_peer) * self.settings.block_size;
        sequence
            .tokens
            .len()
            .saturating_sub(sequence.computed.max(expected))
    }

    /// Gives each decode the block that it needs next, preempting the youngest requests if there is none.
    fn make_room_to_grow(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let missing = sequence.missing_blocks();
            if missing == 0 {
                index += 1;
            } else if let Some(blocks) = self.pool.allocate(missing) {
                sequence.open.extend(blocks);
            } else if !self.tiers.release_device_blocks()
                && let Some(mut youngest) = self.running.pop()
            {
                youngest.release();
                self.totals.preemptions += 1;
                self.waiting.push_front(youngest);
            }
        }
    }

    /// Starts waiting requests in order. One that must compute waits for budget, so that it sees what
    /// those ahead of it leave in the cache. One that can fetch needs none, and may pass.
    fn admit(&mut self, mut budget: usize, now: Instant) {
        let mut index = 0;
        while self.running.len() + self.fetching.len() < MAX_RUNNING
            && let Some(sequence) = self.waiting.get_mut(index)
        {
            if budget == 0
                && !sequence.is_stored
                && sequence.peer.is_none()
                && sequence.prefill_source().is_none()
            {
                index += 1;
                continue;
            }
            if !sequence.reserve(&self.pool) {
                if self.tiers.release_old_device_blocks(OFFLOAD_PATIENCE, now) {
                    continue;
                }
                return;
            }
            let mut sequence = self.waiting.remove(index).expect("it was just looked at");
            if let Some(fetch) = Fetch::of(&mut sequence, &self.tiers) {
                self.fetches.push(fetch);
                self.fetching.push(sequence);
            } else {
                schedule(&mut sequence, &self.pool, &mut budget);
                self.run(sequence);
            }
        }
    }

    fn run(&mut self, mut sequence: Sequence) {
        sequence.forget_sources();
        let place = self
            .running
            .partition_point(|other| other.arrival < sequence.arrival);
        self.running.insert(place, sequence);
    }
}

/// A decode always runs. Prompts share the budget, oldest first.
fn schedule(sequence: &mut Sequence, pool: &BlockCache, budget: &mut usize) {
    sequence.scheduled = match sequence.remaining() {
        1 => 1,
        _ if *budget == 0 => 0,
        _ => {
            sequence.catch_up(pool);
            let chunk = sequence.remaining().min(*budget);
            *budget -= chunk;
            chunk
        }
    };
    if let Some(lease) = sequence.lease.as_ref().filter(|_| sequence.scheduled > 0) {
        lease.computing_from(sequence.sealed.len());
    }
}
