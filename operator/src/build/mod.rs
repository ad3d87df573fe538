//! What a resource's children should be. Nothing here talks to a cluster.

mod merge;
mod pool;
mod probes;
mod router;
#[cfg(test)]
mod tests;

use baton_crds::names::{FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET};
use baton_crds::{PodTemplate, Status};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::merge::merge;
use self::probes::Probes;

pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "baton-operator");
/// On a Deployment: its [`Rollout`].
pub const ROLLOUT_ANNOTATION: &str = "serving.baton.dev/rollout";

const FLEET_TOKEN_FOLDER: &str = "/etc/baton/fleet";
/// The `nonroot` user of distroless images.
const USER: u32 = 65532;
/// Time for long answers to finish. A pod with none under way stops at once.
const GRACE_SECONDS: u32 = 300;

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
    type Spec: Serialize + DeserializeOwned + PartialEq;

    /// The spec, with the fields that do not bear on a pod at their defaults.
    fn pod_inputs(&self) -> Self::Spec;
    fn deployment_name(&self) -> String;
    /// The Deployment's `spec`, without its selector and its template.
    fn scaling(&self) -> Value;
    /// What this kind adds to the common pod, whose container is named by [`Self::container`].
    fn pod_spec(&self) -> Value;
    /// Unless `has_operators_image`, the pod may run any release of Baton.
    fn probes(&self, has_operators_image: bool) -> Probes;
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

/// A pod template, and what it was made from. It stands until that changes, so that a new operator, with another image
/// or another idea of a pod, restarts nothing.
#[derive(Serialize, Deserialize)]
struct Rollout<Spec> {
    inputs: Spec,
    image: String,
    template: Value,
}

fn rollout_of<K: Workload>(deployment: &Deployment) -> Option<Rollout<K::Spec>> {
    serde_json::from_str(deployment.annotations().get(ROLLOUT_ANNOTATION)?).ok()
}

pub fn image_of<K: Workload>(deployment: &Deployment) -> Option<String> {
    rollout_of::<K>(deployment).map(|rollout| rollout.image)
}

pub fn supporting_children<K: Workload>(resource: &K) -> Vec<Value> {
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": resource.deployment_name()},
        "spec": {"selector": selector(resource), "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"},
    });
    resource
        .other_children()
        .into_iter()
        .chain([budget])
        .map(|child| owned(resource, child))
        .collect()
}

pub fn deployment<K: Workload>(resource: &K, images: &Images, live: Option<&Deployment>) -> Value {
    let inputs = resource.pod_inputs();
    let rollout = live
        .and_then(rollout_of::<K>)
        .filter(|rollout| rollout.inputs == inputs)
        .unwrap_or_else(|| {
            let container = resource.container();
            // A Deployment that was deleted by hand comes back with the image that it had.
            let recorded = resource.status().filter(|status| {
                live.is_none() && Some(status.observed_generation) == resource.meta().generation
            });
            let kept = [
                container.image,
                recorded.map(|status| status.image.as_str()),
            ];
            let image = match kept.into_iter().flatten().find(|image| !image.is_empty()) {
                Some(image) => image.to_owned(),
                None if container.needs_cuda => format!("{}-cuda", images.default),
                None => images.default.clone(),
            };
            Rollout {
                inputs,
                template: pod_template(resource, &image, images),
                image,
            }
        });
    let metadata = json!({"name": resource.deployment_name(), "annotations": {ROLLOUT_ANNOTATION: json!(rollout).to_string()}});
    let mut spec = resource.scaling();
    (spec["selector"], spec["template"]) = (selector(resource), rollout.template);
    owned(
        resource,
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}),
    )
}

fn selector<K: Workload>(resource: &K) -> Value {
    json!({"matchLabels": {K::POD_LABEL: resource.name_any()}})
}

fn pod_template<K: Workload>(resource: &K, image: &str, images: &Images) -> Value {
    let pull_policy = &images.pull_policy;
    let container = resource.container();
    let overrides = json!(container.overrides.cloned().unwrap_or_default());
    let grace = overrides["spec"]["terminationGracePeriodSeconds"]
        .as_u64()
        .unwrap_or(GRACE_SECONDS.into());
    let is_operators = image == images.default || image == format!("{}-cuda", images.default);
    let probes = resource.probes(is_operators && !replaces_an_image(&overrides, container.name));
    let mut template = json!({"spec": {
        "terminationGracePeriodSeconds": grace,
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
                {"name": "BATON_GRACE_SECONDS", "value": grace.to_string()},
                {"name": "BATON_LOG_FORMAT", "value": "json"},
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
    let probes = json!({
        "startupProbe": probes.startup,
        "readinessProbe": probes.readiness,
        "livenessProbe": probes.liveness,
    });
    merge(&mut template["spec"]["containers"][0], probes);
    for init in template["spec"]
        .get_mut("initContainers")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        merge(
            init,
            json!({"image": image, "imagePullPolicy": pull_policy}),
        );
    }
    merge(&mut template, overrides);
    // Last, because the Deployment and the Service select by it.
    merge(
        &mut template,
        json!({"metadata": {"labels": {K::POD_LABEL: resource.name_any()}}}),
    );
    template
}

/// Whether a `podTemplate` names an image for a container that Baton's binary may come from.
fn replaces_an_image(overrides: &Value, container: &str) -> bool {
    let has_image = |list: &str, name: &str| {
        let mut containers = overrides["spec"][list].as_array().into_iter().flatten();
        containers.any(|container| container["name"] == name && !container["image"].is_null())
    };
    has_image("containers", container) || has_image("initContainers", "install-baton")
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
fn config(spec: impl baton_crds::Spec) -> String {
    spec.to_json().to_string().replace('$', "\\u0024")
}

pub fn digest(value: &Value) -> String {
    blake3::hash(value.to_string().as_bytes()).to_hex()[..16].to_owned()
}
