//! Drives the cluster as its users do.

use std::process::Stdio;
use std::time::Duration;

use baton_e2e::{TinyModel, merged};
use baton_protocol::topology::Topology;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

pub const TINY_PODS: &str = "serving.baton.dev/pool=tiny";
pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
pub const NAMESPACE: &str = "baton-e2e";

pub fn setting(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run this test through e2e/run"))
}

/// Polls at most once a second. A dozen waits that each start `kubectl` would starve the pods of CPU.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    baton_e2e::poll(what, Duration::from_secs(1), check).await
}

/// Standard output, or standard error if the command fails.
pub async fn attempt(line: &str, input: &str) -> Result<String, String> {
    let mut words = line.split_whitespace();
    let mut command = tokio::process::Command::new(words.next().unwrap());
    command
        .args(["--namespace", NAMESPACE])
        .args(words)
        .current_dir(ROOT);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .await
        .unwrap();
    let output = child.wait_with_output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

pub async fn run(line: &str) -> String {
    attempt(line, "")
        .await
        .unwrap_or_else(|error| panic!("{line}: {error}"))
}

pub async fn get(what: &str) -> Value {
    serde_json::from_str(&run(&format!("kubectl get {what} -o json")).await).unwrap()
}

pub async fn apply(manifest: Value) -> Result<String, String> {
    attempt("kubectl apply -f -", &manifest.to_string()).await
}

pub async fn pod_names(selector: &str) -> Vec<String> {
    let pods = get(&format!("pods -l {selector}")).await;
    let living = pods["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    living
        .map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned())
        .collect()
}

/// Counts terminating pods too.
pub async fn count_pods(selector: &str) -> usize {
    let pods = get(&format!("pods -l {selector}")).await;
    pods["items"].as_array().unwrap().len()
}

pub async fn node_of_first_pod(selector: &str) -> String {
    let pods = get(&format!("pods -l {selector}")).await;
    let node = &pods["items"][0]["spec"]["nodeName"];
    node.as_str().unwrap().to_owned()
}

pub async fn only_pod(resource: &str) -> String {
    let status = get(resource).await["status"].take();
    let selector = status["selector"].as_str().unwrap();
    pod_names(selector).await.remove(0)
}

pub async fn restarts_of(pod: &str) -> u64 {
    let status = get(&format!("pod/{pod}")).await["status"].take();
    let container = &status["containerStatuses"][0];
    container["restartCount"].as_u64().unwrap()
}

/// Null if the resource, as `get` gives it, has no such condition.
pub fn condition(resource: &Value, kind: &str) -> Value {
    let mut conditions = resource["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    let found = conditions.find(|condition| condition["type"] == kind);
    found.cloned().unwrap_or_default()
}

/// Waits for the `Ready` condition of the resource's current generation to have `reason`, and
/// returns its message.
pub async fn await_reason(resource: &str, reason: &str) -> String {
    eventually(&format!("{resource} is {reason}"), async || {
        let found = get(resource).await;
        let ready = condition(&found, "Ready");
        let is_current = found["status"]["observedGeneration"] == found["metadata"]["generation"];
        let message = ready["message"].as_str()?.to_owned();
        (is_current && ready["reason"] == reason).then_some(message)
    })
    .await
}

/// Changes to a WorkerPool that give it SmolLM2.
pub fn model_from_node() -> Value {
    let mount = json!({"name": "model", "mountPath": "/model", "readOnly": true});
    json!({"spec": {
        "model": {"path": "/model"},
        "podTemplate": {"spec": {
            "containers": [{"name": "worker", "volumeMounts": [mount]}],
            "volumes": [{"name": "model", "hostPath": {"path": setting("BATON_E2E_MODEL")}}],
        }},
    }})
}

/// A pool that serves the model `m`, and uses little CPU.
pub fn simulated_pool(name: &str, router: &str, changes: Value) -> Value {
    let spec = json!({"router": router, "model": {"name": "m"}, "engine": {"kind": "Simulated"}});
    let pool = resource("WorkerPool", name, merged(spec, changes));
    merged(pool, model_from_node())
}

pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": baton_crds::API_VERSION,
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    })
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(items)})
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_yaml::Deserializer::from_str(yaml)
        .map(|one| Value::deserialize(one).unwrap())
        .collect()
}

pub fn this_image() -> String {
    setting("BATON_E2E_IMAGE")
}

/// The same binary under another tag.
pub fn next_image() -> String {
    this_image() + "-next"
}

/// Helm's flags for an operator that runs `image`.
pub fn image_values(image: &str) -> String {
    let (repository, tag) = image.rsplit_once(':').unwrap();
    format!("--set-string image.repository={repository},image.tag={tag},image.pullPolicy=Never")
}

pub async fn install_chart(image: &str) {
    let values = image_values(image);
    run(&format!(
        "helm install baton charts/baton --create-namespace --wait {values}"
    ))
    .await;
}

/// Changes a spec.
pub async fn begin_patch(resource: &str, spec: Value) {
    let patch = json!({"spec": spec});
    run(&format!("kubectl patch {resource} --type merge -p {patch}")).await;
}

/// Changes a spec, and returns when that has rolled out.
pub async fn patch(resource: &str, spec: Value) {
    begin_patch(resource, spec).await;
    await_reason(resource, "RolledOut").await;
}

pub async fn post(router: &str, route: &str, request: Value) -> Result<Value, String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/services/{router}:8000/proxy/v1/{route}");
    // Without `-v=8`, kubectl does not show the body of the router's error.
    let command = format!("kubectl create -v=8 --raw {path} -f -");
    let answer = attempt(&command, &request.to_string()).await?;
    Ok(serde_json::from_str(&answer).unwrap())
}

pub async fn topology(router: &str) -> Topology {
    let printed = baton(&format!("status {router} --json")).await.unwrap();
    serde_json::from_str(&printed).unwrap()
}

pub async fn baton(words: &str) -> Result<String, String> {
    baton_e2e::run(
        baton_e2e::baton()
            .args(words.split(' '))
            .args(["--namespace", NAMESPACE]),
    )
    .await
}

/// Two revisions of a model, each small enough for a ConfigMap. A restricted pod may not mount
/// a node's folder.
pub async fn provide_tiny_models() {
    for revision in [1, 2] {
        let model = TinyModel::new(revision);
        run(&format!(
            "kubectl create configmap model-{revision} --from-file {}",
            model.as_ref().display()
        ))
        .await;
    }
}

pub fn tiny_pool(changes: Value) -> Value {
    let mounts = json!([
        {"name": "m1", "mountPath": "/models/1"},
        {"name": "m2", "mountPath": "/models/2"},
    ]);
    let spec = json!({
        "router": "tiny",
        "model": {"name": "m", "path": "/models/1"},
        "engine": {"threads": 1},
        "podTemplate": {"spec": {
            "containers": [{"name": "worker", "volumeMounts": mounts}],
            "volumes": [
                {"name": "m1", "configMap": {"name": "model-1"}},
                {"name": "m2", "configMap": {"name": "model-2"}},
            ],
        }},
    });
    resource("WorkerPool", "tiny", merged(spec, changes))
}

pub async fn remove_everything() {
    let _ = attempt("helm uninstall baton", "").await;
    run("kubectl delete crd routers.serving.baton.dev workerpools.serving.baton.dev").await;
    run(&format!(
        "kubectl delete namespace {NAMESPACE} --wait=false"
    ))
    .await;
}
