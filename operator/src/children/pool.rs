//! A WorkerPool's children.

use baton_crds::names::{
    MODEL_ANNOTATION, POOL_LABEL, POOL_SUFFIX, ROLE_ANNOTATION, ROUTER_LABEL, SERVES_LABEL,
    WORKER_PORT,
};
use baton_crds::{EngineKind, Status, WorkerPool, WorkerPoolSpec};
use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::ResourceExt;
use serde_json::Value;

use super::owner::{
    Child, Owner, Scaling, child_metadata, disruption_budget, pod_labels, pod_selector,
    service_port,
};
use crate::pod;

/// Routers retry a new worker once a second, and then need its snapshot and perhaps its tokenizer.
const SECONDS_FOR_ROUTERS_TO_CONNECT: i32 = 5;

impl Owner for WorkerPool {
    const LABEL: &'static str = POOL_LABEL;
    type Spec = WorkerPoolSpec;

    fn child_name(&self) -> String {
        self.name_any() + POOL_SUFFIX
    }

    fn pod_inputs(&self) -> WorkerPoolSpec {
        let inputs = WorkerPoolSpec {
            image: self.pinned_image().map(String::from),
            pod_template: self.spec.pod_template.clone(),
            ..self.spec.for_process()
        };
        if inputs.engine_chooses_block_size() {
            inputs
        } else {
            inputs.with_a_block_size()
        }
    }

    /// A manifest without a block size had 16 filled in. Replacing the resource with that same
    /// manifest now drops the 16, which must restart nothing.
    fn pod_inputs_of_the_first_release(&self) -> WorkerPoolSpec {
        self.pod_inputs().with_a_block_size()
    }

    /// Removing the last adapter restarts nothing, even if the field goes with it.
    fn pods_will_do(mut recorded: WorkerPoolSpec, wanted: &WorkerPoolSpec) -> bool {
        if wanted.model.adapters.is_none() {
            recorded.model.adapters = None;
        }
        recorded == *wanted
    }

    fn adapters(&self) -> Option<&[Adapter]> {
        self.spec.model.adapters.as_deref()
    }

    fn canary_percent(&self) -> Option<u8> {
        Some(self.spec.canary?.percent)
    }

    fn pinned_image(&self) -> Option<&str> {
        self.spec.image.as_deref().filter(|image| !image.is_empty())
    }

    fn needs_cuda_image(&self) -> bool {
        self.spec.gpus > 0 && self.spec.engine.kind == EngineKind::Native
    }

    fn pod_template(&self, image: &pod::Image) -> Value {
        let config_maps = pod::worker::ConfigMaps {
            commits: &self.commits_name(),
            adapters: &self.adapters_name(),
        };
        pod::worker::template(&self.spec, image, config_maps)
    }

    fn scaling(&self) -> Scaling {
        Scaling {
            replicas: self.spec.replicas,
            min_ready_seconds: Some(SECONDS_FOR_ROUTERS_TO_CONNECT),
            rollout: self.spec.rollout.clone(),
        }
    }

    fn supporting_children(&self) -> Vec<Child> {
        vec![
            Child::new(headless_service(self)),
            Child::new(network_policy(self)),
            Child::new(disruption_budget_in_groups(self)),
        ]
    }

    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    fn router(&self) -> Option<&str> {
        Some(&self.spec.router)
    }

    fn fixed_commit(&self) -> Option<&str> {
        self.spec.model.fixed_commit()
    }
}

/// Routers find the pool by this Service, and its workers by the Service's EndpointSlices.
fn headless_service(pool: &WorkerPool) -> Service {
    let mut service = Service {
        metadata: child_metadata(pool, pool.child_name()),
        spec: Some(ServiceSpec {
            cluster_ip: Some("None".into()),
            selector: Some(pod_labels(pool)),
            ports: Some(vec![service_port("grpc", WORKER_PORT)]),
            ..Default::default()
        }),
        status: None,
    };
    let labels = service.labels_mut();
    labels.insert(SERVES_LABEL.into(), pool.spec.router.clone());
    let annotations = service.annotations_mut();
    annotations.insert(MODEL_ANNOTATION.into(), pool.spec.model.name.clone());
    annotations.insert(ROLE_ANNOTATION.into(), format!("{:?}", pool.spec.role));
    if let Some(canary) = pool.spec.canary {
        annotations.insert(CANARY_ANNOTATION.into(), canary.percent.to_string());
    }
    let adapters = pool.spec.model.adapter_names();
    if !adapters.is_empty() {
        annotations.insert(ADAPTERS_ANNOTATION.into(), json!(adapters).to_string());
    }
    service
}

fn network_policy(pool: &WorkerPool) -> NetworkPolicy {
    let its_routers = LabelSelector {
        match_labels: Some([(ROUTER_LABEL.into(), pool.spec.router.clone())].into()),
        match_expressions: None,
    };
    let all_workers = LabelSelector {
        match_labels: None,
        match_expressions: Some(vec![LabelSelectorRequirement {
            key: POOL_LABEL.into(),
            operator: "Exists".into(),
            values: None,
        }]),
    };
    let peers = [its_routers, all_workers].map(|selector| NetworkPolicyPeer {
        pod_selector: Some(selector),
        ..Default::default()
    });
    NetworkPolicy {
        metadata: child_metadata(pool, pool.child_name()),
        spec: Some(NetworkPolicySpec {
            pod_selector: Some(all_members(pool)),
            policy_types: Some(vec!["Ingress".into()]),
            ingress: Some(vec![NetworkPolicyIngressRule {
                from: Some(peers.into()),
                // Any port, since NIXL and an engine that spans nodes choose their own.
                ports: None,
            }]),
            egress: None,
        }),
    }
}
