//! Agents' clients finish their tool loops.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use baton_e2e::{Api, Fleet, Parrot, Signal, Up, Worker, output_proxy, pool, router, run, signal};
use baton_protocol::wire::{Finish, Output};
use serde_json::json;
use tokio::process::Command;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/tool_loops.py");
/// As many as the script runs.
const LOOPS: usize = 12;
/// The parrot has it only in the arguments of its call.
const FATAL_TOKEN: u32 = b'Q' as u32;

async fn run_loops(api: &Api) {
    let mut python = Command::new("python");
    python.arg(SCRIPT).envs([
        ("NO_PROXY", "127.0.0.1"),
        ("OPENAI_BASE_URL", &format!("{}/v1", api.url)),
        ("OPENAI_API_KEY", "key-a"),
        ("ANTHROPIC_BASE_URL", &api.url),
        ("ANTHROPIC_API_KEY", "key-a"),
        ("OPENAI_AGENTS_DISABLE_TRACING", "1"),
    ]);
    run(&mut python).await.unwrap();
}

#[tokio::test]
async fn each_finishes_a_tool_loop() {
    let parrot = Parrot::agent();
    let keys = json!({"apiKeysSecretRef": {"name": "keys"}});
    let stack = Up::start(&[router(keys), super::secret(), pool("w", &parrot, json!({}))]).await;
    run_loops(&stack).await;
}

/// Kills the worker in the middle of a call. What it has generated since never arrives.
///
/// The router may notice the death before the fatal token, which the next worker then generates
/// again. So all workers share `answer_has_killed`, and each answer kills only one.
async fn doomed(worker: &Worker, answer_has_killed: Arc<AtomicBool>) -> SocketAddr {
    let pid = worker.process.pid;
    let is_dead = AtomicBool::new(false);
    let edit = move |output: &mut Output| {
        let fatal = output.tokens.iter().position(|token| *token == FATAL_TOKEN);
        if is_dead.load(Relaxed) {
            output.tokens.clear();
        } else if let Some(position) = fatal
            && !answer_has_killed.swap(true, Relaxed)
        {
            output.tokens.truncate(position + 1);
            is_dead.store(true, Relaxed);
            signal(pid, Signal::KILL);
        } else {
            if output.finish() != Finish::None {
                answer_has_killed.store(false, Relaxed);
            }
            return;
        }
        output.set_finish(Finish::None);
    };
    output_proxy(worker, edit).await
}

#[tokio::test]
async fn each_finishes_though_a_worker_is_killed_in_every_call() {
    let parrot = Parrot::agent();
    let fleet = Fleet::default();
    let pool = pool("w", &parrot, json!({"kvCache": {"device": "32Mi"}}));
    let workers = fleet.workers(&pool, LOOPS + 1).await;
    let answer_has_killed = Arc::new(AtomicBool::new(false));
    let proxies = workers
        .iter()
        .map(|worker| doomed(worker, answer_has_killed.clone()));
    let addresses = futures::future::join_all(proxies).await;
    let (_router, api) = fleet.router(json!({}), &addresses).await;
    run_loops(&api).await;
    assert_eq!(api.metric("baton_takeovers").await, LOOPS as f64);
}
