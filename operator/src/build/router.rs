//! A Router's children.

use baton_crds::names::{ADMIN_PORT, HUGE_PAGES, ROUTER_LABEL, ROUTER_SUFFIX, SERVING_PORT};
use baton_crds::{Router, RouterSpec, Status};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Container, Probes, Workload, config, merge};

const API_KEYS_FOLDER: &str = "/etc/baton/api-keys";

impl Workload for Router {
    const POD_LABEL: &'static str = ROUTER_LABEL;
    type Spec = RouterSpec;

    fn pod_inputs(&self) -> RouterSpec {
        RouterSpec {
            replicas: 1,
            image: self.spec.image.clone().filter(|image| !image.is_empty()),
            ..self.spec.clone()
        }
    }

    fn deployment_name(&self) -> String {
        self.name_any() + ROUTER_SUFFIX
    }

    fn scaling(&self) -> Value {
        json!({"replicas": self.spec.replicas, "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}})
    }

    fn container(&self) -> Container<'_> {
        Container {
            name: "router",
            config: config(self.spec.for_process()),
            image: self.spec.image.as_deref(),
            needs_cuda: false,
            overrides: self.spec.pod_template.as_ref(),
        }
    }

    fn pod_spec(&self) -> Value {
        let mut pod = json!({
            "serviceAccountName": self.deployment_name(),
            "containers": [{
                "name": "router",
                "env": [{"name": "BATON_ROUTER", "value": self.name_any()}, {"name": HUGE_PAGES.0, "value": HUGE_PAGES.1}],
                "ports": [{"name": "http", "containerPort": SERVING_PORT}, {"name": "admin", "containerPort": ADMIN_PORT}],
                // New connections keep coming until every node has dropped the pod from the Service.
                "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
                "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
            }],
        });
        if let Some(keys) = &self.spec.api_keys_secret_ref {
            let container = json!({
                "name": "router",
                "env": [{"name": "BATON_API_KEYS", "value": API_KEYS_FOLDER}],
                "volumeMounts": [{"name": "baton-api-keys", "mountPath": API_KEYS_FOLDER, "readOnly": true}],
            });
            merge(
                &mut pod,
                json!({"containers": [container], "volumes": [{"name": "baton-api-keys", "secret": {"secretName": keys.name}}]}),
            );
        }
        pod
    }

    fn probes(&self, _: bool) -> Probes {
        Probes::over_http("admin")
    }

    fn other_children(&self) -> Vec<Value> {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let name = self.deployment_name();
        vec![
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name_any()}, "spec": {
                "selector": {ROUTER_LABEL: self.name_any()},
                "ports": [{"name": "http", "port": SERVING_PORT, "targetPort": "http"}],
            }}),
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}),
            json!({"apiVersion": format!("{RBAC}/v1"), "kind": "Role", "metadata": {"name": name}, "rules": [
                {"apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"]},
                {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
            ]}),
            json!({
                "apiVersion": format!("{RBAC}/v1"), "kind": "RoleBinding", "metadata": {"name": name},
                "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace()}],
            }),
        ]
    }

    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    fn router(&self) -> Option<&str> {
        None
    }
}
