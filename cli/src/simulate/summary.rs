//! The figures of a replay.

use std::time::Duration;

use anyhow::{Context, Result};
use baton_blocks::BlockCache;
use serde::Serialize;

use super::Setup;
use super::policy::Policy;
use super::replay::ROOT;
use super::trace::Trace;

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
    pub rejected_requests: usize,
    pub hit_rate: f64,
    pub pulled_rate: f64,
    pub pooled_hit_rate: f64,
    pub ttft_mean_ms: f64,
    pub ttft_p99_ms: f64,
    pub itl_mean_ms: f64,
}

impl Summary {
    pub fn new(
        policy: Policy,
        outcomes: &[Outcome],
        rejected_requests: usize,
        pooled_hit_rate: f64,
    ) -> Self {
        let total = |figure: fn(&Outcome) -> f64| outcomes.iter().map(figure).sum::<f64>();
        let prompt_tokens = total(|outcome| outcome.prompt_tokens.into());
        let mut ttfts: Vec<_> = outcomes
            .iter()
            .map(|outcome| outcome.first_token - outcome.arrival)
            .collect();
        ttfts.sort_unstable();
        Self {
            policy,
            requests: outcomes.len(),
            rejected_requests,
            hit_rate: total(|outcome| outcome.reused_tokens.into()) / prompt_tokens,
            pulled_rate: total(|outcome| outcome.pulled_tokens.into()) / prompt_tokens,
            pooled_hit_rate,
            ttft_mean_ms: ttfts.iter().copied().map(millis).sum::<f64>() / ttfts.len() as f64,
            ttft_p99_ms: millis(ttfts[(ttfts.len() * 99).div_ceil(100) - 1]),
            itl_mean_ms: total(|outcome| millis(outcome.last_token - outcome.first_token))
                / total(|outcome| (outcome.output_tokens - 1).into()).max(1.0),
        }
    }
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The yardstick: the hit rate of one LRU cache as large as all workers' together, which stores each prompt on arrival.
pub fn pooled_hit_rate(trace: &Trace, setup: &Setup) -> Result<f64> {
    let block_size = setup.block_size as usize;
    let needed: usize = trace
        .requests
        .iter()
        .map(|request| request.prompt_tokens / block_size)
        .sum();
    let capacity = needed.min(setup.cache_blocks() * usize::from(setup.workers));
    let pool = BlockCache::new(capacity, 0, |_| {}).context("cannot allocate the caches")?;
    let (mut reused, mut tokens) = (0, 0);
    for request in &trace.requests {
        let hashes = ROOT.chain(&trace.prompt(request), block_size);
        let mut chain = pool.lookup(&hashes);
        let found = chain.len();
        reused += found.min((request.prompt_tokens - 1) / block_size) * block_size;
        tokens += request.prompt_tokens;
        let open = pool
            .allocate(hashes.len() - found)
            .expect("a prompt fits one worker's cache");
        open.into_iter()
            .zip(&hashes[found..])
            .for_each(|(block, hash)| chain.push(block.seal(*hash)));
    }
    Ok(reused as f64 / tokens as f64)
}

pub fn table(summaries: &[Summary]) -> String {
    let percent = |share: f64| format!("{:.1}%", share * 100.0);
    let row = |summary: &Summary| {
        let [mean, p99, itl] = [
            summary.ttft_mean_ms,
            summary.ttft_p99_ms,
            summary.itl_mean_ms,
        ]
        .map(|time| format!("{time:.1} ms"));
        let (policy, requests) = (summary.policy.to_string(), summary.requests.to_string());
        [
            policy,
            requests,
            percent(summary.hit_rate),
            percent(summary.pulled_rate),
            mean,
            p99,
            itl,
        ]
    };
    let header = [
        "POLICY",
        "REQUESTS",
        "HIT RATE",
        "PULLED",
        "MEAN TTFT",
        "P99 TTFT",
        "MEAN ITL",
    ];
    let table = crate::table::render(header, summaries.iter().map(row));
    format!(
        "{table}\nOne pooled cache of the same size would reuse {}.\n",
        percent(summaries[0].pooled_hit_rate)
    )
}
