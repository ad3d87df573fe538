//! A WorkerPool's children.

use baton_crds::names::{
    HEALTH_PORT, HEALTH_PORT_VARIABLE, MODEL_ANNOTATION, POOL_LABEL, POOL_PASSWORD_VARIABLE,
    POOL_SUFFIX, ROLE_ANNOTATION, ROUTER_LABEL, SERVES_LABEL, TRANSFER_PORT, WORKER_PORT,
};
use baton_crds::{DiskTier, Engine, EngineKind, SecretKeyRef, Status, WorkerPool, WorkerPoolSpec};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Container, Probes, USER, Workload, config, merge};

const MODEL_CACHE_FOLDER: &str = "/var/cache/baton/models";
const DISK_FOLDER: &str = "/var/cache/baton/blocks";
const DEFAULT_VLLM_IMAGE: &str = "vllm/vllm-openai:v0.35.0";
/// Routers retry a new worker once a second, and then need its snapshot and perhaps its tokenizer.
const SECONDS_FOR_ROUTERS_TO_CONNECT: u32 = 5;

impl Workload for WorkerPool {
    const POD_LABEL: &'static str = POOL_LABEL;
    type Spec = WorkerPoolSpec;

    fn pod_inputs(&self) -> WorkerPoolSpec {
        let image = self.spec.image.clone().filter(|image| !image.is_empty());
        WorkerPoolSpec {
            image,
            pod_template: self.spec.pod_template.clone(),
            ..self.spec.for_process()
        }
    }

    fn deployment_name(&self) -> String {
        self.name_any() + POOL_SUFFIX
    }

    fn scaling(&self) -> Value {
        json!({
            "replicas": self.spec.replicas,
            "minReadySeconds": SECONDS_FOR_ROUTERS_TO_CONNECT,
            "strategy": {"rollingUpdate": self.spec.rollout},
        })
    }

    fn container(&self) -> Container<'_> {
        let mut spec = self.spec.for_process();
        spec.kv_cache
            .disk
            .iter_mut()
            .for_each(|disk| disk.path = Some(DISK_FOLDER.into()));
        Container {
            name: "worker",
            config: config(spec),
            image: self.spec.image.as_deref(),
            needs_cuda: self.spec.gpus > 0 && self.spec.engine.kind == EngineKind::Native,
            overrides: self.spec.pod_template.as_ref(),
        }
    }

    fn pod_spec(&self) -> Value {
        let mut env = vec![
            json!({"name": "BATON_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}),
            json!({"name": "HF_HOME", "value": MODEL_CACHE_FOLDER}),
            json!({"name": HEALTH_PORT_VARIABLE, "value": HEALTH_PORT.to_string()}),
        ];
        env.extend(
            self.spec
                .model
                .token_secret_ref
                .as_ref()
                .map(|secret| from_secret("HF_TOKEN", secret)),
        );
        let pool_password = self
            .spec
            .kv_cache
            .pool
            .as_ref()
            .and_then(|pool| pool.password_secret_ref.as_ref());
        env.extend(pool_password.map(|secret| from_secret(POOL_PASSWORD_VARIABLE, secret)));
        let model_cache = match &self.spec.model.cache_claim_name {
            Some(claim) => {
                json!({"name": "baton-model-cache", "persistentVolumeClaim": {"claimName": claim}})
            }
            None => json!({"name": "baton-model-cache", "emptyDir": {}}),
        };
        let mut container = json!({
            "name": "worker",
            "env": env,
            "ports": [
                {"name": "grpc", "containerPort": WORKER_PORT},
                {"name": "transfer", "containerPort": TRANSFER_PORT},
                {"name": "health", "containerPort": HEALTH_PORT},
            ],
            // As PID 1 it would never see a SIGTERM that came before its handler, and would use up its whole grace period.
            "lifecycle": {"preStop": {"sleep": {"seconds": 1}}},
            "volumeMounts": [{"name": "baton-model-cache", "mountPath": MODEL_CACHE_FOLDER}],
        });
        if self.spec.gpus > 0 {
            container["resources"] =
                json!({"limits": {"nvidia.com/gpu": self.spec.gpus.to_string()}});
        }
        let mut pod = json!({"automountServiceAccountToken": false, "containers": [container], "volumes": [model_cache]});
        self.spec
            .kv_cache
            .disk
            .iter()
            .for_each(|disk| merge(&mut pod, disk_tier(disk)));
        if self.spec.engine.kind == EngineKind::Vllm {
            merge(&mut pod, vllm(&self.spec.engine));
        }
        pod
    }

    fn probes(&self, has_operators_image: bool) -> Probes {
        if has_operators_image {
            Probes::over_http("health")
        } else if self.spec.engine.kind == EngineKind::Vllm {
            Probes::through_program("/opt/baton/baton")
        } else {
            Probes::through_program("baton")
        }
    }

    fn other_children(&self) -> Vec<Value> {
        let metadata = json!({
            "name": self.deployment_name(),
            "labels": {SERVES_LABEL: self.spec.router},
            "annotations": {MODEL_ANNOTATION: self.spec.model.name, ROLE_ANNOTATION: self.spec.role},
        });
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {
            "clusterIP": "None",
            "selector": {POOL_LABEL: self.name_any()},
            "ports": [{"name": "grpc", "port": WORKER_PORT, "targetPort": "grpc"}],
        }});
        // On any port, since NIXL chooses its own.
        let fellows = [
            json!({"podSelector": {"matchLabels": {ROUTER_LABEL: self.spec.router}}}),
            json!({"podSelector": {"matchExpressions": [{"key": POOL_LABEL, "operator": "Exists"}]}}),
        ];
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": self.deployment_name()},
            "spec": {"podSelector": super::selector(self), "policyTypes": ["Ingress"], "ingress": [{"from": fellows}]},
        });
        vec![service, policy]
    }

    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }

    fn router(&self) -> Option<&str> {
        Some(&self.spec.router)
    }
}

/// A GPU is granted to one container, so the worker runs in the stock image, from a copy of its binary.
fn vllm(engine: &Engine) -> Value {
    let binary = json!({"name": "baton-binary", "mountPath": "/opt/baton"});
    json!({
        "initContainers": [{
            "name": "install-baton",
            "args": ["install", "/opt/baton/baton"],
            "securityContext": super::locked_down(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [binary],
        }],
        "containers": [{
            "name": "worker",
            "image": engine.image.as_deref().filter(|image| !image.is_empty()).unwrap_or(DEFAULT_VLLM_IMAGE),
            "imagePullPolicy": "IfNotPresent",
            "command": ["/opt/baton/baton"],
            // The image has no such user, and vLLM and PyTorch keep their compiled kernels under these.
            "env": [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "baton"}],
            "volumeMounts": [binary, {"name": "baton-tmp", "mountPath": "/tmp"}, {"name": "baton-shm", "mountPath": "/dev/shm"}],
        }],
        "volumes": [
            {"name": "baton-binary", "emptyDir": {}},
            {"name": "baton-tmp", "emptyDir": {}},
            // Tensor parallelism needs far more than a container's 64 MiB.
            {"name": "baton-shm", "emptyDir": {"medium": "Memory"}},
        ],
    })
}

fn disk_tier(disk: &DiskTier) -> Value {
    let mounts = json!([{"name": "baton-disk-tier", "mountPath": DISK_FOLDER}]);
    let mut pod = json!({"containers": [{"name": "worker", "volumeMounts": mounts}]});
    let Some(path) = &disk.path else {
        pod["volumes"] = json!([{"name": "baton-disk-tier", "emptyDir": {}}]);
        return pod;
    };
    pod["volumes"] = json!([{"name": "baton-disk-tier", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}]);
    // The kubelet gives a node's folder to root, whatever the pod's fsGroup.
    pod["initContainers"] = json!([{
        "name": "prepare-disk-tier",
        "args": ["prepare-folder", DISK_FOLDER, "--owner", USER.to_string()],
        "securityContext": {
            "runAsNonRoot": false, "runAsUser": 0, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "DAC_OVERRIDE"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }]);
    pod
}

fn from_secret(variable: &str, secret: &SecretKeyRef) -> Value {
    json!({"name": variable, "valueFrom": {"secretKeyRef": secret}})
}
