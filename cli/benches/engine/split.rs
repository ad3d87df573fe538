//! What splitting prefill from decode buys: the gaps in running streams while long prompts arrive.

use std::path::Path;
use std::time::{Duration, Instant};

use baton_e2e::{Api, Up, gaps_in_millis, median, percentile, pool, router};
use futures::future::join_all;
use serde_json::json;

use crate::requests::{request, streamed_request};

const STREAMS: usize = 4;
const STREAM_PROMPT_TOKENS: usize = 16;
const STREAM_OUTPUT_TOKENS: usize = 1000;
const LONG_PROMPT_TOKENS: usize = 1000;
/// The share of one worker's time that the long prompts need.
const PREFILL_LOAD: f64 = 0.6;

pub async fn compare(model: &Path) {
    let together = start(model, "Never", "Both", "Both").await;
    let interval = time_long_prompt(&together).await.div_f64(PREFILL_LOAD);
    measure("Two Both workers", &together, interval).await;
    together.stop().await;

    let split = start(model, "Always", "Prefill", "Decode").await;
    // The same warm-up as the other fleet had.
    time_long_prompt(&split).await;
    measure("One Prefill and one Decode worker", &split, interval).await;
}

async fn start(model: &Path, disaggregation: &str, first_role: &str, second_role: &str) -> Up {
    let worker = |name, role| pool(name, model, json!({"role": role, "engine": {"threads": 1}}));
    Up::start(&[
        router(json!({"placement": {"disaggregation": disaggregation}})),
        worker("a", first_role),
        worker("b", second_role),
    ])
    .await
}

async fn time_long_prompt(api: &Api) -> Duration {
    let started = Instant::now();
    api.ask(request(LONG_PROMPT_TOKENS, 1)).await;
    started.elapsed()
}

/// Runs the streams to their end, with a long prompt after each `interval`.
async fn measure(what: &str, api: &Api, interval: Duration) {
    let stream = |_| api.token_times(streamed_request(STREAM_PROMPT_TOKENS, STREAM_OUTPUT_TOKENS));
    let streams = join_all((0..STREAMS).map(stream));
    let mut first_token_seconds = Vec::new();
    let long_prompts = async {
        let mut arrivals = tokio::time::interval(interval);
        // The first tick comes at once.
        arrivals.tick().await;
        loop {
            let arrived = arrivals.tick().await;
            api.ask(request(LONG_PROMPT_TOKENS, 1)).await;
            first_token_seconds.push(arrived.elapsed().as_secs_f64());
        }
    };
    let times = tokio::select! {
        times = streams => times,
        never = long_prompts => never,
    };
    let gaps: Vec<_> = times
        .iter()
        .flat_map(|times| gaps_in_millis(times))
        .collect();
    println!(
        "{what}: inter-token median {:.0} ms, p99 {:.0} ms; \
         a long prompt's TTFT {:.1} s, one every {interval:.1?}",
        median(gaps.clone()),
        percentile(gaps, 0.99),
        median(first_token_seconds),
    );
}
