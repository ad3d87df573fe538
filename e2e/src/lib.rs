//! Runs real Baton processes on loopback, for tests and benchmarks. Any failure is a panic.

mod api;
pub mod conformance;
mod damage;
mod fleet;
pub mod hand_over;
pub mod hub;
mod json;
mod lora;
mod measure;
mod models;
mod parrot;
mod process;
mod proxy;
mod redis_server;
mod reply;
pub mod scripted_vllm;
mod up;
mod wait;

pub use api::Api;
pub use damage::Damage;
pub use fleet::{Fleet, Worker};
pub use json::merged;
pub use lora::TinyLora;
pub use measure::{Usage, gaps_in_millis, median, percentile, wanted};
pub use models::{SMOLLM2, TinyModel, hub_folder, smollm2_folder};
pub use parrot::Parrot;
pub use process::{Process, allow_many_files, baton, baton_path, free_port, run, signal};
pub use proxy::{output_proxy, proxy, serve_worker};
pub use redis_server::Redis;
pub use reply::Reply;
pub use rustix::process::Signal;
pub use up::{Up, pool, router};
pub use wait::{PATIENCE, eventually, poll};
