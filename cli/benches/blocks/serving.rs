//! SmolLM2 through HTTP.

use std::time::{Duration, Instant};

use baton_e2e::{Api, Process, TinyModel, Up, Usage, median, merged, pool, router, smollm2_folder};
use serde_json::{Value, json};

const PROMPT_TOKENS: usize = 2000;
const MIB: f64 = (1 << 20) as f64;

/// In milliseconds, with the tokens that were reused.
async fn ttft(api: &Api, family: u64) -> (f64, u64) {
    let started = Instant::now();
    let cached = api
        .ask(TinyModel::request(family, PROMPT_TOKENS, 1))
        .await
        .cached_tokens();
    (started.elapsed().as_secs_f64() * 1e3, cached)
}

pub async fn tiers() {
    let model = smollm2_folder().await;
    let cache = json!({"kvCache": {"device": "128Mi", "host": "128Mi", "disk": {"size": "1Gi"}}});
    let stack = Up::start(&[router(json!({})), pool("w", &model, cache)]).await;
    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for family in 0..5 {
        for (round, (times, cleared)) in times
            .iter_mut()
            .zip(["device", "device", "device,host"])
            .enumerate()
        {
            stack.clear(&format!("?tier={cleared}")).await;
            let (time, cached) = ttft(&stack, family).await;
            assert_eq!(cached, if round == 0 { 0 } else { 1984 });
            times.push(time);
            stack.at_rest(family * 3 + round as u64 + 1).await;
        }
    }
    let [computed, host, disk] = times.map(median);
    println!("TTFT for 2,000 tokens: {computed:.0} ms computed");
    for (tier, time) in [("host", host), ("disk", disk)] {
        println!(
            "  from {tier}: {time:.0} ms, {:.0}× better",
            computed / time
        );
    }

    for family in 10..14 {
        ttft(&stack, family).await;
    }
    let peak = Usage::of(stack.workers().await[0]["pid"].as_u64().unwrap()).peak_mib;
    let allowed = (std::fs::metadata(model.join("model.safetensors"))
        .unwrap()
        .len() as f64
        / MIB
        + 256.0)
        * 1.15
        + 200.0;
    println!("A worker's peak memory with full tiers: {peak:.0} MiB of {allowed:.0} allowed");
}

pub async fn hand_over() {
    let model = smollm2_folder().await;
    let worker = |name, changes: Value| {
        pool(
            name,
            &model,
            merged(json!({"engine": {"threads": 1}}), changes),
        )
    };
    let together = Up::start(&[router(json!({})), worker("w", json!({}))]).await;
    let always = router(json!({"placement": {"disaggregation": "Always"}}));
    let split = Up::start(&[
        always,
        worker("p", json!({"role": "Prefill"})),
        worker("d", json!({"role": "Decode"})),
    ])
    .await;
    let (mut alone, mut added) = (Vec::new(), Vec::new());
    for family in 0..9 {
        let (one, two) = (
            ttft(&together, family).await.0,
            ttft(&split, family).await.0,
        );
        alone.push(one);
        added.push(100.0 * (two / one - 1.0));
    }
    println!(
        "The hand-over adds {:.1}% to a TTFT of {:.0} ms",
        median(added),
        median(alone)
    );
}

/// It needs `redis-server`.
pub async fn reconnection() {
    let (model, port) = (TinyModel::new(1), baton_e2e::free_port());
    let cache = json!({"kvCache": {"pool": {"url": format!("redis://127.0.0.1:{port}")}}});
    let stack = Up::start(&[router(json!({})), pool("w", &model, cache)]).await;
    let mut longest = Duration::ZERO;
    for _ in 0..5 {
        stack
            .worker_when("w-0", |worker| {
                worker["tiers"]["pool"]["state"] == "Degraded"
            })
            .await;
        let (started, mut command) = (Instant::now(), tokio::process::Command::new("redis-server"));
        let _server = Process::spawn(command.args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &port.to_string(),
        ]));
        stack
            .worker_when("w-0", |worker| worker["tiers"]["pool"]["state"] == "Ready")
            .await;
        longest = longest.max(started.elapsed());
    }
    println!("A returning pool shows as ready in at most {longest:.1?}");
}
