//! LoRA adapters, on the Simulated engine. `e2e/tests/adapters` has them on real ones.

use std::cell::Cell;
use std::collections::BTreeMap;

use baton_crds::names::ADAPTERS_FILE_VARIABLE;
use baton_e2e::hub::MockHub;
use baton_e2e::{Api, TinyLora, baton, run};
use futures::future::join_all;

use super::*;
use crate::commits::use_hub;

fn simulated(adapters: impl Into<Value>, changes: Value) -> Value {
    let model = json!({"adapters": adapters.into()});
    merged(
        json!({"model": model, "engine": {"kind": "Simulated", "speedup": 10}}),
        changes,
    )
}

fn request(model: &str) -> Value {
    merged(TinyModel::request(1, 65, 4), json!({"model": model}))
}

/// Null if the worker does not list it.
fn adapter(worker: &Value, name: &str) -> Value {
    let mut adapters = worker["adapters"].as_array().unwrap().iter();
    adapters
        .find(|adapter| adapter["name"] == name)
        .cloned()
        .unwrap_or_default()
}

async fn cached_tokens(api: &Api, model: &str) -> u64 {
    api.ask(request(model)).await.cached_tokens()
}

#[tokio::test]
async fn adapters_from_a_folder_and_the_hub_are_listed_and_have_their_own_blocks() {
    let model = TinyModel::new(1);
    let folder = tempfile::tempdir().unwrap();
    let hub = MockHub::start().await;
    TinyLora::new(2).save(&folder, "published");
    hub.push_folder(folder.path().join("published"));
    let adapters = [
        TinyLora::new(1).save(&folder, "local"),
        json!({"name": "org/remote", "repository": MockHub::MODEL}),
    ];
    let spec = simulated(adapters, json!({"nodes": 2}));
    let manifests = [router(json!({})), pool("w", &model, spec)];
    let stack = Up::start_with(&manifests, |command| use_hub(command, &hub, folder.path())).await;

    let listed = stack.get("/v1/models").await.parts[0]["data"].take();
    let listed = listed.as_array().unwrap().iter();
    let parents: Value = listed
        .map(|model| json!([model["id"], model["parent"]]))
        .collect();
    assert_eq!(
        parents,
        json!([["local", "m"], ["m", null], ["org/remote", "m"]])
    );
    for expected in [0, 64] {
        for name in ["m", "local", "org/remote"] {
            let reply = stack.ask(request(name)).await;
            assert_eq!(reply.parts[0]["model"], name);
            assert_eq!(reply.cached_tokens(), expected, "{name}");
        }
    }
    assert_eq!(stack.try_ask(request("other")).await.status, 404);
    let metrics = stack.admin("/metrics").await.raw;
    let naming_one = metrics.lines().filter(|line| line.contains("local\""));
    let names = Vec::from_iter(naming_one.filter_map(|line| line.split('{').next()));
    assert_eq!(
        names, ["baton_tenant_tokens_total"; 3],
        "but for usage, adapters count as their model"
    );
}

#[tokio::test]
async fn one_that_cannot_load_is_named_while_the_rest_serve_and_is_picked_up_once_mended() {
    let model = TinyModel::new(1);
    let folder = tempfile::tempdir().unwrap();
    let wider = TinyLora {
        hidden_size: 128,
        ..TinyLora::new(1)
    };
    let prompt_tuning = TinyLora {
        config: json!({"peft_type": "PROMPT_TUNING"}),
        ..TinyLora::new(1)
    };
    let adapters = [
        TinyLora::new(1).save(&folder, "sound"),
        TinyLora::new(2).save(&folder, "cut"),
        wider.save(&folder, "wider"),
        prompt_tuning.save(&folder, "tuned"),
        json!({"name": "missing", "path": folder.path().join("missing")}),
    ];
    let weights = folder.path().join("cut/adapter_model.safetensors");
    let file = std::fs::File::options().write(true).open(weights).unwrap();
    file.set_len(5000).unwrap();
    let stack = one_worker(&model, simulated(adapters, json!({}))).await;

    let status = run(baton().args(["status", "--url", &stack.admin_url]))
        .await
        .unwrap();
    for (name, cause) in [
        ("cut", "it has 5000 bytes"),
        ("wider", "it is 128 wide, and this model is 64"),
        ("tuned", "PROMPT_TUNING"),
        ("missing", "missing/adapter_config.json"),
    ] {
        let start = format!("w-0 cannot load the adapter {name}: ");
        let is_named = |line: &str| line.starts_with(&start) && line.contains(cause);
        assert!(status.lines().any(is_named), "{status}");
        let reply = stack.try_ask(request(name)).await;
        assert_eq!(reply.status, 503);
        assert!(reply.error().contains("cannot load it"), "{}", reply.raw);
    }
    stack.ask(request("sound")).await;

    TinyLora::new(3).save(&folder, "missing");
    stack
        .worker_when("w-0", |worker| adapter(worker, "missing")["problem"] == "")
        .await;
    stack.ask(request("missing")).await;
}

#[tokio::test]
async fn changes_to_the_list_and_to_the_weights_fail_no_request_and_reuse_nothing() {
    let model = TinyModel::new(1);
    let folder = tempfile::tempdir().unwrap();
    let [steady, first, added] = [(1, "steady"), (2, "changing"), (3, "added")]
        .map(|(seed, name)| TinyLora::new(seed).save(&folder, name));
    let list_file = folder.path().join("list.json");
    let set_list =
        |adapters: &[&Value]| std::fs::write(&list_file, json!(adapters).to_string()).unwrap();
    set_list(&[&steady, &first]);
    // The router has the names from the manifest, as it would from the pool's Service.
    let spec = simulated(json!([steady, first, added]), json!({}));
    let stack = Up::start_with(&[router(json!({})), pool("w", &model, spec)], |command| {
        command.env(ADAPTERS_FILE_VARIABLE, &list_file);
    })
    .await;
    let before = stack.worker_when("w-0", |_| true).await;
    assert_eq!(stack.try_ask(request("added")).await.status, 503);

    let is_over = Cell::new(false);
    let client = async {
        while !is_over.get() {
            stack.ask(request("steady")).await;
        }
    };
    let changes = async {
        // It is not loaded yet, so this request finds other files than it was promised.
        TinyLora::new(4).save(&folder, "changing");
        assert_eq!(cached_tokens(&stack, "changing").await, 0);
        assert_eq!(cached_tokens(&stack, "changing").await, 64);
        let old = adapter(&stack.worker_when("w-0", |_| true).await, "changing");
        assert_ne!(old["digest"], adapter(&before, "changing")["digest"]);

        let moved = merged(
            TinyLora::new(5).save(&folder, "moved"),
            json!({"name": "changing"}),
        );
        set_list(&[&steady, &moved, &added]);
        let has_changed = |worker: &Value| {
            adapter(worker, "changing")["digest"] != old["digest"]
                && !adapter(worker, "added").is_null()
        };
        stack.worker_when("w-0", has_changed).await;
        assert_eq!(cached_tokens(&stack, "changing").await, 0);
        assert_eq!(cached_tokens(&stack, "added").await, 0);

        set_list(&[&steady]);
        let after = stack
            .worker_when("w-0", |worker| adapter(worker, "added").is_null())
            .await;
        assert_eq!(after["pid"], before["pid"]);
        is_over.set(true);
    };
    tokio::join!(client, changes);
}

#[tokio::test]
async fn a_hundred_adapters_settle_on_different_workers_which_keep_only_so_many_loaded() {
    let model = TinyModel::new(1);
    let folder = tempfile::tempdir().unwrap();
    let names: Vec<String> = (0..100).map(|number| format!("a{number}")).collect();
    let adapters = (0..)
        .zip(&names)
        .map(|(seed, name)| TinyLora::new(seed).save(&folder, name));
    let spec = simulated(Value::from_iter(adapters), json!({"replicas": 4}));
    let stack = one_worker(&model, spec.clone()).await;
    // No prompt is repeated, so only the adapter draws a request to a worker.
    let ask = async |api: &Api, name: &str| {
        let request = merged(
            TinyModel::request(fastrand::u64(..), 8, 1),
            json!({"model": name}),
        );
        api.ask(request).await.worker().to_owned()
    };
    let loaded = |worker: &Value| {
        let adapters = worker["adapters"].as_array().unwrap().iter();
        adapters
            .filter(|adapter| adapter["is_loaded"] == true)
            .count()
    };
    let mut homes = BTreeMap::new();
    for name in &names {
        let worker = ask(&stack, name).await;
        stack
            .worker_when(&worker, |worker| adapter(worker, name)["is_loaded"] == true)
            .await;
        homes.insert(name, worker);
    }
    for name in &names {
        assert_eq!(ask(&stack, name).await, homes[name], "{name}");
    }
    let counts: Vec<usize> = stack.workers().await.iter().map(loaded).collect();
    assert_eq!(counts.iter().sum::<usize>(), 100, "{counts:?}");
    assert!(
        counts.iter().all(|count| (20..=30).contains(count)),
        "{counts:?}"
    );
    stack.stop().await;

    let stack = one_worker(&model, merged(spec, json!({"replicas": 1}))).await;
    join_all(names.iter().map(|name| ask(&stack, name))).await;
    stack
        .worker_when("w-0", |worker| loaded(worker) == 32)
        .await;
}

#[tokio::test]
async fn lists_that_make_no_sense_are_refused() {
    let model = TinyModel::new(1);
    let entry = json!({"name": "a", "path": "/a"});
    let changed = |changes| simulated([merged(entry.clone(), changes)], json!({}));
    for (spec, cause) in [
        (
            json!({"model": {"adapters": [entry]}}),
            "not supported by the Native engine",
        ),
        (
            simulated([entry.clone(), entry.clone()], json!({})),
            "a name of its own",
        ),
        (changed(json!({"name": "m"})), "the model's own name"),
        (changed(json!({"repository": "org/a"})), "either a path"),
        (changed(json!({"revision": "main"})), "either a path"),
    ] {
        let log = Up::refusal(&[router(json!({})), pool("w", &model, spec)]).await;
        assert!(
            log.contains("spec.model.adapters") && log.contains(cause),
            "{log}"
        );
    }
}
