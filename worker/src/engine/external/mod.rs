//! An engine that runs as this worker's child: vLLM or SGLang.
//!
//! ```text
//! requests ──HTTP──▶ engine ──ZeroMQ──▶ events ──▶ the state stream
//!    ▲                │ └──metrics──▶ load
//!    └── connector ◀──┘      blocks are copied straight from and to its tensors
//! ```
//!
//! All that differs between engines is behind [`adapter::Adapter`], in one folder per engine.

mod adapter;
mod admission;
mod attempt;
mod cache;
mod commands;
mod connector;
mod embedding;
mod engine;
mod errors;
mod events;
mod follower;
mod http;
mod kernel_cache;
mod launch;
mod liveness;
mod load;
mod lora_host;
mod metrics;
mod polling;
mod request;
mod request_blocks;
mod room;
mod schema_check;
mod schema_limits;
pub mod sglang;
mod shares;
mod split;
mod start;
mod started;
mod supervisor;
pub mod vllm;
mod watchdog;

pub use self::cache::FollowerBlocks;
pub use self::http::Server;
pub use self::split::Split;
pub use self::start::start;
pub use self::started::{RunningRank, Started};
