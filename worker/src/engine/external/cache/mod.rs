//! The engine's KV cache, as far as the worker can copy blocks from and to it.
//!
//! The tiers and the transfer know only *stored blocks*, all of one size, in a chain of hashes.
//! This folder maps those to the engine's cache groups, ranks and heads. In a worker that spans
//! nodes, each member does so for its own ranks, and the leader tells the others what to copy.

mod access;
mod copies;
mod followers;
mod groups;
mod heads;
mod node;
mod probe;
mod probe_store;
mod tensors;

pub use self::access::BlockAccess;
pub use self::copies::EngineCache;
pub use self::followers::{BlockCall, FollowerBlocks, MappedPart};
pub use self::node::{LoadOrder, NodeBlocks, SaveOrder};
pub use self::probe::Probe;
pub use self::probe_store::ProbeStore;
pub use self::tensors::map;
