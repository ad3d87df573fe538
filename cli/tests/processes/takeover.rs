//! An answer goes on from exactly where its worker left it, unless it seems to crash workers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use baton_e2e::{Api, Fleet, Process, Reply, Signal, Worker, eventually, output_proxy, signal};
use baton_protocol::wire::{Finish, Output};
use parking_lot::Mutex;

use super::*;

/// A router whose workers are behind proxies. The processes end with it.
struct Proxied {
    api: Api,
    workers: Vec<Worker>,
    _router: Process,
    _fleet: Fleet,
    _model: TinyModel,
}

impl Proxied {
    /// One worker, which the router sees as `endpoints` workers. Each edits its outputs.
    async fn one_worker<Edit>(endpoints: usize, new_editor: impl Fn() -> Edit) -> Self
    where
        Edit: Fn(&mut Output) + Send + Sync + 'static,
    {
        let fleet = Fleet::default();
        let model = TinyModel::new(1);
        let worker = fleet.worker(&pool("w", &model, json!({})), 0).await;
        let mut addresses = Vec::new();
        for _ in 0..endpoints {
            addresses.push(output_proxy(&worker, new_editor()).await);
        }
        let (router, api) = fleet.router(json!({}), &addresses).await;
        Self {
            api,
            workers: vec![worker],
            _router: router,
            _fleet: fleet,
            _model: model,
        }
    }

    /// Eight endpoints, which fail a request when `tokens_left` runs out, and then set that to
    /// `refill`.
    async fn failing(tokens_left: &Arc<AtomicUsize>, refill: usize) -> Self {
        Self::one_worker(8, || {
            let tokens_left = tokens_left.clone();
            let failed_tickets = Mutex::new(Vec::new());
            move |output: &mut Output| {
                let left = tokens_left.load(SeqCst);
                if failed_tickets.lock().contains(&output.ticket) {
                    output.tokens.clear();
                } else if output.tokens.len() > left {
                    output.tokens.truncate(left);
                    output.logprobs.truncate(left);
                    output.set_finish(Finish::Refused);
                    tokens_left.store(refill, SeqCst);
                    failed_tickets.lock().push(output.ticket);
                } else {
                    tokens_left.fetch_sub(output.tokens.len(), SeqCst);
                }
            }
        })
        .await
    }

    /// Workers with these roles, which crash on a request for one token.
    async fn crashing(roles: &[&str], crashes: &Arc<AtomicUsize>) -> Self {
        let fleet = Fleet::default();
        let model = TinyModel::with_context(1, 1_000_000);
        let mut workers = Vec::new();
        let mut addresses = Vec::new();
        for role in roles {
            let changes = json!({"role": role, "engine": {"kind": "Simulated"}});
            let worker = fleet.worker(&pool("w", &model, changes), 0).await;
            addresses.push(crashing_proxy(&worker, crashes).await);
            workers.push(worker);
        }
        let always = json!({"placement": {"disaggregation": "Always"}});
        let (router, api) = fleet.router(always, &addresses).await;
        Self {
            api,
            workers,
            _router: router,
            _fleet: fleet,
            _model: model,
        }
    }
}

/// Kills the worker when it has computed an answer of one token, which the router never sees.
async fn crashing_proxy(worker: &Worker, crashes: &Arc<AtomicUsize>) -> SocketAddr {
    let pid = worker.process.pid;
    let crashes = crashes.clone();
    let is_dead = AtomicBool::new(false);
    let edit = move |output: &mut Output| {
        if is_one_token_answer(output) {
            *output = Output::default();
            if !is_dead.swap(true, SeqCst) {
                crashes.fetch_add(1, SeqCst);
                signal(pid, Signal::KILL);
            }
        }
    };
    output_proxy(worker, edit).await
}

fn is_one_token_answer(output: &Output) -> bool {
    let is_first = output.reuse.is_some();
    is_first && output.tokens.len() == 1 && output.finish() == Finish::Length
}

fn assert_blamed_for_crashes(reply: &Reply) {
    assert_eq!(reply.status, 503, "{}", reply.raw);
    assert!(
        reply.error().contains("two workers crashed under it"),
        "{}",
        reply.raw
    );
    assert_eq!(reply.header("x-should-retry"), Some("false"));
}

#[tokio::test]
async fn a_takeover_after_any_token_changes_nothing() {
    let tokens_left = Arc::new(AtomicUsize::new(usize::MAX));
    let stack = Proxied::failing(&tokens_left, usize::MAX).await;
    let api = &stack.api;
    let sampled = json!({
        "temperature": 1.2,
        "seed": 3,
        "max_tokens": 40,
        "frequency_penalty": 1,
        "repetition_penalty": 1.5,
    });
    // Every character of it takes several tokens, and so does the stop string.
    let schema = json!({"type": "string", "pattern": "^[é🙂]{5}日本語$"});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let mut takeovers = 0.0;
    let mut used_tokens = 0.0;
    for changes in [
        json!({"logprobs": true}),
        json!({"response_format": format, "stop": "日本"}),
    ] {
        let request = streamed(chat(merged(sampled.clone(), changes)));
        let expected = api.ask(request.clone()).await;
        let times = 1 + expected.token_ids().len();
        used_tokens += times as f64 * expected.usage()["total_tokens"].as_f64().unwrap();
        for sent in 0..expected.token_ids().len() {
            api.at_rest(0).await;
            tokens_left.store(sent, SeqCst);
            let found = api.ask(request.clone()).await;
            assert_eq!(found.text(), expected.text(), "after {sent}");
            assert_eq!(found.token_ids(), expected.token_ids(), "after {sent}");
            assert_eq!(found.finish_reason(), expected.finish_reason());
            assert_eq!(
                found.usage()["total_tokens"],
                expected.usage()["total_tokens"]
            );
            takeovers += 1.0;
        }
    }
    assert!(takeovers >= 55.0);
    assert_eq!(api.metric("baton_tenant_tokens_total").await, used_tokens);
    assert_eq!(api.metric("baton_takeovers_total").await, takeovers);
}

#[tokio::test]
async fn a_request_that_fails_every_worker_is_given_up_on_and_counted_as_an_error() {
    let stack = Proxied::failing(&Arc::new(AtomicUsize::new(0)), 0).await;
    let refused = stack.api.try_ask(streamed(chat(json!({})))).await;
    assert!(
        refused.status == 503 && refused.error().contains("tried on 3 workers"),
        "{}",
        refused.raw
    );

    let stack = Proxied::failing(&Arc::new(AtomicUsize::new(2)), 2).await;
    let broken_off = stack.api.try_ask(streamed(chat(json!({})))).await;
    assert_eq!(broken_off.status, 200);
    assert_eq!(broken_off.token_ids().len(), 12);
    assert!(
        broken_off.error().contains("tried on 6 workers"),
        "{}",
        broken_off.raw
    );
    let errors = "baton_responses_total{code=\"503\"";
    assert_eq!(stack.api.metric(errors).await, 1.0);
    assert_eq!(stack.api.metric("baton_responses_total").await, 1.0);
}

#[tokio::test]
async fn a_worker_that_refused_a_request_once_is_asked_again() {
    let stack = Proxied::one_worker(1, || {
        let first_ticket = Mutex::new(None);
        move |output: &mut Output| {
            if *first_ticket.lock().get_or_insert(output.ticket) == output.ticket {
                *output = Output::refusal(output.ticket, "not now");
            }
        }
    })
    .await;
    let reply = stack.api.ask(TinyModel::request(1, 20, 5)).await;
    assert_eq!(reply.token_ids().len(), 5);
    assert_eq!(stack.api.metric("baton_takeovers_total").await, 1.0);
}

#[tokio::test]
async fn a_finish_that_comes_with_no_token_ends_its_request() {
    for (finish, reason) in [(Finish::EndToken, "stop"), (Finish::Length, "length")] {
        // The finish takes the place of the answer's last token.
        let stack = Proxied::one_worker(1, || {
            move |output: &mut Output| {
                if output.finish() == Finish::Length {
                    output.tokens.pop();
                    output.set_finish(finish);
                }
            }
        })
        .await;
        for tokens in [0, 3] {
            let only_x = json!({"logit_bias": {"120": 100}});
            let request = merged(TinyModel::request(1, 20, tokens + 1), only_x);
            for request in [request.clone(), streamed(request)] {
                let reply = stack.api.ask(request).await;
                assert_eq!(reply.finish_reason(), Some(reason));
                assert_eq!(reply.text(), "x".repeat(tokens));
                assert_eq!(reply.usage()["completion_tokens"], tokens);
            }
        }
    }
}

#[tokio::test]
async fn a_request_crashes_only_two_workers_and_their_streams_go_on() {
    let crashes = Arc::default();
    let stack = Proxied::crashing(&["Both"; 4], &crashes).await;
    let api = &stack.api;
    // One stream on each worker, unless they are placed unevenly.
    let mut streams = Vec::new();
    for family in 0..4 {
        let request = streamed(TinyModel::request(family, 20, 400));
        streams.push(api.begin(request).await);
    }
    let fatal = json!({"prompt": vec![[1, 2, 3]; 16], "n": 2, "max_tokens": 1});
    assert_blamed_for_crashes(&api.try_ask(fatal).await);
    for stream in streams {
        assert_eq!(Reply::read(stream).await.token_ids().len(), 400);
    }
    assert_eq!(crashes.load(SeqCst), 2);
}

#[tokio::test]
async fn a_prefill_workers_crash_counts_too() {
    let roles = ["Prefill", "Prefill", "Decode", "Decode"];
    let decode_crashes = Arc::default();
    let stack = Proxied::crashing(&roles, &decode_crashes).await;
    let api = &stack.api;
    // The decode worker then computes the rest of the prompt, and crashes in turn.
    let crash_prefill = async {
        let is_prefilling = |worker: &Value| worker["role"] == "Prefill" && worker["running"] == 1;
        let prefill = eventually("the prefill has begun", async || {
            api.workers().await.into_iter().find(is_prefilling)
        });
        signal(pid(&prefill.await), Signal::KILL);
    };
    let fatal = TinyModel::request(1, 200_000, 1);
    let (reply, ()) = tokio::join!(api.try_ask(fatal), crash_prefill);
    assert_blamed_for_crashes(&reply);
    assert_eq!(decode_crashes.load(SeqCst), 1);
}

#[tokio::test]
async fn a_crash_on_one_revision_still_counts_on_the_next() {
    let fleet = Fleet::default();
    let crashes = Arc::default();
    let old_model = TinyModel::new(1);
    let new_model = TinyModel::new(2);
    let old = fleet.worker(&pool("w", &old_model, json!({})), 0).await;
    let new = fleet.workers(&pool("w", &new_model, json!({})), 3).await;
    let mut addresses = vec![crashing_proxy(&old, &crashes).await];
    let (mut router, api) = fleet.router(json!({}), &addresses).await;
    for worker in &new {
        addresses.push(crashing_proxy(worker, &crashes).await);
    }
    let roll_out = async {
        eventually("the old worker has crashed", async || {
            (crashes.load(SeqCst) == 1).then_some(())
        })
        .await;
        Fleet::set_workers(&mut router, &addresses).await;
    };
    let (reply, ()) = tokio::join!(api.try_ask(TinyModel::request(1, 20, 1)), roll_out);
    assert_blamed_for_crashes(&reply);
    assert_eq!(crashes.load(SeqCst), 2);
}

#[tokio::test]
async fn losing_a_draining_worker_is_no_crash() {
    let stack = Proxied::crashing(&["Both"; 3], &Arc::default()).await;
    let api = &stack.api;
    let lose_two = async {
        for _ in 0..2 {
            let is_serving = |worker: &Value| worker["state"] == "Ready" && worker["running"] == 1;
            let serving = eventually("the prefill has begun", async || {
                api.workers().await.into_iter().find(is_serving)
            });
            let serving = serving.await;
            signal(pid(&serving), Signal::TERM);
            let id = serving["id"].as_str().unwrap();
            api.worker_when(id, |worker| worker["state"] == "Draining")
                .await;
            signal(pid(&serving), Signal::KILL);
        }
    };
    tokio::join!(api.ask(TinyModel::request(1, 200_000, 2)), lose_two);
    assert_eq!(api.metric("baton_takeovers_total").await, 2.0);
}

#[tokio::test]
async fn workers_that_die_together_count_as_one_crash() {
    let roles = ["Prefill", "Decode", "Decode", "Decode"];
    let stack = Proxied::crashing(&roles, &Arc::default()).await;
    let api = &stack.api;
    let lose_three = async {
        api.worker_when("w0", |worker| worker["running"] == 1).await;
        let workers = api.workers().await;
        let is_idle = |worker: &Value| worker["totals"]["requests"] == 0 && worker["booked"] == 0;
        let survivor = workers.iter().find(|worker| is_idle(worker)).map(pid);
        let pids = stack.workers.iter().map(|worker| worker.process.pid);
        let victims: Vec<_> = pids.filter(|pid| Some(*pid) != survivor).collect();
        assert_eq!(victims.len(), 3);
        // Frozen first, so that none can outlive another.
        for fault in [Signal::STOP, Signal::KILL] {
            for victim in &victims {
                signal(*victim, fault);
            }
        }
    };
    tokio::join!(api.ask(TinyModel::request(1, 150_000, 2)), lose_three);
    assert_eq!(api.metric("baton_takeovers_total").await, 1.0);
}

#[tokio::test]
async fn a_chat_without_max_tokens_goes_to_any_pool_and_is_never_cut_short() {
    let fleet = Fleet::default();
    let model = TinyModel::with_context(1, 160);
    let small_cache = json!({"kvCache": {"device": 4 * TinyModel::BLOCK_BYTES}});
    let short = fleet.worker(&pool("short", &model, small_cache), 0).await;
    let long = fleet.worker(&pool("long", &model, json!({})), 0).await;
    let (_router, api) = fleet
        .router(json!({}), &[short.address, long.address])
        .await;
    let request = |salt: u32| {
        let options = json!({"max_tokens": null, "temperature": 1, "seed": 1});
        merged(chat(options), json!({"cache_salt": salt.to_string()}))
    };
    let (_other_router, long_alone) = fleet.router(json!({}), &[long.address]).await;
    let expected = long_alone.ask(request(0)).await;
    assert_eq!(expected.usage()["total_tokens"], 160);
    // Its first rates may have been measured in a pause of the machine, and would keep it idle.
    let (_third_router, short_alone) = fleet.router(json!({}), &[short.address]).await;
    for salt in 41..45 {
        short_alone.ask(request(salt)).await;
    }

    let replies = futures::future::join_all((1..=40).map(|salt| api.ask(request(salt)))).await;
    for reply in &replies {
        assert_eq!(reply.token_ids(), expected.token_ids());
        assert_eq!(reply.finish_reason(), Some("length"));
    }
    assert!(replies.iter().any(|reply| reply.worker() == "w0"));
    assert_eq!(api.metric("baton_takeovers_total").await, 0.0);
}

#[tokio::test]
async fn a_shorter_pool_takes_over_a_chat_without_max_tokens_for_as_long_as_it_can() {
    let fleet = Fleet::default();
    let model = TinyModel::new(1);
    let small_cache = json!({"kvCache": {"device": 4 * TinyModel::BLOCK_BYTES}});
    let short = fleet.worker(&pool("short", &model, small_cache), 0).await;
    let long = fleet.worker(&pool("long", &model, json!({})), 0).await;
    let leaving = output_proxy(&long, |output| *output = Output::leaving(output.ticket));
    let (_router, api) = fleet
        .router(json!({}), &[short.address, leaving.await])
        .await;
    // With a schema, it starts on a worker that has room for the whole allowance.
    let schema = json!({"type": "string", "pattern": "^a{200}$"});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let request = chat(json!({"max_tokens": null, "response_format": format}));
    let reply = api.ask(request).await;
    assert_eq!(reply.finish_reason(), Some("length"));
    let context = api.workers().await[0]["max_tokens"].take();
    assert_eq!(reply.usage()["total_tokens"], context);
    assert_eq!(api.metric("baton_takeovers_total").await, 1.0);
}
