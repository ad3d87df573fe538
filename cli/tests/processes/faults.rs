//! Real processes that die, freeze, stall or are cut off, and clients that hang up.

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
    let options = json!({"temperature": 1, "seed": 1, "cache_salt": fastrand::u64(..).to_string()});
    streamed(merged(TinyModel::request(1, 3000, 800), options))
}

async fn busy_worker(api: &Api, role: &str, signs: &[&str]) -> Option<u64> {
    api.workers()
        .await
        .iter()
        .find(|worker| worker["role"] == role && signs.iter().any(|sign| worker[sign] != 0))
        .map(pid)
}

async fn each_role_at_each_stage(fault: Signal) {
    let model = TinyModel::heavy(1);
    let stack = split(&model, json!({"replicas": 2, "engine": {"threads": 1}})).await;
    let expected = stack.ask(slow_request()).await;
    for (role, stage) in ["Prefill", "Decode"]
        .into_iter()
        .flat_map(|role| [Stage::Queued, Stage::Prefill, Stage::Decode].map(|stage| (role, stage)))
    {
        let workers = stack.all_ready(4).await;
        let of_role: Vec<_> = workers
            .iter()
            .filter(|worker| worker["role"] == role)
            .map(pid)
            .collect();
        let held_back = if stage == Stage::Queued {
            &of_role[..]
        } else {
            &[]
        };
        held_back
            .iter()
            .for_each(|worker| signal(*worker, Signal::STOP));
        let (began, mut has_begun) = tokio::sync::watch::channel(false);
        let client = async {
            let response = stack.begin(slow_request()).await;
            began.send_replace(true);
            Reply::read(response).await
        };
        let saboteur = async {
            let victim = eventually("the request is at its stage", async || {
                let is_there = match stage {
                    Stage::Queued => true,
                    Stage::Prefill => busy_worker(&stack, "Prefill", &["running"]).await.is_some(),
                    Stage::Decode => false,
                };
                let has_begun = *has_begun.borrow_and_update();
                busy_worker(&stack, role, &["booked", "running"])
                    .await
                    .filter(|_| is_there || has_begun)
                    .or(has_begun.then_some(of_role[0]))
            });
            let victim = victim.await;
            signal(victim, fault);
            held_back
                .iter()
                .filter(|worker| **worker != victim || fault == Signal::TERM)
                .for_each(|worker| signal(*worker, Signal::CONT));
            victim
        };
        let (reply, victim) = tokio::join!(client, saboteur);
        assert_eq!(
            (reply.text(), reply.usage()),
            (expected.text(), expected.usage()),
            "{role} at {stage:?}"
        );
        if fault == Signal::STOP {
            signal(victim, Signal::CONT);
        } else {
            eventually("it has gone", async || {
                stack
                    .workers()
                    .await
                    .iter()
                    .all(|worker| pid(worker) != victim)
                    .then_some(())
            })
            .await;
        }
    }
    stack.all_ready(4).await;
    assert!(fault == Signal::TERM || stack.metric("baton_takeovers_total").await >= 2.0);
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
    let (expected, worker) = (
        stack.ask(request.clone()).await,
        pid(&stack.workers().await[0]),
    );
    let response = stack.begin(request).await;
    signal(worker, Signal::KILL);
    assert_eq!(
        Reply::read(response).await.token_ids(),
        expected.token_ids()
    );
}

#[tokio::test]
async fn a_router_finishes_its_streams_and_a_dead_one_leaves_nothing_held() {
    let stack = split(&TinyModel::with_context(1, 1_000_000), json!({})).await;
    let request = streamed(TinyModel::request(1, 100, 3000));
    let expected = stack.ask(request.clone()).await.token_ids();
    for (fault, joins) in [(Signal::STOP, 2), (Signal::TERM, 4), (Signal::KILL, 6)] {
        let router = pid(&stack.topology().await["router"]);
        let endless = json!({"max_tokens": if fault == Signal::KILL { 900_000 } else { 3000 }});
        let response = stack.begin(merged(request.clone(), endless)).await;
        signal(router, fault);
        if fault == Signal::STOP {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            signal(router, Signal::CONT);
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
    let (fleet, model) = (Fleet::default(), TinyModel::new(1));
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
    assert_eq!(
        [&totals["received_blocks"], &totals["prefilled_tokens"]],
        [0, 100]
    );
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
        let mut threads = std::fs::read_dir(format!("/proc/{worker}/task"))
            .unwrap()
            .map(Result::unwrap);
        let computing = threads.find(|thread| {
            std::fs::read_to_string(thread.path().join("comm"))
                .is_ok_and(|name| name == "compute-0\n")
        });
        let thread = nix::unistd::Pid::from_raw(
            computing
                .unwrap()
                .file_name()
                .to_str()
                .unwrap()
                .parse()
                .unwrap(),
        );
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
