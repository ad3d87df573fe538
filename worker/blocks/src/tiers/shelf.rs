//! A tier of numbered slots on this worker. A [`BlockPool`] keeps its accounts, and a [`Medium`] its bytes.

use std::io;

use baton_protocol::{BlockHash, Identity};

use super::offload::Job;
use super::tier::{Batch, Stop};
use super::{Event, Level, Listener};
use crate::checksum::checksum;
use crate::{BlockPool, OpenBlock, SealedBlock};

/// What is kept beside a block's bytes.
pub(super) struct Label {
    pub hash: BlockHash,
    /// The block before it in its prompt, and how many are before it.
    pub parent: Option<BlockHash>,
    pub depth: usize,
    pub checksum: u64,
}

/// Its calls may block.
pub(super) trait Medium: Send + Sync {
    fn write(&self, slot: &mut OpenBlock, label: &Label, bytes: &[u8]) -> io::Result<()>;
    /// Gives the checksum that was written with the bytes.
    fn read(&self, slot: &SealedBlock, bytes: &mut [u8]) -> io::Result<u64>;
    /// Keeps a block from coming back after a restart.
    fn erase(&self, _slot: &SealedBlock) {}
    fn erase_all(&self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Shelf {
    pub slots: BlockPool,
    pub medium: Box<dyn Medium>,
    pub identity: Identity,
}

pub(super) fn slots(level: Level, capacity: usize, slot_bytes: usize, listener: &Listener) -> io::Result<BlockPool> {
    let listener = listener.clone();
    BlockPool::new(capacity, slot_bytes, move |change| listener(Event::Changed(level, change)))
}

impl Shelf {
    pub fn read(&self, batch: &mut Batch) -> Result<(), Stop> {
        for (hash, block) in batch.hashes.iter().zip(&mut batch.blocks) {
            let (slot, bytes) = (self.slots.get(*hash).ok_or(Stop::Missing)?, block.bytes_mut());
            let stop = match self.medium.read(&slot, bytes) {
                Ok(written) if written == checksum(self.identity.key(*hash), bytes) => {
                    batch.filled += 1;
                    continue;
                }
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Stop::Failed(error.to_string()),
                _ => Stop::Damaged,
            };
            self.slots.forget(*hash);
            self.medium.erase(&slot);
            return Err(stop);
        }
        Ok(())
    }

    /// Stores the job's blocks that are missing, and gives how many. It never evicts a part of the same prompt.
    pub fn write(&self, job: &Job) -> io::Result<usize> {
        let hashes = &job.order.hashes;
        let mut prompt = self.slots.hold(hashes);
        let (mut bytes, mut written) = (Vec::new(), 0);
        let mut write_missing = || {
            for (depth, hash) in hashes.iter().enumerate().skip(job.order.from) {
                if self.slots.contains(*hash) {
                    continue;
                }
                bytes.clear();
                let parent = depth.checked_sub(1).map(|before| hashes[before]);
                // Nothing can reach a block whose parent was left out.
                let is_reachable = parent.is_none_or(|parent| self.slots.contains(parent));
                if !is_reachable || !job.copy(depth, &mut bytes) {
                    break;
                }
                let Some(mut slot) = self.slots.allocate(1).and_then(|mut slots| slots.pop()) else { break };
                let label = Label { hash: *hash, parent, depth, checksum: checksum(self.identity.key(*hash), &bytes) };
                self.medium.write(&mut slot, &label, &bytes)?;
                prompt.push(slot.seal(*hash));
                job.note_stored(depth);
                written += 1;
            }
            Ok(written)
        };
        let outcome = write_missing();
        // A block that filled a gap is out of its place in `prompt`. This hold ends last, and so sets the order.
        let _in_order = self.slots.hold(hashes);
        drop(prompt);
        outcome
    }

    pub fn clear(&self) -> io::Result<()> {
        self.slots.clear();
        self.medium.erase_all()
    }
}
