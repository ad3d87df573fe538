//! Labels, annotations and ports that the operator writes and routers read.

/// On a router's pods: the Router's name.
pub const ROUTER_LABEL: &str = "serving.baton.dev/router";
/// On a pool's pods and Service: the WorkerPool's name.
pub const POOL_LABEL: &str = "serving.baton.dev/pool";
/// On a pool's Service, and so on its EndpointSlices: the Router that it serves.
pub const SERVES_LABEL: &str = "serving.baton.dev/serves";
pub const MODEL_ANNOTATION: &str = "serving.baton.dev/model";
pub const ROLE_ANNOTATION: &str = "serving.baton.dev/role";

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

/// Gives a worker the password of its shared pool.
pub const POOL_PASSWORD_VARIABLE: &str = "BATON_POOL_PASSWORD";

/// For a router's environment. It has malloc ask for huge pages, with which a large index is searched much faster.
pub const HUGE_PAGES: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
