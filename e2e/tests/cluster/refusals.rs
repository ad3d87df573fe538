//! What is refused at apply, and how trouble that shows only later is reported.

use baton_e2e::{baton, merged};
use serde_json::{Value, json};

use crate::kubectl::*;

pub async fn test() {
    nonsense_is_refused_as_baton_up_refuses_it().await;
    the_examples_are_accepted().await;
    the_status_has_the_cause_of_trouble().await;
}

async fn nonsense_is_refused_as_baton_up_refuses_it() {
    let pool = |changes| {
        resource(
            "WorkerPool",
            "bad",
            merged(json!({"router": "chat", "model": {"name": "m"}}), changes),
        )
    };
    let engine = |engine| pool(json!({"engine": engine}));
    let adapters =
        |kind, list| pool(json!({"engine": {"kind": kind}, "model": {"adapters": list}}));
    let adapter = json!({"name": "a", "path": "/a"});
    for (manifest, cause) in [
        (pool(json!({"nodes": 0})), "spec.nodes"),
        (pool(json!({"nodes": 2})), "must be 1 for the Native engine"),
        (
            adapters("Native", json!([adapter])),
            "not supported by the Native engine",
        ),
        (
            adapters("VLLM", json!([adapter, adapter])),
            "spec.model.adapters",
        ),
        (adapters("VLLM", json!([{"name": "a"}])), "either a path"),
        (
            adapters("VLLM", json!([{"name": "m", "path": "/a"}])),
            "the model's own name",
        ),
        (
            pool(json!({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}})),
            "at least minReplicas",
        ),
        (
            resource("Router", "bad", json!({"targets": {"firstToken": "0s"}})),
            "above zero",
        ),
        (
            resource("Router", "bad", json!({"targets": {"tokenGap": "50"}})),
            "spec.targets.tokenGap",
        ),
        (
            pool(json!({"rollout": {"maxSurge": "0%"}})),
            "cannot both be 0",
        ),
        (
            pool(json!({"rollout": {"maxSurge": "101%"}})),
            "from 0% to 100%",
        ),
        (
            pool(json!({"disruptionBudget": {}})),
            "either minAvailable or",
        ),
        (
            resource(
                "Router",
                "bad",
                json!({"disruptionBudget": {"minAvailable": 1, "maxUnavailable": 1}}),
            ),
            "either minAvailable or",
        ),
        (pool(json!({"gpuResource": "amd.com/gpu"})), "runs on CUDA"),
        (
            pool(json!({"gpuResource": "gpu", "engine": {"kind": "VLLM"}})),
            "spec.gpuResource",
        ),
        (pool(json!({"replicas": -1})), "spec.replicas"),
        (pool(json!({"replicsa": 1})), "replicsa"),
        (
            pool(json!({"rollout": {"maxSurge": 0}})),
            "cannot both be 0",
        ),
        (
            pool(json!({"gpus": 2})),
            "must be 0 or 1 for the Native engine",
        ),
        (
            pool(json!({"gpus": 1, "engine": {"kind": "Simulated"}})),
            "must be 0 for the Simulated engine",
        ),
        (
            pool(json!({"gpus": 1, "engine": {"threads": 2}})),
            "is for the Native engine on a CPU",
        ),
        (pool(json!({"model": {"path": ""}})), "spec.model.path"),
        (pool(json!({"model": {"replyFormat": "herms"}})), "hermes"),
        (
            pool(json!({"model": {"frontEnd": "Engine"}})),
            "only for the VLLM engine",
        ),
        (
            pool(json!({"model": {"tokenSecretRef": {"name": "", "key": "k"}}})),
            "spec.model.tokenSecretRef",
        ),
        (
            pool(json!({"kvCache": {"device": "1GB"}})),
            "spec.kvCache.device",
        ),
        (pool(json!({"kvCache": {"blockSize": 15}})), "must be even"),
        (
            pool(json!({"kvCache": {"pool": {"url": "valkey:6379"}}})),
            "must be redis://",
        ),
        (engine(json!({"image": "x"})), "spec.engine.image"),
        (engine(json!({"args": ["x"]})), "spec.engine.args"),
        (engine(json!({"transfer": "Nixl"})), "spec.engine.transfer"),
        (
            pool(json!({"model": {"frontEnd": "Engine"}})),
            "spec.model.frontEnd",
        ),
        (
            engine(json!({"kind": "SGLang", "transfer": "Nixl"})),
            "spec.engine.transfer",
        ),
        (engine(json!({"speedup": 2})), "spec.engine.speedup"),
        (
            resource("Router", "7up", json!({})),
            "starting with a letter",
        ),
        (
            resource("Router", "a.b", json!({})),
            "starting with a letter",
        ),
        (resource("Router", &"a".repeat(56), json!({})), "at most 55"),
        (
            resource("Router", "a-workers", json!({})),
            "must not end in -workers",
        ),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, manifest.to_string()).unwrap();
        let locally = baton_e2e::run(baton().arg("up").arg("-f").arg(file.path()))
            .await
            .unwrap_err();
        for error in [apply(manifest).await.unwrap_err(), locally] {
            assert!(error.contains(cause), "{error:?} lacks {cause:?}");
        }
    }
}

/// Kinds that the cluster lacks can only be parsed. The values in them go through the chart's
/// schema.
async fn the_examples_are_accepted() {
    let mut known = documents(&run("kubectl kustomize examples/kustomize").await);
    assert_eq!(known[1]["spec"]["router"], "staging-chat");
    for file in [
        "argocd",
        "autoscaling",
        "flux",
        "gateway",
        "moe-two-nodes",
        "sglang-gpu",
        "sized-by-targets",
        "vllm-gpu",
    ] {
        let yaml = std::fs::read_to_string(format!("{ROOT}/examples/{file}.yaml")).unwrap();
        for mut document in documents(&yaml) {
            if let Some(values) = document
                .pointer("/spec/values")
                .or(document.pointer("/spec/source/helm/valuesObject"))
            {
                attempt("helm template charts/baton --values -", &values.to_string())
                    .await
                    .unwrap();
            }
            let served = ["v1", "networking.k8s.io/v1", baton_crds::API_VERSION];
            if served.contains(&document["apiVersion"].as_str().unwrap()) {
                document["metadata"]["namespace"] = Value::Null;
                known.push(document);
            }
        }
    }
    attempt(
        "kubectl apply --dry-run=server -f -",
        &list(known).to_string(),
    )
    .await
    .unwrap();
}

fn pool_with_too_little_memory() -> Value {
    let spec = json!({
        "router": "odd",
        "model": {"name": "tight"},
        "kvCache": {"device": "1Gi", "host": "2Gi"},
    });
    let mut pool = merged(resource("WorkerPool", "tight", spec), model_from_node());
    let container = &mut pool["spec"]["podTemplate"]["spec"]["containers"][0];
    container["resources"] = json!({"limits": {"memory": "800Mi"}, "requests": {"cpu": "10m"}});
    pool
}

/// All at once, which also shows that no broken resource holds up another.
async fn the_status_has_the_cause_of_trouble() {
    let pool = |name, changes| {
        resource(
            "WorkerPool",
            name,
            merged(
                json!({"router": "odd", "model": {"name": "m", "path": "/absent"}}),
                changes,
            ),
        )
    };
    apply(pool("no-model", json!({}))).await.unwrap();
    await_reason("workerpool/no-model", "RouterNotFound").await;
    run("kubectl create service clusterip odd --tcp 1").await;
    apply(resource("Router", "odd", Value::Null)).await.unwrap();
    assert!(
        await_reason("router/odd", "ApplyFailed")
            .await
            .contains("Service odd exists and belongs to something else")
    );
    run("kubectl delete service odd").await;

    // Baton's image stands in for an engine's, and shows that the copied binary runs there.
    let in_stock_image = |kind, gpus| {
        let engine = json!({"kind": kind, "image": this_image(), "args": ["--seed=1"]});
        json!({"gpus": gpus, "engine": engine})
    };
    let absent_redis = json!({"kvCache": {"pool": {"url": "redis://127.0.0.1:1"}}});
    apply(list([
        merged(
            pool("no-vllm", in_stock_image("VLLM", 2)),
            model_from_node(),
        ),
        merged(
            pool("no-sglang", in_stock_image("SGLang", 0)),
            model_from_node(),
        ),
        simulated_pool("no-redis", "odd", absent_redis),
        pool_with_too_little_memory(),
        pool("no-gpus", json!({"gpus": 999, "engine": {"kind": "VLLM"}})),
        pool("no-image", json!({"image": "localhost/absent:1"})),
        pool("no-claim", json!({"model": {"cacheClaimName": "models"}})),
        pool(
            "no-token",
            json!({"model": {"tokenSecretRef": {"name": "hub", "key": "token"}}}),
        ),
        pool(
            "misspelt",
            json!({"podTemplate": {"spec": {"nodeSelectr": {"a": "b"}}}}),
        ),
        resource(
            "Router",
            "no-keys",
            json!({"apiKeysSecretRef": {"name": "keys"}}),
        ),
    ]))
    .await
    .unwrap();
    for (name, reason, cause) in [
        (
            "workerpool/no-model",
            "Crashed",
            "model.path /absent is not a folder",
        ),
        ("workerpool/no-vllm", "Crashed", "no `vllm` on PATH"),
        ("workerpool/no-sglang", "Crashed", "no `sglang` on PATH"),
        ("workerpool/no-gpus", "Unschedulable", "nvidia.com/gpu"),
        (
            "workerpool/no-image",
            "ImagePullFailed",
            "localhost/absent:1",
        ),
        (
            "workerpool/no-claim",
            "Unschedulable",
            "persistentvolumeclaim \"models\" not found",
        ),
        (
            "workerpool/no-token",
            "ContainerConfigInvalid",
            "secret \"hub\" not found",
        ),
        ("workerpool/misspelt", "ApplyFailed", "nodeSelectr"),
        (
            "router/no-keys",
            "VolumeMissing",
            "secret \"keys\" not found",
        ),
    ] {
        eventually(&format!("{name} says {cause}"), async || {
            await_reason(name, reason)
                .await
                .contains(cause)
                .then_some(())
        })
        .await;
        let recorded = async || {
            run(&format!("kubectl events --types Warning --for {name}"))
                .await
                .contains(reason)
                .then_some(())
        };
        eventually(&format!("{name} has an event"), recorded).await;
    }
    run("kubectl wait workerpool/no-gpus --for=condition=Reconciling").await;
    run("kubectl wait workerpool/no-image workerpool/misspelt --for=condition=Stalled").await;
    let unrouted = condition(&get("workerpool/no-image").await, "CacheAwareRouting");
    assert_eq!(unrouted["reason"], "NoWorkers");
    run("kubectl wait workerpool/tight --for=condition=CachesFit=False --timeout=120s").await;
    let request = json!({"model": "tight", "prompt": "Hello", "max_tokens": 1});
    post("odd", "completions", request).await.unwrap();
    run("kubectl wait workerpool/no-redis --for=condition=BlocksManaged=False --timeout=120s")
        .await;
    let no_redis = get("workerpool/no-redis").await;
    assert_eq!(condition(&no_redis, "CacheAwareRouting")["status"], "True");
    let blocks = condition(&no_redis, "BlocksManaged");
    let message = blocks["message"].as_str().unwrap();
    assert!(message.contains("the pool tier is degraded"), "{blocks}");
}
