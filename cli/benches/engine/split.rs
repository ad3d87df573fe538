//! What splitting prefill from decode buys: the gaps in running streams while long prompts arrive.

use std::path::Path;
use std::time::Instant;

use baton_e2e::{Up, merged, percentile, pool, router};
use futures::future::join_all;
use serde_json::json;

use crate::request;

const STREAMS: usize = 4;
const LONG_PROMPT_TOKENS: usize = 1000;
/// The share of one worker's time that the long prompts need.
const PREFILL_LOAD: f64 = 0.6;

pub async fn compare(model: &Path) {
    let mut interval = None;
    for (roles, disaggregation) in [
        (["Both", "Both"], "Never"),
        (["Prefill", "Decode"], "Always"),
    ] {
        let worker =
            |name, role| pool(name, model, json!({"role": role, "engine": {"threads": 1}}));
        let placement = router(json!({"placement": {"disaggregation": disaggregation}}));
        let stack = Up::start(&[placement, worker("a", roles[0]), worker("b", roles[1])]).await;
        let started = Instant::now();
        stack.ask(request(LONG_PROMPT_TOKENS, 1)).await;
        let interval = *interval.get_or_insert(started.elapsed().div_f64(PREFILL_LOAD));
        let streams = join_all(
            (0..STREAMS)
                .map(|_| stack.token_times(merged(request(16, 1000), json!({"stream": true})))),
        );
        let mut waits = Vec::new();
        let long_prompts = async {
            let mut arrivals = tokio::time::interval(interval);
            arrivals.tick().await;
            loop {
                let arrived = arrivals.tick().await;
                stack.ask(request(LONG_PROMPT_TOKENS, 1)).await;
                waits.push(arrived.elapsed().as_secs_f64());
            }
        };
        let times = tokio::select! {
            times = streams => times,
            never = long_prompts => never,
        };
        let gaps: Vec<_> = times
            .iter()
            .flat_map(|times| times.windows(2))
            .map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3)
            .collect();
        let [median, tail] = [0.5, 0.99].map(|share| percentile(gaps.clone(), share));
        println!(
            "{roles:?}: inter-token median {median:.0} ms, p99 {tail:.0} ms; a long prompt's TTFT {:.1} s, one every {interval:.1?}",
            percentile(waits, 0.5)
        );
    }
}
