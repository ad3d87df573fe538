use std::path::PathBuf;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{MAX_NAME_LENGTH, NAME_PATTERN, one};
use crate::{ByteSize, PodTemplate, SecretKeyRef, Status};

pub(crate) const MAX_BLOCK_SIZE: u32 = 4096;

/// Identical workers that serve one model in one role.
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "serving.baton.dev",
    version = "v1alpha1",
    kind = "WorkerPool",
    namespaced,
    category = "baton"
)]
#[kube(
    status = "Status",
    doc = "Identical workers that serve one model in one role."
)]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(name = "Router", type_ = "string", json_path = ".spec.router"))]
#[kube(printcolumn(name = "Role", type_ = "string", json_path = ".spec.role"))]
#[kube(printcolumn(name = "Model", type_ = "string", json_path = ".spec.model.name"))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WorkerPoolSpec {
    /// The Router, in the same namespace, that sends requests to this pool.
    #[schemars(length(max = MAX_NAME_LENGTH), regex(pattern = NAME_PATTERN))]
    pub router: String,
    /// `Prefill` workers compute prompts for others. `Decode` and `Both` workers generate, and compute
    /// their own prompts when no Prefill worker does.
    #[serde(default)]
    pub role: Role,
    /// Workers. Leave it out under an autoscaler.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// The Baton image. By default, the operator's, with the tag suffix `-cuda` for a native engine with `gpus`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// How pods are replaced.
    #[serde(default)]
    pub rollout: Rollout,
    /// GPUs a worker. With 0, it runs on the CPU.
    #[serde(default)]
    pub gpus: u16,
    /// What to serve.
    pub model: Model,
    /// What runs the model.
    #[serde(default)]
    pub engine: Engine,
    /// Where KV blocks are kept.
    #[serde(default)]
    pub kv_cache: KvCache,
    /// Merged over the generated pod template. The container is named `worker`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    Prefill,
    Decode,
    #[default]
    Both,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Rollout {
    /// Extra pods that may exist during a rollout.
    pub max_surge: u16,
    /// Pods that may be missing during a rollout. Raise it when there is no spare GPU.
    pub max_unavailable: u16,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            max_surge: 1,
            max_unavailable: 0,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Model {
    /// What clients ask for. It is also the Hugging Face Hub id, unless `path` is set.
    #[schemars(length(min = 1))]
    pub name: String,
    /// A branch, tag or commit on the Hub. By default, `main`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// A folder that holds the model, instead of the Hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
    /// A Hub token, for private and gated models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_secret_ref: Option<SecretKeyRef>,
    /// A PersistentVolumeClaim that keeps downloads. Without it, each pod downloads the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_claim_name: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Engine {
    /// `Native` is Baton's own engine, and `VLLM` a released vLLM. `Simulated` has timing only, for planning and router benchmarks.
    #[serde(default)]
    pub kind: EngineKind,
    /// Native on a CPU: compute threads. By default, one for each CPU that the worker may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub threads: Option<u16>,
    /// VLLM: the stock image. By default, `vllm/vllm-openai:v0.35.0`. `baton up` runs `vllm` from PATH instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// VLLM: more arguments for `vllm serve`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// VLLM: what carries blocks from prefill to decode. By default, `Baton`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transfer>,
    /// Simulated: how many times faster than its timing model it runs. By default, 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0.001))]
    pub speedup: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EngineKind {
    #[default]
    Native,
    #[serde(rename = "VLLM")]
    Vllm,
    Simulated,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Transfer {
    Baton,
    Nixl,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct KvCache {
    /// Tokens a block. The native engine needs an even number.
    #[schemars(range(min = 1, max = MAX_BLOCK_SIZE))]
    pub block_size: u32,
    /// What the forward pass reads: GPU memory, or RAM on a CPU, where the default is 1Gi. If it holds
    /// less than the model's context, it limits the length of a request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<ByteSize>,
    /// A tier in host memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<ByteSize>,
    /// A tier on disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<DiskTier>,
    /// A tier in Valkey or Redis, shared by all workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolTier>,
}

impl Default for KvCache {
    fn default() -> Self {
        Self {
            block_size: 16,
            device: None,
            host: None,
            disk: None,
            pool: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiskTier {
    /// The most that one worker stores.
    pub size: ByteSize,
    /// A folder on the node, which workers may share. Without it, an emptyDir.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PoolTier {
    /// `redis://host:port`, or `rediss://` for TLS. For a cluster, any one of its nodes.
    pub url: String,
    /// The server's password.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password_secret_ref: Option<SecretKeyRef>,
}

impl WorkerPoolSpec {
    /// What the process reads. The rest is left out so that changing it restarts no worker.
    pub fn for_process(&self) -> Self {
        Self {
            router: String::new(),
            replicas: 1,
            image: None,
            rollout: Rollout::default(),
            pod_template: None,
            ..self.clone()
        }
    }
}
