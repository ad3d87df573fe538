//! Routers and workers started one by one, for what `baton up` does not do: several routers, a
//! proxy in front of a worker, or gRPC spoken directly.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::worker_client::WorkerClient;
use baton_protocol::wire::{Hello, StateUpdate, Tier, WatchRequest};
use baton_protocol::{BlockHash, FleetToken};
use baton_router::discovery::{Endpoint, Membership, Pool};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tonic::Streaming;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::api::Api;
use crate::process::{Process, baton_path};
use crate::wait::eventually;

const TOKEN: &str = "test-token";

pub type Client = WorkerClient<InterceptedService<Channel, FleetToken>>;

pub struct Fleet {
    binary: PathBuf,
    /// Stands for the Secret.
    secret: tempfile::TempDir,
}

pub struct Worker {
    pub process: Process,
    pub address: SocketAddr,
}

impl Default for Fleet {
    fn default() -> Self {
        Self::with_binary(baton_path())
    }
}

impl Fleet {
    /// All fleets have the same token, so processes of different binaries can work together.
    pub fn with_binary(binary: PathBuf) -> Self {
        let fleet = Self {
            binary,
            secret: tempfile::tempdir().unwrap(),
        };
        fleet.set_secret("token", TOKEN);
        fleet
    }

    pub fn set_secret(&self, entry: &str, value: &str) {
        std::fs::write(self.secret.path().join(entry), value).unwrap();
    }

    pub fn token() -> FleetToken {
        FleetToken::fixed(TOKEN)
    }

    /// `pool` is a manifest, and `port` may be 0.
    pub async fn worker(&self, pool: &Value, port: u16) -> Worker {
        let mut command = self.command("worker", &pool["spec"]);
        command.args(["--port", &port.to_string(), "--transfer-port", "0"]);
        let mut process = Process::spawn(&mut command);
        let [address] = announced_addresses(&mut process).await;
        Worker { process, address }
    }

    pub async fn workers(&self, pool: &Value, count: usize) -> Vec<Worker> {
        futures::future::join_all((0..count).map(|_| self.worker(pool, 0))).await
    }

    /// A ready router for the model `m`. It names the workers `w0`, `w1` and so on.
    pub async fn router(&self, spec: Value, workers: &[SocketAddr]) -> (Process, Api) {
        self.router_with(spec, workers, &[]).await
    }

    /// A router that has these `tenants`, with their keys in the folder `keys`.
    pub async fn router_for(
        &self,
        tenants: Value,
        keys: &Path,
        workers: &[SocketAddr],
    ) -> (Process, Api) {
        let spec = json!({"apiKeysSecretRef": {"name": "keys"}, "tenants": tenants});
        self.router_with(spec, workers, &["--api-keys", keys.to_str().unwrap()])
            .await
    }

    /// A folder in which each tenant's key is its name.
    pub fn keys(tenants: &[&str]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for name in tenants {
            std::fs::write(folder.path().join(name), name).unwrap();
        }
        folder
    }

    pub async fn router_with(
        &self,
        spec: Value,
        workers: &[SocketAddr],
        flags: &[&str],
    ) -> (Process, Api) {
        let (mut process, api) = self.router_without_discovery(spec, flags).await;
        Self::set_workers(&mut process, workers).await;
        eventually("the router is ready", async || {
            (api.admin("/readyz").await.status == 200).then_some(())
        })
        .await;
        (process, api)
    }

    pub async fn router_without_discovery(&self, spec: Value, flags: &[&str]) -> (Process, Api) {
        let mut command = self.command("router", &spec);
        command
            .args(["--port", "0", "--admin-port", "0"])
            .args(flags)
            .envs([baton_crds::names::HUGE_PAGES]);
        let mut process = Process::spawn(&mut command);
        let [serving, admin] = announced_addresses(&mut process).await;
        (
            process,
            Api::new(&format!("http://{serving}"), &format!("http://{admin}")),
        )
    }

    /// Replaces the workers that a router knows of, as discovery would.
    pub async fn set_workers(router: &mut Process, workers: &[SocketAddr]) {
        Self::set_membership(router, &Self::membership(workers)).await;
    }

    pub async fn set_membership(router: &mut Process, membership: &Membership) {
        let line = format!("{}\n", json!(membership));
        let input = router.child.stdin.as_mut().unwrap();
        input.write_all(line.as_bytes()).await.unwrap();
    }

    /// One pool, named `pool`.
    pub fn membership(workers: &[SocketAddr]) -> Membership {
        let pool = Pool {
            name: "pool".into(),
            model: "m".into(),
            role: baton_crds::Role::Both,
            adapters: Vec::new(),
            canary_percent: None,
            awaited: workers.len(),
        };
        let mut endpoints = Vec::new();
        for (index, address) in workers.iter().enumerate() {
            endpoints.push(Endpoint {
                id: format!("w{index}"),
                pool: pool.name.clone(),
                address: *address,
                node: String::new(),
                zone: String::new(),
            });
        }
        Membership {
            tenants: None,
            targets: None,
            pools: vec![pool],
            endpoints,
        }
    }

    /// `baton worker` or `baton router`, as `baton up` runs it. The command's name is also its id.
    fn command(&self, name: &str, spec: &Value) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args([name, "--supervised", "--id", name])
            .args(["--spec", &spec.to_string()])
            .arg("--fleet-token-file")
            .arg(self.secret.path().join("token"));
        command
    }
}

/// A supervised process prints the addresses that it listens on, as a JSON list.
async fn announced_addresses<const N: usize>(process: &mut Process) -> [SocketAddr; N] {
    let addresses: Vec<SocketAddr> = serde_json::from_str(&process.line("[").await).unwrap();
    *addresses.first_chunk().expect("too few addresses")
}

impl Worker {
    pub async fn client(&self, token: FleetToken) -> Client {
        let endpoint = Channel::from_shared(format!("http://{}", self.address)).unwrap();
        let channel = endpoint.connect().await.unwrap();
        WorkerClient::with_interceptor(channel, token)
            .max_decoding_message_size(baton_protocol::MAX_MESSAGE_BYTES)
    }

    pub async fn hello(&self) -> Hello {
        match next_update(&mut self.watch().await).await {
            Update::Hello(hello) => hello,
            other => panic!("the stream opened with {other:?}"),
        }
    }

    /// What `index_digests` in `/topology` must be, worked out from a snapshot.
    pub async fn inventory_digests(&self) -> Value {
        let mut updates = self.watch().await;
        let mut digests = [0; Tier::ALL.len()];
        loop {
            match next_update(&mut updates).await {
                Update::Hello(_) => {}
                Update::Snapshot(part) => {
                    for hash in BlockHash::unpack(&part.hashes) {
                        digests[part.tier as usize] ^= hash.short();
                    }
                }
                Update::Changes(_) => return json!(digests.map(|digest| format!("{digest:016x}"))),
            }
        }
    }

    async fn watch(&self) -> Streaming<StateUpdate> {
        let mut client = self.client(Fleet::token()).await;
        client.watch(WatchRequest {}).await.unwrap().into_inner()
    }
}

async fn next_update(updates: &mut Streaming<StateUpdate>) -> Update {
    let message = updates.message().await.unwrap();
    message.expect("the stream ended").update.unwrap()
}
