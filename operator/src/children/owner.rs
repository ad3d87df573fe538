//! What the operator needs to know about a Router or a WorkerPool, and what all children share.

use std::collections::BTreeMap;
use std::fmt::Debug;

use baton_crds::names::FOLLOWERS_SUFFIX;
use baton_crds::{Adapter, Autoscaling, DisruptionBudget, Rollout, Spec, Status};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::{ApiResource, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::pod;

pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
/// The operator's name in that label, in `managedFields` and in Events.
pub const MANAGER: &str = "baton-operator";

/// A resource that owns pods, and other children that support them.
pub trait Owner:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + DeserializeOwned
    + Clone
    + Debug
    + Send
    + Sync
    + 'static
{
    /// On its pods and its children, with its name as the value.
    const LABEL: &'static str;
    type Spec: Spec;

    /// The name of its Deployment, and of most other children.
    fn child_name(&self) -> String;
    /// Its spec, with every field that does not bear on a pod at its default.
    fn pod_inputs(&self) -> Self::Spec;
    /// What the first release's operator would have recorded as those.
    fn pod_inputs_of_the_first_release(&self) -> Self::Spec {
        self.pod_inputs()
    }
    /// Whether pods that were made from the `recorded` inputs will do for the `wanted` ones.
    fn pods_will_do(recorded: Self::Spec, wanted: &Self::Spec) -> bool {
        recorded == *wanted
    }

    /// `spec.image`, unless that is absent or empty.
    fn pinned_image(&self) -> Option<&str>;
    fn needs_cuda_image(&self) -> bool;
    fn pod_template(&self, image: &pod::Image) -> Value;
    fn scaling(&self) -> Scaling;
    fn with_replicas(&self, replicas: i32) -> Self;
    /// All children but the Deployment.
    fn supporting_children(&self) -> Vec<Child>;
    /// One that it does without if something else has the name.
    fn optional_child(&self) -> Option<Child> {
        None
    }
    fn status(&self) -> Option<&Status>;
    /// For a pool, the Router that it serves.
    fn router(&self) -> Option<&str>;

    /// For a pool, the commit that its spec names.
    fn fixed_commit(&self) -> Option<&str> {
        None
    }

    /// For a pool, the name of the ConfigMap with each rollout's commit.
    fn commits_name(&self) -> String {
        self.name_any() + "-commits"
    }

    /// For a pool, its `model.adapters`.
    fn adapters(&self) -> Option<&[Adapter]> {
        None
    }

    /// For a pool, the name of the ConfigMap that lists them.
    fn adapters_name(&self) -> String {
        self.name_any() + "-adapters"
    }

    /// For a Router, whether it lists any.
    fn uses_tenants(&self) -> bool {
        false
    }

    fn autoscaling(&self) -> Option<Autoscaling> {
        None
    }

    /// For a pool that is a canary.
    fn canary_percent(&self) -> Option<u8> {
        None
    }

    fn is_pool(&self) -> bool {
        self.router().is_some()
    }

    /// Selects its pods, in the notation of `kubectl --selector`.
    fn selector(&self) -> String {
        format!("{}={}", Self::LABEL, self.name_any())
    }

    /// As [`Self::selector`], with the followers of a pool's workers.
    fn selector_with_followers(&self) -> String {
        let name = self.name_any();
        format!("{} in ({name},{name}{FOLLOWERS_SUFFIX})", Self::LABEL)
    }
}

/// How many pods there should be, and how they are replaced.
pub struct Scaling {
    pub replicas: i32,
    /// How long a new pod must have been ready before an old one may go.
    pub min_ready_seconds: Option<i32>,
    pub rollout: Rollout,
}

/// A child of any kind, ready to be applied.
pub struct Child {
    pub kind: ApiResource,
    pub namespace: String,
    pub name: String,
    pub object: Value,
}

impl Child {
    pub fn new<K: Resource<DynamicType = ()> + Serialize>(object: K) -> Self {
        Self {
            kind: ApiResource::erase::<K>(&()),
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            object: json!(object),
        }
    }
}

pub fn child_metadata<K: Owner>(owner: &K, name: String) -> ObjectMeta {
    let mut labels = pod_labels(owner);
    labels.insert(MANAGED_BY_LABEL.into(), MANAGER.into());
    ObjectMeta {
        name: Some(name),
        namespace: owner.namespace(),
        labels: Some(labels),
        owner_references: owner.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..Default::default()
    }
}

pub fn pod_labels<K: Owner>(owner: &K) -> BTreeMap<String, String> {
    BTreeMap::from([(K::LABEL.into(), owner.name_any())])
}

pub fn pod_selector<K: Owner>(owner: &K) -> LabelSelector {
    LabelSelector {
        match_labels: Some(pod_labels(owner)),
        match_expressions: None,
    }
}

/// Leads to the container port of the same name.
pub fn service_port(name: &str, port: u16) -> ServicePort {
    ServicePort {
        name: Some(name.into()),
        port: port.into(),
        target_port: Some(IntOrString::String(name.into())),
        ..Default::default()
    }
}

pub fn disruption_budget<K: Owner>(
    owner: &K,
    budget: Option<DisruptionBudget>,
) -> PodDisruptionBudget {
    let budget = budget.unwrap_or_default();
    PodDisruptionBudget {
        metadata: child_metadata(owner, owner.child_name()),
        spec: Some(PodDisruptionBudgetSpec {
            selector: Some(pod_selector(owner)),
            min_available: budget.min_available.map(Into::into),
            max_unavailable: budget.max_unavailable.map(Into::into),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".into()),
        }),
        status: None,
    }
}
