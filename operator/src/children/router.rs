//! A Router's children.

use baton_crds::names::{
    ADMIN_PORT, ROUTER_LABEL, ROUTER_SUFFIX, SERVES_LABEL, SERVING_PORT, TARGETS_ANNOTATION,
    TENANTS_ANNOTATION,
};
use baton_crds::{Rollout, Router, RouterSpec, Status};
use k8s_openapi::api::core::v1::{Service, ServiceAccount, ServiceSpec};
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::owner::{
    Child, Owner, Scaling, child_metadata, disruption_budget, pod_labels, service_port,
};
use crate::pod;

impl Owner for Router {
    const LABEL: &'static str = ROUTER_LABEL;
    type Spec = RouterSpec;

    fn child_name(&self) -> String {
        self.name_any() + ROUTER_SUFFIX
    }

    fn pod_inputs(&self) -> RouterSpec {
        RouterSpec {
            image: self.pinned_image().map(String::from),
            pod_template: self.spec.pod_template.clone(),
            ..self.spec.for_process()
        }
    }

    /// Its routers would ignore tenants, so listing any replaces them, once.
    fn pod_inputs_of_the_first_release(&self) -> RouterSpec {
        RouterSpec {
            tenants: self.spec.tenants.clone(),
            ..self.pod_inputs()
        }
    }

    fn uses_tenants(&self) -> bool {
        !self.spec.tenants.is_empty()
    }

    fn pinned_image(&self) -> Option<&str> {
        self.spec.image.as_deref().filter(|image| !image.is_empty())
    }

    fn needs_cuda_image(&self) -> bool {
        false
    }

    fn pod_template(&self, image: &pod::Image) -> Value {
        pod::router::template(self, self.child_name(), image)
    }

    fn scaling(&self) -> Scaling {
        Scaling {
            replicas: self.spec.replicas,
            min_ready_seconds: None,
            rollout: Rollout::default(),
        }
    }

    fn with_replicas(&self, replicas: i32) -> Self {
        let mut sized = self.clone();
        sized.spec.replicas = replicas;
        sized
    }

    fn supporting_children(&self) -> Vec<Child> {
        let account = ServiceAccount {
            metadata: child_metadata(self, self.child_name()),
            ..Default::default()
        };
        vec![
            Child::new(service(self)),
            Child::new(account),
            Child::new(discovery_role(self)),
            Child::new(role_binding(self)),
            Child::new(disruption_budget(self, self.spec.disruption_budget)),
        ]
    }

    /// The operator and Prometheus dial each pod's admin port, which a mesh must find in a Service.
    fn optional_child(&self) -> Option<Child> {
        Some(Child::new(Service {
            metadata: child_metadata(self, self.child_name()),
            spec: Some(ServiceSpec {
                cluster_ip: Some("None".into()),
                selector: Some(pod_labels(self)),
                ports: Some(vec![service_port("admin", ADMIN_PORT)]),
                ..Default::default()
            }),
            status: None,
        }))
    }

    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    fn router(&self) -> Option<&str> {
        None
    }
}

fn service(router: &Router) -> Service {
    let mut service = Service {
        metadata: child_metadata(router, router.name_any()),
        spec: Some(ServiceSpec {
            selector: Some(pod_labels(router)),
            ports: Some(vec![service_port("http", SERVING_PORT)]),
            ..Default::default()
        }),
        status: None,
    };
    // Routers follow these, so changing them restarts nothing.
    let tenants = router.uses_tenants().then(|| json!(router.spec.tenants));
    let targets = router.spec.targets.map(|targets| json!(targets));
    for (annotation, value) in [(TENANTS_ANNOTATION, tenants), (TARGETS_ANNOTATION, targets)] {
        if let Some(value) = value {
            service
                .labels_mut()
                .insert(SERVES_LABEL.into(), router.name_any());
            service
                .annotations_mut()
                .insert(annotation.into(), value.to_string());
        }
    }
    service
}

/// Lets routers find their pools and workers.
fn discovery_role(router: &Router) -> Role {
    let may_watch = |group: &str, resource: &str| PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![resource.into()]),
        verbs: vec!["list".into(), "watch".into()],
        ..Default::default()
    };
    Role {
        metadata: child_metadata(router, router.child_name()),
        rules: Some(vec![
            may_watch("", "services"),
            may_watch("discovery.k8s.io", "endpointslices"),
        ]),
    }
}

fn role_binding(router: &Router) -> RoleBinding {
    RoleBinding {
        metadata: child_metadata(router, router.child_name()),
        role_ref: RoleRef {
            api_group: "rbac.authorization.k8s.io".into(),
            kind: "Role".into(),
            name: router.child_name(),
        },
        subjects: Some(vec![Subject {
            api_group: None,
            kind: "ServiceAccount".into(),
            name: router.child_name(),
            namespace: router.namespace(),
        }]),
    }
}
