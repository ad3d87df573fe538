//! A stack under `baton up`.

use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::api::Api;
use crate::json::merged;
use crate::process::{Process, baton, signal};

/// A Router named `chat`.
pub fn router(spec: Value) -> Value {
    manifest("Router", "chat", spec)
}

/// A pool of the Router `chat` that serves the folder `model` under the name `m`.
pub fn pool(name: &str, model: impl AsRef<Path>, changes: Value) -> Value {
    let spec = merged(
        json!({"router": "chat", "model": {"name": "m", "path": model.as_ref()}}),
        changes,
    );
    manifest("WorkerPool", name, spec)
}

fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": baton_crds::API_VERSION,
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    })
}

pub struct Up {
    pub process: Process,
    pub api: Api,
    _scratch: tempfile::TempDir,
}

impl Up {
    /// Returns once every worker can be routed to. With no manifests it runs the quickstart.
    pub async fn start(manifests: &[Value]) -> Self {
        Self::start_with(manifests, |_| {}).await
    }

    pub async fn start_with(manifests: &[Value], configure: impl FnOnce(&mut Command)) -> Self {
        let (mut process, scratch) = Self::spawn(manifests, configure);
        let greeting = process.line("Baton is serving").await;
        let mut urls = greeting
            .split([' ', ')'])
            .filter(|word| word.starts_with("http://"));
        let serving_url = urls.next().unwrap();
        let admin_url = urls.next().unwrap();
        Self {
            api: Api::new(serving_url, admin_url),
            process,
            _scratch: scratch,
        }
    }

    /// The log of a `baton up` that must fail.
    pub async fn refusal(manifests: &[Value]) -> String {
        let (mut process, _scratch) = Self::spawn(manifests, |_| {});
        assert_eq!(process.exit().await.code(), Some(1));
        process.log()
    }

    /// Returns when its children have exited.
    pub async fn stop(mut self) {
        signal(self.process.pid, Signal::TERM);
        self.process.exit().await;
    }

    /// Kills a worker, and gives its entry in `/topology` once it has been restarted.
    pub async fn kill_and_await(&self, id: &str) -> Value {
        let pid = self.worker_when(id, |_| true).await["pid"]
            .as_u64()
            .unwrap();
        signal(pid, Signal::KILL);
        self.worker_when(id, |worker| {
            worker["pid"] != pid && worker["state"] == "Ready"
        })
        .await
    }

    fn spawn(
        manifests: &[Value],
        configure: impl FnOnce(&mut Command),
    ) -> (Process, tempfile::TempDir) {
        let scratch = tempfile::tempdir().unwrap();
        let mut command = baton();
        command
            .args(["up", "--port", "0", "--admin-port", "0"])
            .env("TMPDIR", scratch.path());
        configure(&mut command);
        if !manifests.is_empty() {
            let file = scratch.path().join("stack.yaml");
            let documents: Vec<_> = manifests
                .iter()
                .map(|manifest| format!("---\n{manifest}\n"))
                .collect();
            std::fs::write(&file, documents.concat()).unwrap();
            command.arg("-f").arg(file);
        }
        (Process::spawn(&mut command), scratch)
    }
}

impl std::ops::Deref for Up {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
