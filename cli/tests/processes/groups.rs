//! Workers that span nodes. `e2e/tests/nodes.rs` has them on real engines.

use baton_e2e::conformance::{at_rest, groups};
use baton_e2e::{Api, Reply, Signal, baton, run, signal};

use super::*;
use crate::external::{Scripted, with_args};

/// Two groups of three, whose answers take some seconds.
async fn simulated_groups(model: &TinyModel) -> Up {
    let changes = json!({"replicas": 2, "nodes": 3, "engine": {"kind": "Simulated"}});
    one_worker(model, changes).await
}

/// The leader's first.
fn member_pids(worker: &Value) -> Vec<u64> {
    let followers = worker["followers"].as_array().unwrap();
    std::iter::once(worker).chain(followers).map(pid).collect()
}

/// Signals a member of the group that has a stream. Returns when that group has formed again.
async fn signal_a_member(api: &Api, member: usize, sent: Signal) {
    let request = streamed(TinyModel::request(1, 10, 200));
    let expected = api.ask(request.clone()).await.token_ids();
    let stream = api.begin(request).await;
    let id = stream.headers()["x-baton-decode-worker"].to_str().unwrap();
    let id = id.to_owned();
    let before = member_pids(&api.worker_when(&id, |_| true).await);
    signal(before[member], sent);
    assert_eq!(Reply::read(stream).await.token_ids(), expected);
    if sent == Signal::STOP {
        let is_gone = async || api.workers().await.len() == 1;
        baton_e2e::eventually("its group is gone", async || is_gone().await.then_some(())).await;
        signal(before[member], Signal::CONT);
    }
    let is_all_new = |worker: &Value| {
        worker["state"] == "Ready" && member_pids(worker).iter().all(|pid| !before.contains(pid))
    };
    api.worker_when(&id, is_all_new).await;
}

#[tokio::test]
async fn a_group_is_one_worker_and_shows_its_members() {
    let model = TinyModel::new(1);
    let stack = simulated_groups(&model).await;
    let workers = stack.workers().await;
    assert_eq!(workers.len(), 2);
    let follower = &workers[1]["followers"][1];
    assert_eq!([&follower["id"], &follower["node"]], ["w-1.2", "localhost"]);
    let status = run(baton().args(["status", "--url", &stack.admin_url])).await;
    let status = status.unwrap();
    let rows = status
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    assert!(
        Vec::from_iter(rows).contains(&vec!["w-1.2", "w-1", "localhost"]),
        "{status}"
    );
}

#[tokio::test]
async fn whichever_member_is_lost_the_stream_moves_and_the_whole_group_restarts() {
    let model = TinyModel::new(1);
    let stack = simulated_groups(&model).await;
    for (member, takeovers) in [(0, 1.0), (2, 2.0)] {
        signal_a_member(&stack, member, Signal::KILL).await;
        assert_eq!(stack.metric("baton_takeovers_total").await, takeovers);
    }
    signal_a_member(&stack, 1, Signal::STOP).await;
}

#[tokio::test]
async fn whichever_member_is_told_to_stop_the_group_finishes_its_stream() {
    let model = TinyModel::new(1);
    let stack = simulated_groups(&model).await;
    for member in [0, 1] {
        signal_a_member(&stack, member, Signal::TERM).await;
    }
    assert_eq!(stack.metric("baton_takeovers_total").await, 0.0);
    assert!(
        !stack.process.log().contains("has lost"),
        "{}",
        stack.process.log()
    );
}

fn tensor_ranks(count: &str) -> Value {
    with_args(&["--tensor-parallel-size", count])
}

#[tokio::test]
async fn members_move_their_own_parts_of_blocks() {
    let subject = &Scripted::new().subject;
    groups::two_nodes_give_the_ids_of_one(subject, json!({}), tensor_ranks("4")).await;
}

#[tokio::test]
async fn a_block_that_one_member_has_lost_is_not_held_and_is_computed() {
    let scripted = Scripted::new();
    let folder = tempfile::tempdir().unwrap();
    let disk = json!({"nodes": 2, "kvCache": {"disk": {"size": "16Mi", "path": folder.path()}}});
    let stack = scripted.one_worker(merged(tensor_ranks("2"), disk)).await;
    let request = TinyModel::request(1, 196, 10);
    let expected = stack.ask(request.clone()).await.token_ids();
    let on_disk = |blocks: u64| move |worker: &Value| worker["cached_blocks"]["disk"] == blocks;
    stack.worker_when("w-0", on_disk(12)).await;

    let entries = std::fs::read_dir(folder.path().join("baton-kv")).unwrap();
    let mut parts: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    parts.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "blocks")
    });
    assert_eq!(parts.len(), 2, "each member has its own");
    for (damaged_before, part) in (0..).zip(parts) {
        let file = std::fs::File::options().write(true).open(part).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, &[0xff; 1 << 16], 0).unwrap();
        at_rest(&stack, "w-0").await;
        stack.clear("?tier=device").await;
        let reply = stack.ask(request.clone()).await;
        assert_eq!(reply.token_ids(), expected);
        assert_eq!(reply.cached_tokens(), 0);
        let has_counted =
            |worker: &Value| worker["totals"]["rejected_blocks"] == damaged_before + 1;
        stack.worker_when("w-0", has_counted).await;
        stack.worker_when("w-0", on_disk(12)).await;
    }
    at_rest(&stack, "w-0").await;
    stack.clear("?tier=device").await;
    assert_eq!(stack.ask(request).await.cached_tokens(), 192);
}

#[tokio::test]
async fn a_split_that_leaves_gpus_unused_and_a_native_group_are_refused() {
    let model = TinyModel::new(1);
    let half = json!({"nodes": 2, "gpus": 8, "engine": {"kind": "VLLM", "args": ["-tp", "4"]}});
    for (changes, cause) in [
        (half, "would use 8 GPUs, but a worker has 16"),
        (
            json!({"nodes": 2}),
            "spec.nodes: must be 1 for the Native engine",
        ),
    ] {
        let log = Up::refusal(&[router(json!({})), pool("w", &model, changes)]).await;
        assert!(log.contains(cause), "{log}");
    }
}
