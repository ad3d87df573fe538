//! Routers and workers started one by one, for what `baton up` does not do: several routers, a proxy
//! before a worker, or gRPC spoken directly.

use std::net::SocketAddr;

use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::worker_client::WorkerClient;
use baton_protocol::wire::{Tier, WatchRequest};
use baton_protocol::{BlockHash, FleetToken};
use baton_router::discovery::{Endpoint, Membership, Pool};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::{Api, Process, baton, eventually};

const TOKEN: &str = "test-token";

pub type Client = WorkerClient<InterceptedService<Channel, FleetToken>>;

pub struct Fleet {
    token_file: tempfile::NamedTempFile,
}

pub struct Worker {
    pub process: Process,
    pub address: SocketAddr,
}

impl Default for Fleet {
    fn default() -> Self {
        let token_file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&token_file, TOKEN).unwrap();
        Self { token_file }
    }
}

impl Fleet {
    pub fn token() -> FleetToken {
        FleetToken::fixed(TOKEN)
    }

    async fn start(&self, arguments: &[&str], spec: &Value) -> (Process, Vec<SocketAddr>) {
        let mut command = baton();
        command.args(arguments).args([
            "--supervised",
            "--id",
            arguments[0],
            "--spec",
            &spec.to_string(),
        ]);
        command.envs((arguments[0] == "router").then_some(baton_crds::names::HUGE_PAGES));
        let mut process = Process::spawn(
            command
                .arg("--fleet-token-file")
                .arg(self.token_file.path()),
        );
        let addresses = serde_json::from_str(&process.line("[").await).unwrap();
        (process, addresses)
    }

    /// `pool` is a manifest, and `port` may be 0.
    pub async fn worker(&self, pool: &Value, port: u16) -> Worker {
        let (process, addresses) = self
            .start(
                &[
                    "worker",
                    "--port",
                    &port.to_string(),
                    "--transfer-port",
                    "0",
                ],
                &pool["spec"],
            )
            .await;
        Worker {
            process,
            address: addresses[0],
        }
    }

    pub async fn workers(&self, pool: &Value, count: usize) -> Vec<Worker> {
        futures::future::join_all((0..count).map(|_| self.worker(pool, 0))).await
    }

    /// A ready router for the model `m`. It names the workers `w0`, `w1` and so on.
    pub async fn router(&self, spec: Value, workers: &[SocketAddr]) -> (Process, Api) {
        self.router_with(spec, workers, &[]).await
    }

    pub async fn router_with(
        &self,
        spec: Value,
        workers: &[SocketAddr],
        flags: &[&str],
    ) -> (Process, Api) {
        let (mut process, addresses) = self
            .start(
                &[&["router", "--port", "0", "--admin-port", "0"], flags].concat(),
                &spec,
            )
            .await;
        let endpoint = |(index, address): (usize, &SocketAddr)| Endpoint {
            id: format!("w{index}"),
            pool: "pool".into(),
            address: *address,
            node: String::new(),
            zone: String::new(),
        };
        let membership = Membership {
            pools: vec![Pool {
                name: "pool".into(),
                model: "m".into(),
                role: baton_crds::Role::Both,
                awaited: workers.len(),
            }],
            endpoints: workers.iter().enumerate().map(endpoint).collect(),
        };
        process
            .child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(format!("{}\n", json!(membership)).as_bytes())
            .await
            .unwrap();
        let api = Api::new(
            &format!("http://{}", addresses[0]),
            &format!("http://{}", addresses[1]),
        );
        eventually("the router is ready", async || {
            (api.admin("/readyz").await.status == 200).then_some(())
        })
        .await;
        (process, api)
    }
}

impl Worker {
    /// What `index_digests` in `/topology` must be, worked out from a snapshot.
    pub async fn inventory_digests(&self) -> Value {
        let mut updates = self
            .client(Fleet::token())
            .await
            .watch(WatchRequest {})
            .await
            .unwrap()
            .into_inner();
        let mut digests = [0; Tier::ALL.len()];
        loop {
            match updates.message().await.unwrap().unwrap().update.unwrap() {
                Update::Hello(_) => {}
                Update::Snapshot(part) => BlockHash::unpack(&part.hashes)
                    .for_each(|hash| digests[part.tier as usize] ^= hash.short()),
                Update::Changes(_) => return json!(digests.map(|digest| format!("{digest:016x}"))),
            }
        }
    }

    pub async fn client(&self, token: FleetToken) -> Client {
        let channel = Channel::from_shared(format!("http://{}", self.address))
            .unwrap()
            .connect()
            .await
            .unwrap();
        WorkerClient::with_interceptor(channel, token)
            .max_decoding_message_size(baton_protocol::MAX_MESSAGE_BYTES)
    }
}
