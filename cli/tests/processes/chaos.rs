//! Random faults and hang-ups, under steady load and bursts. `BATON_CHAOS_REQUESTS` and
//! `BATON_CHAOS_SEED` make it a longer run, or another one.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use baton_e2e::{Reply, Signal, eventually, signal};
use fastrand::Rng;
use futures::future::join_all;
use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::*;

const WORKERS: usize = 5;
const STEADY_KINDS: u64 = 16;
const STEADY_CLIENTS: usize = 8;
/// A burst's prompts need about five times the blocks that the prefill workers have.
const BURST_REQUESTS: u64 = 24;
const BURST_PREFIXES: u64 = 3;
const STEADY_REQUESTS_PER_BURST: u64 = 50;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn steady_request(kind: u64) -> Value {
    let mut random = Rng::with_seed(kind);
    let mut options = json!({
        "temperature": random.u8(..2),
        "seed": kind,
        "presence_penalty": random.f32(),
        "stop": "a🙂a🙂",
    });
    if kind.is_multiple_of(4) {
        let schema = json!({"type": "string", "pattern": "^[é🙂a]{60}$"});
        options["response_format"] =
            json!({"type": "json_schema", "json_schema": {"schema": schema}});
    }
    let prompt_tokens = random.usize(1..500);
    let output_tokens = random.usize(1..300);
    let request = merged(
        TinyModel::request(kind / 2, prompt_tokens, output_tokens),
        options,
    );
    if random.bool() {
        streamed(request)
    } else {
        request
    }
}

/// One of a few shared prefixes, and then tokens of its own.
fn burst_request(kind: u64) -> Value {
    let mut request = TinyModel::request(100 + kind % BURST_PREFIXES, 480, 8);
    let own = TinyModel::request(200 + kind, 160, 8);
    let prompt = request["prompt"].as_array_mut().unwrap();
    prompt.extend_from_slice(own["prompt"].as_array().unwrap());
    streamed(request)
}

/// A request, and its answer from before the faults.
struct Case {
    request: Value,
    expected: Reply,
}

async fn cases(stack: &Up, requests: impl Iterator<Item = Value>) -> Vec<Case> {
    let case = async |request: Value| Case {
        expected: stack.ask(request.clone()).await,
        request,
    };
    join_all(requests.map(case)).await
}

struct Clients<'a> {
    stack: &'a Up,
    /// Each is alive until its request's headers have come.
    starting: RefCell<Vec<Weak<()>>>,
}

impl Clients<'_> {
    /// One client in five hangs up early.
    async fn ask(&self, case: &Case, mut random: Rng) {
        let patience = if random.u8(..5) == 0 {
            Duration::from_millis(random.u64(..300))
        } else {
            Duration::MAX
        };
        let asking = async {
            let is_starting = Rc::new(());
            self.starting.borrow_mut().push(Rc::downgrade(&is_starting));
            let response = self.stack.begin(case.request.clone()).await;
            drop(is_starting);
            Reply::read(response).await
        };
        if let Ok(reply) = timeout(patience, asking).await {
            let expected = &case.expected;
            assert_eq!(reply.status, 200, "{}", reply.raw);
            assert_eq!(reply.token_ids(), expected.token_ids(), "{}", reply.raw);
            assert_eq!(reply.text(), expected.text());
            assert_eq!(reply.finish_reason(), expected.finish_reason());
            assert_eq!(
                reply.usage()["total_tokens"],
                expected.usage()["total_tokens"]
            );
        }
    }

    /// Waits until the requests that have been sent so far have their first token. A request that
    /// lacked one through two strikes would rightly be taken for their cause.
    async fn until_started(&self) {
        let starting = self.starting.take();
        eventually("the struck requests have started", async || {
            let have_started = starting.iter().all(|request| request.strong_count() == 0);
            have_started.then_some(())
        })
        .await;
    }
}

struct Fault {
    pid: u64,
    signal: Signal,
}

/// Strikes one or two workers at the same instant. Returns when they are back.
async fn strike(stack: &Up, random: &mut Rng) {
    let mut workers = stack.workers().await;
    random.shuffle(&mut workers);
    let signals = [Signal::KILL, Signal::KILL, Signal::TERM, Signal::STOP];
    let faults: Vec<_> = workers
        .iter()
        .take(random.usize(1..=2))
        .map(|worker| Fault {
            pid: pid(worker),
            signal: random.choice(signals).unwrap(),
        })
        .collect();
    // Frozen first, so that it is one instant even if this thread loses its core in between.
    for fault in faults.iter().filter(|fault| fault.signal == Signal::KILL) {
        signal(fault.pid, Signal::STOP);
    }
    let (frozen, ended): (Vec<_>, Vec<_>) = faults
        .into_iter()
        .partition(|fault| fault.signal == Signal::STOP);
    for fault in frozen.iter().chain(&ended) {
        signal(fault.pid, fault.signal);
    }
    if !frozen.is_empty() {
        sleep(Duration::from_millis(random.u64(..5000))).await;
    }
    for fault in &frozen {
        signal(fault.pid, Signal::CONT);
    }
    eventually("all are back", async || {
        let is_back = |worker: &&Value| {
            worker["state"] == "Ready" && ended.iter().all(|fault| fault.pid != pid(worker))
        };
        (stack.workers().await.iter().filter(is_back).count() == WORKERS).then_some(())
    })
    .await;
}

/// Makes sure of a takeover, whatever the seed.
async fn kill_a_decoding_worker(stack: &Up) {
    let takeovers = async || stack.metric("baton_takeovers_total").await;
    while takeovers().await == 0.0 {
        let decoding = eventually("a worker decodes", async || {
            let is_decoding = |worker: &Value| worker["role"] == "Decode" && worker["running"] != 0;
            stack.workers().await.into_iter().find(is_decoding)
        });
        let worker = decoding.await;
        stack.kill_and_await(worker["id"].as_str().unwrap()).await;
    }
}

#[tokio::test]
async fn no_request_fails_no_token_changes_and_nothing_stays_held() {
    let seed = setting("BATON_CHAOS_SEED", 1);
    let steady_requests = setting("BATON_CHAOS_REQUESTS", 150);
    let model = TinyModel::heavy(1);
    let workers = |name, role, replicas, blocks: usize| {
        let changes = json!({
            "role": role,
            "replicas": replicas,
            "kvCache": {"device": blocks * TinyModel::BLOCK_BYTES, "host": "1Mi"},
            "engine": {"threads": 1},
        });
        pool(name, &model, changes)
    };
    let stack = Up::start(&[
        router(json!({"placement": {"disaggregation": "Always"}})),
        workers("d", "Decode", 3, 100),
        workers("p", "Prefill", 2, 64),
    ])
    .await;
    let steady_cases = cases(&stack, (0..STEADY_KINDS).map(steady_request)).await;
    let burst_cases = cases(&stack, (0..BURST_REQUESTS).map(burst_request)).await;

    let clients = Clients {
        stack: &stack,
        starting: RefCell::default(),
    };
    let client = async |index: u64| {
        let mut random = Rng::with_seed(seed << 32 | index);
        if index % STEADY_REQUESTS_PER_BURST == STEADY_REQUESTS_PER_BURST / 2 {
            let burst = burst_cases.iter();
            join_all(burst.map(|case| clients.ask(case, random.fork()))).await;
        }
        let case = &steady_cases[random.usize(..steady_cases.len())];
        clients.ask(case, random).await;
    };
    let is_over = Cell::new(false);
    let load = async {
        stream::iter(0..steady_requests)
            .for_each_concurrent(STEADY_CLIENTS, &client)
            .await;
        is_over.set(true);
    };
    let faults = async {
        let mut random = Rng::with_seed(seed);
        let mut strikes = 0;
        kill_a_decoding_worker(&stack).await;
        while !is_over.get() {
            clients.until_started().await;
            sleep(Duration::from_millis(random.u64(..300))).await;
            strike(&stack, &mut random).await;
            strikes += 1;
        }
        strikes
    };
    let ((), strikes) = tokio::join!(load, faults);

    stack.all_ready(WORKERS).await;
    assert_eq!(stack.metric("baton_demand_requests").await, 0.0);
    let takeovers = stack.metric("baton_takeovers_total").await;
    println!("{strikes} random strikes, {takeovers} takeovers");
    assert!(strikes > 0 && takeovers > 0.0);
}
