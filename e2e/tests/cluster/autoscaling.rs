//! The operator sizes a pool up, down to zero and up again, and no request fails.

use std::cell::Cell;

use serde_json::json;

use crate::kubectl::*;

const POOL: &str = "workerpool/elastic";

pub async fn test() {
    let router =
        json!({"waitForWorkerSeconds": 200, "targets": {"firstToken": "30s", "tokenGap": "10s"}});
    let limits = json!({"minReplicas": 0, "maxReplicas": 2});
    // A prompt keeps a worker busy for two seconds, and takes nearly no CPU.
    let changes = json!({"autoscaling": limits, "engine": {"speedup": 0.02}});
    let stack = list([
        resource("Router", "elastic", router),
        simulated_pool("elastic", "elastic", changes),
    ]);
    apply(stack.clone()).await.unwrap();
    await_reason("router/elastic", "RolledOut").await;

    let has_grown = Cell::new(false);
    let client = async || {
        while !has_grown.get() {
            ask(2000).await;
        }
    };
    let grow = async {
        await_workers(2).await;
        has_grown.set(true);
    };
    tokio::join!(client(), client(), grow);
    await_workers(0).await;
    eventually("the last worker has gone", async || {
        (count_pods("serving.baton.dev/pool=elastic").await == 0).then_some(())
    })
    .await;
    ask(10).await;

    let events = run(&format!("kubectl events --for {POOL}")).await;
    for change in [
        "from 1 to 2 workers: there is work for",
        "to 0 workers: its model has had no request",
        "from 0 to 1 workers: its model has requests",
    ] {
        assert!(events.contains(change), "{events}");
    }
    assert_eq!(
        attempt("kubectl diff -f -", &stack.to_string()).await,
        Ok(String::new())
    );
    assert_eq!(get(POOL).await["metadata"]["generation"], 1);

    run("kubectl delete router/elastic").await;
    eventually("it says that the size is held", async || {
        (condition(&get(POOL).await, "Autoscaled")["reason"] == "NoFigures").then_some(())
    })
    .await;
    assert_eq!(get(POOL).await["status"]["desiredReplicas"], 1);
    run(&format!("kubectl delete {POOL}")).await;
}

async fn ask(length: usize) {
    let prompt = Vec::from_iter((0..length).map(|_| fastrand::u32(100..1000)));
    let request = json!({"model": "m", "prompt": prompt, "max_tokens": 1});
    post("elastic", "completions", request).await.unwrap();
}

async fn await_workers(count: u32) {
    // A size is kept for two minutes or more, so this can take twice the usual patience.
    let wanted = format!("--for=jsonpath={{.status.desiredReplicas}}={count}");
    run(&format!("kubectl wait {POOL} {wanted} --timeout=480s")).await;
    eventually(&format!("there are {count} workers"), async || {
        let status = get(POOL).await["status"].take();
        (status["replicas"] == count && status["readyReplicas"] == count).then_some(())
    })
    .await;
}
