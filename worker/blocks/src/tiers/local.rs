//! A tier of numbered slots on this worker: the host or the disk. A [`BlockCache`] keeps its
//! accounts. The host tier's bytes are in that cache's own memory, and the disk's in a [`Medium`].

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use baton_protocol::{BlockHash, Identity};

use super::batch::{ReadError, Target};
use super::level::{Event, Level, Listener};
use super::medium::{BlockInfo, Medium};
use super::offload::PendingWrite;
use crate::arena::Place;
use crate::cache::{BlockCache, Chain, OpenBlock, SealedBlock};
use crate::checksum::checksum;

/// A GPU's link outruns one core's checksums several times over.
const CHECKSUM_THREADS: usize = 8;

pub(super) struct LocalTier {
    pub slots: BlockCache,
    /// By slot.
    pub checksums: Vec<AtomicU64>,
    pub medium: Option<Box<dyn Medium>>,
    identity: Identity,
    serves_a_gpu: bool,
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
        Ok(Self {
            slots: BlockCache::at(place, capacity, slot_bytes, on_change)?,
            checksums: (0..capacity).map(|_| AtomicU64::new(0)).collect(),
            medium: None,
            identity,
            serves_a_gpu: matches!(place, Place::PageLockedFor(_)),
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

    pub fn read(&self, targets: &[Target]) -> Result<(), ReadError> {
        let hashes: Vec<_> = targets.iter().map(|target| target.hash).collect();
        let slots = self.slots.lookup(&hashes);
        let found = &targets[..slots.len()];
        if self.serves_a_gpu {
            self.read_into_gpu(&slots, &hashes, found)?;
        } else {
            self.read_in_halves(&slots, found)?;
        }
        if found.len() < targets.len() {
            return Err(ReadError::Missing);
        }
        Ok(())
    }

    /// One core that copies and then checks falls well short of the memory's speed.
    fn read_in_halves(&self, slots: &[SealedBlock], targets: &[Target]) -> Result<(), ReadError> {
        if slots.len() < 2 {
            return self.read_each(slots, targets);
        }
        let half = slots.len().div_ceil(2);
        std::thread::scope(|scope| {
            let helper = scope.spawn(|| self.read_each(&slots[half..], &targets[half..]));
            let first_half = self.read_each(&slots[..half], &targets[..half]);
            let second_half = helper.join().expect("a read does not panic");
            first_half.and(second_half)
        })
    }

    fn read_each(&self, slots: &[SealedBlock], targets: &[Target]) -> Result<(), ReadError> {
        let mut buffer = Vec::new();
        for (slot, target) in slots.iter().zip(targets) {
            // A block is checked where it has arrived, while it is in the CPU's cache.
            let verify = |bytes: &[u8]| {
                if self.checksum(target.hash, bytes) != self.stored_checksum(slot) {
                    return Err(ReadError::Damaged);
                }
                Ok(true)
            };
            let copy = |source: &[u8]| {
                target.fill_with(|bytes| {
                    bytes.copy_from_slice(source);
                    verify(bytes)
                })
            };
            let Some(medium) = &self.medium else {
                copy(slot.bytes())?;
                continue;
            };
            let was_cached = target.fill_with(|bytes| {
                if medium.read_if_cached(slot.slot(), bytes) {
                    return verify(bytes);
                }
                buffer.resize(bytes.len(), 0);
                Ok(false)
            })?;
            if !was_cached {
                // This read may never return, so it must not have the target's memory.
                medium.read(slot.slot(), &mut buffer)?;
                copy(&buffer)?;
            }
        }
        Ok(())
    }

    /// Checks the slots while the GPU reads them.
    fn read_into_gpu(
        &self,
        slots: &[SealedBlock],
        hashes: &[BlockHash],
        targets: &[Target],
    ) -> Result<(), ReadError> {
        let sources: Vec<_> = slots.iter().map(SealedBlock::bytes).collect();
        let filled = Target::fill_all_with(targets, |blocks| {
            std::thread::scope(|scope| {
                let sums = scope.spawn(|| self.checksum_all(hashes, &sources));
                OpenBlock::fill_all(blocks, &sources)?;
                let sums = sums.join().expect("a checksum does not panic");
                let is_sound =
                    |(slot, sum): &(&SealedBlock, u64)| self.stored_checksum(slot) == *sum;
                Ok(slots.iter().zip(sums).take_while(is_sound).count())
            })
        })?;
        if filled < slots.len() {
            return Err(ReadError::Damaged);
        }
        Ok(())
    }

    fn checksum_all(&self, hashes: &[BlockHash], blocks: &[&[u8]]) -> Vec<u64> {
        let on_this_thread = |hashes: &[BlockHash], blocks: &[&[u8]]| -> Vec<u64> {
            let blocks = hashes.iter().zip(blocks);
            blocks
                .map(|(hash, bytes)| self.checksum(*hash, bytes))
                .collect()
        };
        if !self.serves_a_gpu {
            return on_this_thread(hashes, blocks);
        }
        let per_thread = blocks.len().div_ceil(CHECKSUM_THREADS).max(1);
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (hashes, blocks) in hashes.chunks(per_thread).zip(blocks.chunks(per_thread)) {
                threads.push(scope.spawn(move || on_this_thread(hashes, blocks)));
            }
            let mut sums = Vec::new();
            for thread in threads {
                sums.extend(thread.join().expect("a checksum does not panic"));
            }
            sums
        })
    }

    /// Stores the write's blocks that are missing, and gives how many. It never evicts a part of
    /// the same prompt.
    pub fn write(&self, write: &PendingWrite, batch_blocks: usize) -> io::Result<usize> {
        let mut held = self.slots.hold(write.hashes());
        let held_before = held.len();
        let missing = self.missing(write);
        let outcome = match &self.medium {
            Some(medium) => self.write_to_medium(medium.as_ref(), write, &missing, &mut held),
            // A GPU copies a whole batch with one kernel.
            None if self.serves_a_gpu => {
                self.write_to_memory(write, &missing, batch_blocks, &mut held)
            }
            None => self.write_to_memory(write, &missing, 1, &mut held),
        };
        let written = held.len() - held_before;
        // In `held`, a block that filled a gap comes after its descendants. The hold that ends last
        // sets the order of eviction.
        let in_prompt_order = self.slots.hold(write.hashes());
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

    /// Both ways of writing stop early if the write is abandoned, or if this prompt fills the tier.
    fn write_to_medium(
        &self,
        medium: &dyn Medium,
        write: &PendingWrite,
        missing: &[usize],
        held: &mut Chain,
    ) -> io::Result<()> {
        let hashes = write.hashes();
        let mut bytes = Vec::new();
        for &index in missing {
            if !write.copy(index, &mut bytes) {
                break;
            }
            let Some(slot) = self.slots.allocate_one() else {
                break;
            };
            let info = BlockInfo {
                hash: hashes[index],
                parent: hashes[..index].last().copied(),
                depth: index,
                checksum: self.checksum(hashes[index], &bytes),
            };
            medium.write(slot.slot(), &info, &bytes)?;
            held.push(self.seal(slot, info.hash, info.checksum));
            write.note_stored(index);
        }
        Ok(())
    }

    fn write_to_memory(
        &self,
        write: &PendingWrite,
        missing: &[usize],
        batch_blocks: usize,
        held: &mut Chain,
    ) -> io::Result<()> {
        for indices in missing.chunks(batch_blocks) {
            let Some(source) = write.source() else { break };
            let allocations = std::iter::from_fn(|| self.slots.allocate_one());
            let mut slots: Vec<_> = allocations.take(indices.len()).collect();
            let is_full = slots.len() < indices.len();
            let targets = slots.iter_mut().map(OpenBlock::bytes_mut);
            source.copy_all(indices.iter().copied().zip(targets).collect())?;

            let hashes: Vec<_> = indices.iter().map(|index| write.hashes()[*index]).collect();
            let copies: Vec<&[u8]> = slots.iter_mut().map(|slot| &*slot.bytes_mut()).collect();
            let sums = self.checksum_all(&hashes, &copies);
            for (number, slot) in slots.into_iter().enumerate() {
                held.push(self.seal(slot, hashes[number], sums[number]));
                write.note_stored(indices[number]);
            }
            if is_full {
                break;
            }
        }
        Ok(())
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
