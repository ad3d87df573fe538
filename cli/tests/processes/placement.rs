//! Where requests go, how that is explained, and the index behind it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use baton_e2e::{Api, Fleet, Reply, Signal, Worker, baton, proxy, run, signal};
use baton_protocol::wire::CacheGroup;
use baton_protocol::wire::state_update::Update;
use futures::future::join_all;

use super::*;

async fn lookups(api: &Api) -> u64 {
    api.topology().await["router"]["totals"]["index_lookups"]
        .as_u64()
        .unwrap()
}

/// Sends the request through a router of its own.
async fn warm_up(fleet: &Fleet, worker: &Worker, request: Value) {
    let (_router, api) = fleet.router(json!({}), &[worker.address]).await;
    api.ask(request).await;
}

/// The outcomes that have any tokens.
async fn outcomes(api: &Api, reply: &Reply) -> Value {
    let mut tokens = api.explain(reply).await["tokens"].take();
    tokens
        .as_object_mut()
        .unwrap()
        .retain(|_, count| count != 0);
    tokens
}

#[tokio::test]
async fn with_one_possible_plan_nothing_is_looked_up() {
    let model = TinyModel::new(1);
    let request = TinyModel::request(1, 100, 1);
    for stack in [
        one_worker(&model, json!({})).await,
        split(&model, json!({})).await,
    ] {
        stack.ask(request.clone()).await;
        let reply = stack.ask(request.clone()).await;
        assert_eq!(reply.cached_tokens(), 96);
        assert_eq!(lookups(&stack).await, 0);
        assert_eq!(
            stack.explain(&reply).await["basis"],
            "the only possible plan"
        );
    }
}

#[tokio::test]
async fn when_the_chosen_of_two_workers_fails_the_other_is_taken_without_a_lookup() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let workers = fleet.workers(&pool("w", &model, json!({})), 2).await;
    let (_router, api) = fleet
        .router(json!({}), &[workers[0].address, workers[1].address])
        .await;
    let response = api.begin(streamed(TinyModel::request(1, 30, 6000))).await;
    let (chosen, other) = if response.headers()["x-baton-decode-worker"] == "w0" {
        (&workers[0], &workers[1])
    } else {
        (&workers[1], &workers[0])
    };
    signal(chosen.process.pid, Signal::KILL);
    assert_eq!(Reply::read(response).await.token_ids().len(), 6000);
    api.ask(TinyModel::request(2, 30, 1)).await;
    assert_eq!(lookups(&api).await, 1);

    signal(other.process.pid, Signal::KILL);
    let refused = api.try_ask(TinyModel::request(2, 30, 1)).await;
    assert_eq!(refused.status, 503, "{}", refused.raw);
    assert_eq!(refused.header("retry-after"), Some("1"), "{}", refused.raw);
}

#[tokio::test]
async fn pools_with_different_block_sizes_work_side_by_side() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let mut workers = Vec::new();
    for size in [16, 48] {
        let worker = fleet
            .worker(
                &pool("w", &model, json!({"kvCache": {"blockSize": size}})),
                0,
            )
            .await;
        warm_up(&fleet, &worker, TinyModel::request(1, 900, 1)).await;
        workers.push(worker);
    }
    let (_router, api) = fleet
        .router(json!({}), &[workers[0].address, workers[1].address])
        .await;
    let reply = api.ask(TinyModel::request(1, 900, 1)).await;
    let expected = json!({"w0": 896, "w1": 864});
    let mut found = json!({});
    for plan in api.explain(&reply).await["candidates"].as_array().unwrap() {
        found[plan["decode"].as_str().unwrap()] = plan["expected_reuse"].clone();
    }
    assert_eq!(found, expected);
    assert_eq!(reply.cached_tokens(), expected[reply.worker()]);
}

#[tokio::test]
async fn the_attention_group_is_indexed_and_an_unknown_size_is_never_guessed() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let workers = fleet
        .workers(&pool("w", &model, json!({"kvCache": {"blockSize": 64}})), 2)
        .await;
    for (family, attention_size, basis, expected_reuse) in
        [(1, 64, "cache and load", 448), (2, 0, "load alone", 0)]
    {
        let hybrid = join_all(workers.iter().map(|worker| {
            proxy(worker, move |mut update, _| {
                if let Some(Update::Hello(hello)) = &mut update.update {
                    let group = |kind: &str, block_size| CacheGroup {
                        kind: kind.into(),
                        block_size,
                        window: None,
                    };
                    hello.cache_groups =
                        vec![group("mamba", 16), group("mla_attention", attention_size)];
                }
                vec![update]
            })
        }));
        let (_router, api) = fleet.router(json!({}), &hybrid.await).await;
        api.ask(TinyModel::request(family, 500, 1)).await;
        let described = api.at_rest(2 * family - 1).await.remove(0);
        assert!(
            described["routed_by"].as_str().unwrap().starts_with(basis),
            "{described}"
        );
        let explanation = api
            .explain(&api.ask(TinyModel::request(family, 500, 1)).await)
            .await;
        assert!(
            explanation["basis"].as_str().unwrap().starts_with(basis),
            "{explanation}"
        );
        assert_eq!(
            explanation["candidates"][0]["expected_reuse"],
            expected_reuse
        );
    }
}

#[tokio::test]
async fn the_index_heals_after_dropped_repeated_and_reordered_changes() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let cache = json!({"kvCache": {"device": 64 * TinyModel::BLOCK_BYTES}});
    let worker = fleet.worker(&pool("w", &model, cache), 0).await;
    let faulty = Arc::new(AtomicBool::new(false));
    let random = parking_lot::Mutex::new(fastrand::Rng::with_seed(1));
    let is_faulty = faulty.clone();
    let address = proxy(&worker, move |update, held| match random.lock().u8(..10) {
        _ if !is_faulty.load(Relaxed) || matches!(update.update, Some(Update::Hello(_))) => {
            vec![update]
        }
        // Dropped, repeated, or held back until after the next.
        0 => Vec::new(),
        1 => vec![update.clone(), update],
        2 => {
            held.push(update);
            Vec::new()
        }
        _ => [update].into_iter().chain(held.drain(..)).collect(),
    });
    let (_router, api) = fleet.router(json!({}), &[address.await]).await;
    for round in 0..4 {
        faulty.store(true, Relaxed);
        for family in 0..12 {
            api.ask(TinyModel::request(round * 12 + family, 130, 2))
                .await;
        }
        faulty.store(false, Relaxed);
        let inventory = worker.inventory_digests().await;
        api.worker_when("w0", |worker| worker["index_digests"] == inventory)
            .await;
    }
}

#[tokio::test]
async fn a_lost_snapshot_is_noticed_before_a_new_router_takes_traffic() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let worker = fleet.worker(&pool("w", &model, json!({})), 0).await;
    warm_up(&fleet, &worker, TinyModel::request(1, 100, 1)).await;
    let lost_one = AtomicBool::new(false);
    let address = proxy(&worker, move |update, _| {
        let is_lost =
            matches!(update.update, Some(Update::Snapshot(_))) && !lost_one.swap(true, Relaxed);
        if is_lost { Vec::new() } else { vec![update] }
    });
    let (_router, api) = fleet.router(json!({}), &[address.await]).await;
    assert_eq!(api.workers().await[0]["cached_blocks"]["device"], 6);
}

#[tokio::test]
async fn a_restart_on_the_same_address_empties_the_workers_part_of_the_index() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let manifest = pool("w", &model, json!({}));
    let mut worker = fleet.worker(&manifest, 0).await;
    let (_router, api) = fleet.router(json!({}), &[worker.address]).await;
    api.ask(TinyModel::request(1, 100, 1)).await;
    api.worker_when("w0", |worker| worker["cached_blocks"]["device"] == 6)
        .await;
    worker.process.child.kill().await.unwrap();
    let worker = fleet.worker(&manifest, worker.address.port()).await;
    let seen = api
        .worker_when("w0", |seen| {
            seen["pid"] == worker.process.pid && seen["state"] == "Ready"
        })
        .await;
    assert_eq!(seen["cached_blocks"]["device"], 0);
}

#[tokio::test]
async fn every_prompt_token_gets_one_outcome_in_explain_and_in_the_metric() {
    let model = TinyModel::new(1);
    let stack = one_worker(
        &model,
        json!({"kvCache": {"device": 10 * TinyModel::BLOCK_BYTES}}),
    )
    .await;
    let ask = async |family, length| stack.ask(TinyModel::request(family, length, 1)).await;
    assert_eq!(
        outcomes(&stack, &ask(1, 100).await).await,
        json!({"new": 100})
    );
    ask(2, 120).await;
    let reply = ask(1, 110).await;
    assert_eq!(
        outcomes(&stack, &reply).await,
        json!({"reused_device": 32, "evicted": 64, "new": 14})
    );
    let metrics = stack.admin("/metrics").await.raw;
    for (outcome, tokens) in [("reused_device", 32), ("evicted", 64), ("new", 234)] {
        let line = format!(
            "baton_prompt_tokens_total{{model=\"m\",outcome=\"{outcome}\",pool=\"w\"}} {tokens}\n"
        );
        assert!(metrics.contains(&line), "{metrics} lacks {line}");
    }

    let explain =
        async |id: &str, url: &str| run(baton().args(["explain", id, "--url", url])).await;
    let id = reply.parts[0]["id"].as_str().unwrap();
    let printed = explain(id, &stack.admin_url)
        .await
        .unwrap()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert!(
        printed.contains("* w-0 - -") && printed.contains("reused from device 32 29.1% evicted 64"),
        "{printed}"
    );
    for (id, url, cause) in [
        (
            "chat-0123456789abcdef",
            &stack.admin_url,
            "knows no request",
        ),
        ("../topology", &stack.admin_url, "is not a request id"),
        (id, &stack.url, "is not a router's admin port"),
    ] {
        assert!(
            explain(id, url).await.unwrap_err().contains(cause),
            "{cause}"
        );
    }
}

#[tokio::test]
async fn a_prefix_on_a_busy_worker_is_pulled_or_else_passed_over() {
    let model = TinyModel::with_context(1, 1_000_000);
    // A worker with another block size cannot pull.
    for (block_size, outcome) in [(16, "reused_peer"), (32, "passed_over")] {
        let slow = |name, cache| {
            let engine = json!({"kind": "Simulated", "speedup": 0.1});
            pool(name, &model, json!({"engine": engine, "kvCache": cache}))
        };
        // Only the holder has room for the prompts that warm it and keep it busy.
        let small_cache = json!({"blockSize": block_size, "device": 300 * TinyModel::BLOCK_BYTES});
        let stack = Up::start(&[
            router(json!({})),
            slow("holder", json!({"blockSize": 16})),
            slow("other", small_cache),
        ])
        .await;
        stack.ask(TinyModel::request(1, 5000, 1)).await;
        stack.at_rest(1).await;
        let long = TinyModel::request(1, 900_000, 1);
        let short = TinyModel::request(1, 4001, 1);
        let while_busy = async {
            stack
                .worker_when("holder-0", |worker| worker["running"] == 1)
                .await;
            stack.ask(short).await
        };
        let reply = tokio::select! {
            reply = while_busy => reply,
            _ = stack.ask(long) => panic!("the long prompt ended first"),
        };
        assert_eq!(reply.worker(), "other-0");
        assert_eq!(
            outcomes(&stack, &reply).await,
            json!({outcome: 4000, "new": 1})
        );
    }
}
