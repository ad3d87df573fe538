//! Learns from past prompts how long each kind of block is worth keeping, and says so in a hint.
//!
//! ```text
//! prompt ──▶ history ──▶ class ──▶ hint
//!               │                   ▲
//!               └─▶ rates ──▶ allotment
//! ```
//!
//! It looks at one block in 256 tokens, and its memory is bounded.

mod ages;
mod allotment;
mod class;
mod history;
mod rates;
#[cfg(test)]
mod tests;

use std::time::Instant;

use baton_protocol::wire::{EvictionHint, HintSpan};
use baton_protocol::{BlockHash, BlockSize, Blocks, Tokens};

use self::allotment::Allotment;
use self::class::{CLASSES, Class};
use self::history::{History, Use};
use self::rates::Rates;
use crate::index::PerTier;

const TOKENS_PER_SAMPLE: Tokens = Tokens(256);
/// Hints are worked out again when both of these have passed.
const PROMPTS_PER_UPDATE: u32 = 32;
const SECONDS_PER_UPDATE: f64 = 0.25;
/// What has been seen counts for half after this many updates.
const HALF_LIFE_IN_UPDATES: f64 = 64.0;

pub struct ReuseLearner {
    /// The other times are seconds since this one.
    started: Instant,
    now: f64,
    updated_at: f64,
    prompts_since_update: u32,
    history: History,
    rates: Rates,
    /// By class: how many seconds later than they were its blocks count as used.
    shifts: PerTier<Vec<f32>>,
}

/// A block that stands for the tokens since the last such block.
struct Sample {
    key: u64,
    tokens: usize,
    earlier_uses: u8,
}

impl ReuseLearner {
    pub fn new(now: Instant) -> Self {
        Self {
            started: now,
            now: 0.0,
            updated_at: 0.0,
            prompts_since_update: 0,
            history: History::default(),
            rates: Rates::default(),
            shifts: PerTier::<()>::default().map(|()| vec![0.0; CLASSES]),
        }
    }

    /// Learns from a prompt, and gives its hint. `hashes` are those of its leading blocks.
    pub fn observe(
        &mut self,
        hashes: &[BlockHash],
        block_size: BlockSize,
        prompt: Tokens,
        now: Instant,
    ) -> EvictionHint {
        self.now = self.seconds_at(now);
        self.prompts_since_update += 1;
        let samples = self.look_up(hashes, block_size);
        let known = samples.iter().take_while(|sample| sample.earlier_uses > 0);
        let added = Tokens(prompt.0 - known.clone().map(|sample| sample.tokens).sum::<usize>());
        let uses_of_prefix = known.last().map_or(0, |sample| sample.earlier_uses);
        let class_of = |sample: &Sample| Class::of(sample.earlier_uses, uses_of_prefix, added);

        let mut spans = Vec::new();
        let mut end = 0;
        for run in samples.chunk_by(|a, b| class_of(a) == class_of(b)) {
            let class = class_of(&run[0]);
            end += self.record(run, class).0;
            spans.push(HintSpan {
                end: end as u32,
                device_seconds: self.shifts.device[class.index()],
                host_seconds: self.shifts.host[class.index()],
                disk_seconds: self.shifts.disk[class.index()],
            });
        }
        // A short question and its answer must not inherit the worth of a popular prefix.
        if samples.last().is_some_and(|last| last.earlier_uses > 0)
            && let Some(&last) = spans.last()
        {
            spans.push(HintSpan {
                end: prompt.0 as u32,
                device_seconds: last.device_seconds.min(0.0),
                host_seconds: last.host_seconds.min(0.0),
                disk_seconds: last.disk_seconds.min(0.0),
            });
        }
        EvictionHint { spans }
    }

    /// Counts each sampled block that has been seen before as reused.
    fn look_up(&mut self, hashes: &[BlockHash], block_size: BlockSize) -> Vec<Sample> {
        let stride = block_size.blocks_to_hold(TOKENS_PER_SAMPLE).0;
        // The first few double in length, so that short prompts have samples too.
        let next_end = |end: &usize| {
            Some(if *end < stride {
                stride.min(end * 2)
            } else {
                end + stride
            })
        };
        let ends = std::iter::successors(Some(1), next_end);
        let mut samples = Vec::new();
        let mut start = 0;
        for end in ends.take_while(|end| *end <= hashes.len()) {
            let key = hashes[end - 1].short();
            let earlier = self.history.take(key);
            if let Some(earlier) = earlier {
                self.rates.note_reuse(earlier, self.now);
            }
            samples.push(Sample {
                key,
                tokens: block_size.tokens_in(Blocks(end - start)).0,
                earlier_uses: earlier.map_or(0, |earlier| earlier.count),
            });
            start = end;
        }
        samples
    }

    /// Returns the tokens that the samples stand for.
    fn record(&mut self, samples: &[Sample], class: Class) -> Tokens {
        let tokens = Tokens(samples.iter().map(|sample| sample.tokens).sum());
        self.rates.note_use(class, tokens, self.now);
        for sample in samples {
            let latest = Use {
                time: self.now,
                class,
                count: sample.earlier_uses.saturating_add(1),
                weight: sample.tokens as f32 / tokens.0 as f32,
            };
            self.history.insert(sample.key, latest);
        }
        tokens
    }

    /// Whether it is time for [`Self::update`].
    pub fn is_due(&self, now: Instant) -> bool {
        self.prompts_since_update >= PROMPTS_PER_UPDATE
            && self.seconds_at(now) - self.updated_at >= SECONDS_PER_UPDATE
    }

    /// Works out the hints for caches that together hold so many tokens.
    pub fn update(&mut self, capacity_tokens: PerTier<u64>, now: Instant) {
        self.now = self.seconds_at(now);
        self.updated_at = self.now;
        self.prompts_since_update = 0;
        let kept = (-1.0 / HALF_LIFE_IN_UPDATES).exp2();
        self.rates.update(self.now, self.history.start(), kept);
        let allotment = Allotment::new(&self.rates.forecasts());
        self.shifts = capacity_tokens.map(|tokens| allotment.shifts(*tokens as f64));
    }

    /// Callers on different threads may come out of order, and it never goes back.
    fn seconds_at(&self, now: Instant) -> f64 {
        now.duration_since(self.started).as_secs_f64().max(self.now)
    }
}
