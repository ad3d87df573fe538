//! `cargo bench --bench router -- [cost] [oversize] [soak]`. The method is in docs/performance.md.

use std::path::Path;
use std::time::{Duration, Instant};

use baton_e2e::{
    Signal, TinyModel, Up, Usage, merged, pool, router, signal, smollm2_folder, wanted,
};
use futures::{StreamExt, stream};
use serde_json::json;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if wanted("cost") {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dynamo");
        let mut script = std::process::Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/benches/router/cost.sh"
        ));
        assert!(
            script
                .arg(folder)
                .arg(smollm2_folder().await)
                .arg(env!("CARGO_BIN_EXE_baton"))
                .status()
                .unwrap()
                .success()
        );
    }
    if wanted("oversize") {
        oversize().await;
    }
    if wanted("soak") {
        soak().await;
    }
}

async fn oversize() {
    let stack = Up::start(&[
        router(json!({})),
        pool(
            "w",
            smollm2_folder().await,
            json!({"engine": {"kind": "Simulated"}}),
        ),
    ])
    .await;
    let pid = stack.topology().await["router"]["pid"].as_u64().unwrap();
    let body = |bytes: usize| {
        let text = "the people of water ".repeat(bytes / 20);
        format!(r#"{{"model": "m", "messages": [{{"role": "user", "content": "{text}"}}]}}"#)
    };
    for bytes in [40 << 20, 600 << 10, 15 << 20] {
        let before = Usage::of(pid);
        let status = stack.post("/v1/chat/completions", body(bytes)).await.status;
        let after = Usage::of(pid);
        let (cpu, peak) = (after.cpu.saturating_sub(before.cpu), after.peak_mib);
        println!(
            "A prompt of {} KiB: {status} for {cpu:.0?} of CPU; peak memory from {:.0} to {peak:.0} MiB",
            bytes >> 10,
            before.peak_mib
        );
    }
    for bytes in [0, 600 << 10] {
        let flood = async {
            loop {
                stack.post("/v1/chat/completions", body(bytes)).await;
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let times = tokio::select! {
            times = stack.token_times(merged(TinyModel::request(1, 10, 1000), json!({"stream": true}))) => times,
            never = flood => never,
        };
        let gaps = times
            .windows(2)
            .map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3)
            .collect();
        println!(
            "A stream's p99 gap beside prompts of {} KiB: {:.1} ms",
            bytes >> 10,
            baton_e2e::percentile(gaps, 0.99)
        );
    }
}

/// One worker is never disturbed, so that its memory can be followed too.
async fn soak() {
    let engine = json!({"replicas": 4, "engine": {"kind": "Simulated", "speedup": 1000}, "kvCache": {"device": "8Gi"}});
    let (stack, started) = (
        Up::start(&[router(json!({})), pool("w", smollm2_folder().await, engine)]).await,
        Instant::now(),
    );
    let ask = async |_| {
        let words: Vec<_> = (0..150).map(|_| fastrand::u16(..).to_string()).collect();
        stack.ask(json!({"messages": [{"role": "user", "content": words.join(" ")}], "max_tokens": 8, "return_token_ids": false})).await;
    };
    for round in 1..=20 {
        let workers = stack.all_ready(4).await;
        let churn = async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            signal(
                workers[1 + round % 3]["pid"].as_u64().unwrap(),
                if round % 2 == 0 {
                    Signal::KILL
                } else {
                    Signal::TERM
                },
            );
        };
        tokio::join!(stream::iter(0..5000).for_each_concurrent(16, &ask), churn);
        let resident = [&stack.topology().await["router"], &workers[0]]
            .map(|process| Usage::of(process["pid"].as_u64().unwrap()).resident_mib);
        println!(
            "{} prompts in {:.0?}: router {:.0} MiB, worker {:.0} MiB",
            round * 5000,
            started.elapsed(),
            resident[0],
            resident[1]
        );
    }
}
