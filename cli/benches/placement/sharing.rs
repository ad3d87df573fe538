//! Priorities, weights and quotas, with real routers and Simulated workers.

use std::time::{Duration, Instant};

use baton_e2e::{Api, Fleet, Process, TinyModel, Worker, gaps_in_millis, merged, percentile, pool};
use futures::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::live::addresses;

const WORKERS: usize = 4;
const CACHE_TOKENS: usize = 1 << 17;
/// Of one saturating tenant. Their prompts alone are twice the fleet's cache.
const CLIENTS: usize = 512;
const WARM_UP: Duration = Duration::from_secs(15);
const MEASURED: Duration = Duration::from_secs(45);
const INTERACTIVE_PER_SECOND: f64 = 10.0;

struct Shared {
    apis: Vec<Api>,
    _parts: (Vec<Process>, Vec<Worker>, TempDir, TinyModel, Fleet),
}

impl Shared {
    /// The tenants are `a` and `b`.
    async fn start(tenants: Value, routers: usize) -> Self {
        let (fleet, model, keys) = (
            Fleet::default(),
            TinyModel::new(1),
            Fleet::keys(&["a", "b"]),
        );
        let cache = json!({"device": CACHE_TOKENS / 16 * TinyModel::BLOCK_BYTES});
        let changes = json!({"engine": {"kind": "Simulated"}, "kvCache": cache});
        let workers = fleet.workers(&pool("w", &model, changes), WORKERS).await;
        let addresses = addresses(&workers);
        let start = |_| fleet.router_for(tenants.clone(), keys.path(), &addresses);
        let (routers, apis) = join_all((0..routers).map(start)).await.into_iter().unzip();
        Self {
            apis,
            _parts: (routers, workers, keys, model, fleet),
        }
    }

    /// Each client sends its next request when the last has ended. Dropping the result stops them.
    fn saturate(&self, tenant: &str, clients: usize, prompt: usize, output: usize) -> JoinSet<()> {
        let apis = self.apis.iter().cycle().take(clients);
        let client = |api: Api| async move {
            loop {
                // Lengths vary, so that requests do not all end together.
                let reply = api
                    .try_ask(request(prompt, fastrand::usize(1..2 * output)))
                    .await;
                if reply.status != 200 {
                    sleep(Duration::from_millis(200)).await;
                }
            }
        };
        apis.map(|api| client(api.with_key(tenant))).collect()
    }

    /// Prompt and output tokens so far, as tenants are charged for them.
    async fn tokens(&self, tenant: Option<&str>) -> f64 {
        let label = tenant.map_or(String::new(), |name| format!("{{tenant=\"{name}\""));
        let name = format!("baton_tenant_tokens_total{label}");
        join_all(self.apis.iter().map(|api| api.metric(&name)))
            .await
            .into_iter()
            .sum()
    }

    /// Tokens a second, while `work` lasts.
    async fn rate<T>(&self, tenant: Option<&str>, work: impl Future<Output = T>) -> (f64, T) {
        let (started, before) = (Instant::now(), self.tokens(tenant).await);
        let outcome = work.await;
        let tokens = self.tokens(tenant).await - before;
        (tokens / started.elapsed().as_secs_f64(), outcome)
    }
}

/// No two share a block.
fn request(prompt: usize, output: usize) -> Value {
    let request = TinyModel::request(fastrand::u64(..), prompt, output);
    merged(request, json!({"return_token_ids": false}))
}

/// In milliseconds, at p99.
struct Latencies {
    first_token: f64,
    token_gap: f64,
}

/// The same Poisson arrivals each time.
async fn interactive(api: &Api) -> Latencies {
    let mut random = fastrand::Rng::with_seed(1);
    let mut streams = JoinSet::new();
    let started = Instant::now();
    while started.elapsed() < MEASURED {
        let api = api.with_key("a");
        streams.spawn(async move {
            let options = json!({"stream": true, "return_token_ids": true});
            let request = merged(request(1000, 50), options);
            (Instant::now(), api.token_times(request).await)
        });
        let pause = -(1.0 - random.f64()).ln() / INTERACTIVE_PER_SECOND;
        sleep(Duration::from_secs_f64(pause)).await;
    }
    let streams = streams.join_all().await;
    let first_tokens = streams
        .iter()
        .map(|(sent, times)| (times[0] - *sent).as_secs_f64() * 1e3);
    let gaps = streams.iter().flat_map(|(_, times)| gaps_in_millis(times));
    Latencies {
        first_token: percentile(first_tokens.collect(), 0.99),
        token_gap: percentile(gaps.collect(), 0.99),
    }
}

pub async fn priority() {
    let shared = Shared::start(json!([{"name": "b", "priority": "Batch"}]), 1).await;
    let idle = interactive(&shared.apis[0]).await;
    let _batch = shared.saturate("b", CLIENTS, 2000, 100);
    sleep(WARM_UP).await;
    let (alone, ()) = shared.rate(None, sleep(MEASURED)).await;
    let (together, busy) = shared.rate(None, interactive(&shared.apis[0])).await;
    // A stream gets a token in every step, so its long gaps are the engine's long steps.
    println!(
        "Interactive p99 first token: {:.0} ms on an idle fleet, and {:.0} ms beside batch work. \
         A step takes {:.0} ms, so the limit is {:.0} ms",
        idle.first_token,
        busy.first_token,
        busy.token_gap,
        1.5 * idle.first_token + busy.token_gap,
    );
    println!(
        "Tokens a second: {alone:.0} for batch work alone, and {together:.0} for both: {:.2}×",
        together / alone
    );
}

pub async fn weights() {
    for (prompt, output) in [(2000, 10), (2000, 100), (500, 500)] {
        let shared = Shared::start(json!([{"name": "a", "weight": 3}]), 1).await;
        let clients = CLIENTS * if prompt < 1000 { 3 } else { 2 } / 2;
        let _clients = ["a", "b"].map(|tenant| shared.saturate(tenant, clients, prompt, output));
        sleep(WARM_UP).await;
        let (heavy, (light, ())) = shared
            .rate(Some("a"), shared.rate(Some("b"), sleep(MEASURED)))
            .await;
        println!(
            "Weights 3 and 1, {prompt} tokens in and {output} out: {:.2} to 1",
            heavy / light
        );
    }
}

pub async fn quota() {
    const QUOTA: f64 = 600_000.0;
    let shared = Shared::start(json!([{"name": "a", "tokensPerMinute": QUOTA as u64}]), 3).await;
    let _clients = shared.saturate("a", 60, 1000, 50);
    // Half a minute in, so that no minute's edge falls within the burst that a full quota allows.
    sleep(Duration::from_secs(30)).await;
    println!(
        "Three routers, first burst: {:.2}× the quota",
        shared.tokens(Some("a")).await / QUOTA
    );
    for minute in 1..=2 {
        let (rate, ()) = shared.rate(Some("a"), sleep(Duration::from_secs(60))).await;
        println!(
            "Three routers, minute {minute}: {:.2}× the quota",
            rate * 60.0 / QUOTA
        );
    }
}
