//! Tenants' keys, models, quotas and usage.

use std::net::SocketAddr;

use baton_e2e::{Api, Fleet, Process, Worker, eventually};
use futures::future::join_all;
use tempfile::TempDir;

use super::*;

/// Two workers, and keys for the tenants `a` and `b`.
struct Shared {
    fleet: Fleet,
    keys: TempDir,
    workers: Vec<Worker>,
    _model: TinyModel,
}

impl Shared {
    async fn start() -> Self {
        let fleet = Fleet::default();
        let model = TinyModel::new(1);
        let simulated = json!({"engine": {"kind": "Simulated"}});
        Self {
            workers: fleet.workers(&pool("w", &model, simulated), 2).await,
            keys: Fleet::keys(&["a", "b"]),
            fleet,
            _model: model,
        }
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.workers.iter().map(|worker| worker.address).collect()
    }

    async fn router(&self, tenants: Value) -> (Process, Api) {
        self.fleet
            .router_for(tenants, self.keys.path(), &self.addresses())
            .await
    }

    /// At once, as the kubelet does.
    fn set_keys(&self, tenant: &str, keys: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, keys).unwrap();
        file.persist(self.keys.path().join(tenant)).unwrap();
    }
}

async fn status_with(api: &Api, key: &str) -> u16 {
    api.with_key(key).get("/v1/models").await.status
}

#[tokio::test]
async fn a_key_rotates_with_no_refusal_and_no_lost_cache() {
    let shared = Shared::start().await;
    let (_router, api) = shared.router(json!([])).await;
    let request = TinyModel::request(1, 65, 1);
    api.with_key("a").ask(request.clone()).await;

    shared.set_keys("a", "\u{feff}a\r\nnew\r\n");
    eventually("the new key works", async || {
        assert_eq!(status_with(&api, "a").await, 200);
        (status_with(&api, "new").await == 200).then_some(())
    })
    .await;
    shared.set_keys("a", "new");
    eventually("the old key is refused", async || {
        assert_eq!(status_with(&api, "new").await, 200);
        (status_with(&api, "a").await == 401).then_some(())
    })
    .await;
    assert_eq!(api.with_key("new").ask(request).await.cached_tokens(), 64);
}

#[tokio::test]
async fn a_secret_that_gives_two_tenants_one_key_is_named_and_not_used() {
    let shared = Shared::start().await;
    let (_router, api) = shared.router(json!([])).await;
    shared.set_keys("b", "a");
    let problem = eventually("the problem shows", async || {
        let problem = api.topology().await["tenants"]["secret_problem"].take();
        problem.is_string().then_some(problem)
    })
    .await;
    assert_eq!(problem, "a and b have the same key");
    for key in ["a", "b"] {
        let reply = api.with_key(key).ask(TinyModel::request(1, 5, 1)).await;
        assert_eq!(api.explain(&reply).await["tenant"], key);
    }
}

#[tokio::test]
async fn a_tenant_sees_only_its_models_until_that_is_changed() {
    let shared = Shared::start().await;
    let (mut router, api) = shared
        .router(json!([{"name": "a", "models": ["other"]}]))
        .await;
    let request = TinyModel::request(1, 5, 1);
    let a = api.with_key("a");
    assert_eq!(a.get("/v1/models").await.parts[0]["data"], json!([]));
    assert_eq!(a.try_ask(request.clone()).await.status, 404);
    api.with_key("b").ask(request.clone()).await;

    let mut membership = Fleet::membership(&shared.addresses());
    membership.tenants = Some(Vec::new());
    Fleet::set_membership(&mut router, &membership).await;
    eventually("it may use the model", async || {
        (a.try_ask(request.clone()).await.status == 200).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_quota_holds_for_three_routers_together() {
    const QUOTA: u64 = 10_000;
    let shared = Shared::start().await;
    let tenants = json!([{"name": "a", "tokensPerMinute": QUOTA}]);
    let routers = join_all((0..3).map(|_| shared.router(tenants.clone()))).await;

    // Each asks for 200 tokens, until it is refused.
    let client = async |api: Api| {
        for granted in 0..QUOTA {
            let reply = api.try_ask(TinyModel::request(granted, 195, 5)).await;
            if reply.status != 200 {
                return (granted, reply);
            }
        }
        panic!("it was never refused");
    };
    let apis = routers
        .iter()
        .cycle()
        .take(90)
        .map(|(_, api)| api.with_key("a"));
    let outcomes = join_all(apis.map(client)).await;
    let used: u64 = outcomes.iter().map(|(granted, _)| granted * 200).sum();
    assert!(used.abs_diff(QUOTA) <= QUOTA / 10, "{used}");

    let (_, refused) = &outcomes[0];
    assert_eq!(refused.status, 429);
    assert!(refused.error().contains("may use 10000 tokens a minute"));
    assert_eq!(refused.header("x-ratelimit-limit-tokens"), Some("10000"));
    let seconds: u64 = refused.header("retry-after").unwrap().parse().unwrap();
    assert!((1..=62).contains(&seconds), "{seconds}");
    routers[0]
        .1
        .with_key("b")
        .ask(TinyModel::request(1, 195, 5))
        .await;

    let (_newcomer, api) = shared.router(tenants).await;
    eventually(
        "a new replica knows what the others have spent",
        async || {
            let reply = api.with_key("a").try_ask(TinyModel::request(1, 1, 1)).await;
            let left: u64 = reply.header("x-ratelimit-remaining-tokens")?.parse().ok()?;
            (left <= QUOTA / 10).then_some(())
        },
    )
    .await;
}

#[tokio::test]
async fn a_prompt_that_is_larger_than_the_quota_is_not_to_be_retried() {
    let shared = Shared::start().await;
    let (_router, api) = shared
        .router(json!([{"name": "a", "tokensPerMinute": 100}]))
        .await;
    let a = api.with_key("a");
    let refused = a.try_ask(TinyModel::request(1, 101, 1)).await;
    assert_eq!(refused.status, 429);
    assert_eq!(refused.header("x-should-retry"), Some("false"));
    let served = a.ask(TinyModel::request(1, 30, 10)).await;
    assert_eq!(served.header("x-ratelimit-remaining-tokens"), Some("60"));
}

#[tokio::test]
async fn usage_is_the_same_in_metrics_log_and_explain_even_after_a_hang_up() {
    let shared = Shared::start().await;
    let (router, api) = shared.router(json!([])).await;
    let prompt = "a secret that no log may show".repeat(3);
    let request = json!({"prompt": prompt, "max_tokens": 5, "n": 2, "ignore_eos": true});
    let whole = api.with_key("a").ask(request.clone()).await;
    let usage = json!({"computed": prompt.len(), "cached": 0, "output": 10});
    assert_eq!(api.explain(&whole).await["usage"], usage);

    let endless = streamed(merged(request, json!({"max_tokens": 4000, "n": 1})));
    let mut response = api.with_key("b").begin(endless).await;
    response.chunk().await.unwrap();
    drop(response);
    let lines = eventually("both are in the log", async || {
        let log = router.log();
        assert!(!log.contains("secret"), "{log}");
        let lines = log.lines().filter(|line| line.contains("output_tokens"));
        Some(Vec::from_iter(lines.map(str::to_owned))).filter(|lines| lines.len() == 2)
    })
    .await;
    for (line, tenant) in lines.iter().zip(["a", "b"]) {
        assert!(line.contains(&format!("tenant=\"{tenant}\"")), "{line}");
        for kind in ["computed", "cached", "output"] {
            let labels = format!("tenant=\"{tenant}\",model=\"m\",kind=\"{kind}\"");
            let count = api
                .metric(&format!("baton_tenant_tokens_total{{{labels}"))
                .await;
            assert!(line.contains(&format!("{kind}_tokens={count} ")), "{line}");
        }
    }
    assert!(!lines[1].contains("output_tokens=4000"));
}

#[tokio::test]
async fn a_request_preempts_batch_work_which_loses_no_token() {
    let fleet = Fleet::default();
    let model = TinyModel::new(1);
    let cache = json!({"kvCache": {"device": 200 * TinyModel::BLOCK_BYTES}});
    let worker = fleet.worker(&pool("w", &model, cache), 0).await;
    let keys = Fleet::keys(&["a", "b"]);
    let tenants = json!([{"name": "b", "priority": "Batch"}]);
    let (_router, api) = fleet
        .router_for(tenants, keys.path(), &[worker.address])
        .await;

    // It stays within half of the cache, so only its priority makes it yield.
    let background = streamed(TinyModel::request(1, 400, 1100));
    let response = api.with_key("b").begin(background.clone()).await;
    api.with_key("a").ask(TinyModel::request(2, 2900, 1)).await;
    let preempted = baton_e2e::Reply::read(response).await;
    assert_eq!(api.total_at_rest(2, "preemptions").await, 1);
    let alone = api.with_key("b").ask(background).await;
    assert_eq!(preempted.token_ids(), alone.token_ids());
}
