//! Takes the noise out of the rates that workers measure.
//!
//! A pool's workers are usually alike, yet each measured itself at another moment and under another
//! load. Taken as they are, those differences can outweigh a queue or a cached prefix. A worker that
//! once seemed slow would then get no work, and so no chance to measure again.

use baton_protocol::wire::Rates;

use super::Candidate;

/// Until a worker has computed this many prompt tokens, its time for a token rests on its warm-up.
/// That is one short prompt, and equal workers can differ fourfold in it.
const TOKENS_TO_MEASURE: u64 = 65_536;
/// After that, a time within this factor of its pool's median is taken to be that median.
const TOKEN_NOISE: f64 = 1.25;
/// The same for a step. vLLM and SGLang give only the gap between tokens, which grows with load.
const STEP_NOISE: f64 = 2.0;

/// The rates to place by, in the order of the candidates.
pub fn rates_without_noise(candidates: &[Candidate]) -> Vec<Rates> {
    let mut pools: Vec<PoolRates> = Vec::new();
    for worker in candidates {
        if pools.iter().all(|known| known.pool != worker.pool) {
            pools.push(PoolRates::of(worker.pool, candidates));
        }
    }
    let rates_of = |worker: &Candidate| {
        let pool = pools.iter().find(|known| known.pool == worker.pool);
        pool.expect("every pool has been added").rates_for(worker)
    };
    candidates.iter().map(rates_of).collect()
}

/// The medians of one pool.
struct PoolRates {
    pool: u64,
    step: f64,
    token: f64,
    context_token: f64,
}

impl PoolRates {
    fn of(pool: u64, candidates: &[Candidate]) -> Self {
        let all = || candidates.iter().filter(|worker| worker.pool == pool);
        let any_has_measured = all().any(has_measured);
        let best_informed = || all().filter(|worker| has_measured(worker) == any_has_measured);
        Self {
            pool,
            step: median(all().map(|worker| worker.rates.step_seconds)),
            token: median(best_informed().map(|worker| worker.rates.token_seconds)),
            context_token: median(best_informed().map(|worker| worker.rates.context_token_seconds)),
        }
    }

    fn rates_for(&self, worker: &Candidate) -> Rates {
        let own = worker.rates;
        let token_rate = |own, median| {
            if has_measured(worker) {
                moved_toward(median, own, TOKEN_NOISE)
            } else {
                median
            }
        };
        Rates {
            step_seconds: moved_toward(self.step, own.step_seconds, STEP_NOISE),
            token_seconds: token_rate(own.token_seconds, self.token),
            context_token_seconds: token_rate(own.context_token_seconds, self.context_token),
            ..*own
        }
    }
}

pub fn has_measured(worker: &Candidate) -> bool {
    worker.prefilled_tokens >= TOKENS_TO_MEASURE
}

/// By no more than the noise, so that a worker that is really slower or faster still shows as such.
fn moved_toward(median: f64, own: f64, noise: f64) -> f64 {
    median.max(own / noise).min(own * noise)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
