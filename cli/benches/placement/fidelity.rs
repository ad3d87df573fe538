//! The simulator beside real computation: one scaled-down trace, replayed live and simulated.

use std::time::Duration;

use baton_e2e::{Api, Up, baton, pool, router, run, smollm2_folder};
use serde_json::{Value, json};

use crate::live::{TracedRequest, read_trace};

const WORKERS: usize = 2;
const REQUESTS: usize = 200;
/// One conversation in this many is kept, with all of its turns.
const CONVERSATIONS_PER_KEPT: u64 = 40;
/// In place of 512.
const TOKENS_PER_ID: usize = 16;
const SHRINK: usize = 512 / TOKENS_PER_ID;
/// The share of the workers' time that the prompts would take with no cache.
const LOAD: f64 = 0.5;
/// 8,192 tokens of SmolLM2, so that some prefixes are evicted.
const CACHE_BYTES: usize = 8192 * 23_040;

pub async fn compare(trace: &str) {
    let changes =
        json!({"replicas": WORKERS, "engine": {"threads": 1}, "kvCache": {"device": CACHE_BYTES}});
    let stack = Up::start(&[
        router(json!({})),
        pool("w", smollm2_folder().await, changes),
    ])
    .await;
    let timing = run(baton().args(["calibrate", "--url", &stack.admin_url]))
        .await
        .unwrap();
    println!("{timing}");
    stack.clear("").await;
    let token_seconds =
        serde_json::from_str::<Value>(&timing).unwrap()["timing"]["prompt_token_seconds"].as_f64();
    let trace = scale_down(read_trace(trace), token_seconds.unwrap());

    let simulated = simulate(&trace, &timing).await;
    let live = replay(&stack, &trace).await;
    for name in ["hit_rate", "ttft_mean_ms", "itl_mean_ms"] {
        let [live, simulated] = [&live, &simulated].map(|figures| figures[name].as_f64().unwrap());
        println!(
            "{name}: live {live:.3}, simulated {simulated:.3}, {:.2}×",
            simulated / live
        );
    }
}

fn scale_down(mut trace: Vec<TracedRequest>, token_seconds: f64) -> Vec<TracedRequest> {
    // All prompts begin alike, so the second id tells the conversation.
    trace.retain(|request| {
        request
            .hash_ids
            .get(1)
            .is_some_and(|id| id.is_multiple_of(CONVERSATIONS_PER_KEPT))
    });
    trace.truncate(REQUESTS);
    for request in &mut trace {
        request.input_length = request.input_length.div_ceil(SHRINK);
        request.output_length = request.output_length.div_ceil(SHRINK) + 1;
    }
    let tokens: usize = trace.iter().map(|request| request.input_length).sum();
    let wanted_ms = 1e3 * tokens as f64 * token_seconds / WORKERS as f64 / LOAD;
    let first = trace[0].timestamp;
    let stretch = wanted_ms / (trace[trace.len() - 1].timestamp - first);
    for request in &mut trace {
        request.timestamp = (request.timestamp - first) * stretch;
    }
    trace
}

async fn simulate(trace: &[TracedRequest], timing: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let lines = Vec::from_iter(trace.iter().map(|request| json!(request).to_string()));
    std::fs::write(folder.path().join("trace"), lines.join("\n")).unwrap();
    std::fs::write(folder.path().join("timing"), timing).unwrap();
    let flags = format!(
        "simulate --json --trace trace --timing timing --workers {WORKERS} --trace-block-size {TOKENS_PER_ID}"
    );
    let printed = run(baton().args(flags.split(' ')).current_dir(&folder)).await;
    serde_json::from_str(&printed.unwrap()).unwrap()
}

/// The same figures as the simulator's, as a client sees them.
async fn replay(api: &Api, trace: &[TracedRequest]) -> Value {
    let reused = async || {
        api.metric(r#"baton_tenant_tokens_total{model="m",kind="cached""#)
            .await
    };
    let reused_before = reused().await;
    let started = tokio::time::Instant::now();
    let answers = futures::future::join_all(trace.iter().map(|traced| async move {
        let arrival = started + Duration::from_secs_f64(traced.timestamp / 1e3);
        tokio::time::sleep_until(arrival).await;
        let request = json!({"prompt": prompt_of(traced), "max_tokens": traced.output_length, "ignore_eos": true, "stream": true});
        (arrival.into_std(), api.token_times(request).await)
    }))
    .await;

    let mut waited = Duration::ZERO;
    let mut answering = Duration::ZERO;
    let mut gaps = 0;
    for (arrival, times) in &answers {
        waited += times[0] - *arrival;
        answering += times[times.len() - 1] - times[0];
        gaps += times.len() - 1;
    }
    let prompt_tokens: usize = trace.iter().map(|request| request.input_length).sum();
    json!({
        "hit_rate": (reused().await - reused_before) / prompt_tokens as f64,
        "ttft_mean_ms": waited.as_secs_f64() * 1e3 / answers.len() as f64,
        "itl_mean_ms": answering.as_secs_f64() * 1e3 / gaps as f64,
    })
}

fn prompt_of(traced: &TracedRequest) -> Vec<u32> {
    let tokens_of = |id: &u64| {
        let mut random = fastrand::Rng::with_seed(*id);
        [(); TOKENS_PER_ID].map(|()| random.u32(1000..40_000))
    };
    traced
        .hash_ids
        .iter()
        .flat_map(tokens_of)
        .take(traced.input_length)
        .collect()
}
