//! The Deployment that runs a resource's pods, and the choice of when to restart them.

use baton_crds::Spec;
use k8s_openapi::api::apps::v1::{
    Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::owner::{Child, Owner, child_metadata, pod_selector};
use crate::pod;

/// On a Deployment: its [`TemplateRecord`].
pub const RECORD_ANNOTATION: &str = "serving.baton.dev/rollout";
const RECORD_VERSION: u32 = 2;

/// The operator's own image, which pods run unless their resource names another.
#[derive(Debug, Clone)]
pub struct OperatorImage {
    pub name: String,
    /// For every image of Baton that a pod runs.
    pub pull_policy: String,
    /// For the Native engine with GPUs, in place of `name` with `-cuda`.
    pub cuda_name: Option<String>,
    /// Whether pods name their user and group. OpenShift chooses them instead.
    pub has_fixed_user: bool,
    /// Whether running pods are replaced to take it up.
    pub upgrades_pods: bool,
}

impl OperatorImage {
    fn with_cuda(&self) -> String {
        match &self.cuda_name {
            Some(name) => name.clone(),
            // A digest names one image, and has no variant.
            None if self.name.contains('@') => self.name.clone(),
            None => format!("{}-cuda", self.name),
        }
    }

    /// The image that the resource's next pods get, unless it pins one.
    pub fn for_pods_of(&self, owner: &impl Owner) -> String {
        if owner.needs_cuda_image() {
            self.with_cuda()
        } else {
            self.name.clone()
        }
    }
}

/// A pod template, and what it was made from. The template is kept until its inputs change, so that
/// a new operator restarts nothing, although it has another image and may build other pods.
#[derive(Serialize, Deserialize)]
struct TemplateRecord {
    /// The first release wrote none.
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u32>,
    inputs: Value,
    image: String,
    template: Value,
}

impl TemplateRecord {
    fn of(deployment: &Deployment) -> Option<Self> {
        serde_json::from_str(deployment.annotations().get(RECORD_ANNOTATION)?).ok()
    }

    fn new<K: Owner>(owner: &K, image: pod::Image) -> Self {
        let mut template = owner.pod_template(&image);
        // After the `podTemplate`, because the Deployment and the Service select by this label.
        pod::set_label(&mut template, K::LABEL, &owner.name_any());
        pod::spread_over_nodes(&mut template, K::LABEL, &owner.name_any());
        Self {
            version: Some(RECORD_VERSION),
            inputs: owner.pod_inputs().to_json(),
            image: image.name,
            template,
        }
    }

    /// Compares specs, not JSON, so that a field which the record lacks counts as its default.
    fn is_current<K: Owner>(&self, owner: &K) -> bool {
        let wanted = match self.version {
            Some(_) => owner.pod_inputs(),
            None => owner.pod_inputs_of_the_first_release(),
        };
        K::Spec::deserialize(&self.inputs).is_ok_and(|inputs| K::pods_will_do(inputs, &wanted))
    }
}

/// The Deployment that a resource should have.
pub struct DeploymentPlan {
    /// Without its pod template, which may have fields that this type lacks.
    deployment: Deployment,
    template: Value,
}

impl DeploymentPlan {
    pub fn new<K: Owner>(owner: &K, operator: &OperatorImage, live: Option<&Deployment>) -> Self {
        let is_due = |record: &TemplateRecord| {
            operator.upgrades_pods
                && owner.pinned_image().is_none()
                && record.image != operator.for_pods_of(owner)
        };
        let record = match live.and_then(TemplateRecord::of) {
            Some(record) if record.is_current(owner) && !is_due(&record) => record,
            _ => TemplateRecord::new(owner, choose_image(owner, operator, live)),
        };
        let scaling = owner.scaling();
        let rolling_update = RollingUpdateDeployment {
            max_surge: Some(scaling.rollout.max_surge.into()),
            max_unavailable: Some(scaling.rollout.max_unavailable.into()),
        };
        let mut deployment = Deployment {
            metadata: child_metadata(owner, owner.child_name()),
            spec: Some(DeploymentSpec {
                replicas: Some(scaling.replicas),
                min_ready_seconds: scaling.min_ready_seconds,
                strategy: Some(DeploymentStrategy {
                    rolling_update: Some(rolling_update),
                    type_: None,
                }),
                selector: pod_selector(owner),
                ..Default::default()
            }),
            status: None,
        };
        let annotations = deployment.annotations_mut();
        annotations.insert(RECORD_ANNOTATION.into(), json!(record).to_string());
        Self {
            deployment,
            template: record.template,
        }
    }

    /// Whether applying it makes Kubernetes choose which of several ready pods go first.
    pub fn removes_some_pods_of(&self, live: &Deployment) -> bool {
        let ready = live
            .status
            .as_ref()
            .and_then(|status| status.ready_replicas);
        let record = self.deployment.annotations().get(RECORD_ANNOTATION);
        let rolls_out = record != live.annotations().get(RECORD_ANNOTATION);
        let replicas = wanted_replicas(&self.deployment);
        let scales_down = replicas > 0 && replicas < wanted_replicas(live);
        ready.unwrap_or(0) > 1 && (rolls_out || scales_down)
    }

    pub fn into_child(self) -> Child {
        let mut child = Child::new(self.deployment);
        child.object["spec"]["template"] = self.template;
        child
    }
}

fn choose_image<K: Owner>(
    owner: &K,
    operator: &OperatorImage,
    live: Option<&Deployment>,
) -> pod::Image {
    let name = if let Some(pinned) = owner.pinned_image() {
        pinned.to_owned()
    } else if live.is_none()
        && let Some(status) = owner.status()
        && Some(status.observed_generation) == owner.meta().generation
        && !status.image.is_empty()
    {
        // A Deployment that was deleted by hand comes back with the image that it had.
        status.image.clone()
    } else {
        operator.for_pods_of(owner)
    };
    pod::Image {
        is_the_operators: name == operator.name || name == operator.with_cuda(),
        name,
        pull_policy: operator.pull_policy.clone(),
        has_fixed_user: operator.has_fixed_user,
    }
}

/// The image of Baton that its pod template was made with.
pub fn image_of(deployment: &Deployment) -> Option<String> {
    TemplateRecord::of(deployment).map(|record| record.image)
}

pub fn wanted_replicas(deployment: &Deployment) -> i32 {
    let replicas = deployment.spec.as_ref().and_then(|spec| spec.replicas);
    replicas.unwrap_or(1)
}
