//! The chart's alerts fire in real Prometheus, which scrapes `baton up`. The rules are the chart's,
//! with seconds in place of minutes.

use std::collections::BTreeSet;
use std::time::Duration;

use baton_e2e::{Api, Process, Signal, TinyModel, Up, eventually, free_port, pool, router, signal};
use serde_json::json;

const RULES: &str = include_str!("../../../charts/baton/files/monitoring/alerts.yaml");

struct Prometheus {
    api: Api,
    _process: Process,
    _folder: tempfile::TempDir,
}

impl Prometheus {
    async fn scraping(stack: &Up) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let rules = (0..10).fold(RULES.to_owned(), |rules, digit| {
            rules.replace(&format!("{digit}m"), &format!("{digit}s"))
        });
        std::fs::write(folder.path().join("rules.yaml"), rules).unwrap();
        let target = json!({
            "targets": [stack.admin_url.trim_start_matches("http://")],
            "labels": {"namespace": "default", "router": "chat"},
        });
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "routers", "static_configs": [target]}],
        });
        std::fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = tokio::process::Command::new("prometheus");
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ]);
        let process = Process::spawn(command.current_dir(folder.path()));
        eventually("Prometheus listens", async || {
            tokio::net::TcpStream::connect(&address).await.ok()
        })
        .await;
        Self {
            api: Api::new(&format!("http://{address}"), ""),
            _process: process,
            _folder: folder,
        }
    }

    async fn firing(&self) -> BTreeSet<String> {
        let reply = self.api.get("/api/v1/alerts").await;
        if reply.status != 200 {
            return BTreeSet::new();
        }
        let body = &reply.parts[0];
        let alerts = body["data"]["alerts"].as_array().into_iter().flatten();
        let firing = alerts.filter(|alert| alert["state"] == "firing");
        firing
            .map(|alert| alert["labels"]["alertname"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Repeats `cause` until all of `alerts` have fired.
    async fn await_alerts(&self, alerts: &[&str], cause: impl AsyncFn()) {
        for alert in alerts {
            eventually(&format!("{alert} fires"), async || {
                cause().await;
                self.firing().await.contains(*alert).then_some(())
            })
            .await;
        }
    }
}

async fn pid_of_worker(stack: &Up) -> u64 {
    stack.workers().await[0]["pid"].as_u64().unwrap()
}

#[tokio::test]
async fn a_healthy_stack_is_quiet_until_its_reuse_its_worker_and_its_router_are_lost() {
    let model = TinyModel::new(1);
    let stack = Up::start(&[router(json!({})), pool("w", &model, json!({}))]).await;
    let prometheus = Prometheus::scraping(&stack).await;
    for _ in 0..200 {
        stack.ask(TinyModel::request(1, 200, 1)).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    // `baton up` has no operator.
    assert_eq!(
        prometheus.firing().await,
        ["BatonOperatorMissing".to_owned()].into()
    );

    // The rule compares with a much longer past than this test has, so a few tokens must do.
    let ask_something_new = async || {
        stack
            .ask(TinyModel::request(fastrand::u64(..), 20, 1))
            .await;
        tokio::time::sleep(Duration::from_millis(500)).await;
    };
    prometheus
        .await_alerts(&["BatonHitRateFalling"], ask_something_new)
        .await;

    signal(pid_of_worker(&stack).await, Signal::STOP);
    let fail = async || drop(stack.try_ask(TinyModel::request(1, 20, 1)).await);
    let lost = ["BatonModelDown", "BatonRequestsFailing", "BatonWorkersLost"];
    prometheus.await_alerts(&lost, fail).await;

    stack.stop().await;
    prometheus
        .await_alerts(&["BatonRouterMissing"], async || {})
        .await;
}

#[tokio::test]
async fn an_overloaded_pool_with_a_degraded_tier_misses_its_targets() {
    let model = TinyModel::new(1);
    let changes = json!({
        "engine": {"kind": "Simulated", "speedup": 0.02},
        "kvCache": {"pool": {"url": "redis://127.0.0.1:1"}},
    });
    let targets = json!({"targets": {"firstToken": "100ms"}});
    let stack = Up::start(&[router(targets), pool("w", &model, changes)]).await;
    let prometheus = Prometheus::scraping(&stack).await;
    let client = async || {
        for _ in 0..1000 {
            stack
                .ask(TinyModel::request(fastrand::u64(..), 200, 1))
                .await;
        }
    };
    let alerts = ["BatonTargetsMissed", "BatonOverloaded", "BatonTierDegraded"];
    tokio::select! {
        _ = futures::future::join_all((0..64).map(|_| client())) => panic!("the clients are done"),
        () = prometheus.await_alerts(&alerts, async || {}) => {}
    }
}

#[tokio::test]
async fn workers_that_keep_dying_are_noticed() {
    let model = TinyModel::new(1);
    let changes = json!({"replicas": 5, "engine": {"kind": "Simulated"}});
    let stack = Up::start(&[router(json!({})), pool("w", &model, changes)]).await;
    let prometheus = Prometheus::scraping(&stack).await;
    let kill_a_busy_worker = async || {
        let request = baton_e2e::merged(TinyModel::request(1, 20, 200), json!({"stream": true}));
        let response = stack.begin(request).await;
        let worker = response.headers()["x-baton-decode-worker"]
            .to_str()
            .unwrap();
        let pid = stack.worker_when(worker, |_| true).await["pid"].as_u64();
        signal(pid.unwrap(), Signal::KILL);
        // `baton up` waits for up to 10 s before a restart.
        tokio::time::sleep(Duration::from_secs(3)).await;
    };
    prometheus
        .await_alerts(&["BatonWorkersFailing"], kill_a_busy_worker)
        .await;
}

#[tokio::test]
async fn a_disk_that_damages_blocks_is_noticed() {
    let model = TinyModel::new(1);
    let folder = tempfile::tempdir().unwrap();
    let changes = json!({"kvCache": {"disk": {"size": "4Mi", "path": folder.path()}}});
    let stack = Up::start(&[router(json!({})), pool("w", &model, changes)]).await;
    let prometheus = Prometheus::scraping(&stack).await;
    let damage_and_load = async || {
        stack.clear("?tier=device").await;
        overwrite_largest_file(&folder.path().join("baton-kv"));
        for family in 0..8 {
            stack.ask(TinyModel::request(family, 100, 1)).await;
        }
    };
    prometheus
        .await_alerts(&["BatonBlocksDamaged"], damage_and_load)
        .await;
}

/// That is the one with the blocks.
fn overwrite_largest_file(folder: &std::path::Path) {
    let files = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap());
    let sizes = files.map(|file| (file.metadata().unwrap().len(), file.path()));
    let (size, path) = sizes.max().unwrap();
    let mut file = std::fs::File::options().write(true).open(path).unwrap();
    std::io::Write::write_all(&mut file, &vec![7; size as usize]).unwrap();
}
