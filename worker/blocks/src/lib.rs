//! KV blocks: a paged pool with prefix reuse, and their transfer between workers.

mod arena;
mod checksum;
mod pool;
pub mod transfer;

pub use pool::{BlockPool, Chain, Change, OpenBlock, SealedBlock};
