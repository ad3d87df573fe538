//! `baton up` as a supervisor.

use baton_e2e::{Signal, eventually, signal};

use super::*;

/// Of the workers and the router.
async fn pids(stack: &Up) -> Vec<u64> {
    let mut pids: Vec<_> = stack.workers().await.iter().map(pid).collect();
    pids.push(pid(&stack.topology().await["router"]));
    pids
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
            let state = ps("stat", *child);
            let is_zombie = state.starts_with('Z');
            state.is_empty() || is_zombie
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
    let request = TinyModel::request(1, 50, 10);
    let before = pids(&stack).await;
    let expected = stack.ask(request.clone()).await.token_ids();
    for child in &before {
        signal(*child, Signal::KILL);
    }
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

/// One test, because each case waits half a minute and uses no CPU meanwhile.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn children_that_are_stuck_are_restarted_and_those_that_are_slow_are_not() {
    let (starting_sender, starting) = tokio::sync::oneshot::channel();
    let (draining_sender, draining) = tokio::sync::oneshot::channel();
    let limits_have_passed = tokio_util::sync::CancellationToken::new();
    let stuck_cases = async {
        // The slow cases begin first, so they last longer than a stuck child is tolerated.
        starting.await.unwrap();
        draining.await.unwrap();
        tokio::join!(
            stuck::a_frozen_worker_is_named_and_restarted(),
            stuck::a_frozen_router_is_restarted(),
            stuck::a_worker_whose_engine_hangs_exits_and_is_restarted(),
        );
        limits_have_passed.cancel();
    };
    let slow_start = async {
        starting_sender.send(()).unwrap();
        limits_have_passed.cancelled().await;
    };
    let slow_drain = async {
        draining_sender.send(()).unwrap();
        limits_have_passed.cancelled().await;
    };
    tokio::join!(
        stuck_cases,
        stuck::a_start_may_last(slow_start),
        stuck::a_prefill_and_a_drain_may_last(slow_drain),
    );
}

#[cfg(target_os = "linux")]
mod stuck {
    use nix::sys::ptrace;
    use nix::sys::wait::{WaitPidFlag, waitpid};
    use nix::unistd::Pid;
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn await_successor(stack: &Up, worker: u64) {
        let is_successor = |entry: &Value| pid(entry) != worker && entry["state"] == "Ready";
        stack.worker_when("w-0", is_successor).await;
    }

    async fn await_in_status(stack: &Up, text: &str) {
        eventually(&format!("`baton status` says {text}"), async || {
            let mut command = baton_e2e::baton();
            command.args(["status", "--url", &stack.admin_url]);
            let printed = baton_e2e::run(&mut command).await.unwrap();
            printed.contains(text).then_some(())
        })
        .await;
    }

    pub async fn a_frozen_worker_is_named_and_restarted() {
        let model = TinyModel::new(1);
        let stack = one_worker(&model, json!({})).await;
        let worker = pid(&stack.workers().await[0]);
        signal(worker, Signal::STOP);
        await_in_status(&stack, "w-0 is out of reach").await;
        await_successor(&stack, worker).await;
        assert_eq!(ps("stat", worker), "", "the frozen process is still there");
        stack.ask(TinyModel::request(1, 10, 5)).await;
    }

    pub async fn a_frozen_router_is_restarted() {
        let model = TinyModel::new(1);
        let stack = one_worker(&model, json!({})).await;
        let before = stack.topology().await;
        signal(pid(&before["router"]), Signal::STOP);
        eventually("a new router has the worker", async || {
            let joins = stack.process.log().matches("worker joined").count();
            (joins >= 2).then_some(())
        })
        .await;
        stack.ask(TinyModel::request(1, 10, 5)).await;
        let after = stack.topology().await;
        assert_ne!(pid(&after["router"]), pid(&before["router"]));
        assert_eq!(pid(&after["workers"][0]), pid(&before["workers"][0]));
    }

    pub async fn a_worker_whose_engine_hangs_exits_and_is_restarted() {
        let model = TinyModel::new(1);
        let stack = one_worker(&model, json!({"engine": {"threads": 1}})).await;
        let worker = pid(&stack.workers().await[0]);
        let thread = compute_thread(worker);
        ptrace::seize(thread, ptrace::Options::empty()).unwrap();
        ptrace::interrupt(thread).unwrap();
        let request = TinyModel::request(1, 10, 5);
        tokio::join!(
            stack.try_ask(request.clone()),
            await_in_status(&stack, "w-0 is out of reach"),
        );
        eventually("the worker has exited", async || {
            // A process is not gone until the tracer of its thread has collected that.
            let _ = waitpid(thread, Some(WaitPidFlag::__WALL | WaitPidFlag::WNOHANG));
            ps("stat", worker).is_empty().then_some(())
        })
        .await;
        await_successor(&stack, worker).await;
        let log = stack.process.log();
        assert!(log.contains("error: the engine has made no progress"));
        stack.ask(request).await;
    }

    fn compute_thread(worker: u64) -> Pid {
        for thread in std::fs::read_dir(format!("/proc/{worker}/task")).unwrap() {
            let thread = thread.unwrap();
            let name = std::fs::read_to_string(thread.path().join("comm")).unwrap_or_default();
            if name == "compute-0\n" {
                return Pid::from_raw(thread.file_name().to_str().unwrap().parse().unwrap());
            }
        }
        panic!("the worker has no compute thread");
    }

    /// The worker's tokenizer is a pipe, which is written only after `wait`.
    pub async fn a_start_may_last(wait: impl Future<Output = ()>) {
        let model = TinyModel::new(1);
        let tokenizer = model.as_ref().join("tokenizer.json");
        let saved = model.as_ref().join("saved");
        std::fs::rename(&tokenizer, &saved).unwrap();
        let mut make_pipe = tokio::process::Command::new("mkfifo");
        baton_e2e::run(make_pipe.arg(&tokenizer)).await.unwrap();
        let provide_tokenizer = async {
            // This returns when the worker has opened the other end.
            let mut pipe = tokio::fs::File::create(&tokenizer).await.unwrap();
            wait.await;
            std::fs::rename(&saved, &tokenizer).unwrap();
            let content = std::fs::read(&tokenizer).unwrap();
            pipe.write_all(&content).await.unwrap();
            pipe.flush().await.unwrap();
        };
        let (stack, ()) = tokio::join!(one_worker(&model, json!({})), provide_tokenizer);
        assert!(!stack.process.log().contains("restarting"));
    }

    pub async fn a_prefill_and_a_drain_may_last(wait: impl Future<Output = ()>) {
        let model = TinyModel::new(1);
        let slowest = json!({"engine": {"kind": "Simulated", "speedup": 0.001}});
        let manifests = [router(json!({})), pool("w", &model, slowest)];
        let stack = Up::start_with(&manifests, |command| {
            command.env("BATON_GRACE_SECONDS", "600");
        })
        .await;
        let drain = async {
            let busy = stack
                .worker_when("w-0", |entry| entry["running"] == 1)
                .await;
            signal(pid(&busy), Signal::TERM);
            wait.await;
            let draining = |entry: &Value| entry["state"] == "Draining";
            assert_eq!(pid(&stack.worker_when("w-0", draining).await), pid(&busy));
        };
        tokio::select! {
            reply = stack.try_ask(TinyModel::request(1, 8000, 1)) => {
                panic!("the prefill ended early: {}", reply.raw);
            }
            () = drain => {}
        }
    }
}

#[tokio::test]
async fn a_probe_passes_only_while_the_worker_answers() {
    let model = TinyModel::new(1);
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "token").unwrap();
    let port = baton_e2e::free_port().to_string();
    let in_container = || {
        let mut command = baton_e2e::baton();
        command.env("BATON_HOST", "127.0.0.1");
        command.env("BATON_HEALTH_PORT", &port);
        command.env("BATON_ID", "w");
        command.env(
            "BATON_SPEC",
            pool("w", &model, json!({}))["spec"].to_string(),
        );
        command.env("BATON_FLEET_TOKEN_FILE", token.path());
        command
    };
    let probe = async |path: &str| {
        baton_e2e::run(in_container().args(["--version", "--probe", path])).await
    };
    let arguments = ["worker", "--port", "0", "--transfer-port", "0"];
    let mut worker = baton_e2e::Process::spawn(in_container().args(arguments));
    eventually("the worker is ready", async || probe("/readyz").await.ok()).await;
    probe("/healthz").await.unwrap();
    signal(worker.pid, Signal::KILL);
    worker.exit().await;
    assert!(probe("/healthz").await.is_err());
}

#[tokio::test]
async fn what_cannot_be_honoured_stops_it_with_the_name() {
    let model = TinyModel::new(1);
    let gemma = TinyModel::new(1);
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
async fn a_disk_folder_that_cannot_be_prepared_does_not_fail_the_pod() {
    let arguments = ["prepare-folder", "/dev/null/x", "--owner", "1"];
    baton_e2e::run(baton_e2e::baton().args(arguments))
        .await
        .unwrap();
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
