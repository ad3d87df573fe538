//! The blocks that one read fills. They are lent to the reading thread, never given: a disk may not
//! answer for ever, and the request and the device must then get their blocks back.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use baton_protocol::BlockHash;
use parking_lot::Mutex;

use crate::cache::OpenBlock;

/// Why a read ended before its last block.
#[derive(Debug, PartialEq)]
pub(super) enum ReadError {
    Missing,
    Damaged,
    Failed(String),
    /// It passed its deadline.
    Stalled,
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            Self::Damaged
        } else {
            Self::Failed(error.to_string())
        }
    }
}

/// One block to fill.
pub(super) struct Target {
    pub hash: BlockHash,
    /// `None` once it has been taken back. The lock is never held while a disk is waited for.
    lent: Mutex<Option<LentBlock>>,
}

struct LentBlock {
    block: OpenBlock,
    is_filled: bool,
}

impl Target {
    /// Lets `fill` write the block. It says whether the block now holds verified bytes, and must
    /// not wait for a disk or a server.
    pub fn fill_with(
        &self,
        fill: impl FnOnce(&mut [u8]) -> Result<bool, ReadError>,
    ) -> Result<bool, ReadError> {
        let mut lent = self.lent.lock();
        let lent = lent.as_mut().ok_or(ReadError::Stalled)?;
        if fill(lent.block.bytes_mut())? {
            lent.block.commit()?;
            lent.is_filled = true;
        }
        Ok(lent.is_filled)
    }

    /// Lets `fill` write all the blocks at once. It says how many leading ones hold verified bytes.
    pub fn fill_all_with(
        targets: &[Self],
        fill: impl FnOnce(&mut [&mut OpenBlock]) -> io::Result<usize>,
    ) -> Result<usize, ReadError> {
        let mut locks: Vec<_> = targets.iter().map(|target| target.lent.lock()).collect();
        let lent: Option<Vec<_>> = locks.iter_mut().map(|lock| lock.as_mut()).collect();
        let mut lent = lent.ok_or(ReadError::Stalled)?;
        let mut blocks: Vec<_> = lent.iter_mut().map(|lent| &mut lent.block).collect();
        let filled = fill(&mut blocks)?;
        for lent in &mut lent[..filled] {
            lent.is_filled = true;
        }
        Ok(filled)
    }
}

/// Dropping it puts the blocks back where they came from, whatever the read is doing.
pub(super) struct Batch<'a> {
    pub targets: Arc<[Target]>,
    empty: &'a mut VecDeque<OpenBlock>,
}

impl<'a> Batch<'a> {
    /// Lends one of the `empty` blocks per hash. There must be enough.
    pub fn lend(hashes: &[BlockHash], empty: &'a mut VecDeque<OpenBlock>) -> Self {
        let target = |(hash, block): (&BlockHash, OpenBlock)| Target {
            hash: *hash,
            lent: Mutex::new(Some(LentBlock {
                block,
                is_filled: false,
            })),
        };
        let blocks = empty.drain(..hashes.len());
        let targets = hashes.iter().zip(blocks).map(target).collect();
        Self { targets, empty }
    }

    /// The leading blocks that were filled.
    pub fn into_filled(self) -> Vec<OpenBlock> {
        let take_if_filled = |target: &Target| target.lent.lock().take_if(|lent| lent.is_filled);
        let filled = self.targets.iter().map_while(take_if_filled);
        filled.map(|lent| lent.block).collect()
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        for target in self.targets.iter() {
            if let Some(lent) = target.lent.lock().take() {
                self.empty.push_back(lent.block);
            }
        }
    }
}
