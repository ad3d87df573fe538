//! A worker: the gRPC service, an engine behind it, and the store that moves its KV blocks.
//!
//! ```text
//! routers ──gRPC──▶ service ──commands──▶ engine ──fetch──▶ store ◀─TCP─▶ other workers
//!    ▲                                     │  │               │
//!    ├───────────── outputs ◀──────────────┘  ▼               │
//!    └───────────── publisher ◀──────────── reporter ◀────────┘
//! ```

mod atomic_file;
mod command;
pub mod download;
mod engine;
mod engine_args;
pub mod fetch;
mod front_end;
mod group;
mod health;
mod hello;
mod lease;
mod limits;
mod lora;
mod model_config;
mod options;
mod outputs;
mod process;
mod process_tree;
mod publisher;
mod reporter;
pub mod request;
pub mod scheduler;
pub mod schema;
mod service;
mod settings;
mod stall_detector;
mod store;
pub mod text_files;
mod tls;
mod weights_digest;

pub use crate::engine::{GpuShare, Timing};
pub use crate::group::{Following, Leading};
pub use crate::health::HealthServer;
pub use crate::options::{Membership, Options};
pub use crate::process::Worker;
pub use crate::settings::{check_settings, data_parallel_ranks};
pub use crate::store::{HotPrefixes, adoption_room};
pub use crate::tls::{choose_tls_provider, local_http_client, remote_http_client};
