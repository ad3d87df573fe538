//! KV blocks: a paged pool with prefix reuse, the tiers below it, and their transfer between workers.

mod arena;
mod checksum;
mod pool;
pub mod tiers;
pub mod transfer;

pub use pool::{BlockPool, Chain, Change, OpenBlock, SealedBlock};
