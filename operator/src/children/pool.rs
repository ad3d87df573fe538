//! A WorkerPool's children.

use baton_crds::names::{
    ADAPTERS_ANNOTATION, CANARY_ANNOTATION, FOLLOWERS_SUFFIX, GROUP_PORT, MODEL_ANNOTATION,
    POOL_LABEL, POOL_SUFFIX, ROLE_ANNOTATION, ROUTER_LABEL, SERVES_LABEL, TRANSFER_PORT,
    WORKER_PORT,
};
use baton_crds::{Adapter, Autoscaling, EngineKind, Status, WorkerPool, WorkerPoolSpec};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicySpec,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::{Value, json};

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
            gpu_resource: self.spec.gpu_resource.clone(),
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

    fn with_replicas(&self, replicas: i32) -> Self {
        let mut sized = self.clone();
        sized.spec.replicas = replicas;
        sized
    }

    fn autoscaling(&self) -> Option<Autoscaling> {
        self.spec.autoscaling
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
    // A mesh lets pods dial only the ports that a Service names.
    let mut ports = vec![
        service_port("grpc", WORKER_PORT),
        tcp_port("transfer", TRANSFER_PORT),
    ];
    if pool.spec.pods_per_worker() > 1 {
        ports.push(tcp_port("group", GROUP_PORT));
    }
    let mut service = Service {
        metadata: child_metadata(pool, pool.child_name()),
        spec: Some(ServiceSpec {
            cluster_ip: Some("None".into()),
            selector: Some(pod_labels(pool)),
            ports: Some(ports),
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

/// A mesh would otherwise try to tell the protocol from the first bytes.
fn tcp_port(name: &str, port: u16) -> ServicePort {
    ServicePort {
        app_protocol: Some("tcp".into()),
        ..service_port(name, port)
    }
}

/// Leaders and followers.
fn all_members(pool: &WorkerPool) -> LabelSelector {
    if pool.spec.pods_per_worker() == 1 {
        return pod_selector(pool);
    }
    LabelSelector {
        match_labels: None,
        match_expressions: Some(vec![LabelSelectorRequirement {
            key: POOL_LABEL.into(),
            operator: "In".into(),
            values: Some(vec![pool.name_any(), pool.name_any() + FOLLOWERS_SUFFIX]),
        }]),
    }
}

/// It lets as many pods be evicted as groups may be. A pod's whole group then turns unready, so the
/// group's other pods may go too, and no more groups than were allowed.
fn disruption_budget_in_groups(pool: &WorkerPool) -> PodDisruptionBudget {
    let mut budget = disruption_budget(pool, pool.spec.disruption_budget);
    let nodes = pool.spec.pods_per_worker() as i32;
    if let Some(spec) = &mut budget.spec
        && nodes > 1
    {
        // For `maxUnavailable`, Kubernetes would need a replica count for the followers.
        let pods = pool.spec.replicas.saturating_mul(nodes);
        let groups = pool
            .spec
            .disruption_budget
            .unwrap_or_default()
            .allowed_disruptions(pool.spec.replicas as u32);
        spec.max_unavailable = None;
        spec.min_available = Some(IntOrString::Int((pods - groups as i32).max(0)));
        spec.selector = Some(all_members(pool));
    }
    budget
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
