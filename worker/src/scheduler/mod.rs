//! Continuous batching with chunked prefill and preemption. It has no clock and does no I/O, so a
//! live engine and `baton simulate` drive the same code.
//!
//! ```text
//! waiting ──▶ fetching ──▶ running ──▶ finished, or leased (a prefill)
//!    ▲ └───────────────────▶ │
//!    └────── preempted ──────┘
//! ```
//!
//! A waiting request holds no blocks, and takes all that its tokens need at once. A fetching one
//! waits only for a prefill that is running. So nothing that holds blocks waits for a queue, except
//! a lease, and its decode worker's queue always moves.

mod admission;
mod queue;
mod sequence;
mod shares;
mod step_time;
#[cfg(test)]
mod tests;
#[cfg(test)]
pub(crate) mod toy_model;

use std::time::{Duration, Instant};

use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_protocol::wire::{Finish, Load, Output, Rates, Totals};
use baton_protocol::{BlockSize, Ticket, Tokens};

pub(crate) use self::admission::MAX_RUNNING;
use self::admission::{Admitting, LeasedPrefill, Stages};
pub use self::sequence::Sequence;
pub use self::step_time::{StepShape, StepTime};
use crate::fetch::Fetch;
use crate::request::{Request, Work};

/// The length of an answer, until some have been seen.
pub(crate) const FIRST_OUTPUT_GUESS: f64 = 128.0;
/// How far one answer moves the estimate of their length.
pub(crate) const OUTPUT_LEARNING_RATE: f64 = 1.0 / 32.0;
/// How long leases may keep every waiting request from starting.
const MAX_STANDSTILL: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub block_size: BlockSize,
    /// Prompt tokens per step. Smaller chunks stall running decodes for less time.
    pub chunk_tokens: Tokens,
    pub step_time: StepTime,
}

pub struct Scheduler {
    settings: Settings,
    stages: Stages,
    /// Since when requests have waited for blocks while nothing ran.
    standstill_since: Option<Instant>,
    totals: Totals,
    mean_output_tokens: f64,
}

impl Scheduler {
    pub fn new(cache: BlockCache, tiers: Tiers, settings: Settings) -> Self {
        Self {
            settings,
            stages: Stages::new(cache, tiers),
            standstill_since: None,
            totals: Totals::default(),
            mean_output_tokens: FIRST_OUTPUT_GUESS,
        }
    }

    /// The request, with its output, must fit the empty cache.
    pub fn submit(&mut self, request: Request) {
        self.totals.requests += 1;
        let standing = request.standing;
        let mut sequence = Sequence::new(request, self.totals.requests, self.settings.block_size);
        sequence.note_cached_prefix(&self.stages.cache, &self.stages.tiers);
        let queue = self.stages.queues.of(sequence.tenant);
        queue.standing = standing;
        queue.waiting.push_back(sequence);
    }

    /// Must follow for each request that has a prefill worker, when that has started on it or never
    /// will. Until then the request holds no blocks, and others may pass it.
    pub fn settle_prefill(&mut self, ticket: Ticket, has_started: bool) {
        if let Some(sequence) = self
            .stages
            .queues
            .iter_mut()
            .find(|sequence| sequence.ticket == ticket)
        {
            sequence.settle_prefill(has_started);
        }
    }

    /// Drops a request at any stage, or ends its lease.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.stages.retain(|sequence| sequence.ticket != ticket);
    }

    /// Requests under way offload nothing more. With `device`, that cache is emptied, and they add
    /// nothing to it.
    pub fn clear(&mut self, device: bool) {
        if device {
            self.stages.cache.clear();
            // A prefill's blocks could no longer be found. Its decode worker computes them instead.
            self.stages.retain(Sequence::generates);
        }
        let under_way = self
            .stages
            .running
            .iter_mut()
            .chain(&mut self.stages.fetching);
        for sequence in under_way.chain(self.stages.queues.iter_mut()) {
            sequence.note_clear(device);
        }
    }

    /// Whether nothing can change until the next command.
    pub fn is_idle(&self) -> bool {
        self.stages.queues.iter().next().is_none()
            && self.stages.running.is_empty()
            && self.stages.leased.is_empty()
    }

    /// Chooses the next step's work, if there is any. [`Self::complete`] must follow before any
    /// other change.
    pub fn plan(&mut self, now: Instant) -> Option<StepShape> {
        self.stages.leased.retain(|prefill| prefill.expiry > now);
        self.stages.make_room_to_grow();
        self.stages.forget_idle_tenants();
        let is_blocked = self.stages.take_turns(self.settings.chunk_tokens, now) != Admitting::Any;

        let mut shape = StepShape::default();
        for sequence in &self.stages.running {
            shape.tokens += sequence.scheduled;
            if !sequence.has_prompt_to_compute() {
                shape.context_tokens += sequence.computed;
            }
        }
        if is_blocked && shape.tokens == 0 {
            self.note_standstill(now);
        } else {
            self.standstill_since = None;
        }
        (shape.tokens > 0).then_some(shape)
    }

    /// A backstop, for decode workers that do not pull: older ones can wait in a cycle with this
    /// one. The blocks stay cached until they are needed, and what is gone by then is computed
    /// again.
    fn note_standstill(&mut self, now: Instant) {
        let since = *self.standstill_since.get_or_insert(now);
        if now.duration_since(since) >= MAX_STANDSTILL && !self.stages.leased.is_empty() {
            tracing::warn!(
                leases = self.stages.leased.len(),
                waiting = self.stages.queues.len(),
                "giving up leases, because requests are waiting and none has made progress"
            );
            self.totals.abandoned_leases += self.stages.leased.len() as u64;
            self.stages.leased.clear();
            self.standstill_since = None;
        }
    }

    /// The fetches that planning has asked for. Each must come back through [`Self::fetched`],
    /// whatever happens to it.
    pub fn take_fetches(&mut self) -> Vec<(Ticket, Fetch)> {
        std::mem::take(&mut self.stages.new_fetches)
    }

    /// The sequences of the planned step.
    pub fn batch(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.stages
            .running
            .iter_mut()
            .filter(|sequence| sequence.scheduled > 0)
    }

    /// Records a step. `sampled` has a token for each sequence of the batch that asked for one, in
    /// order.
    pub fn complete(&mut self, sampled: &[u32], now: Instant) -> Vec<Output> {
        let mut sampled = sampled.iter().copied();
        let mut outputs = Vec::new();
        let mut index = 0;
        while let Some(sequence) = self.stages.running.get_mut(index) {
            let start = sequence.computed;
            let end = start + std::mem::take(&mut sequence.scheduled);
            let prompt_tokens = end.min(sequence.prompt_length).saturating_sub(start);
            self.totals.prefilled_tokens += prompt_tokens as u64;
            sequence.last_step = Some(now);
            sequence.advance_to(end);
            sequence.offload(&self.stages.tiers, now);

            let mut finish = Finish::None;
            if sequence.remaining() == 0 && sequence.generates() {
                let token = sampled
                    .next()
                    .expect("the engine sampled for this sequence");
                self.totals.generated_tokens += 1;
                finish = sequence.push_token(token);
                outputs.push(sequence.output(vec![token], finish));
            } else if sequence.remaining() == 0 {
                sequence.seal_partial_block();
                finish = Finish::Prefilled;
                outputs.push(sequence.output(Vec::new(), finish));
            }
            if let Some(lease) = &sequence.lease {
                lease.announce_progress();
            }

            if finish == Finish::None {
                index += 1;
            } else {
                let finished = self.stages.running.remove(index);
                self.retire(finished, now);
            }
        }
        outputs
    }

    fn retire(&mut self, sequence: Sequence, now: Instant) {
        match sequence.work {
            Work::Prefill { lease_duration } => self.stages.leased.push(LeasedPrefill {
                sequence,
                expiry: now + lease_duration,
            }),
            Work::Decode(_) => {
                let error = sequence.generated().0 as f64 - self.mean_output_tokens;
                self.mean_output_tokens += error * OUTPUT_LEARNING_RATE;
            }
        }
    }

    /// Improves the estimate of how long steps take.
    pub fn learn(&mut self, shape: StepShape, took: Duration) {
        self.settings.step_time.learn(shape, took.as_secs_f64());
    }

    /// Takes a fetch back. Whatever it did not fill is computed.
    pub fn fetched(&mut self, ticket: Ticket, fetch: Fetch) {
        let is_owner = |sequence: &Sequence| sequence.ticket == ticket;
        // The request may have been cancelled meanwhile.
        if let Some(index) = self.stages.fetching.iter().position(is_owner) {
            let mut sequence = self.stages.fetching.swap_remove(index);
            sequence.finish_fetch(fetch);
            self.stages.start_running(sequence);
        }
    }

    /// The engine's part of what routers are told.
    pub fn load(&self) -> Load {
        let step_time = self.settings.step_time;
        let mut load = Load {
            running: (self.stages.running.len() + self.stages.fetching.len()) as u32,
            waiting: self.stages.queues.len() as u32,
            held_blocks: self.stages.cache.held() as u64,
            capacity_blocks: self.stages.cache.capacity() as u64,
            chunk_tokens: self.settings.chunk_tokens.0 as u32,
            totals: Some(Totals {
                preemptions: self.stages.preemptions,
                ..self.totals
            }),
            rates: Some(Rates {
                step_seconds: step_time.step,
                token_seconds: step_time.token,
                context_token_seconds: step_time.context_token,
                mean_output_tokens: self.mean_output_tokens,
                ..Rates::default()
            }),
            ..Load::default()
        };
        for sequence in self
            .stages
            .running
            .iter()
            .chain(&self.stages.fetching)
            .chain(self.stages.queues.iter())
        {
            let prefill_tokens = sequence.expected_prefill().0 as u64;
            load.queued_prefill_tokens += prefill_tokens;
            if self.stages.queues.standing(sequence.tenant).is_batch {
                load.batch_prefill_tokens += prefill_tokens;
                load.batch_tokens += sequence.tokens.len() as u64;
            }
            if sequence.generates() {
                load.decodes += 1;
                load.decode_tokens += sequence.tokens.len() as u64;
            }
        }
        load
    }
}
