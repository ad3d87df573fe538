//! The `WorkerPool` resource. The comments on its fields are what `kubectl explain` prints.

use std::path::PathBuf;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::{MAX_NAME_LENGTH, NAME_PATTERN, one};
use crate::{
    Amount, Autoscaling, ByteSize, DisruptionBudget, PodTemplate, SecretKeyRef, Status,
    reply_formats,
};

pub(crate) const MAX_BLOCK_SIZE: u32 = 4096;
pub const MAX_NODES: u16 = 64;
pub(crate) const MAX_ADAPTERS: usize = 1000;
pub(crate) const MAX_ADAPTER_NAME_LENGTH: usize = 128;
const DEFAULT_BLOCK_SIZE: u32 = 16;
const COMMIT_LENGTH: usize = 40;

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
    /// What the workers do. `Prefill` workers compute prompts for other workers. `Decode` and
    /// `Both` workers generate tokens, and compute a prompt themselves when no Prefill worker does.
    #[serde(default)]
    pub role: Role,
    /// The number of workers. Leave it out when an autoscaler sets it. With `autoscaling` it is ignored.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// Lets the operator size the pool for its load and its Router's `targets`. Changing it restarts
    /// nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscaling: Option<Autoscaling>,
    /// The Baton image. The default is the operator's, with `-cuda` added to its tag for the Native
    /// engine with `gpus`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// How pods are replaced when the spec changes.
    #[serde(default)]
    pub rollout: Rollout,
    /// How many workers a node's drain may take at once. By default, one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disruption_budget: Option<DisruptionBudget>,
    /// Makes it a canary, which gets a fixed share of its model's conversations whatever its
    /// replicas. Changing it restarts nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
    /// GPUs per pod. With 0, workers run on the CPU.
    #[serde(default)]
    pub gpus: u16,
    /// The resource by which the cluster grants `gpus`, such as `amd.com/gpu` or a MIG profile. Pods
    /// tolerate a taint of that name. By default, `nvidia.com/gpu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 317), regex(pattern = r"^[a-z0-9.-]+/[A-Za-z0-9._-]+$"))]
    pub gpu_resource: Option<String>,
    /// Pods per worker, for a model that does not fit on one node. By default, 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_NODES))]
    pub nodes: Option<u16>,
    /// The model to serve.
    pub model: Model,
    /// The engine that runs the model.
    #[serde(default)]
    pub engine: Engine,
    /// The size of KV blocks, and the tiers that cache them.
    #[serde(default)]
    pub kv_cache: KvCache,
    /// A partial pod template, which is merged over the generated one. The container is named
    /// `worker`.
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
    /// How many workers beyond `replicas` may exist during a rollout: a number, or a percentage.
    pub max_surge: Amount,
    /// How many workers may be unavailable during a rollout: a number, or a percentage.
    /// Raise it when there is no spare GPU.
    pub max_unavailable: Amount,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Canary {
    /// With 0, it serves only requests that ask for it in the header `x-baton-pool`.
    #[schemars(range(min = 0, max = 100))]
    pub percent: u8,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            max_surge: Amount::Count(1),
            max_unavailable: Amount::Count(0),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Model {
    /// The model name that clients ask for. It is also the Hugging Face Hub id, unless `path` is
    /// set.
    #[schemars(length(min = 1))]
    pub name: String,
    /// A branch, tag or commit on the Hub. By default, `main`. It is resolved once per rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// A folder that holds the model, to use instead of the Hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
    /// A Hub token, for private and gated models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_secret_ref: Option<SecretKeyRef>,
    /// A PersistentVolumeClaim that keeps downloads, and the kernels that an engine compiles. Without
    /// it, each pod downloads the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_claim_name: Option<String>,
    /// What renders chats and reads replies. `Baton` is the router, and `Engine` is vLLM. `Auto`,
    /// the default, takes `Baton` where that gives the same prompts as the engine and knows the
    /// reply format.
    // Given a default in the schema, the API server would add it to pools that an older operator
    // must still read.
    #[serde(default, skip_serializing_if = "FrontEnd::is_auto")]
    pub front_end: FrontEnd,
    /// A Jinja chat template, to use instead of the model's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub chat_template: String,
    /// How the model writes reasoning and tool calls, instead of what is told from its template.
    /// docs/models.md lists the names.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(extend("enum" = reply_formats::allowed_values()))]
    pub reply_format: String,
    /// LoRA adapters, for `VLLM` and `SGLang`. Changing the list restarts no worker. Giving a pool
    /// this field does, once, so start with `[]` if adapters will come.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = MAX_ADAPTERS),
        extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"])
    )]
    pub adapters: Option<Vec<Adapter>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    /// What clients give as their `model`.
    #[schemars(length(min = 1, max = MAX_ADAPTER_NAME_LENGTH))]
    pub name: String,
    /// A folder that holds the adapter, as PEFT saves it. Workers notice when its files change.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub path: Option<PathBuf>,
    /// A Hugging Face Hub id, instead of `path`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    pub repository: Option<String>,
    /// A branch, tag or commit of the `repository`. By default, `main`. Each worker resolves it once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FrontEnd {
    #[default]
    Auto,
    Baton,
    Engine,
}

impl FrontEnd {
    fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Engine {
    /// `Native` is Baton's own engine. `VLLM` and `SGLang` are releases of those, unmodified.
    /// `Simulated` imitates an engine's timing without running a model, for planning and for router
    /// benchmarks.
    #[serde(default)]
    pub kind: EngineKind,
    /// For `Native` on a CPU: compute threads per worker. By default, one per CPU that the worker
    /// may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub threads: Option<u16>,
    /// For `VLLM` and `SGLang`: the engine's image. By default, `vllm/vllm-openai:v0.35.0` or
    /// `lmsysorg/sglang:v1.0.1`. `baton up` runs `vllm` or `sglang` from PATH instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// For `VLLM` and `SGLang`: more arguments for `vllm serve` or `sglang serve`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// For `VLLM` and `SGLang`: what transfers KV blocks from prefill to decode workers. By default,
    /// `Baton`. Only `VLLM` has `Nixl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transfer>,
    /// For `Simulated`: how many times faster than its timing model it runs. By default, 1.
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
    #[serde(rename = "SGLang")]
    Sglang,
    Simulated,
}

impl EngineKind {
    /// Whether it is another project's program, which a worker runs as its child.
    pub fn is_external(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Transfer {
    Baton,
    Nixl,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct KvCache {
    /// Tokens per block. By default vLLM chooses, and the other engines use 16. The Native engine
    /// needs an even number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_BLOCK_SIZE))]
    pub block_size: Option<u32>,
    /// The size per worker of the cache that the engine computes from: GPU memory, or RAM on a CPU,
    /// where the default is 1Gi. If it holds less than the model's context, it limits the length of
    /// a request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<ByteSize>,
    /// The size per pod of a tier in host memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<ByteSize>,
    /// A tier on disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<DiskTier>,
    /// The shared pool: a tier in Valkey or Redis that all workers use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolTier>,
}

impl KvCache {
    /// For an engine that does not choose its own.
    pub fn block_size_or_default(&self) -> u32 {
        self.block_size.unwrap_or(DEFAULT_BLOCK_SIZE)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiskTier {
    /// The tier's size per pod.
    pub size: ByteSize,
    /// A folder on the node, which workers may share. Without it, each pod uses an emptyDir.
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

impl Model {
    pub fn listed_adapters(&self) -> &[Adapter] {
        self.adapters.as_deref().unwrap_or_default()
    }

    pub fn adapter_names(&self) -> Vec<String> {
        let adapters = self.listed_adapters().iter();
        adapters.map(|adapter| adapter.name.clone()).collect()
    }

    pub fn revision_or_main(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The revision, if the model is from the Hub and that is a whole commit.
    pub fn fixed_commit(&self) -> Option<&str> {
        let revision = self.revision_or_main();
        let is_commit =
            revision.len() == COMMIT_LENGTH && revision.chars().all(|c| c.is_ascii_hexdigit());
        (is_commit && self.path.is_none()).then_some(revision)
    }

    /// Whether it is from a branch or a tag on the Hub, which may be moved to another commit.
    pub fn can_move(&self) -> bool {
        self.path.is_none() && self.fixed_commit().is_none()
    }
}

impl WorkerPoolSpec {
    /// How many workers it starts with.
    pub fn first_replicas(&self) -> i32 {
        self.autoscaling
            .map_or(self.replicas, |limits| limits.limit(1) as i32)
    }

    pub fn gpu_resource_or_default(&self) -> &str {
        self.gpu_resource.as_deref().unwrap_or("nvidia.com/gpu")
    }

    pub fn pods_per_worker(&self) -> usize {
        self.nodes.unwrap_or(1).into()
    }

    pub fn engine_chooses_block_size(&self) -> bool {
        self.engine.kind == EngineKind::Vllm && self.kv_cache.block_size.is_none()
    }

    /// Whether it asks for anything that needs a worker to copy its engine's blocks.
    pub fn moves_blocks(&self) -> bool {
        let cache = &self.kv_cache;
        let has_tier = cache.host.is_some() || cache.disk.is_some() || cache.pool.is_some();
        let hands_over = match self.engine.transfer {
            Some(transfer) => transfer == Transfer::Baton,
            None => self.role != Role::Both,
        };
        has_tier || hands_over
    }

    /// As the first release had it, whose CRD filled in the block size.
    pub fn with_a_block_size(mut self) -> Self {
        self.kv_cache.block_size = Some(self.kv_cache.block_size_or_default());
        self
    }

    /// What the process reads. The other fields are reset, so that changing them restarts no
    /// worker.
    pub fn for_process(&self) -> Self {
        Self {
            router: String::new(),
            replicas: 1,
            autoscaling: None,
            image: None,
            rollout: Rollout::default(),
            disruption_budget: None,
            canary: None,
            gpu_resource: None,
            nodes: self.nodes.filter(|nodes| *nodes != 1),
            pod_template: None,
            // Workers read the list from elsewhere, and need only know that there is one.
            model: Model {
                adapters: self.model.adapters.as_ref().map(|_| Vec::new()),
                ..self.model.clone()
            },
            ..self.clone()
        }
    }
}
