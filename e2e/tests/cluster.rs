//! The chart and the quickstart on a real cluster. It needs `kubectl`, `helm` and:
//!
//! - `KUBECONFIG`, for a cluster without Baton;
//! - `BATON_E2E_IMAGE`, an image that every node has loaded;
//! - `BATON_E2E_MODEL`, the folder on every node that holds SmolLM2, since pods may have no outside network.
//!
//! It reaches pods through the API server's proxy, so it needs no route to them.

use std::process::Stdio;

use baton_e2e::{SMOLLM2, eventually, merged};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const NAMESPACE: &str = "baton-e2e";

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run this test through e2e/run"))
}

/// Standard output, or standard error if the command fails.
async fn attempt(line: &str, input: &str) -> Result<String, String> {
    let mut words = line.split_whitespace();
    let mut command = tokio::process::Command::new(words.next().unwrap());
    command.args(["--namespace", NAMESPACE]).args(words).current_dir(ROOT);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

async fn run(line: &str) -> String {
    attempt(line, "").await.unwrap_or_else(|error| panic!("{line}: {error}"))
}

async fn get(what: &str) -> Value {
    serde_json::from_str(&run(&format!("kubectl get {what} -o json")).await).unwrap()
}

async fn apply(manifest: Value) -> Result<String, String> {
    attempt("kubectl apply -f -", &manifest.to_string()).await
}

async fn pod_names(selector: &str) -> Vec<String> {
    let pods = get(&format!("pods -l {selector}")).await;
    let living = pods["items"].as_array().unwrap().iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    living.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

/// Waits for the `Ready` condition of the resource's current generation to have `reason`, and returns its message.
async fn await_reason(resource: &str, reason: &str) -> String {
    eventually(&format!("{resource} is {reason}"), async || {
        let found = get(resource).await;
        let condition = &found["status"]["conditions"][0];
        let current = found["status"]["observedGeneration"] == found["metadata"]["generation"];
        (current && condition["reason"] == reason).then(|| condition["message"].as_str().unwrap().to_owned())
    })
    .await
}

async fn ask_through_the_service() -> Result<Value, String> {
    let request = json!({"model": SMOLLM2, "temperature": 0, "messages": [{"role": "user", "content": "What is the capital of France?"}]});
    let path = format!("/api/v1/namespaces/{NAMESPACE}/services/chat:8000/proxy/v1/chat/completions");
    Ok(serde_json::from_str(&attempt(&format!("kubectl create --raw {path} -f -"), &request.to_string()).await?)
        .unwrap())
}

fn model_from_node() -> Value {
    json!({"spec": {
        "model": {"path": "/model"},
        "podTemplate": {"spec": {
            "containers": [{"name": "worker", "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": true}]}],
            "volumes": [{"name": "model", "hostPath": {"path": setting("BATON_E2E_MODEL")}}],
        }},
    }})
}

/// The quickstart as shipped, with the model mounted from the node.
fn quickstart() -> Value {
    let documents = serde_yaml::Deserializer::from_str(include_str!("../../examples/quickstart.yaml"))
        .map(|one| Value::deserialize(one).unwrap());
    let items: Vec<_> = documents
        .map(|item| if item["kind"] == "WorkerPool" { merged(item, model_from_node()) } else { item })
        .collect();
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": baton_crds::API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// One test, because each stage needs the cluster as the one before left it.
#[tokio::test]
async fn the_quickstart_installs_serves_scales_and_leaves_nothing_behind() {
    let image = setting("BATON_E2E_IMAGE");
    let (repository, tag) = image.rsplit_once(':').unwrap();
    let values = format!("image.repository={repository},image.tag={tag},image.pullPolicy=Never");
    run(&format!("helm install baton charts/baton --create-namespace --wait --set-string {values}")).await;
    const EVERYTHING: &str = "kubectl get all,secrets,serviceaccounts,roles,rolebindings,endpointslices -o name";
    let before = run(EVERYTHING).await;

    serves().await;
    scales().await;
    keeps_blocks_on_a_node_and_clears_them().await;
    refuses_nonsense().await;
    reports_the_cause_of_trouble().await;

    run("kubectl delete -f examples/quickstart.yaml").await;
    eventually("all children are gone", async || (run(EVERYTHING).await == before).then_some(())).await;
    run("helm uninstall baton --wait").await;
    run("kubectl delete crd routers.serving.baton.dev workerpools.serving.baton.dev").await;
    run(&format!("kubectl delete namespace {NAMESPACE} --wait=false")).await;
}

async fn serves() {
    apply(quickstart()).await.unwrap();
    run("kubectl wait baton --all --for=condition=Ready --timeout=180s").await;
    let answer = ask_through_the_service().await.unwrap();
    assert_eq!(answer["choices"][0]["message"]["content"], "The capital of France is Paris.");

    let router = pod_names("serving.baton.dev/router=chat").await.remove(0);
    let admin = format!("kubectl get --raw /api/v1/namespaces/{NAMESPACE}/pods/{router}:9000/proxy");
    assert!(run(&format!("{admin}/metrics")).await.contains("baton_responses_total{code=\"200\"} 1"));
    assert!(attempt(&format!("{admin}/topology"), "").await.is_err(), "the topology needs the fleet token");

    let explain = ["explain", answer["id"].as_str().unwrap(), "--namespace", NAMESPACE];
    let explanation = baton_e2e::run(baton_e2e::baton().args(explain)).await.unwrap();
    assert!(explanation.contains("* chat-decode-") && explanation.contains(" chat-prefill-"), "{explanation}");

    let table = run("kubectl get baton").await.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(table.contains("NAME ROUTER ROLE MODEL DESIRED AVAILABLE READY REASON AGE"), "{table}");
    assert!(table.contains(&format!("chat-prefill chat Prefill {SMOLLM2} 1 1 True RolledOut")), "{table}");
    assert_eq!(attempt("kubectl diff -f -", &quickstart().to_string()).await, Ok(String::new()));
}

async fn scales() {
    const DECODERS: &str = "serving.baton.dev/pool=chat-decode";
    let first = pod_names(DECODERS).await;
    run("kubectl scale workerpool chat-decode --replicas 2").await;
    await_reason("workerpool/chat-decode", "RolledOut").await;
    let scale = get("workerpool chat-decode --subresource scale").await;
    assert_eq!(scale["status"], json!({"replicas": 2, "selector": DECODERS}));
    assert!(pod_names(DECODERS).await.contains(&first[0]), "scaling restarted a worker");

    run("kubectl scale workerpool chat-decode --replicas 0").await;
    eventually("the router has no decode worker", async || ask_through_the_service().await.err()).await;
    let models =
        run(&format!("kubectl get --raw /api/v1/namespaces/{NAMESPACE}/services/chat:8000/proxy/v1/models")).await;
    assert!(models.contains(SMOLLM2), "an empty pool is still known");

    run("kubectl scale workerpool chat-decode --replicas 1").await;
    await_reason("workerpool/chat-decode", "RolledOut").await;
    let answer = ask_through_the_service().await.unwrap();
    assert_eq!(
        answer["usage"]["prompt_tokens_details"]["cached_tokens"], 32,
        "a new decode pod gets the prefill pod's cached blocks"
    );
}

async fn keeps_blocks_on_a_node_and_clears_them() {
    const PREFILLERS: &str = "serving.baton.dev/pool=chat-prefill";
    let node = get(&format!("pods -l {PREFILLERS}")).await["items"][0]["spec"]["nodeName"].take();
    let on_node = json!({
        "kvCache": {"disk": {"size": "64Mi", "path": format!("{}-blocks", setting("BATON_E2E_MODEL"))}},
        "podTemplate": {"spec": {"nodeName": node}},
    });
    for (pool, spec) in [("chat-prefill", on_node), ("chat-decode", json!({"kvCache": {"disk": {"size": "64Mi"}}}))] {
        run(&format!("kubectl patch workerpool {pool} --type merge -p {}", json!({"spec": spec}))).await;
        await_reason(&format!("workerpool/{pool}"), "RolledOut").await;
    }
    let baton = async |words: &str| {
        baton_e2e::run(baton_e2e::baton().args(words.split(' ')).args(["--namespace", NAMESPACE])).await
    };
    let await_two_with = async |disk_blocks: u64| {
        eventually(&format!("both workers have {disk_blocks} blocks on disk"), async || {
            let topology: Value = serde_json::from_str(&baton("status chat --json").await.unwrap()).unwrap();
            let workers = topology["workers"].as_array().unwrap();
            let has_them =
                |worker: &Value| worker["state"] == "Ready" && worker["cached_blocks"]["disk"] == disk_blocks;
            (workers.len() == 2 && workers.iter().all(has_them) && topology["unreachable"] == json!([])).then_some(())
        })
        .await
    };
    await_two_with(0).await;
    ask_through_the_service().await.unwrap();
    await_two_with(2).await;
    for replicas in [0, 1] {
        run(&format!("kubectl scale workerpool chat-prefill --replicas {replicas}")).await;
        let pods = async || get(&format!("pods -l {PREFILLERS}")).await["items"].as_array().unwrap().len();
        eventually("the pool has scaled", async || (pods().await == replicas).then_some(())).await;
    }
    await_two_with(2).await;
    assert_eq!(baton("clear").await.unwrap().matches(" cleared\n").count(), 2);
    assert_eq!(ask_through_the_service().await.unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    assert!(baton("status absent").await.unwrap_err().contains("{\"chat\"}"));
}

async fn refuses_nonsense() {
    let pool =
        |changes| resource("WorkerPool", "bad", merged(json!({"router": "chat", "model": {"name": "m"}}), changes));
    for (manifest, cause) in [
        (pool(json!({"replicas": -1})), "spec.replicas"),
        (pool(json!({"kvCache": {"device": "1GB"}})), "spec.kvCache.device"),
        (pool(json!({"rollout": {"maxSurge": 0}})), "cannot both be 0"),
        (pool(json!({"replicsa": 1})), "replicsa"),
        (resource("Router", "7.chat", json!({})), "starting with a letter"),
    ] {
        let error = apply(manifest).await.unwrap_err();
        assert!(error.contains(cause), "{error:?} lacks {cause:?}");
    }
}

async fn reports_the_cause_of_trouble() {
    let pool = |changes| {
        resource(
            "WorkerPool",
            "odd",
            merged(json!({"router": "odd", "model": {"name": "m", "path": "/absent"}}), changes),
        )
    };
    apply(pool(json!({}))).await.unwrap();
    await_reason("workerpool/odd", "RouterNotFound").await;

    run("kubectl create service clusterip odd --tcp 1").await;
    apply(resource("Router", "odd", Value::Null)).await.unwrap();
    assert!(
        await_reason("router/odd", "ApplyFailed").await.contains("Service odd exists and belongs to something else")
    );
    run("kubectl delete service odd").await;
    await_reason("router/odd", "RolledOut").await;
    let named = async || {
        await_reason("workerpool/odd", "Crashed").await.contains("model.path /absent is not a folder").then_some(())
    };
    eventually("the status has the worker's error", named).await;

    // Baton's image stands in for vLLM's, and shows that the copied binary runs there.
    let in_stock_image = json!({"kind": "VLLM", "image": setting("BATON_E2E_IMAGE")});
    run("kubectl delete workerpool odd --cascade=foreground").await;
    apply(merged(pool(json!({"gpus": 2, "engine": in_stock_image})), model_from_node())).await.unwrap();
    let named = async || await_reason("workerpool/odd", "Crashed").await.contains("no `vllm` on PATH").then_some(());
    eventually("the worker looks for vLLM", named).await;

    run("kubectl delete workerpool odd --cascade=foreground").await;
    let tiered = json!({"engine": {"kind": "Simulated"}, "kvCache": {"pool": {"url": "redis://127.0.0.1:1"}}});
    apply(merged(pool(tiered), model_from_node())).await.unwrap();
    run("kubectl wait workerpool/odd --for=condition=BlocksManaged=False --timeout=120s").await;
    let conditions = get("workerpool/odd").await["status"]["conditions"].take();
    assert_eq!([&conditions[1]["type"], &conditions[1]["status"]], ["CacheAwareRouting", "True"]);
    assert!(conditions[2]["message"].as_str().unwrap().contains("the pool tier is degraded"), "{conditions}");

    run("kubectl delete workerpool odd --cascade=foreground").await;
    apply(pool(json!({"gpus": 999}))).await.unwrap();
    assert!(await_reason("workerpool/odd", "Unschedulable").await.contains("nvidia.com/gpu"));
    run("kubectl delete workerpool/odd router/odd").await;
}
