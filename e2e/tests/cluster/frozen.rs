//! Frozen pods are named in the status, and restarted.

use std::time::Instant;

use baton_e2e::{SMOLLM2, Signal, eventually, merged, signal};
use serde_json::{Value, json};

use crate::kubectl::*;

pub async fn test() {
    // To the operator, any image but its own may be an old release, and gets other probes.
    let pinned_image = setting("BATON_E2E_IMAGE") + "-next";
    apply(list([
        resource("Router", "frozen", json!({})),
        pool("frozen", "frozen", json!({})),
        pool("frozen-pinned", "frozen", json!({"image": pinned_image})),
    ]))
    .await
    .unwrap();
    let recoveries = async {
        tokio::join!(
            freeze_and_await_restart("router/frozen"),
            freeze_and_await_restart("workerpool/frozen"),
            freeze_and_await_restart("workerpool/frozen-pinned"),
        );
    };
    match std::env::var("BATON_E2E_RELEASED_IMAGE") {
        Ok(image) => the_released_image_serves_during(recoveries, &image).await,
        Err(_) => recoveries.await,
    }
}

fn pool(name: &str, router: &str, changes: Value) -> Value {
    let spec =
        json!({"router": router, "model": {"name": SMOLLM2}, "engine": {"kind": "Simulated"}});
    let pool = resource("WorkerPool", name, merged(spec, changes));
    merged(pool, model_from_node())
}

async fn freeze_and_await_restart(resource: &str) {
    await_reason(resource, "RolledOut").await;
    let pod = only_pod(resource).await;
    signal(process_of(&pod), Signal::STOP);
    let frozen_at = Instant::now();

    let message = await_reason(resource, "Unresponsive").await;
    assert!(message.contains(&pod), "{message}");
    println!("{resource} was unready after {:.0?}", frozen_at.elapsed());

    eventually(&format!("{pod} is restarted"), async || {
        (restarts_of(&pod).await == 1).then_some(())
    })
    .await;
    println!("{resource} was restarted after {:.0?}", frozen_at.elapsed());
    await_reason(resource, "RolledOut").await;
}

/// `recoveries` lasts long enough for a probe that the release cannot pass to restart it.
async fn the_released_image_serves_during(recoveries: impl Future<Output = ()>, image: &str) {
    let resources = ["router/released", "workerpool/released"];
    apply(list([
        resource("Router", "released", json!({"image": image})),
        pool("released", "released", json!({"image": image})),
    ]))
    .await
    .unwrap();
    for resource in resources {
        await_reason(resource, "RolledOut").await;
    }
    recoveries.await;
    let request = json!({"model": SMOLLM2, "prompt": "Hello", "max_tokens": 2});
    post("released", "completions", request).await.unwrap();
    for resource in resources {
        assert_eq!(restarts_of(&only_pod(resource).await).await, 0);
    }
}

async fn only_pod(resource: &str) -> String {
    let status = get(resource).await["status"].take();
    let selector = status["selector"].as_str().unwrap();
    pod_names(selector).await.remove(0)
}

async fn restarts_of(pod: &str) -> u64 {
    let status = get(&format!("pod/{pod}")).await["status"].take();
    let container = &status["containerStatuses"][0];
    container["restartCount"].as_u64().unwrap()
}

/// The id, on this machine, of a pod's main process. No process inside the pod may stop that one.
fn process_of(pod: &str) -> u64 {
    let has_entry = |file: std::path::PathBuf, entry: &str| {
        let entries = std::fs::read_to_string(file).unwrap_or_default();
        entries.split('\0').any(|found| found == entry)
    };
    for folder in std::fs::read_dir("/proc").unwrap().flatten() {
        let Ok(pid) = folder.file_name().to_string_lossy().parse() else {
            continue;
        };
        // A probe has the same environment, but other arguments.
        let is_main = ["router", "worker"]
            .iter()
            .any(|command| has_entry(folder.path().join("cmdline"), command));
        if is_main && has_entry(folder.path().join("environ"), &format!("BATON_ID={pod}")) {
            return pid;
        }
    }
    panic!("{pod} does not run on this machine");
}
