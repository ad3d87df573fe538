//! Where a local tier keeps its bytes when they are not in memory.

use std::io;

use baton_protocol::BlockHash;

/// What is kept beside a block's bytes, so that it can be found and ordered after a restart.
pub(super) struct BlockInfo {
    pub hash: BlockHash,
    /// The block before it in its prompt.
    pub parent: Option<BlockHash>,
    /// How many blocks are before it.
    pub depth: usize,
    pub checksum: u64,
}

/// The disk tier's files, or a test's stand-in. Its calls may block, except
/// [`Self::read_if_cached`].
pub(super) trait Medium: Send + Sync {
    fn write(&self, slot: usize, info: &BlockInfo, bytes: &[u8]) -> io::Result<()>;
    fn read(&self, slot: usize, bytes: &mut [u8]) -> io::Result<()>;
    /// As `read`, if that can be done without waiting for the disk. It says whether it could.
    fn read_if_cached(&self, slot: usize, bytes: &mut [u8]) -> bool;
    /// Keeps a block from coming back after a restart.
    fn erase(&self, slot: usize);
    fn erase_all(&self) -> io::Result<()>;
}
