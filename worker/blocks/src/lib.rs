//! KV blocks: a paged pool with prefix reuse, the tiers below it, and their transfer between workers.

mod arena;
mod cache;
mod checksum;
mod gpu;
pub mod outside;
pub mod tiers;
pub mod transfer;

pub use arena::Place;
pub use cache::{BlockCache, Chain, Change, OpenBlock, SealedBlock};
pub use gpu::GpuRegion;

/// A prompt's leading blocks, held for as long as this lives, wherever the engine keeps them.
pub trait BlockSource: Send + Sync {
    fn count(&self) -> usize;
    fn block_bytes(&self) -> usize;
    /// Each target comes with the index of the block that it gets.
    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> std::io::Result<()>;

    /// Replaces `bytes` with a block, and says whether it could.
    fn copy(&self, index: usize, bytes: &mut Vec<u8>) -> bool {
        bytes.resize(self.block_bytes(), 0);
        self.copy_all(vec![(index, bytes)])
            .inspect_err(|error| tracing::warn!(%error, "cannot read a block"))
            .is_ok()
    }
}
