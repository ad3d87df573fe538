//! Labels, annotations and ports that the operator writes and routers read.

use crate::EngineKind;

/// On a router's pods: the Router's name.
pub const ROUTER_LABEL: &str = "serving.baton.dev/router";
/// On a pool's pods and Service: the WorkerPool's name.
pub const POOL_LABEL: &str = "serving.baton.dev/pool";
/// On a follower, this ends the value of [`POOL_LABEL`]. So it counts as some pool's pod, but its
/// pool's Deployment and Service select only leaders. No pool's name has a dot.
pub const FOLLOWERS_SUFFIX: &str = ".group";
/// On a pool's Service, and so on its EndpointSlices: the Router that it serves. A Router with
/// tenants or targets has it on its own Service too, since its pods watch those.
pub const SERVES_LABEL: &str = "serving.baton.dev/serves";
pub const MODEL_ANNOTATION: &str = "serving.baton.dev/model";
pub const ROLE_ANNOTATION: &str = "serving.baton.dev/role";
/// On a pool's Service: the names of its adapters, as a JSON list.
pub const ADAPTERS_ANNOTATION: &str = "serving.baton.dev/adapters";
/// On a canary pool's Service: its percent.
pub const CANARY_ANNOTATION: &str = "serving.baton.dev/canary-percent";
/// On a Router's Service: its `tenants`, as JSON.
pub const TENANTS_ANNOTATION: &str = "serving.baton.dev/tenants";
/// On a Router's Service: its `targets`, as JSON.
pub const TARGETS_ANNOTATION: &str = "serving.baton.dev/targets";
/// On a worker's pod: the commit of the model that its rollout serves.
pub const COMMIT_ANNOTATION: &str = "serving.baton.dev/commit";

/// Ends the name of a pool's Deployment and Service.
pub const POOL_SUFFIX: &str = "-workers";
/// Ends the name of a router's Deployment and access rules.
pub const ROUTER_SUFFIX: &str = "-router";

pub const FLEET_TOKEN_SECRET: &str = "baton-fleet-token";
pub const FLEET_TOKEN_KEY: &str = "token";

pub const SERVING_PORT: u16 = 8000;
pub const ADMIN_PORT: u16 = 9000;
pub const WORKER_PORT: u16 = 7000;
pub const TRANSFER_PORT: u16 = 7001;
pub const HEALTH_PORT: u16 = 7002;
/// Where the leader of a worker that spans nodes waits for its followers.
pub const GROUP_PORT: u16 = 7003;

/// On a router's admin port and a worker's health port.
pub const LIVENESS_PATH: &str = "/healthz";
pub const READINESS_PATH: &str = "/readyz";
/// With a path after them, these make `baton` check that path on the health port of its container's
/// worker. A release that has no health port stops reading at `--version`, and succeeds.
pub const PROBE_ARGUMENTS: [&str; 2] = ["--version", "--probe"];
/// With a file after them, these make `baton` write into it the commit that its spec's revision
/// stands for. An older release succeeds here too, and writes nothing.
pub const RESOLVE_ARGUMENTS: [&str; 2] = ["--version", "--resolve-model"];

/// Names a file in which a worker will find the commit to serve.
pub const COMMIT_FILE_VARIABLE: &str = "BATON_COMMIT_FILE";
/// Tells a worker its health port. Older releases ignore a variable, but would refuse a flag.
pub const HEALTH_PORT_VARIABLE: &str = "BATON_HEALTH_PORT";
/// Tells a process the address at which others reach it.
pub const HOST_VARIABLE: &str = "BATON_HOST";

/// Tells a worker that the block size in its spec is only there for older releases.
pub const ENGINE_CHOOSES_BLOCK_SIZE_VARIABLE: &str = "BATON_ENGINE_CHOOSES_BLOCK_SIZE";

/// These three make a worker a follower: its number from 1, its leader's name, and a file in which
/// it will find its leader's address.
pub const MEMBER_VARIABLE: &str = "BATON_MEMBER";
pub const LEADER_VARIABLE: &str = "BATON_LEADER";
pub const LEADER_FILE_VARIABLE: &str = "BATON_LEADER_FILE";
/// Names a file in which a worker finds its pool's `model.adapters`, as JSON.
pub const ADAPTERS_FILE_VARIABLE: &str = "BATON_ADAPTERS_FILE";
/// Names a folder in which a worker keeps copies of the adapters that its engine has loaded.
pub const ADAPTER_COPIES_VARIABLE: &str = "BATON_ADAPTER_COPIES";
/// Tells a worker how many CPUs its pod has requested, if it has no limit.
pub const CPU_REQUEST_VARIABLE: &str = "BATON_CPU_REQUEST";
/// Gives a worker the password of its shared pool.
pub const POOL_PASSWORD_VARIABLE: &str = "BATON_POOL_PASSWORD";

/// A folder in which an engine, or a library of its, keeps the kernels that it compiles.
pub struct KernelCache {
    pub variable: &'static str,
    pub name: &'static str,
}

const TRITON: KernelCache = KernelCache {
    variable: "TRITON_CACHE_DIR",
    name: "triton",
};
const FLASHINFER: KernelCache = KernelCache {
    variable: "FLASHINFER_WORKSPACE_BASE",
    name: "flashinfer",
};
const VLLM: KernelCache = KernelCache {
    variable: "VLLM_CACHE_ROOT",
    name: "vllm",
};
const SGLANG: KernelCache = KernelCache {
    variable: "SGLANG_CACHE_DIR",
    name: "sglang",
};

pub fn kernel_caches(engine: EngineKind) -> &'static [KernelCache] {
    match engine {
        EngineKind::Vllm => &[VLLM, TRITON, FLASHINFER],
        EngineKind::Sglang => &[SGLANG, TRITON, FLASHINFER],
        EngineKind::Native | EngineKind::Simulated => &[],
    }
}

/// A variable and its value, for a router. With it malloc asks for huge pages, in which a large
/// index is searched much faster.
pub const HUGE_PAGES: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
