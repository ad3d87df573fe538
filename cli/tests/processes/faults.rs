//! Real processes that die, freeze, stall or are cut off, and clients that hang up.

use std::cell::Cell;
use std::time::Duration;

use baton_e2e::{Api, Fleet, Reply, Signal, eventually, proxy, signal};
use baton_protocol::wire::state_update::Update;

use super::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Queued,
    /// Blocks are pulled as they are computed, so this is the hand-over too.
    Prefill,
    Decode,
}

/// Long enough at each stage for a fault to land in it. The salt keeps every cache out of it.
fn slow_request() -> Value {
    let salt = fastrand::u64(..).to_string();
    let options = json!({"temperature": 1, "seed": 1, "cache_salt": salt});
    streamed(merged(TinyModel::request(1, 3000, 800), options))
}

/// A worker of that role for which one of the `signs` in `/topology` is not 0.
async fn busy_worker(api: &Api, role: &str, signs: &[&str]) -> Option<u64> {
    api.workers()
        .await
        .iter()
        .find(|worker| worker["role"] == role && signs.iter().any(|sign| worker[sign] != 0))
        .map(pid)
}

/// Sends a slow request, and gives the fault to its worker of that role at that stage.
async fn ask_under_fault(stack: &Up, fault: Signal, role: &str, stage: Stage) -> Reply {
    let workers = stack.workers().await;
    let of_role: Vec<_> = workers
        .iter()
        .filter(|worker| worker["role"] == role)
        .map(pid)
        .collect();
    // A request stays queued for as long as its worker is frozen.
    let held_back = match stage {
        Stage::Queued => &of_role[..],
        Stage::Prefill | Stage::Decode => &[],
    };
    for worker in held_back {
        signal(*worker, Signal::STOP);
    }
    let has_begun = Cell::new(false);
    let client = async {
        let response = stack.begin(slow_request()).await;
        has_begun.set(true);
        Reply::read(response).await
    };
    let find_victim = async || {
        let is_at_stage = match stage {
            Stage::Queued => true,
            Stage::Prefill => busy_worker(stack, "Prefill", &["running"]).await.is_some(),
            Stage::Decode => has_begun.get(),
        };
        if !is_at_stage {
            None
        } else if role == "Prefill" && stage == Stage::Decode {
            // It has no part in the request any more.
            Some(of_role[0])
        } else {
            busy_worker(stack, role, &["booked", "running"]).await
        }
    };
    let saboteur = async {
        let victim = eventually("the request is at its stage", find_victim).await;
        signal(victim, fault);
        for worker in held_back {
            if *worker != victim || fault == Signal::TERM {
                signal(*worker, Signal::CONT);
            }
        }
        eventually("the router has lost it", async || {
            let workers = stack.workers().await;
            let is_lost = workers.iter().all(|worker| pid(worker) != victim);
            is_lost.then_some(())
        })
        .await;
        // Any later, and `baton up` might have replaced it.
        if fault == Signal::STOP {
            signal(victim, Signal::CONT);
        }
    };
    let (reply, ()) = tokio::join!(client, saboteur);
    reply
}

async fn each_role_at_each_stage(fault: Signal) {
    let model = TinyModel::heavy(1);
    let stack = split(&model, json!({"replicas": 2, "engine": {"threads": 1}})).await;
    let expected = stack.ask(slow_request()).await;
    let failovers = "baton_takeovers_total{model=\"m\",cause=\"failed\"";
    for role in ["Prefill", "Decode"] {
        for stage in [Stage::Queued, Stage::Prefill, Stage::Decode] {
            let case = format!("{role} at {stage:?}");
            stack.all_ready(4).await;
            let failovers_before = stack.metric(failovers).await;
            let computed_before = computed_by_decode_workers(&stack).await;
            let reply = ask_under_fault(&stack, fault, role, stage).await;
            assert_eq!(reply.text(), expected.text(), "{case}");
            assert_eq!(reply.usage(), expected.usage(), "{case}");

            let taken_over = stack.metric(failovers).await - failovers_before;
            if fault == Signal::TERM {
                assert_eq!(taken_over, 0.0, "{case}: a draining worker fails nothing");
            } else if role == "Decode" {
                assert_eq!(taken_over, 1.0, "{case}");
            } else {
                assert_eq!(taken_over, 0.0, "{case}");
                if stage != Stage::Decode {
                    // After a whole hand-over, the decode worker computes one token.
                    eventually(&format!("decode has taken over from {case}"), async || {
                        let computed = computed_by_decode_workers(&stack).await - computed_before;
                        (computed > 1).then_some(())
                    })
                    .await;
                }
            }
        }
    }
    stack.all_ready(4).await;
}

/// Prompt tokens.
async fn computed_by_decode_workers(api: &Api) -> u64 {
    api.workers()
        .await
        .iter()
        .filter(|worker| worker["role"] == "Decode")
        .map(|worker| worker["totals"]["prefilled_tokens"].as_u64().unwrap())
        .sum()
}

#[tokio::test]
async fn a_killed_worker_costs_no_token() {
    each_role_at_each_stage(Signal::KILL).await;
}

#[tokio::test]
async fn a_frozen_worker_costs_no_token_and_comes_back() {
    each_role_at_each_stage(Signal::STOP).await;
}

#[tokio::test]
async fn a_terminated_worker_costs_no_token() {
    each_role_at_each_stage(Signal::TERM).await;
}

#[tokio::test]
async fn a_stream_waits_for_its_only_worker_to_be_restarted() {
    let model = TinyModel::heavy(1);
    let stack = one_worker(&model, json!({})).await;
    let request = streamed(TinyModel::request(1, 10, 1000));
    let expected = stack.ask(request.clone()).await;
    let worker = pid(&stack.workers().await[0]);
    let response = stack.begin(request).await;
    signal(worker, Signal::KILL);
    assert_eq!(
        Reply::read(response).await.token_ids(),
        expected.token_ids()
    );
    assert_eq!(stack.metric("baton_takeovers_total").await, 1.0);
}

#[tokio::test]
async fn a_request_that_loses_the_only_worker_waits_as_long_as_the_router_says() {
    let model = TinyModel::new(1);
    let stack = Up::start(&[
        router(json!({"waitForWorkerSeconds": 600})),
        pool("w", &model, json!({})),
    ])
    .await;
    let request = TinyModel::request(1, 10, 20);
    let expected = stack.ask(request.clone()).await;
    let worker = pid(&stack.workers().await[0]);
    signal(worker, Signal::STOP);
    let release = async {
        eventually("the router has lost it", async || {
            stack.workers().await.is_empty().then_some(())
        })
        .await;
        // Longer than a takeover waits.
        tokio::time::sleep(Duration::from_secs(11)).await;
        signal(worker, Signal::CONT);
    };
    let (reply, ()) = tokio::join!(stack.ask(request), release);
    assert_eq!(reply.token_ids(), expected.token_ids());
}

#[tokio::test]
async fn a_router_that_was_paused_keeps_its_workers() {
    let stack = one_worker(&TinyModel::new(1), json!({"replicas": 4})).await;
    let router = pid(&stack.topology().await["router"]);
    signal(router, Signal::STOP);
    // Longer than a worker may be silent.
    tokio::time::sleep(Duration::from_secs(4)).await;
    signal(router, Signal::CONT);
    stack.all_ready(4).await;
    stack.ask(TinyModel::request(1, 10, 20)).await;
    let log = stack.process.log();
    assert!(!log.contains("it went silent"), "{log}");
}

#[tokio::test]
async fn a_router_finishes_its_streams_and_a_dead_one_leaves_nothing_held() {
    let model = TinyModel::with_context(1, 1_000_000);
    // A pod's grace period, so that the stream has time to finish on a slow machine.
    let stack = Up::start_with(&split_manifests(&model, json!({})), |command| {
        command.env("BATON_GRACE_SECONDS", "300");
    })
    .await;
    let request = streamed(TinyModel::request(1, 100, 3000));
    let expected = stack.ask(request.clone()).await.token_ids();
    // Each new router logs both workers.
    let mut joins = 2;
    for fault in [Signal::STOP, Signal::TERM, Signal::KILL] {
        let router = pid(&stack.topology().await["router"]);
        let endless = json!({"max_tokens": if fault == Signal::KILL { 900_000 } else { 3000 }});
        let response = stack.begin(merged(request.clone(), endless)).await;
        signal(router, fault);
        if fault == Signal::STOP {
            tokio::time::sleep(Duration::from_secs(1)).await;
            signal(router, Signal::CONT);
        } else {
            joins += 2;
        }
        if fault != Signal::KILL {
            assert_eq!(Reply::read(response).await.token_ids(), expected);
        }
        eventually("a router is up", async || {
            (stack.process.log().matches("worker joined").count() >= joins).then_some(())
        })
        .await;
    }
    stack.all_ready(2).await;
}

#[tokio::test]
async fn a_decode_worker_that_is_cut_off_from_prefill_computes_the_prompt() {
    let fleet = Fleet::default();
    let model = TinyModel::new(1);
    let prefill = fleet
        .worker(&pool("p", &model, json!({"role": "Prefill"})), 0)
        .await;
    let decode = fleet
        .worker(&pool("d", &model, json!({"role": "Decode"})), 0)
        .await;
    // To the decode worker, the prefill worker is a port that takes connections and says nothing.
    let void = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = void.local_addr().unwrap().port().into();
    let cut_off = proxy(&prefill, move |mut update, _| {
        if let Some(Update::Hello(hello)) = &mut update.update {
            hello.transfer_port = port;
        }
        vec![update]
    });
    let always = json!({"placement": {"disaggregation": "Always"}});
    let (_router, api) = fleet.router(always, &[decode.address, cut_off.await]).await;
    let expected = one_worker(&model, json!({}))
        .await
        .ask(TinyModel::request(1, 100, 20))
        .await
        .token_ids();
    assert_eq!(
        api.ask(TinyModel::request(1, 100, 20)).await.token_ids(),
        expected
    );
    let totals = api.at_rest(2).await[0]["totals"].take();
    assert_eq!(totals["received_blocks"], 0);
    assert_eq!(totals["prefilled_tokens"], 100);
}

#[cfg(target_os = "linux")]
fn compute_thread(worker: u64) -> nix::unistd::Pid {
    for thread in std::fs::read_dir(format!("/proc/{worker}/task")).unwrap() {
        let thread = thread.unwrap();
        let name = std::fs::read_to_string(thread.path().join("comm"));
        if name.is_ok_and(|name| name == "compute-0\n") {
            let id = thread.file_name().to_str().unwrap().parse().unwrap();
            return nix::unistd::Pid::from_raw(id);
        }
    }
    panic!("worker {worker} has no compute thread");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_engine_that_stops_stepping_is_left_until_it_recovers() {
    use nix::sys::ptrace;

    let stack = split(&TinyModel::new(1), json!({"engine": {"threads": 1}})).await;
    let request = |family| TinyModel::request(family, 100, 20);
    let expected = one_worker(&TinyModel::new(1), json!({})).await;
    for (family, id) in [(1, "prefill-0"), (2, "decode-0")] {
        let worker = pid(&stack.worker_when(id, |_| true).await);
        let thread = compute_thread(worker);
        ptrace::seize(thread, ptrace::Options::empty())
            .and_then(|()| ptrace::interrupt(thread))
            .unwrap();
        let release = async {
            eventually("the stall is noticed", async || {
                let unreachable = stack.topology().await["unreachable"][0].clone();
                (unreachable["id"] == id
                    && unreachable["problem"] == "its engine has stopped stepping")
                    .then_some(())
            })
            .await;
            if id == "prefill-0" {
                stack
                    .worker_when("decode-0", |worker| {
                        worker["totals"]["generated_tokens"] == 20
                    })
                    .await;
            }
            ptrace::detach(thread, None).unwrap();
        };
        let (reply, ()) = tokio::join!(stack.ask(request(family)), release);
        assert_eq!(
            reply.token_ids(),
            expected.ask(request(family)).await.token_ids()
        );
        stack.all_ready(2).await;
    }
    // Only the decode worker's stall moves the request.
    assert_eq!(stack.metric("baton_takeovers_total").await, 1.0);
}

#[tokio::test]
async fn a_long_step_is_no_stall() {
    let stack = one_worker(
        &TinyModel::new(1),
        json!({"engine": {"kind": "Simulated", "speedup": 0.02}}),
    )
    .await;
    stack.ask(TinyModel::request(1, 5000, 1)).await;
    assert_eq!(stack.metric("baton_takeovers_total").await, 0.0);
}

#[tokio::test]
async fn hanging_up_at_any_stage_stops_the_work_and_frees_everything() {
    let stack = split(&TinyModel::with_context(1, 1_000_000), json!({})).await;
    let decode = pid(&stack.workers().await[0]);
    for stream in [true, false] {
        let ask = |prompt_tokens| {
            let request = merged(
                TinyModel::request(fastrand::u64(..), prompt_tokens, 500_000),
                json!({"stream": stream}),
            );
            Box::pin(stack.try_ask(request))
        };
        let until = async |id, holds: fn(&Value) -> bool, asks: &mut [_]| {
            tokio::select! {
                _ = futures::future::select_all(asks) => panic!("a request has ended"),
                _ = stack.worker_when(id, holds) => {}
            }
        };
        let mut asks = [ask(200_000), ask(200_000)];
        until(
            "prefill-0",
            |worker| worker["running"] == 1 && worker["waiting"] == 1,
            &mut asks,
        )
        .await;
        drop(asks);
        stack.all_ready(2).await;

        // The lease is released though the decode worker says nothing.
        signal(decode, Signal::STOP);
        until(
            "prefill-0",
            |worker| worker["running"] == 0 && worker["held_blocks"] == 7,
            &mut [ask(100)],
        )
        .await;
        stack
            .worker_when("prefill-0", |worker| worker["held_blocks"] == 0)
            .await;
        signal(decode, Signal::CONT);
        stack.all_ready(2).await;

        until(
            "decode-0",
            |worker| worker["held_blocks"].as_u64() > Some(10),
            &mut [ask(100)],
        )
        .await;
        stack.all_ready(2).await;
    }
    assert!(stack.total_at_rest(0, "prefilled_tokens").await < 200_000);
}
