//! The router and the workers of `baton up`. The membership stands in for EndpointSlices.

use std::net::SocketAddr;
use std::path::PathBuf;

use baton_crds::names::{HUGE_PAGES, POOL_PASSWORD_VARIABLE};
use baton_crds::{RouterSpec, Spec, WorkerPoolSpec};
use baton_router::discovery::{Endpoint, Membership};
use baton_worker::GpuShare;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};
use tokio::sync::watch;

use super::supervisor::Supervised;

const NODE: &str = "localhost";

#[derive(Clone, Copy)]
pub struct RouterPorts {
    pub serving: u16,
    pub admin: u16,
}

pub struct RouterChild {
    pub name: String,
    pub spec: RouterSpec,
    pub token_file: PathBuf,
    pub api_keys: Option<PathBuf>,
    /// Once bound they stay the same across restarts, even if 0 was asked for.
    pub ports: watch::Sender<RouterPorts>,
    pub membership: watch::Receiver<Membership>,
}

impl Supervised for RouterChild {
    fn name(&self) -> &str {
        &self.name
    }

    fn configure(&self, command: &mut Command) {
        let ports = *self.ports.borrow();
        command
            .arg("router")
            .args(["--port", &ports.serving.to_string()])
            .args(["--admin-port", &ports.admin.to_string()])
            .envs([HUGE_PAGES])
            .env("BATON_SPEC", self.spec.to_json().to_string())
            .env("BATON_FLEET_TOKEN_FILE", &self.token_file);
        if let Some(folder) = &self.api_keys {
            command.env("BATON_API_KEYS", folder);
        }
    }

    async fn while_listening(&mut self, addresses: Vec<SocketAddr>, input: &mut ChildStdin) {
        let [serving, admin] = addresses[..] else {
            unreachable!("a router announces two addresses");
        };
        self.ports.send_replace(RouterPorts {
            serving: serving.port(),
            admin: admin.port(),
        });
        self.membership.mark_changed();
        while self.membership.changed().await.is_ok() {
            let line = format!("{}\n", json!(*self.membership.borrow_and_update()));
            if input.write_all(line.as_bytes()).await.is_err() {
                return;
            }
        }
    }
}

/// What all workers of a pool are started with.
#[derive(Clone)]
pub struct PoolSettings {
    pub name: String,
    pub spec: WorkerPoolSpec,
    pub shared_pool_password: Option<String>,
    /// For adapters, which workers download themselves.
    pub hub_token: Option<String>,
}

pub struct WorkerChild {
    pub name: String,
    /// 0 for a leader, which is also what a worker on one node is.
    pub member: usize,
    pub leader: String,
    /// All members of one worker share it.
    pub scratch: PathBuf,
    pub pool: PoolSettings,
    pub gpu_share: GpuShare,
    pub token_file: PathBuf,
    pub membership: watch::Sender<Membership>,
}

impl Supervised for WorkerChild {
    fn name(&self) -> &str {
        &self.name
    }

    fn configure(&self, command: &mut Command) {
        let GpuShare { first, of } = self.gpu_share;
        command
            .arg("worker")
            .args(["--port", "0", "--transfer-port", "0", "--health-port", "0"])
            .args(["--group-port", "0", "--member", &self.member.to_string()])
            .args(["--leader", &self.leader])
            .args(["--node", NODE])
            .arg("--leader-file")
            .arg(self.scratch.join("leader"))
            .arg("--adapter-copies")
            .arg(&self.scratch)
            .args(["--gpu-share", &first.to_string(), &of.to_string()])
            .env("BATON_SPEC", self.pool.spec.to_json().to_string())
            .env("BATON_FLEET_TOKEN_FILE", &self.token_file);
        if let Some(password) = &self.pool.shared_pool_password {
            command.env(POOL_PASSWORD_VARIABLE, password);
        }
        if let Some(token) = &self.pool.hub_token {
            command.env("HF_TOKEN", token);
        }
    }

    async fn while_listening(&mut self, addresses: Vec<SocketAddr>, _: &mut ChildStdin) {
        let [address] = addresses[..] else {
            // Routers learn of a follower from its leader.
            return;
        };
        let endpoint = Endpoint {
            id: self.name.clone(),
            pool: self.pool.name.clone(),
            address,
            node: NODE.into(),
            zone: String::new(),
        };
        let _listing = Listing::new(endpoint, &self.membership);
        std::future::pending().await
    }
}

/// A worker's place in the membership. It ends when the worker exits, since another program may
/// then get its port.
struct Listing<'a> {
    id: String,
    membership: &'a watch::Sender<Membership>,
}

impl<'a> Listing<'a> {
    fn new(endpoint: Endpoint, membership: &'a watch::Sender<Membership>) -> Self {
        let id = endpoint.id.clone();
        membership.send_modify(|membership| membership.endpoints.push(endpoint));
        Self { id, membership }
    }
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.membership.send_modify(|membership| {
            membership
                .endpoints
                .retain(|endpoint| endpoint.id != self.id);
        });
    }
}
