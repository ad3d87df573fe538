//! Frozen pods are named in the status, and restarted.

use std::time::Instant;

use baton_e2e::{Signal, signal};
use serde_json::json;

use crate::kubectl::*;

pub async fn test() {
    apply(list([
        resource("Router", "frozen", json!({})),
        simulated_pool("frozen", "frozen", json!({})),
        // To the operator, any image but its own may be an old release, and gets other probes.
        simulated_pool("frozen-pinned", "frozen", json!({"image": next_image()})),
    ]))
    .await
    .unwrap();
    tokio::join!(
        freeze_and_await_restart("router/frozen"),
        freeze_and_await_restart("workerpool/frozen"),
        freeze_and_await_restart("workerpool/frozen-pinned"),
    );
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
