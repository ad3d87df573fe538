//! What a resource's children should be. Nothing here talks to a cluster.

mod merge;
mod pool;
mod router;
#[cfg(test)]
mod tests;

use baton_crds::names::{FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET};
use baton_crds::{PodTemplate, Status};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::merge::merge;

pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "baton-operator");
/// On a Deployment: the image chosen for it, and a digest of its template apart from that choice.
pub const IMAGE_ANNOTATION: &str = "serving.baton.dev/image";
const TEMPLATE_ANNOTATION: &str = "serving.baton.dev/template";

const FLEET_TOKEN_FOLDER: &str = "/etc/baton/fleet";
/// The `nonroot` user of distroless images.
const USER: u32 = 65532;

/// The operator's own image, which pods run unless their resource names another.
#[derive(Debug, Clone)]
pub struct Images {
    pub default: String,
    pub pull_policy: String,
}

/// A resource that runs as one Deployment.
pub trait Workload:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + DeserializeOwned
    + Clone
    + std::fmt::Debug
    + Send
    + Sync
    + 'static
{
    const POD_LABEL: &'static str;

    fn deployment_name(&self) -> String;
    /// The Deployment's `spec`, without its selector and its template.
    fn scaling(&self) -> Value;
    /// What this kind adds to the common pod, whose container is named by [`Self::container`].
    fn pod_spec(&self) -> Value;
    fn container(&self) -> Container<'_>;
    /// Children other than the Deployment, without the metadata that all share.
    fn other_children(&self) -> Vec<Value>;
    fn status(&self) -> Option<&Status>;
    /// The Router that it needs.
    fn router(&self) -> Option<&str>;

    fn selector(&self) -> String {
        format!("{}={}", Self::POD_LABEL, self.name_any())
    }
}

pub struct Container<'a> {
    /// Also the `baton` command that it runs.
    pub name: &'static str,
    pub config: String,
    pub image: Option<&'a str>,
    pub needs_cuda: bool,
    pub overrides: Option<&'a PodTemplate>,
}

pub fn supporting_children<K: Workload>(resource: &K) -> Vec<Value> {
    resource.other_children().into_iter().map(|child| owned(resource, child)).collect()
}

/// Running pods keep their image across operator upgrades, until something else restarts them anyway.
pub fn deployment<K: Workload>(resource: &K, images: &Images, live: Option<&Deployment>) -> Value {
    let container = resource.container();
    let chosen = container.image.filter(|image| !image.is_empty());
    let template_digest = digest(&pod_template(resource, chosen.unwrap_or_default(), &images.pull_policy));
    let unchanged =
        live.map(ResourceExt::annotations).filter(|notes| notes.get(TEMPLATE_ANNOTATION) == Some(&template_digest));
    let image = match chosen.or(unchanged.and_then(|notes| notes.get(IMAGE_ANNOTATION)).map(String::as_str)) {
        Some(image) => image.to_owned(),
        None if container.needs_cuda => format!("{}-cuda", images.default),
        None => images.default.clone(),
    };
    let mut spec = resource.scaling();
    spec["selector"] = json!({"matchLabels": {K::POD_LABEL: resource.name_any()}});
    spec["template"] = pod_template(resource, &image, &images.pull_policy);
    let metadata = json!({"name": resource.deployment_name(), "annotations": {IMAGE_ANNOTATION: image, TEMPLATE_ANNOTATION: template_digest}});
    owned(resource, json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}))
}

fn pod_template<K: Workload>(resource: &K, image: &str, pull_policy: &str) -> Value {
    let container = resource.container();
    let mut template = json!({"spec": {
        // A Service named `baton` would otherwise put BATON_* variables into every pod.
        "enableServiceLinks": false,
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [{
            "name": container.name,
            "image": image,
            "imagePullPolicy": pull_policy,
            "args": [container.name],
            "env": [
                {"name": "BATON_SPEC", "value": container.config},
                {"name": "BATON_FLEET_TOKEN_FILE", "value": format!("{FLEET_TOKEN_FOLDER}/{FLEET_TOKEN_KEY}")},
                {"name": "BATON_ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                {"name": "BATON_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            ],
            "securityContext": locked_down(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "baton-fleet-token", "mountPath": FLEET_TOKEN_FOLDER, "readOnly": true}],
        }],
        "volumes": [{"name": "baton-fleet-token", "secret": {"secretName": FLEET_TOKEN_SECRET}}],
    }});
    merge(&mut template, json!({"spec": resource.pod_spec()}));
    for init in template["spec"].get_mut("initContainers").and_then(Value::as_array_mut).into_iter().flatten() {
        merge(init, json!({"image": image, "imagePullPolicy": pull_policy}));
    }
    merge(&mut template, json!(container.overrides.cloned().unwrap_or_default()));
    // Last, because the Deployment and the Service select by it.
    merge(&mut template, json!({"metadata": {"labels": {K::POD_LABEL: resource.name_any()}}}));
    template
}

fn locked_down() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

fn owned<K: Workload>(resource: &K, mut child: Value) -> Value {
    let metadata = json!({
        "namespace": resource.namespace(),
        "labels": {MANAGED_BY.0: MANAGED_BY.1, K::POD_LABEL: resource.name_any()},
        "ownerReferences": [resource.controller_owner_ref(&())],
    });
    merge(&mut child["metadata"], metadata);
    child
}

/// A spec as the value of an environment variable, in which the kubelet would expand `$(NAME)`.
fn config(spec: impl Serialize) -> String {
    json!(spec).to_string().replace('$', "\\u0024")
}

pub fn digest(value: &Value) -> String {
    blake3::hash(value.to_string().as_bytes()).to_hex()[..16].to_owned()
}
