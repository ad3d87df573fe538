//! `e2e/run scale`: the operator and 500 pools, on the empty cluster of `KUBECONFIG`. The method is
//! in docs/performance.md.

use std::time::{Duration, Instant};

use baton_e2e::{Process, Signal, Usage, baton, pool, router, run, signal};
use serde_json::{Value, json};
use tokio::process::Command;

const POOLS: usize = 500;

async fn kubectl(words: &str) -> String {
    run(Command::new("kubectl").args(words.split(' ')))
        .await
        .unwrap()
}

async fn create(items: Vec<Value>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    )
    .unwrap();
    kubectl(&format!("create -f {}", file.path().display())).await;
}

/// Until every pool's `Ready` condition has one of the `reasons`.
async fn await_reasons(reasons: &[&str]) {
    loop {
        let table = kubectl("get workerpools --no-headers").await;
        if table
            .lines()
            .filter(|row| reasons.iter().any(|reason| row.contains(reason)))
            .count()
            == POOLS
        {
            return;
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// Kubernetes' own controllers are rate-limited, and a pool's status follows its Deployment's.
async fn await_deployments() {
    loop {
        let counts = kubectl("get deployments -o jsonpath={.items[*].status.replicas}").await;
        // One per pool, and the Router's.
        if counts.split(' ').count() == POOLS + 1 {
            return;
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// The operator writes children and statuses by server-side apply, which nothing else on the
/// cluster uses, apart from its lease.
async fn count_writes() -> f64 {
    let metrics = kubectl("get --raw /metrics").await;
    let is_write = |line: &&str| {
        line.starts_with("apiserver_request_total")
            && line.contains("dry_run=\"\"")
            && line.contains("verb=\"APPLY\"")
            && !line.contains("leases")
    };
    metrics
        .lines()
        .filter(is_write)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    create(baton_crds::definitions().into()).await;
    kubectl("wait crd --all --for=condition=Established").await;
    create(
        (0..POOLS)
            .map(|index| pool(&format!("p{index}"), "/model", json!({})))
            .chain([router(json!({}))])
            .collect(),
    )
    .await;
    let start = || Process::spawn(baton().args(["operator", "--image", "baton"]));
    let mut operator = start();
    let started = Instant::now();
    await_reasons(&["Progressing", "Unschedulable"]).await;
    println!(
        "{POOLS} pools have their children and a status after {:.0?}",
        started.elapsed()
    );
    await_reasons(&["Unschedulable"]).await;
    await_deployments().await;
    tokio::time::sleep(Duration::from_secs(15)).await;
    let usage = Usage::of(operator.pid);
    let settled = count_writes().await;
    println!(
        "Until their pods had settled: {settled} writes, {:.1?} of CPU, at most {:.0} MiB",
        usage.cpu, usage.peak_mib
    );

    tokio::time::sleep(Duration::from_secs(15)).await;
    let before_restart = count_writes().await;
    println!("Idle: {} writes", before_restart - settled);
    signal(operator.pid, Signal::TERM);
    operator.exit().await;
    let successor = start();
    tokio::time::sleep(Duration::from_secs(30)).await;
    assert!(successor.log().contains("leading"));
    println!(
        "Restarted: {} writes, at most {:.0} MiB",
        count_writes().await - before_restart,
        Usage::of(successor.pid).peak_mib
    );
}
