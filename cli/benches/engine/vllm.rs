//! What Baton adds to vLLM's own latency. It needs `vllm` on PATH.

use std::path::Path;
use std::time::Instant;

use baton_e2e::{
    Api, Process, Signal, Up, eventually, free_port, median, merged, pool, router, signal,
};
use serde_json::json;

use crate::request;

const ROUNDS: usize = 25;
const OUTPUT_TOKENS: usize = 16;

pub async fn compare(model: &Path) {
    let (port, mut command) = (free_port(), tokio::process::Command::new("vllm"));
    command.arg("serve").arg(model).args([
        "--host",
        "127.0.0.1",
        "--served-model-name",
        "m",
        "--block-size",
        "16",
    ]);
    let mut server =
        Process::spawn(command.args(["--disable-uvicorn-access-log", "--port", &port.to_string()]));
    let behind_baton = json!({"engine": {"kind": "VLLM"}, "kvCache": {"host": "256Mi"}});
    let stack = Up::start(&[router(json!({})), pool("w", model, behind_baton)]).await;
    eventually("vLLM is up", async || {
        server
            .log()
            .contains("Application startup complete")
            .then_some(())
    })
    .await;
    let alone = Api::new(&format!("http://127.0.0.1:{port}"), "");

    let time = async |api: &Api| {
        let started = Instant::now();
        let times = api
            .token_times(merged(
                request(128, OUTPUT_TOKENS + 1),
                json!({"stream": true}),
            ))
            .await;
        [
            times[0] - started,
            (times[OUTPUT_TOKENS] - times[0]) / OUTPUT_TOKENS as u32,
        ]
        .map(|time| time.as_secs_f64() * 1e3)
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push((time(&alone).await, time(&stack).await));
    }
    for (index, what) in ["TTFT", "Inter-token latency"].into_iter().enumerate() {
        let own = median(rounds.iter().map(|(own, _)| own[index]).collect());
        let ratio = median(
            rounds
                .iter()
                .map(|(own, ours)| ours[index] / own[index])
                .collect(),
        );
        println!("{what}: vLLM alone {own:.0} ms, behind Baton {ratio:.3}×");
    }
    signal(server.pid, Signal::TERM);
    server.exit().await;
}
