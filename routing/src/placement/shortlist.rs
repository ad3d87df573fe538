//! Narrows a large fleet to the few workers that could win, from a few bytes about each. Reading
//! all that is known of a thousand workers would take longer than everything else.

use baton_crds::Disaggregation;
use baton_protocol::wire::Role;

use super::cheapest::Cheapest;
use super::estimate::{COPY_SURCHARGE, Candidate, Job, RECOMPUTE_SURCHARGE, decode_weight};
use super::noise::has_measured;
use crate::index::Slot;

/// Up to this many workers are all scored.
const SMALL_FLEET: usize = 32;
/// Of each role: this many for what they hold, and this many for being free.
const PICKS: usize = 4;
/// The request that a worker's load is sized up for.
const TYPICAL: Job = Job {
    prompt_tokens: 2048,
    output_tokens: 256,
    disaggregation: Disaggregation::Auto,
    may_pull: false,
    is_batch: false,
};

/// On each worker. A sketch is of one worker, and cannot know the fleet's mean.
const TYPICAL_ANSWERS: f64 = 6.0;

/// As much of a worker's load as the shortlist needs.
#[derive(Debug, Clone, Copy, Default)]
pub struct LoadSketch {
    pub role: Role,
    has_measured: bool,
    /// What its load would cost a typical request.
    backlog_seconds: f32,
    /// What it would cost a batch request on top of that.
    batch_backlog_seconds: f32,
    token_seconds: f32,
    answers: u32,
}

impl LoadSketch {
    pub fn of(worker: &Candidate) -> Self {
        let without_batch_work = Candidate {
            pressure: worker.pressure.without_batch_work(),
            ..*worker
        };
        let mut backlog_seconds = without_batch_work.queue_seconds(&TYPICAL);
        let batch_backlog_seconds = worker.queue_seconds(&TYPICAL) - backlog_seconds;
        if !worker.is_prefill() {
            backlog_seconds += decode_weight(TYPICAL_ANSWERS) * worker.decode_seconds(&TYPICAL);
        }
        Self {
            role: worker.role,
            has_measured: has_measured(worker),
            backlog_seconds: backlog_seconds as f32,
            batch_backlog_seconds: batch_backlog_seconds as f32,
            token_seconds: worker.rates.token_seconds as f32,
            answers: worker.pressure.decodes,
        }
    }

    #[inline]
    pub fn seen_by(mut self, job: &Job) -> Self {
        if job.is_batch {
            self.backlog_seconds += self.batch_backlog_seconds;
        }
        self
    }

    #[inline]
    pub fn delayed_by(mut self, seconds: f64) -> Self {
        self.backlog_seconds += seconds as f32;
        self
    }

    fn cost(&self, tokens: u32, weight: f64) -> f64 {
        f64::from(self.backlog_seconds) + f64::from(tokens as f32 * self.token_seconds) * weight
    }
}

pub struct Shortlist {
    prompt_tokens: u32,
    offers: usize,
    /// Every worker, for as long as the fleet may be a small one.
    first_offered: Vec<Slot>,
    prefills: RolePicks,
    decodes: RolePicks,
    /// However busy it is, it may be pulled from.
    longest_holder: Option<Offered>,
    longest_held: u32,
    decode_workers: usize,
    answers: u64,
}

struct RolePicks {
    warm: Cheapest<Offered>,
    free: Cheapest<Offered>,
    /// The least busy worker that has only its warm-up to go by. If that was slow, it would
    /// otherwise get no work, and so never measure again.
    unmeasured: Cheapest<Offered>,
}

/// It sorts by the order of the offers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offered {
    order: usize,
    slot: Slot,
}

impl Shortlist {
    pub fn new(prompt_tokens: u32) -> Self {
        let role_picks = || RolePicks {
            warm: Cheapest::new(PICKS),
            free: Cheapest::new(PICKS),
            unmeasured: Cheapest::new(1),
        };
        Self {
            prompt_tokens,
            offers: 0,
            first_offered: Vec::with_capacity(SMALL_FLEET),
            prefills: role_picks(),
            decodes: role_picks(),
            longest_holder: None,
            longest_held: 0,
            decode_workers: 0,
            answers: 0,
        }
    }

    #[inline]
    pub fn offer(&mut self, slot: Slot, sketch: &LoadSketch, held_tokens: u32) {
        let offered = Offered {
            order: self.offers,
            slot,
        };
        self.offers += 1;
        if self.offers <= SMALL_FLEET {
            self.first_offered.push(slot);
        }
        let picks = match sketch.role {
            Role::Prefill => &mut self.prefills,
            Role::Decode | Role::Both => {
                self.decode_workers += 1;
                self.answers += u64::from(sketch.answers);
                &mut self.decodes
            }
        };
        let pulling = sketch.cost(self.prompt_tokens, COPY_SURCHARGE);
        picks.free.offer(pulling, offered);
        if !sketch.has_measured {
            let backlog = f64::from(sketch.backlog_seconds);
            picks.unmeasured.offer(backlog, offered);
        }
        if held_tokens > 0 {
            let uncached_tokens = self.prompt_tokens - held_tokens;
            let computing = sketch.cost(uncached_tokens, 1.0 + RECOMPUTE_SURCHARGE);
            picks.warm.offer(computing, offered);
        }
        if held_tokens > self.longest_held {
            self.longest_held = held_tokens;
            self.longest_holder = Some(offered);
        }
    }

    /// Over all decode workers that were offered. Those that it keeps are less busy than most.
    pub fn answers_per_worker(&self) -> f64 {
        self.answers as f64 / self.decode_workers.max(1) as f64
    }

    /// In the order in which they were offered, which decides ties.
    pub fn into_slots(self) -> Vec<Slot> {
        if self.offers <= SMALL_FLEET {
            return self.first_offered;
        }
        let mut picks = Vec::with_capacity(4 * PICKS + 3);
        picks.extend(self.longest_holder);
        for role in [self.prefills, self.decodes] {
            picks.extend(role.warm.into_items());
            picks.extend(role.free.into_items());
            picks.extend(role.unmeasured.into_items());
        }
        picks.sort_unstable();
        picks.dedup();
        picks.into_iter().map(|offered| offered.slot).collect()
    }
}
