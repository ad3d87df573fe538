//! The figures of a replay.

use std::time::Duration;

use anyhow::{Context, Result};
use baton_blocks::BlockCache;
use baton_protocol::{Blocks, Tokens};
use serde::Serialize;

use crate::setup::{Policy, Setup};
use crate::trace::{ROOT_HASH, Trace};

/// What became of one request.
#[derive(Default)]
pub struct Outcome {
    pub arrival: Duration,
    pub first_token: Duration,
    pub last_token: Duration,
    pub prompt_tokens: u32,
    pub reused_tokens: u32,
    /// Those of the reused tokens that came from another worker.
    pub pulled_tokens: u32,
    pub output_tokens: u32,
}

#[derive(Serialize)]
pub struct Summary {
    pub policy: Policy,
    pub requests: usize,
    /// Those that were left out, since they do not fit a worker's cache.
    pub rejected_requests: usize,
    /// These three are shares of all prompt tokens. The hits include the pulled tokens.
    pub hit_rate: f64,
    pub pulled_rate: f64,
    pub pooled_hit_rate: f64,
    pub ttft_mean_ms: f64,
    pub ttft_p99_ms: f64,
    pub itl_mean_ms: f64,
}

impl Summary {
    pub(crate) fn new(
        policy: Policy,
        trace: &Trace,
        outcomes: &[Outcome],
        pooled_hit_rate: f64,
    ) -> Self {
        let total = |figure: fn(&Outcome) -> f64| outcomes.iter().map(figure).sum::<f64>();
        let prompt_tokens = total(|outcome| outcome.prompt_tokens.into());
        let mut ttfts: Vec<_> = outcomes
            .iter()
            .map(|outcome| millis(outcome.first_token - outcome.arrival))
            .collect();
        ttfts.sort_unstable_by(f64::total_cmp);
        let p99_rank = (ttfts.len() * 99).div_ceil(100);
        let decode_ms = total(|outcome| millis(outcome.last_token - outcome.first_token));
        let token_gaps = total(|outcome| (outcome.output_tokens - 1).into());
        Self {
            policy,
            requests: outcomes.len(),
            rejected_requests: trace.dropped_requests(),
            hit_rate: total(|outcome| outcome.reused_tokens.into()) / prompt_tokens,
            pulled_rate: total(|outcome| outcome.pulled_tokens.into()) / prompt_tokens,
            pooled_hit_rate,
            ttft_mean_ms: ttfts.iter().sum::<f64>() / ttfts.len() as f64,
            ttft_p99_ms: ttfts[p99_rank - 1],
            itl_mean_ms: decode_ms / token_gaps.max(1.0),
        }
    }
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The baseline: the hit rate of one LRU cache as large as all workers' together, which stores each
/// prompt on arrival.
pub fn pooled_hit_rate(trace: &Trace, setup: &Setup) -> Result<f64> {
    let block_size = setup.block_size;
    let prompts = || trace.requests.iter().map(|request| request.prompt_tokens);
    let all_blocks: usize = prompts().map(|tokens| tokens / block_size.get()).sum();
    let capacity = all_blocks.min(setup.cache_blocks().0 * usize::from(setup.workers));
    let cache = BlockCache::new(capacity, 0, |_| {}).context("cannot allocate the caches")?;
    let mut reused_tokens = 0;
    for request in &trace.requests {
        let hashes = ROOT_HASH.chain(&trace.prompt(request), block_size.get());
        let mut chain = cache.lookup(&hashes);
        let found = Blocks(chain.len());
        let reusable = block_size.complete_blocks(Tokens(request.prompt_tokens - 1));
        reused_tokens += block_size.tokens_in(found.min(reusable)).0;

        let missing = &hashes[found.0..];
        let blocks = cache
            .allocate(missing.len())
            .expect("a prompt fits one worker's cache");
        for (block, hash) in blocks.into_iter().zip(missing) {
            chain.push(block.seal(*hash));
        }
    }
    Ok(reused_tokens as f64 / prompts().sum::<usize>() as f64)
}
