//! Workers stay on one commit of a model from the Hub.

use std::path::Path;

use baton_crds::names::{COMMIT_FILE_VARIABLE, RESOLVE_ARGUMENTS};
use baton_e2e::hub::MockHub;
use baton_e2e::{Process, baton, eventually, run};
use tokio::process::Command;

use super::*;

pub fn use_hub(command: &mut Command, hub: &MockHub, home: &Path) {
    command.env("HF_ENDPOINT", &hub.url).env("HF_HOME", home);
    for inherited in [
        "HF_TOKEN",
        "HF_TOKEN_PATH",
        "HF_HUB_CACHE",
        "HF_HUB_OFFLINE",
    ] {
        command.env_remove(inherited);
    }
}

fn pool_from_the_hub() -> Value {
    let model = json!({"name": MockHub::MODEL, "path": null});
    pool("w", "", json!({"model": model}))
}

#[tokio::test]
async fn a_crash_keeps_the_commit_and_the_next_run_resolves_main_again() {
    let hub = MockHub::start().await;
    let first = hub.push_folder(TinyModel::new(1));
    hub.require_token("saved");
    let home = tempfile::tempdir().unwrap();
    // Where `hf auth login` puts it.
    std::fs::write(home.path().join("token"), "saved\n").unwrap();
    let manifests = [router(json!({})), pool_from_the_hub()];
    let start = || Up::start_with(&manifests, |command| use_hub(command, &hub, home.path()));
    let request = merged(
        TinyModel::request(1, 20, 20),
        json!({"model": MockHub::MODEL}),
    );

    let stack = start().await;
    let answer = stack.ask(request.clone()).await.token_ids();
    let second = hub.push_folder(TinyModel::new(2));
    assert_eq!(stack.kill_and_await("w-0").await["commit"], first);
    assert_eq!(stack.ask(request.clone()).await.token_ids(), answer);
    let status = run(baton().args(["status", "--url", &stack.admin_url])).await;
    assert!(status.unwrap().contains(&first[..7]));
    stack.stop().await;

    let stack = start().await;
    assert_eq!(stack.worker_when("w-0", |_| true).await["commit"], second);
    assert_ne!(stack.ask(request).await.token_ids(), answer);
}

#[tokio::test]
async fn a_pod_proposes_a_commit_and_then_serves_the_one_that_it_is_given() {
    let hub = MockHub::start().await;
    let decided = hub.push_folder(TinyModel::new(1));
    let newest = hub.push_folder(TinyModel::new(2));
    let home = tempfile::tempdir().unwrap();
    let file = |name: &str| home.path().join(name);
    let in_the_pod = || {
        let mut command = baton();
        use_hub(&mut command, &hub, home.path());
        command.env("BATON_SPEC", pool_from_the_hub()["spec"].to_string());
        command.env(COMMIT_FILE_VARIABLE, file("commit"));
        command
    };
    let resolve = async || {
        let mut command = in_the_pod();
        command.args(RESOLVE_ARGUMENTS).arg(file("report"));
        run(&mut command).await.unwrap();
        std::fs::read_to_string(file("report")).unwrap()
    };
    assert_eq!(resolve().await, newest);

    std::fs::write(file("fleet-token"), "token").unwrap();
    let mut command = in_the_pod();
    command.args(["worker", "--supervised", "--id", "w"]);
    command.args(["--port", "0", "--transfer-port", "0"]);
    command.env("BATON_FLEET_TOKEN_FILE", file("fleet-token"));
    let mut worker = Process::spawn(&mut command);
    let waits = async || worker.log().contains("waiting for").then_some(());
    eventually("the worker waits", waits).await;
    // As the kubelet does, so that the file is never seen empty.
    std::fs::write(file("commit.new"), &decided).unwrap();
    std::fs::rename(file("commit.new"), file("commit")).unwrap();
    worker.line("[\"127.0.0.1").await;
    let snapshots = file("hub/models--org--model/snapshots");
    assert!(snapshots.join(&decided).exists() && !snapshots.join(newest).exists());

    assert_eq!(resolve().await, decided);
}
