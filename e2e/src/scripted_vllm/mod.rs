//! A program that stands in for `vllm serve`, so that a worker's handling of an external engine can
//! be tested with nothing but Rust.
//!
//! It speaks vLLM's HTTP API, its KV events and the connector's protocol, and schedules as vLLM
//! does. It has no model. Each token is a hash of the KV blocks before it, so a wrong block changes
//! the answer, but the answers mean nothing.

mod cache;
mod events;
mod http;
mod link;
mod memory;
mod scheduler;
mod settings;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::cache::Cache;
use self::link::Link;
pub use self::memory::BLOCK_BYTES;
use self::memory::Memory;
use self::scheduler::{STEP_TIME, Scheduler};
use self::settings::Settings;

/// One argument per line. The test harness would reject them on its own command line.
const ARGUMENTS_VARIABLE: &str = "SCRIPTED_VLLM_ARGUMENTS";
const FOLDER_VARIABLE: &str = "SCRIPTED_VLLM_FOLDER";

/// A way for the scheduler to stop stepping, while the HTTP server goes on answering.
#[derive(Clone, Copy)]
pub enum Hang {
    /// As on a lock that is never released.
    Asleep,
    /// As on a GPU that never finishes a kernel.
    Spinning,
}

impl Hang {
    /// The scheduler hangs for as long as this file exists.
    fn file(self, folder: &Path) -> PathBuf {
        match self {
            Self::Asleep => folder.join("hang-asleep"),
            Self::Spinning => folder.join("hang-spinning"),
        }
    }
}

/// A folder to put first on PATH. Its `vllm` runs the calling test program again.
pub struct Launcher {
    folder: tempfile::TempDir,
}

impl Launcher {
    /// `entry_test` is the full name of an ignored test that calls [`main`]. The shell commands in
    /// `prelude` run first.
    pub fn new(entry_test: &str, prelude: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let program = std::env::current_exe().unwrap();
        let script = format!(
            "#!/bin/sh\n\
             {prelude}\n\
             export {ARGUMENTS_VARIABLE}=\"$(printf '%s\\n' \"$@\")\"\n\
             export {FOLDER_VARIABLE}='{}'\n\
             exec '{}' --exact --ignored --nocapture {entry_test}\n",
            folder.path().display(),
            program.display(),
        );
        let path = folder.path().join("vllm");
        std::fs::write(&path, script).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        Self { folder }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn start_hang(&self, hang: Hang) {
        std::fs::write(hang.file(self.folder()), "").unwrap();
    }

    pub fn end_hang(&self, hang: Hang) {
        std::fs::remove_file(hang.file(self.folder())).unwrap();
    }
}

/// Serves until it is killed. It returns at once unless a [`Launcher`] started the process.
pub async fn main() {
    let Ok(arguments) = std::env::var(ARGUMENTS_VARIABLE) else {
        return;
    };
    let folder = PathBuf::from(std::env::var(FOLDER_VARIABLE).unwrap());
    let settings = Settings::parse(&arguments);
    let events = events::start(&settings).await;
    let cache = Cache::new(Memory::new(&settings, &folder), events);
    let link = Link::connect().await;
    link.introduce(&settings, &cache.memory);
    meet_other_nodes(&settings, &folder).await;
    let scheduler = Arc::new(Mutex::new(Scheduler::new(settings.clone(), cache, link)));
    tokio::select! {
        () = http::serve(settings, scheduler.clone()) => {}
        () = run_steps(&scheduler, &folder) => {}
    }
}

/// Returns on the first node, once all others have introduced their ranks.
async fn meet_other_nodes(settings: &Settings, folder: &Path) {
    let mark = |node| folder.join(format!("{:?}-{node}-is-up", settings.master_port));
    if settings.node_rank > 0 {
        // The link sends in the background.
        tokio::time::sleep(Duration::from_millis(100)).await;
        std::fs::write(mark(settings.node_rank), "").unwrap();
        std::future::pending().await
    }
    while !(1..settings.nodes).all(|node| mark(node).exists()) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn run_steps(scheduler: &Mutex<Scheduler>, folder: &Path) {
    loop {
        while Hang::Asleep.file(folder).exists() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        while Hang::Spinning.file(folder).exists() {
            // Enough to count as busy, without taking a whole core from other tests.
            let started = Instant::now();
            while started.elapsed() < STEP_TIME {
                std::hint::spin_loop();
            }
            tokio::time::sleep(STEP_TIME).await;
        }
        scheduler.lock().step();
        tokio::time::sleep(STEP_TIME).await;
    }
}
