//! Random faults and hang-ups. `BATON_CHAOS_REQUESTS` and `BATON_CHAOS_SEED` make it a longer run, or another one.

use std::cell::Cell;
use std::time::Duration;

use baton_e2e::{Signal, eventually, signal};
use fastrand::Rng;
use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::*;

const KINDS: u64 = 16;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn request(kind: u64) -> Value {
    let mut random = Rng::with_seed(kind);
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[é🙂a]{60}$"}}});
    let options = json!({"temperature": random.u8(..2), "seed": kind, "presence_penalty": random.f32(), "stop": "a🙂a🙂"});
    let options = merged(
        options,
        json!({"response_format": kind.is_multiple_of(4).then_some(schema)}),
    );
    let request = merged(
        TinyModel::request(kind / 2, random.usize(1..500), random.usize(1..300)),
        options,
    );
    if random.bool() {
        streamed(request)
    } else {
        request
    }
}

/// One or two workers of five, of which three decode. Returns when they are back.
async fn strike(stack: &Up, random: &mut Rng) {
    let mut workers = stack.workers().await;
    random.shuffle(&mut workers);
    let fault = |worker| {
        (
            pid(worker),
            random
                .choice([Signal::KILL, Signal::KILL, Signal::TERM, Signal::STOP])
                .unwrap(),
        )
    };
    let mut faults: Vec<_> = workers.iter().take(2).map(fault).collect();
    faults.truncate(random.usize(1..=2));
    faults
        .iter()
        .for_each(|(worker, fault)| signal(*worker, *fault));
    if faults.iter().any(|(_, fault)| *fault == Signal::STOP) {
        sleep(Duration::from_millis(random.u64(..5000))).await;
    }
    let (frozen, ended): (Vec<_>, Vec<_>) = faults
        .into_iter()
        .partition(|(_, fault)| *fault == Signal::STOP);
    frozen
        .iter()
        .for_each(|(worker, _)| signal(*worker, Signal::CONT));
    eventually("all are back", async || {
        let is_back = |worker: &&Value| {
            worker["state"] == "Ready" && ended.iter().all(|(gone, _)| *gone != pid(worker))
        };
        (stack.workers().await.iter().filter(is_back).count() == 5).then_some(())
    })
    .await;
}

#[tokio::test]
async fn no_request_fails_no_token_changes_and_nothing_stays_held() {
    let (model, seed) = (TinyModel::heavy(1), setting("BATON_CHAOS_SEED", 1));
    let cache = json!({"device": 100 * TinyModel::BLOCK_BYTES, "host": "1Mi"});
    let workers = |name, role, replicas| {
        pool(
            name,
            &model,
            json!({"role": role, "replicas": replicas, "kvCache": cache, "engine": {"threads": 1}}),
        )
    };
    let always = router(json!({"placement": {"disaggregation": "Always"}}));
    let stack = Up::start(&[
        always,
        workers("d", "Decode", 3),
        workers("p", "Prefill", 2),
    ])
    .await;
    let expected = futures::future::join_all((0..KINDS).map(|kind| stack.ask(request(kind)))).await;

    let (is_over, mut strikes) = (Cell::new(false), 0);
    let client = async |index| {
        let mut random = Rng::with_seed(seed << 32 | index);
        let kind = random.u64(..KINDS);
        let patience = if random.u8(..5) == 0 {
            Duration::from_millis(random.u64(..300))
        } else {
            Duration::MAX
        };
        if let Ok(reply) = timeout(patience, stack.ask(request(kind))).await {
            let expected = &expected[kind as usize];
            assert_eq!(
                (reply.token_ids(), reply.text()),
                (expected.token_ids(), expected.text())
            );
            assert_eq!(
                reply.usage()["total_tokens"],
                expected.usage()["total_tokens"]
            );
        }
    };
    let clients = async {
        stream::iter(0..setting("BATON_CHAOS_REQUESTS", 150))
            .for_each_concurrent(8, &client)
            .await;
        is_over.set(true);
    };
    let faults = async {
        let mut random = Rng::with_seed(seed);
        while !is_over.get() {
            sleep(Duration::from_millis(random.u64(..300))).await;
            strike(&stack, &mut random).await;
            strikes += 1;
        }
    };
    tokio::join!(clients, faults);
    stack.all_ready(5).await;
    assert_eq!(stack.metric("baton_demand_requests").await, 0.0);
    println!(
        "{strikes} strikes, {} takeovers",
        stack.metric("baton_takeovers_total").await
    );
}
