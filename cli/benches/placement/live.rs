//! Real routers and Simulated workers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use baton_e2e::{Api, Fleet, TinyModel, Worker, pool, proxy};
use futures::future::join_all;
use serde_json::{Value, json};

/// How much of the trace is replayed, and how much faster than recorded. The workers run at their own speed.
const TRACE_REQUESTS: usize = 3000;
const ARRIVAL_SPEEDUP: f64 = 4.0;

async fn workers(fleet: &Fleet, model: &TinyModel, count: usize) -> Vec<Worker> {
    let device = (1 << 20) / 16 * TinyModel::BLOCK_BYTES;
    let changes =
        json!({"engine": {"kind": "Simulated"}, "kvCache": {"blockSize": 64, "device": device}});
    fleet.workers(&pool("w", model, changes), count).await
}

pub async fn several_routers(trace: &str) {
    let trace = std::fs::read_to_string(trace).unwrap();
    let lines: Vec<Value> = trace
        .lines()
        .take(TRACE_REQUESTS)
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for count in [1, 3] {
        let (model, fleet) = (TinyModel::with_context(1, 1 << 20), Fleet::default());
        let workers = workers(&fleet, &model, 8).await;
        let addresses: Vec<_> = workers.iter().map(|worker| worker.address).collect();
        let routers = join_all((0..count).map(|_| fleet.router(json!({}), &addresses))).await;
        let (started, mut replies) = (tokio::time::Instant::now(), Vec::new());
        for (line, (_, api)) in lines.iter().zip(routers.iter().cycle()) {
            let arrival = Duration::from_secs_f64(
                line["timestamp"].as_f64().unwrap() / 1e3 / ARRIVAL_SPEEDUP,
            );
            tokio::time::sleep_until(started + arrival).await;
            replies.push(tokio::spawn(replay(api.clone(), line.clone())));
        }
        let cached: u64 = join_all(replies)
            .await
            .into_iter()
            .map(Result::unwrap)
            .sum();
        let tokens: u64 = lines
            .iter()
            .map(|line| line["input_length"].as_u64().unwrap())
            .sum();
        println!(
            "{count} router(s), {} requests: hit rate {:.1}%",
            lines.len(),
            100.0 * cached as f64 / tokens as f64
        );
    }
}

async fn replay(api: Api, line: Value) -> u64 {
    let block = |id: &Value| id.as_u64().unwrap().to_le_bytes().repeat(512 / 8);
    let mut prompt: Vec<u8> = line["hash_ids"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(block)
        .collect();
    prompt.truncate(line["input_length"].as_u64().unwrap() as usize);
    let request = json!({"prompt": prompt, "max_tokens": line["output_length"], "ignore_eos": true, "return_token_ids": false});
    api.ask(request).await.cached_tokens()
}

pub async fn hot_prefix() {
    let (model, fleet) = (TinyModel::new(1), Fleet::default());
    let workers = workers(&fleet, &model, 4).await;
    let (_router, api) = fleet
        .router(
            json!({}),
            &workers
                .iter()
                .map(|worker| worker.address)
                .collect::<Vec<_>>(),
        )
        .await;
    api.ask(TinyModel::request(1, 4000, 100)).await;
    api.at_rest(1).await;
    let replies = join_all((0..200).map(|number| {
        let mut request = TinyModel::request(1, 4000, 100);
        request["prompt"]
            .as_array_mut()
            .unwrap()
            .extend(vec![json!(number); 100]);
        api.ask(request)
    }));
    let replies = replies.await;
    let shares = ["w0", "w1", "w2", "w3"]
        .map(|id| replies.iter().filter(|reply| reply.worker() == id).count());
    let most = *shares.iter().max().unwrap() as f64;
    println!(
        "200 requests on one prefix: {shares:?}, at most {:.2}× the mean",
        most / 50.0
    );
}

/// The worst case: every change of a request is lost, and nothing but a heartbeat follows.
pub async fn healing() {
    let (model, fleet) = (TinyModel::new(1), Fleet::default());
    let worker = workers(&fleet, &model, 1).await.remove(0);
    let losing = Arc::new(AtomicBool::new(false));
    let is_losing = losing.clone();
    let address = proxy(&worker, move |update, _| {
        if is_losing.load(Relaxed) {
            Vec::new()
        } else {
            vec![update]
        }
    })
    .await;
    let (_router, api) = fleet.router(json!({}), &[address]).await;
    let mut longest = Duration::ZERO;
    for family in 0..5 {
        losing.store(true, Relaxed);
        api.ask(TinyModel::request(family, 4000, 2)).await;
        let inventory = worker.inventory_digests().await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        losing.store(false, Relaxed);
        let started = Instant::now();
        api.worker_when("w0", |worker| worker["index_digests"] == inventory)
            .await;
        longest = longest.max(started.elapsed());
    }
    println!("The index heals after lost changes in at most {longest:.1?}");
}
