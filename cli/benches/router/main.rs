//! `cargo bench --bench router -- [cost] [oversize] [soak]`. The method is in docs/performance.md.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use baton_e2e::{
    Api, Signal, TinyModel, Up, Usage, baton_path, gaps_in_millis, merged, percentile, pool,
    router, signal, smollm2_folder, wanted,
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const SOAK_WORKERS: usize = 4;
const SOAK_ROUNDS: usize = 20;
const SOAK_PROMPTS_PER_ROUND: usize = 5000;
const SOAK_CLIENTS: usize = 16;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let model = smollm2_folder().await;
    if wanted("cost") {
        cost(&model);
    }
    if wanted("oversize") {
        oversize(&model).await;
    }
    if wanted("soak") {
        soak(&model).await;
    }
}

/// CPU time per request and per token, beside Dynamo's frontend.
fn cost(model: &Path) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/router/cost.sh");
    let dynamo_folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dynamo");
    let mut command = Command::new(script);
    command.arg(dynamo_folder).arg(model).arg(baton_path());
    assert!(command.status().unwrap().success());
}

/// What prompts that cannot fit cost the router, and another client.
async fn oversize(model: &Path) {
    let simulated = pool("w", model, json!({"engine": {"kind": "Simulated"}}));
    let stack = Up::start(&[router(json!({})), simulated]).await;
    let router_pid = pid(&stack.topology().await["router"]);
    for bytes in [40 * MIB, 600 * KIB, 15 * MIB] {
        let before = Usage::of(router_pid);
        let status = send_prompt(&stack, bytes).await;
        let after = Usage::of(router_pid);
        println!(
            "A prompt of {} KiB: {status} for {:.0?} of CPU; peak memory from {:.0} to {:.0} MiB",
            bytes / KIB,
            after.cpu.saturating_sub(before.cpu),
            before.peak_mib,
            after.peak_mib,
        );
    }
    for bytes in [0, 600 * KIB] {
        let flood = async {
            loop {
                send_prompt(&stack, bytes).await;
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let request = merged(TinyModel::request(1, 10, 1000), json!({"stream": true}));
        let times = tokio::select! {
            times = stack.token_times(request) => times,
            never = flood => never,
        };
        println!(
            "A stream's p99 gap beside prompts of {} KiB: {:.1} ms",
            bytes / KIB,
            percentile(gaps_in_millis(&times), 0.99)
        );
    }
}

/// Sends a chat of about this size, and gives the response's status.
async fn send_prompt(api: &Api, bytes: usize) -> u16 {
    const PHRASE: &str = "the people of water ";
    let text = PHRASE.repeat(bytes / PHRASE.len());
    let message = format!(r#"{{"role": "user", "content": "{text}"}}"#);
    let body = format!(r#"{{"model": "m", "messages": [{message}]}}"#);
    api.post("/v1/chat/completions", body).await.status
}

/// Follows memory over many prompts, while one worker is stopped in each round. The first worker is
/// never stopped, so that its memory can be followed too.
async fn soak(model: &Path) {
    let spec = json!({
        "replicas": SOAK_WORKERS,
        "engine": {"kind": "Simulated", "speedup": 1000},
        "kvCache": {"device": "8Gi"},
    });
    let stack = Up::start(&[router(json!({})), pool("w", model, spec)]).await;
    let started = Instant::now();
    for round in 1..=SOAK_ROUNDS {
        let workers = stack.all_ready(SOAK_WORKERS).await;
        let (undisturbed, others) = workers.split_first().unwrap();
        let stop_a_worker = async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            let how = if round % 2 == 0 {
                Signal::KILL
            } else {
                Signal::TERM
            };
            signal(pid(&others[round % others.len()]), how);
        };
        let prompts = stream::iter(0..SOAK_PROMPTS_PER_ROUND)
            .for_each_concurrent(SOAK_CLIENTS, |_| ask_random_chat(&stack));
        tokio::join!(prompts, stop_a_worker);
        println!(
            "{} prompts in {:.0?}: router {:.0} MiB, worker {:.0} MiB",
            round * SOAK_PROMPTS_PER_ROUND,
            started.elapsed(),
            Usage::of(pid(&stack.topology().await["router"])).resident_mib,
            Usage::of(pid(undisturbed)).resident_mib,
        );
    }
}

async fn ask_random_chat(api: &Api) {
    let words: Vec<_> = (0..150).map(|_| fastrand::u16(..).to_string()).collect();
    let chat = json!({
        "messages": [{"role": "user", "content": words.join(" ")}],
        "max_tokens": 8,
        "return_token_ids": false,
    });
    api.ask(chat).await;
}

/// The process id of a router's or a worker's entry in `/topology`.
fn pid(process: &Value) -> u64 {
    process["pid"].as_u64().unwrap()
}
