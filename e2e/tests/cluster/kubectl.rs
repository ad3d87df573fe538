//! Drives the cluster as its users do.

use std::process::Stdio;

use baton_e2e::{TinyModel, eventually, merged};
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

/// Waits for the `Ready` condition of the resource's current generation to have `reason`, and returns its message.
pub async fn await_reason(resource: &str, reason: &str) -> String {
    eventually(&format!("{resource} is {reason}"), async || {
        let found = get(resource).await;
        let condition = &found["status"]["conditions"][0];
        let current = found["status"]["observedGeneration"] == found["metadata"]["generation"];
        (current && condition["reason"] == reason)
            .then(|| condition["message"].as_str().unwrap().to_owned())
    })
    .await
}

pub fn model_from_node() -> Value {
    json!({"spec": {
        "model": {"path": "/model"},
        "podTemplate": {"spec": {
            "containers": [{"name": "worker", "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": true}]}],
            "volumes": [{"name": "model", "hostPath": {"path": setting("BATON_E2E_MODEL")}}],
        }},
    }})
}

pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": baton_crds::API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(items)})
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_yaml::Deserializer::from_str(yaml)
        .map(|one| Value::deserialize(one).unwrap())
        .collect()
}

pub fn image_values(suffix: &str) -> String {
    let image = setting("BATON_E2E_IMAGE");
    let (repository, tag) = image.rsplit_once(':').unwrap();
    format!(
        "--set-string image.repository={repository},image.tag={tag}{suffix},image.pullPolicy=Never"
    )
}

/// Changes a spec, and returns when that has rolled out.
pub async fn patch(resource: &str, spec: Value) {
    run(&format!(
        "kubectl patch {resource} --type merge -p {}",
        json!({"spec": spec})
    ))
    .await;
    await_reason(resource, "RolledOut").await;
}

pub async fn post(router: &str, route: &str, request: Value) -> Result<Value, String> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/services/{router}:8000/proxy/v1/{route}");
    Ok(serde_json::from_str(
        &attempt(
            &format!("kubectl create --raw {path} -f -"),
            &request.to_string(),
        )
        .await?,
    )
    .unwrap())
}

pub async fn baton(words: &str) -> Result<String, String> {
    baton_e2e::run(
        baton_e2e::baton()
            .args(words.split(' '))
            .args(["--namespace", NAMESPACE]),
    )
    .await
}

/// Two revisions of a model, each small enough for a ConfigMap. A restricted pod may not mount a node's folder.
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
    let volumes = [1, 2]
        .map(|revision| json!({"name": format!("m{revision}"), "configMap": {"name": format!("model-{revision}")}}));
    let mounts =
        [1, 2].map(|revision| json!({"name": format!("m{revision}"), "mountPath": format!("/models/{revision}")}));
    let pod = json!({"spec": {"containers": [{"name": "worker", "volumeMounts": mounts}], "volumes": volumes}});
    let spec = json!({"router": "tiny", "model": {"name": "m", "path": "/models/1"}, "engine": {"threads": 1}, "podTemplate": pod});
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
