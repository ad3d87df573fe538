//! A pool's adapters change while its pod runs, on the Simulated engine.

use baton_e2e::{TinyLora, TinyModel, merged};
use serde_json::{Value, json};

use crate::kubectl::*;

const POOL: &str = "workerpool/tuned";

pub async fn test() {
    let model = TinyModel::new(1);
    let folder = tempfile::tempdir().unwrap();
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    for (seed, name) in (1..).zip(["base", "one", "two"]) {
        let files = match name {
            "base" => json!(model.as_ref()),
            _ => TinyLora::new(seed).save(&folder, name)["path"].take(),
        };
        run(&format!(
            "kubectl create configmap {name} --from-file {}",
            files.as_str().unwrap()
        ))
        .await;
        volumes.push(json!({"name": name, "configMap": {"name": name}}));
        mounts.push(json!({"name": name, "mountPath": format!("/files/{name}")}));
    }
    let spec = json!({
        "router": "tuned",
        "model": {"name": "m", "path": "/files/base", "adapters": []},
        "engine": {"kind": "Simulated"},
        "podTemplate": {"spec": {
            "containers": [{"name": "worker", "volumeMounts": mounts}],
            "volumes": volumes,
        }},
    });
    let router = resource("Router", "tuned", json!({}));
    apply(list([router, resource("WorkerPool", "tuned", spec)]))
        .await
        .unwrap();
    await_reason("router/tuned", "RolledOut").await;
    await_reason(POOL, "RolledOut").await;
    let pod = only_pod(POOL).await;

    set_adapters(json!([{"name": "a", "path": "/files/one"}, {"name": "b", "path": "/nowhere"}]))
        .await;
    eventually("the first adapter serves", async || {
        cached_tokens("a").await.ok()
    })
    .await;
    assert_eq!(cached_tokens("a").await, Ok(json!(64)));
    let failed = eventually("a condition names the second", async || {
        Some(condition(&get(POOL).await, "AdaptersLoaded"))
            .filter(|found| found["status"] == "False")
    })
    .await;
    let message = failed["message"].as_str().unwrap();
    assert!(
        message.starts_with("cannot load b (b: cannot read /nowhere"),
        "{message}"
    );
    assert_eq!(condition(&get(POOL).await, "Ready")["status"], "True");

    set_adapters(json!([{"name": "a", "path": "/files/two"}])).await;
    eventually("it has other weights", async || {
        (cached_tokens("a").await.unwrap() == 0).then_some(())
    })
    .await;

    set_adapters(Value::Null).await;
    eventually("the worker offers none", async || {
        topology("tuned").await.workers[0]
            .adapters
            .is_empty()
            .then_some(())
    })
    .await;
    assert!(cached_tokens("a").await.unwrap_err().contains("NotFound"));
    assert_eq!(
        pod_names("serving.baton.dev/pool=tuned").await,
        [pod.as_str()]
    );
    assert_eq!(restarts_of(&pod).await, 0);
    run("kubectl delete router/tuned workerpool/tuned configmap/base configmap/one configmap/two")
        .await;
}

async fn set_adapters(adapters: Value) {
    patch(POOL, json!({"model": {"adapters": adapters}})).await;
}

async fn cached_tokens(model: &str) -> Result<Value, String> {
    let request = merged(TinyModel::request(1, 65, 1), json!({"model": model}));
    let mut answer = post("tuned", "completions", request).await?;
    Ok(answer["usage"]["prompt_tokens_details"]["cached_tokens"].take())
}
