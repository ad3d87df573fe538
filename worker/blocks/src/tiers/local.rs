//! A tier of numbered slots on this worker: the host or the disk. A [`BlockCache`] keeps its
//! accounts. The host tier's bytes are in that cache's own memory, and the disk's in a [`Medium`].

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use baton_protocol::wire::Tier;
use baton_protocol::{BlockHash, Identity};

use super::level::{Event, Level, Listener};
use super::medium::{BlockInfo, Medium};
use super::offload::PendingWrite;
use super::read::{Read, ReadError};
use crate::arena::Place;
use crate::cache::{BlockCache, Chain, OpenBlock, SealedBlock};
use crate::checksum::{checksum, checksum_all, copy_and_checksum};
use crate::loan::LentBlock;
use crate::sink::BlockSink;
use crate::source::BlockSource;
use crate::staging::StagingBuffer;

/// A GPU's link outruns one core's checksums several times over.
const MAX_CHECKSUM_THREADS: usize = 12;
/// The checksums of an offload's last batch overlap with no copy, so its batches are smaller than a
/// load's.
const OFFLOAD_BATCH_BYTES: usize = 32 << 20;
/// Some are copied while the others get their checksums, so that the link is never idle.
const OFFLOAD_BATCHES_AT_ONCE: usize = 4;

pub(super) struct LocalTier {
    pub slots: BlockCache,
    /// By slot.
    pub checksums: Vec<AtomicU64>,
    pub medium: Option<Box<dyn Medium>>,
    identity: Identity,
    serves_a_gpu: bool,
    checksum_threads: usize,
}

/// A slot that has its bytes, and has yet to be sealed.
struct Copied {
    /// In the prompt.
    index: usize,
    slot: OpenBlock,
    checksum: u64,
}

impl LocalTier {
    pub fn new(
        level: Level,
        identity: Identity,
        place: Place,
        capacity: usize,
        slot_bytes: usize,
        listener: &Listener,
    ) -> io::Result<Self> {
        let listener = listener.clone();
        let on_change = move |change| listener(Event::Changed(level, change));
        let serves_a_gpu = matches!(place, Place::PageLockedFor(_));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            slots: BlockCache::at(place, capacity, slot_bytes, on_change)?,
            checksums: (0..capacity).map(|_| AtomicU64::new(0)).collect(),
            medium: None,
            identity,
            serves_a_gpu,
            checksum_threads: if serves_a_gpu {
                cores.min(MAX_CHECKSUM_THREADS)
            } else {
                1
            },
        })
    }

    /// Makes a slot findable, once its bytes are in place.
    pub fn seal(&self, slot: OpenBlock, hash: BlockHash, checksum: u64) -> SealedBlock {
        self.checksums[slot.slot()].store(checksum, Relaxed);
        slot.seal(hash)
    }

    fn stored_checksum(&self, slot: &SealedBlock) -> u64 {
        self.checksums[slot.slot()].load(Relaxed)
    }

    fn checksum(&self, hash: BlockHash, bytes: &[u8]) -> u64 {
        checksum(self.identity.key(hash), bytes)
    }

    fn checksum_all(&self, hashes: &[BlockHash], blocks: &[&[u8]]) -> Vec<u64> {
        let keys = hashes.iter().map(|hash| self.identity.key(*hash));
        let keyed: Vec<_> = keys.zip(blocks.iter().copied()).collect();
        checksum_all(&keyed, self.checksum_threads)
    }

    fn verify(&self, slot: &SealedBlock, checksum: u64) -> Result<(), ReadError> {
        if checksum == self.stored_checksum(slot) {
            Ok(())
        } else {
            Err(ReadError::Damaged)
        }
    }

    /// Fills blocks on the host, and marks each one that is sound.
    pub fn read(&self, hashes: &[BlockHash], targets: &[LentBlock]) -> Result<(), ReadError> {
        let slots = self.slots.lookup(hashes);
        let mut buffer = Vec::new();
        for ((hash, slot), target) in hashes.iter().zip(slots.iter()).zip(targets) {
            self.read_block(*hash, slot, target, &mut buffer)?;
            target.mark_filled();
        }
        if slots.len() < hashes.len() {
            return Err(ReadError::Missing);
        }
        Ok(())
    }

    fn read_block(
        &self,
        hash: BlockHash,
        slot: &SealedBlock,
        target: &LentBlock,
        buffer: &mut Vec<u8>,
    ) -> Result<(), ReadError> {
        let key = self.identity.key(hash);
        let copy = |source: &[u8]| {
            let sum = target.with_bytes(|bytes| copy_and_checksum(key, source, bytes));
            self.verify(slot, sum.map_err(ReadError::not_copied)?)
        };
        let Some(medium) = &self.medium else {
            return copy(slot.bytes());
        };
        let read_if_cached = |bytes: &mut [u8]| {
            if medium.read_if_cached(slot.slot(), bytes) {
                return Some(checksum(key, bytes));
            }
            buffer.resize(bytes.len(), 0);
            None
        };
        let cached = target.with_bytes(read_if_cached);
        if let Some(sum) = cached.map_err(ReadError::not_copied)? {
            return self.verify(slot, sum);
        }
        // This read may never return, so it must not have the target's memory.
        medium.read(slot.slot(), buffer)?;
        copy(buffer)
    }

    /// From the medium, on the way to a device.
    pub fn read_into_staging(&self, hashes: &[BlockHash], buffer: &mut StagingBuffer) -> Read {
        let slots = self.slots.lookup(hashes);
        Read::each(hashes.len(), |number| {
            let slot = slots.get(number).ok_or(ReadError::Missing)?;
            let bytes = buffer.block_mut(number);
            self.medium().read(slot.slot(), bytes)?;
            self.verify(slot, self.checksum(hashes[number], bytes))
        })
    }

    /// From memory straight into the sink's blocks from index `first` on. The slots are checked
    /// while they are copied.
    pub fn upload(&self, hashes: &[BlockHash], sink: &dyn BlockSink, first: usize) -> Read {
        let slots = self.slots.lookup(hashes);
        let sources: Vec<_> = slots.iter().map(SealedBlock::bytes).collect();
        std::thread::scope(|scope| {
            let sums = scope.spawn(|| self.checksum_all(hashes, &sources));
            if let Err(error) = sink.write_all((first..).zip(sources.iter().copied()).collect()) {
                return Read::failed(ReadError::not_copied(error));
            }
            let sums = sums.join().expect("a checksum does not panic");
            Read::each(hashes.len(), |number| {
                let slot = slots.get(number).ok_or(ReadError::Missing)?;
                self.verify(slot, sums[number])
            })
        })
    }

    /// The leading blocks that are in memory and sound.
    pub fn find_verified(&self, hashes: &[BlockHash]) -> Chain {
        let slots = self.slots.lookup(hashes);
        let blocks: Vec<_> = slots.iter().map(SealedBlock::bytes).collect();
        let checked = slots.iter().zip(self.checksum_all(hashes, &blocks));
        let sound = checked.take_while(|(slot, sum)| self.verify(slot, *sum).is_ok());
        sound.map(|(slot, _)| slot.clone()).collect()
    }

    fn medium(&self) -> &dyn Medium {
        let medium = self.medium.as_deref();
        medium.expect("only a tier with a medium uses staging")
    }

    /// Lets `store` store the write's blocks that are missing, and gives how many it added to the
    /// chain. It never evicts a part of the same prompt.
    fn write(
        &self,
        tier: Tier,
        write: &PendingWrite,
        store: impl FnOnce(&[usize], &mut Chain) -> io::Result<()>,
    ) -> io::Result<usize> {
        let mut held = self.slots.hold(write.hashes());
        let held_before = held.len();
        let outcome = store(&self.missing(write), &mut held);
        let written = held.len() - held_before;
        // In `held`, a block that filled a gap comes after its descendants. The hold that ends last
        // sets the order of eviction.
        let in_prompt_order = self.slots.hold(write.hashes());
        in_prompt_order.raise(write.ranks(tier));
        drop(held);
        drop(in_prompt_order);
        outcome?;
        Ok(written)
    }

    /// The indices of the blocks to store.
    fn missing(&self, write: &PendingWrite) -> Vec<usize> {
        let is_present = |index: usize| self.slots.contains(write.hashes()[index]);
        // Nothing could reach a block whose parent was left out.
        if let Some(parent) = write.indices().start.checked_sub(1)
            && !is_present(parent)
        {
            return Vec::new();
        }
        write
            .indices()
            .filter(|index| !is_present(*index))
            .collect()
    }

    /// Both ways of writing give how many blocks they stored. They stop early if the write is
    /// abandoned, or if this prompt fills the tier.
    pub fn write_to_medium(
        &self,
        write: &PendingWrite,
        mut buffer: StagingBuffer,
        batch_blocks: usize,
    ) -> io::Result<usize> {
        let hashes = write.hashes();
        self.write(Tier::Disk, write, |missing, held| {
            for indices in missing.chunks(batch_blocks) {
                if !write.download(indices, &mut buffer)? {
                    break;
                }
                for (number, &index) in indices.iter().enumerate() {
                    let Some(slot) = self.slots.allocate_one() else {
                        return Ok(());
                    };
                    let bytes = buffer.block(number);
                    let info = BlockInfo {
                        hash: hashes[index],
                        parent: hashes[..index].last().copied(),
                        depth: index,
                        checksum: self.checksum(hashes[index], bytes),
                    };
                    self.medium().write(slot.slot(), &info, bytes)?;
                    held.push(self.seal(slot, info.hash, info.checksum));
                    write.note_stored(index);
                    write.note_progress();
                }
            }
            Ok(())
        })
    }

    pub fn write_to_memory(&self, write: &PendingWrite) -> io::Result<usize> {
        self.write(Tier::Host, write, |missing, held| {
            if self.serves_a_gpu {
                return self.download_in_batches(write, missing, held);
            }
            // One block at a time is still in the CPU's cache for its checksum.
            for index in missing {
                let Some(source) = write.source() else { break };
                let Some(slot) = self.slots.allocate_one() else {
                    break;
                };
                let copied = self.copy(write, source.as_ref(), vec![(*index, slot)])?;
                self.seal_all(write, copied, held);
            }
            Ok(())
        })
    }

    /// Each batch has a thread, and they are sealed in order.
    fn download_in_batches(
        &self,
        write: &PendingWrite,
        missing: &[usize],
        held: &mut Chain,
    ) -> io::Result<()> {
        let batch_blocks = OFFLOAD_BATCH_BYTES.div_ceil(self.slots.block_bytes().max(1));
        let mut unstarted = missing.chunks(batch_blocks);
        std::thread::scope(|scope| {
            let mut under_way = VecDeque::new();
            let mut is_full = false;
            loop {
                while under_way.len() < OFFLOAD_BATCHES_AT_ONCE
                    && !is_full
                    && let Some(indices) = unstarted.next()
                    && let Some(source) = write.source()
                {
                    let slots = std::iter::from_fn(|| self.slots.allocate_one());
                    let batch: Vec<_> = indices.iter().copied().zip(slots).collect();
                    is_full = batch.len() < indices.len();
                    let copy = move || self.copy(write, source.as_ref(), batch);
                    under_way.push_back(scope.spawn(copy));
                }
                let Some(oldest) = under_way.pop_front() else {
                    return Ok(());
                };
                let copied = oldest.join().expect("a copy does not panic")?;
                self.seal_all(write, copied, held);
            }
        })
    }

    /// Each slot comes with the index of the block that it gets.
    fn copy(
        &self,
        write: &PendingWrite,
        source: &dyn BlockSource,
        mut batch: Vec<(usize, OpenBlock)>,
    ) -> io::Result<Vec<Copied>> {
        let targets = batch
            .iter_mut()
            .map(|(index, slot)| (*index, slot.bytes_mut()));
        source.copy_all(targets.collect())?;

        let mut hashes = Vec::new();
        let mut copies: Vec<&[u8]> = Vec::new();
        for (index, slot) in &mut batch {
            hashes.push(write.hashes()[*index]);
            copies.push(slot.bytes_mut());
        }
        let sums = self.checksum_all(&hashes, &copies);
        let copied = |((index, slot), checksum)| Copied {
            index,
            slot,
            checksum,
        };
        Ok(batch.into_iter().zip(sums).map(copied).collect())
    }

    fn seal_all(&self, write: &PendingWrite, copied: Vec<Copied>, held: &mut Chain) {
        for block in copied {
            held.push(self.seal(block.slot, write.hashes()[block.index], block.checksum));
            write.note_stored(block.index);
        }
    }

    /// Removes those of the blocks that it has.
    pub fn remove(&self, hashes: &[BlockHash]) {
        for hash in hashes.iter().rev() {
            // While the slot is held, no new block can be written to it and be erased by mistake.
            let Some(slot) = self.slots.get(*hash) else {
                continue;
            };
            self.slots.forget(*hash);
            if let Some(medium) = &self.medium {
                medium.erase(slot.slot());
            }
        }
    }

    pub fn clear(&self) -> io::Result<()> {
        self.slots.clear();
        match &self.medium {
            Some(medium) => medium.erase_all(),
            None => Ok(()),
        }
    }
}
