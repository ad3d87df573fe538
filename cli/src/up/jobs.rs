//! The router and worker processes of `baton up`. The membership stands in for EndpointSlices.

use std::net::SocketAddr;
use std::path::PathBuf;

use baton_crds::names::{HUGE_PAGES, POOL_PASSWORD_VARIABLE};
use baton_crds::{RouterSpec, WorkerPoolSpec};
use baton_router::discovery::{Endpoint, Membership};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};
use tokio::sync::watch;

use super::child::Job;

pub struct RouterJob {
    pub name: String,
    pub spec: RouterSpec,
    pub token_file: PathBuf,
    pub api_keys: Option<PathBuf>,
    /// Serving, then admin. Once bound they stay the same, even if 0 was asked for.
    pub ports: watch::Sender<[u16; 2]>,
    pub membership: watch::Receiver<Membership>,
}

impl Job for RouterJob {
    fn name(&self) -> &str {
        &self.name
    }

    fn configure(&self, command: &mut Command) {
        let [port, admin_port] = self.ports.borrow().map(|port| port.to_string());
        command
            .args(["router", "--port", &port, "--admin-port", &admin_port])
            .envs([HUGE_PAGES]);
        command
            .env("BATON_SPEC", json!(self.spec).to_string())
            .env("BATON_FLEET_TOKEN_FILE", &self.token_file);
        command.envs(
            self.api_keys
                .as_ref()
                .map(|folder| ("BATON_API_KEYS", folder)),
        );
    }

    async fn attend(&mut self, addresses: Vec<SocketAddr>, input: &mut ChildStdin) {
        self.ports
            .send_replace([addresses[0].port(), addresses[1].port()]);
        self.membership.mark_changed();
        while self.membership.changed().await.is_ok() {
            let line = format!("{}\n", json!(*self.membership.borrow_and_update()));
            if input.write_all(line.as_bytes()).await.is_err() {
                return;
            }
        }
    }
}

pub struct WorkerJob {
    pub name: String,
    pub pool: String,
    pub spec: WorkerPoolSpec,
    pub gpu_share: [usize; 2],
    pub pool_password: Option<String>,
    pub token_file: PathBuf,
    pub membership: watch::Sender<Membership>,
}

impl Job for WorkerJob {
    fn name(&self) -> &str {
        &self.name
    }

    fn configure(&self, command: &mut Command) {
        command
            .args([
                "worker",
                "--port",
                "0",
                "--transfer-port",
                "0",
                "--health-port",
                "0",
                "--gpu-share",
            ])
            .args(self.gpu_share.map(|count| count.to_string()));
        command.envs(
            self.pool_password
                .as_ref()
                .map(|password| (POOL_PASSWORD_VARIABLE, password)),
        );
        command
            .env("BATON_SPEC", json!(self.spec).to_string())
            .env("BATON_FLEET_TOKEN_FILE", &self.token_file);
    }

    async fn attend(&mut self, addresses: Vec<SocketAddr>, _: &mut ChildStdin) {
        let (id, pool) = (self.name.clone(), self.pool.clone());
        let endpoint = Endpoint {
            id,
            pool,
            address: addresses[0],
            node: "localhost".into(),
            zone: String::new(),
        };
        self.membership
            .send_modify(|membership| membership.endpoints.push(endpoint));
        let _listed = Listed(self);
        std::future::pending().await
    }
}

/// Takes a worker off the membership when it has exited, since another program may get its port.
struct Listed<'a>(&'a WorkerJob);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.membership.send_modify(|membership| {
            membership
                .endpoints
                .retain(|endpoint| endpoint.id != self.0.name)
        });
    }
}
