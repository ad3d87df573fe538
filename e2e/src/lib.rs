//! Runs real Baton processes on loopback, for tests and benchmarks. It panics where a product would report.

mod api;
mod damage;
mod fleet;
pub mod hand_over;
mod measure;
mod models;
mod process;
mod proxy;
mod up;

use std::time::{Duration, Instant};

pub use api::{Api, Reply};
pub use damage::Damage;
pub use fleet::{Fleet, Worker};
pub use measure::{Usage, median, percentile, wanted};
pub use models::{SMOLLM2, TinyModel, smollm2_folder};
pub use process::{Process, allow_many_files, baton, run, signal};
pub use proxy::{output_proxy, proxy, serve_worker};
pub use rustix::process::Signal;
use serde_json::Value;
pub use up::{Up, pool, router};

/// Far above what anything takes. It bounds a test that would otherwise hang, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// Polls until `check` gives a value.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20).max(started.elapsed() / 20)).await;
    }
}

/// `base` with the fields of `changes` laid over it, at any depth.
pub fn merged(mut base: Value, changes: Value) -> Value {
    match changes {
        Value::Object(fields) if base.is_object() => {
            for (field, value) in fields {
                base[&field] = merged(base[&field].take(), value);
            }
            base
        }
        other => other,
    }
}

/// For a server that must come back on the same port, or cannot choose its own.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}
