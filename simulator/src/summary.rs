//! The figures of a replay.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_blocks::BlockCache;
use baton_crds::Targets;
use baton_protocol::wire::Reuse;
use baton_protocol::{Blocks, Tokens};
use serde::Serialize;

use crate::setup::{Policy, Setup};
use crate::trace::Trace;

/// What became of one request.
#[derive(Default)]
pub struct Outcome {
    pub arrival: Duration,
    pub first_token: Duration,
    pub last_token: Duration,
    pub prompt_tokens: u32,
    pub reuse: Reuse,
    /// 0 if the replay ended before it had any.
    pub output_tokens: u32,
}

impl Outcome {
    pub fn is_late(&self, targets: &Targets) -> bool {
        targets.is_late(self.first_token - self.arrival)
    }

    pub fn is_slow(&self, targets: &Targets) -> bool {
        targets.is_slow(self.last_token - self.first_token, self.output_tokens - 1)
    }
}

#[derive(Default)]
pub struct Replayed {
    /// In order of arrival.
    pub outcomes: Vec<Outcome>,
    /// Between any two tokens of a measured request.
    pub gaps_ms: Vec<f32>,
    pub worker_time: Duration,
    pub peak_workers: usize,
    /// Requests that have missed a target.
    pub misses: usize,
}

impl Replayed {
    /// For each token of a request but its first.
    pub fn note_token(&mut self, request: usize, now: Duration, measured: &Range<Duration>) {
        let outcome = &mut self.outcomes[request];
        if measured.contains(&outcome.arrival) {
            self.gaps_ms.push(millis(now - outcome.last_token) as f32);
        }
        outcome.last_token = now;
        outcome.output_tokens += 1;
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Summary {
    pub policy: Policy,
    pub requests: usize,
    /// Those that were left out, since they do not fit a worker's cache.
    pub rejected_requests: usize,
    /// These four are shares of all prompt tokens. The hits include the next two.
    pub hit_rate: f64,
    pub pulled_rate: f64,
    pub lower_tier_rate: f64,
    pub pooled_hit_rate: f64,
    pub ttft_mean_ms: f64,
    pub ttft_p99_ms: f64,
    pub itl_mean_ms: f64,
    pub itl_p99_ms: f64,
    /// These three are shares of the requests: within both targets, and beyond each.
    pub attainment: f64,
    pub late_first_tokens: f64,
    pub slow_answers: f64,
    pub worker_hours: f64,
    pub peak_workers: usize,
}

impl Summary {
    /// It leaves `pooled_hit_rate` at 0.
    pub(crate) fn new(
        policy: Policy,
        trace: &Trace,
        setup: &Setup,
        replayed: Replayed,
    ) -> Result<Self> {
        let Replayed {
            mut outcomes,
            mut gaps_ms,
            ..
        } = replayed;
        outcomes.retain(|outcome| {
            outcome.output_tokens > 0 && setup.measured.contains(&outcome.arrival)
        });
        ensure!(
            !outcomes.is_empty(),
            "no request arrives in the time that is measured"
        );
        let total = |figure: fn(&Outcome) -> u32| {
            outcomes
                .iter()
                .map(|outcome| f64::from(figure(outcome)))
                .sum::<f64>()
        };
        let share = |holds: &dyn Fn(&Outcome) -> bool| {
            outcomes.iter().filter(|outcome| holds(outcome)).count() as f64 / outcomes.len() as f64
        };
        let targets = &setup.targets;
        let prompt_tokens = total(|outcome| outcome.prompt_tokens);
        let mut ttfts: Vec<_> = outcomes
            .iter()
            .map(|outcome| millis(outcome.first_token - outcome.arrival))
            .collect();
        let decode_time = outcomes
            .iter()
            .map(|outcome| outcome.last_token - outcome.first_token)
            .sum();
        Ok(Self {
            policy,
            requests: outcomes.len(),
            rejected_requests: trace.dropped_requests(),
            hit_rate: total(|outcome| outcome.reuse.total()) / prompt_tokens,
            pulled_rate: total(|outcome| outcome.reuse.peer) / prompt_tokens,
            lower_tier_rate: total(|outcome| outcome.reuse.host) / prompt_tokens,
            pooled_hit_rate: 0.0,
            ttft_mean_ms: ttfts.iter().sum::<f64>() / ttfts.len() as f64,
            ttft_p99_ms: p99(&mut ttfts),
            itl_mean_ms: millis(decode_time) / gaps_ms.len().max(1) as f64,
            itl_p99_ms: p99(&mut gaps_ms),
            attainment: share(&|outcome| !outcome.is_late(targets) && !outcome.is_slow(targets)),
            late_first_tokens: share(&|outcome| outcome.is_late(targets)),
            slow_answers: share(&|outcome| outcome.is_slow(targets)),
            worker_hours: replayed.worker_time.as_secs_f64() / 3600.0,
            peak_workers: replayed.peak_workers,
        })
    }
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// 0 if there are none.
pub fn p99<T: Copy + Into<f64>>(values: &mut [T]) -> f64 {
    let Some(index) = (values.len() * 99).div_ceil(100).checked_sub(1) else {
        return 0.0;
    };
    let by_size = |a: &T, b: &T| f64::total_cmp(&(*a).into(), &(*b).into());
    (*values.select_nth_unstable_by(index, by_size).1).into()
}

/// The baseline: the hit rate of one LRU cache as large as the first workers' together.
pub fn pooled_hit_rate(trace: &Trace, setup: &Setup) -> Result<f64> {
    let capacity = Blocks(setup.largest_tier().0 * usize::from(setup.workers));
    let mut reused_tokens = 0;
    let mut prompt_tokens = 0;
    for (request, reused) in trace
        .requests
        .iter()
        .zip(pooled_reuse(trace, setup, capacity)?)
    {
        if setup.measured.contains(&setup.arrival_of(request)) {
            reused_tokens += reused.0;
            prompt_tokens += request.prompt_tokens;
        }
    }
    Ok(reused_tokens as f64 / prompt_tokens as f64)
}

/// What each request would find in one LRU cache that stores each prompt on arrival.
pub fn pooled_reuse(trace: &Trace, setup: &Setup, capacity: Blocks) -> Result<Vec<Tokens>> {
    let block_size = setup.block_size;
    let prompts = trace.requests.iter().map(|request| request.prompt_tokens);
    let all_blocks: usize = prompts.map(|tokens| tokens / block_size.get()).sum();
    let cache = BlockCache::new(all_blocks.min(capacity.0), 0, |_| {});
    let cache = cache.context("cannot allocate the caches")?;
    let mut reused = Vec::new();
    for request in &trace.requests {
        let hashes = trace.hashes(request, block_size);
        let found = Blocks(cache.count_prefix(&hashes));
        let reusable = block_size.complete_blocks(Tokens(request.prompt_tokens - 1));
        reused.push(block_size.tokens_in(found.min(reusable)));
        cache.store(&hashes);
    }
    Ok(reused)
}
