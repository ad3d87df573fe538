//! `baton up` as a supervisor.

use baton_e2e::{Signal, eventually, signal};

use super::*;

async fn pids(stack: &Up) -> Vec<u64> {
    let router = stack.topology().await["router"].clone();
    stack
        .workers()
        .await
        .iter()
        .chain([&router])
        .map(pid)
        .collect()
}

/// A field of `ps`, which is empty for a process that is gone.
fn ps(field: &str, pid: u64) -> String {
    let output = std::process::Command::new("ps")
        .args(["-o", &format!("{field}="), "-p", &pid.to_string()])
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

#[tokio::test]
async fn no_child_outlives_it_however_it_is_stopped() {
    let model = TinyModel::new(1);
    for how in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut stack = split(&model, json!({})).await;
        let children = pids(&stack).await;
        assert!(
            children
                .iter()
                .all(|child| ps("ppid", *child) == stack.process.pid.to_string())
        );
        signal(stack.process.pid, how);
        assert_eq!(stack.process.exit().await.success(), how != Signal::KILL);
        let gone = |child: &u64| {
            ps("stat", *child)
                .chars()
                .next()
                .is_none_or(|state| state == 'Z')
        };
        eventually("the children are gone", async || {
            children.iter().all(gone).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn children_that_die_are_restarted() {
    let model = TinyModel::new(1);
    let stack = split(&model, json!({})).await;
    let (request, before) = (TinyModel::request(1, 50, 10), pids(&stack).await);
    let expected = stack.ask(request.clone()).await.token_ids();
    before.iter().for_each(|child| signal(*child, Signal::KILL));
    eventually("all are restarted", async || {
        (stack.process.log().matches("worker joined").count() >= 4).then_some(())
    })
    .await;
    assert!(
        pids(&stack)
            .await
            .iter()
            .all(|child| !before.contains(child))
    );
    assert_eq!(stack.ask(request).await.token_ids(), expected);
}

#[tokio::test]
async fn what_cannot_be_honoured_stops_it_with_the_name() {
    let (model, gemma) = (TinyModel::new(1), TinyModel::new(1));
    gemma.write(
        "config.json",
        json!({"architectures": ["Gemma2ForCausalLM"]}),
    );
    for (changes, cause) in [
        (
            json!({"model": {"path": gemma.as_ref()}}),
            "Gemma2ForCausalLM is not supported",
        ),
        (
            json!({"model": {"path": "/no/such/folder"}}),
            "model.path /no/such/folder is not a folder",
        ),
        (
            json!({"model": {"tokenSecretRef": {"name": "hub", "key": "token"}}}),
            "no Secret named hub",
        ),
        (
            json!({"kvCache": {"blockSize": 15}}),
            "spec.kvCache.blockSize: must be even",
        ),
        (
            json!({"kvCache": {"device": "1Ki"}}),
            "kvCache.device is 1Ki, but one block of this model takes 4Ki",
        ),
        (
            json!({"kvCache": {"host": "1Ki"}}),
            "kvCache.host is 1Ki, but one block",
        ),
        (
            json!({"kvCache": {"disk": {"size": "1Mi", "path": "/dev/null/x"}}}),
            "cannot use /dev/null/x for kvCache.disk",
        ),
        (
            json!({"kvCache": {"pool": {"url": "valkey:6379"}}}),
            "kvCache.pool.url: must be redis://",
        ),
        (json!({"engine": {"args": ["--x"]}}), "engine.args"),
        (json!({"gpus": 2}), "spec.gpus: must be 0 or 1"),
    ] {
        let log = Up::refusal(&[router(json!({})), pool("w", &model, changes)]).await;
        assert!(log.contains(cause), "{log:?} lacks {cause:?}");
    }
}

#[tokio::test]
async fn baton_check_passes_on_the_cpu() {
    let printed = baton_e2e::run(baton_e2e::baton().args(["check", "--quick"]))
        .await
        .unwrap();
    assert!(
        printed.contains("from the disk tier") && printed.ends_with("by TCP\nAll checks passed.\n"),
        "{printed}"
    );
}

#[tokio::test]
async fn completions_are_written_for_a_shell() {
    let script = baton_e2e::run(baton_e2e::baton().args(["completions", "bash"]))
        .await
        .unwrap();
    assert!(script.contains("complete -F _baton") && script.contains("--arrival-speedup"));
}
