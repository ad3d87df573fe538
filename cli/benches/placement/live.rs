//! Real routers and Simulated workers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use baton_e2e::{Api, Fleet, TinyModel, Worker, pool, proxy};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// How much of the trace is replayed.
const TRACE_REQUESTS: usize = 3000;
/// How much faster than recorded, and than their timing model.
const ARRIVAL_SPEEDUP: f64 = 8.0;
const ENGINE_SPEEDUP: f64 = 4.0;
const TOKENS_PER_HASH_ID: usize = 512;
/// So small that eviction hints matter.
const CACHE_TOKENS: usize = 1 << 18;
const HOT_PREFIX_REQUESTS: usize = 200;

#[derive(Serialize, Deserialize)]
pub struct TracedRequest {
    /// In milliseconds.
    pub timestamp: f64,
    pub input_length: usize,
    pub output_length: usize,
    pub hash_ids: Vec<u64>,
}

pub fn read_trace(path: &str) -> Vec<TracedRequest> {
    let text = std::fs::read_to_string(path).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

async fn workers(fleet: &Fleet, model: &TinyModel, count: usize, speedup: f64) -> Vec<Worker> {
    let bytes_per_token = TinyModel::BLOCK_BYTES / 16;
    let cache = json!({"blockSize": 64, "device": CACHE_TOKENS * bytes_per_token});
    let changes = json!({"engine": {"kind": "Simulated", "speedup": speedup}, "kvCache": cache});
    fleet.workers(&pool("w", model, changes), count).await
}

pub fn addresses(workers: &[Worker]) -> Vec<SocketAddr> {
    workers.iter().map(|worker| worker.address).collect()
}

pub async fn several_routers(trace: &str) {
    let mut trace = read_trace(trace);
    trace.truncate(TRACE_REQUESTS);
    let prompt_tokens: usize = trace.iter().map(|request| request.input_length).sum();
    for count in [1, 3] {
        let model = TinyModel::with_context(1, CACHE_TOKENS as u32);
        let fleet = Fleet::default();
        let workers = workers(&fleet, &model, 8, ENGINE_SPEEDUP).await;
        let addresses = addresses(&workers);
        let routers = join_all((0..count).map(|_| fleet.router(json!({}), &addresses))).await;

        let started = tokio::time::Instant::now();
        let mut replies = Vec::new();
        for (request, (_, api)) in trace.iter().zip(routers.iter().cycle()) {
            let arrival = Duration::from_secs_f64(request.timestamp / 1e3 / ARRIVAL_SPEEDUP);
            tokio::time::sleep_until(started + arrival).await;
            replies.push(tokio::spawn(cached_tokens(api.clone(), request)));
        }
        let mut cached = 0;
        for reply in replies {
            cached += reply.await.unwrap();
        }
        println!(
            "{count} router(s), {} requests: hit rate {:.1}%",
            trace.len(),
            100.0 * cached as f64 / prompt_tokens as f64
        );
    }
}

/// Sends the request. The tiny model has one token per byte.
fn cached_tokens(api: Api, traced: &TracedRequest) -> impl Future<Output = u64> + use<> {
    let mut prompt = Vec::new();
    for id in &traced.hash_ids {
        prompt.extend(
            id.to_le_bytes()
                .repeat(TOKENS_PER_HASH_ID / size_of::<u64>()),
        );
    }
    prompt.truncate(traced.input_length);
    let request = json!({
        "prompt": prompt,
        "max_tokens": traced.output_length,
        "ignore_eos": true,
        "return_token_ids": false,
    });
    async move { api.ask(request).await.cached_tokens() }
}

pub async fn hot_prefix() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let workers = workers(&fleet, &model, 4, 1.0).await;
    let (_router, api) = fleet.router(json!({}), &addresses(&workers)).await;
    api.ask(TinyModel::request(1, 4000, 100)).await;
    api.at_rest(1).await;
    let replies = join_all((0..HOT_PREFIX_REQUESTS).map(|number| {
        let mut request = TinyModel::request(1, 4000, 100);
        let prompt = request["prompt"].as_array_mut().unwrap();
        prompt.extend(vec![json!(number); 100]);
        api.ask(request)
    }))
    .await;
    let shares = ["w0", "w1", "w2", "w3"]
        .map(|id| replies.iter().filter(|reply| reply.worker() == id).count());
    let most = *shares.iter().max().unwrap() as f64;
    let mean = HOT_PREFIX_REQUESTS as f64 / shares.len() as f64;
    println!(
        "{HOT_PREFIX_REQUESTS} requests on one prefix: {shares:?}, at most {:.2}× the mean",
        most / mean
    );
}

/// The worst case: every change of a request is lost, and nothing but a heartbeat follows.
pub async fn healing() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let worker = workers(&fleet, &model, 1, 1.0).await.remove(0);
    let is_losing = Arc::new(AtomicBool::new(false));
    let proxy_is_losing = is_losing.clone();
    let address = proxy(&worker, move |update, _| {
        if proxy_is_losing.load(Relaxed) {
            Vec::new()
        } else {
            vec![update]
        }
    })
    .await;
    let (_router, api) = fleet.router(json!({}), &[address]).await;
    let mut longest = Duration::ZERO;
    for family in 0..5 {
        is_losing.store(true, Relaxed);
        api.ask(TinyModel::request(family, 4000, 2)).await;
        let inventory = worker.inventory_digests().await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        is_losing.store(false, Relaxed);
        let started = Instant::now();
        api.worker_when("w0", |worker| worker["index_digests"] == inventory)
            .await;
        longest = longest.max(started.elapsed());
    }
    println!("The index heals after lost changes in at most {longest:.1?}");
}
