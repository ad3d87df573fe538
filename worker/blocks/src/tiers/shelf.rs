//! A tier of numbered slots on this worker. A [`BlockCache`] keeps its accounts. The host tier's bytes are in that
//! pool's own memory, and the disk's in a [`Medium`].

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use baton_protocol::{BlockHash, Identity};

use super::batch::{Stop, Target};
use super::offload::Job;
use super::{Event, Level, Listener};
use crate::checksum::checksum;
use crate::{BlockCache, Chain, OpenBlock, Place, SealedBlock};

/// A GPU's link outruns one core's checksums several times over.
const CHECKING_THREADS: usize = 8;

/// What is kept beside a block's bytes.
pub(super) struct Label {
    pub hash: BlockHash,
    /// The block before it in its prompt, and how many are before it.
    pub parent: Option<BlockHash>,
    pub depth: usize,
    pub checksum: u64,
}

/// Its calls may block, except [`Medium::read_if_cached`].
pub(super) trait Medium: Send + Sync {
    fn write(&self, slot: usize, label: &Label, bytes: &[u8]) -> io::Result<()>;
    fn read(&self, slot: usize, bytes: &mut [u8]) -> io::Result<()>;
    /// As `read`, if that can be done without waiting for the disk. It says whether it could.
    fn read_if_cached(&self, slot: usize, bytes: &mut [u8]) -> bool;
    /// Keeps a block from coming back after a restart.
    fn erase(&self, slot: usize);
    fn erase_all(&self) -> io::Result<()>;
}

pub(super) struct Shelf {
    pub slots: BlockCache,
    /// By slot.
    pub checksums: Vec<AtomicU64>,
    pub medium: Option<Box<dyn Medium>>,
    identity: Identity,
    serves_a_gpu: bool,
}

impl Shelf {
    pub fn new(
        level: Level,
        identity: Identity,
        place: Place,
        capacity: usize,
        slot_bytes: usize,
        listener: &Listener,
    ) -> io::Result<Self> {
        let listener = listener.clone();
        let slots = BlockCache::at(place, capacity, slot_bytes, move |change| {
            listener(Event::Changed(level, change))
        })?;
        let (checksums, serves_a_gpu) = (
            (0..capacity).map(|_| 0.into()).collect(),
            matches!(place, Place::PinnedFor(_)),
        );
        Ok(Self {
            slots,
            checksums,
            medium: None,
            identity,
            serves_a_gpu,
        })
    }

    pub fn read(&self, targets: &[Target]) -> Result<(), Stop> {
        let hashes: Vec<_> = targets.iter().map(|target| target.hash).collect();
        let slots = self.slots.lookup(&hashes);
        let found = &targets[..slots.len()];
        if self.serves_a_gpu {
            self.read_together(&slots, &hashes, found)?;
        } else {
            self.read_in_halves(&slots, found)?;
        }
        if found.len() < targets.len() {
            return Err(Stop::Missing);
        }
        Ok(())
    }

    /// One core that copies and then checks falls well short of the memory's speed.
    fn read_in_halves(&self, slots: &[SealedBlock], targets: &[Target]) -> Result<(), Stop> {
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

    fn read_each(&self, slots: &[SealedBlock], targets: &[Target]) -> Result<(), Stop> {
        let mut buffer = Vec::new();
        for (slot, target) in slots.iter().zip(targets) {
            // A block is checked where it has arrived, while it is in the CPU's cache.
            let verify = |bytes: &[u8]| {
                let expected = self.checksums[slot.slot()].load(Relaxed);
                if checksum(self.identity.key(target.hash), bytes) != expected {
                    return Err(Stop::Damaged);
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
    fn read_together(
        &self,
        slots: &[SealedBlock],
        hashes: &[BlockHash],
        targets: &[Target],
    ) -> Result<(), Stop> {
        let sources: Vec<_> = slots.iter().map(SealedBlock::bytes).collect();
        let filled = Target::fill_all_with(targets, |blocks| {
            std::thread::scope(|scope| {
                let sums = scope.spawn(|| self.sums(hashes, &sources));
                OpenBlock::fill_all(blocks, &sources)?;
                let sums = sums.join().expect("a checksum does not panic");
                let is_sound = |(slot, sum): &(&SealedBlock, u64)| {
                    self.checksums[slot.slot()].load(Relaxed) == *sum
                };
                Ok(slots.iter().zip(sums).take_while(is_sound).count())
            })
        })?;
        if filled < slots.len() {
            return Err(Stop::Damaged);
        }
        Ok(())
    }

    fn sums(&self, hashes: &[BlockHash], blocks: &[&[u8]]) -> Vec<u64> {
        let sum_all = |hashes: &[BlockHash], blocks: &[&[u8]]| -> Vec<u64> {
            hashes
                .iter()
                .zip(blocks)
                .map(|(hash, bytes)| checksum(self.identity.key(*hash), bytes))
                .collect()
        };
        if !self.serves_a_gpu {
            return sum_all(hashes, blocks);
        }
        let share = blocks.len().div_ceil(CHECKING_THREADS).max(1);
        std::thread::scope(|scope| {
            let shares = hashes.chunks(share).zip(blocks.chunks(share));
            let threads: Vec<_> = shares
                .map(|(hashes, blocks)| scope.spawn(move || sum_all(hashes, blocks)))
                .collect();
            threads
                .into_iter()
                .flat_map(|thread| thread.join().expect("a checksum does not panic"))
                .collect()
        })
    }

    /// Stores the job's blocks that are missing, and gives how many. It never evicts a part of the same prompt.
    pub fn write(&self, job: &Job, batch_blocks: usize) -> io::Result<usize> {
        let (hashes, from) = (&job.order.hashes, job.order.from);
        let mut prompt = self.slots.hold(hashes);
        let held_before = prompt.len();
        // Nothing could reach a block whose parent was left out.
        let is_reachable = from == 0 || self.slots.contains(hashes[from - 1]);
        let missing: Vec<_> = (from..hashes.len())
            .filter(|depth| is_reachable && !self.slots.contains(hashes[*depth]))
            .collect();
        let outcome = match &self.medium {
            Some(medium) => self.write_each(medium.as_ref(), job, &missing, &mut prompt),
            None => self.write_in_place(
                job,
                missing.chunks(if self.serves_a_gpu { batch_blocks } else { 1 }),
                &mut prompt,
            ),
        };
        // A block that filled a gap is out of its place in `prompt`. This hold ends last, and so sets the order.
        let (_in_order, written) = (self.slots.hold(hashes), prompt.len() - held_before);
        drop(prompt);
        outcome.map(|()| written)
    }

    fn write_each(
        &self,
        medium: &dyn Medium,
        job: &Job,
        missing: &[usize],
        prompt: &mut Chain,
    ) -> io::Result<()> {
        let (hashes, mut bytes) = (&job.order.hashes, Vec::new());
        for &depth in missing {
            let Some(slot) = job
                .copy(depth, &mut bytes)
                .then(|| self.slots.allocate(1)?.pop())
                .flatten()
            else {
                break;
            };
            let (hash, parent) = (
                hashes[depth],
                depth.checked_sub(1).map(|before| hashes[before]),
            );
            let label = Label {
                hash,
                parent,
                depth,
                checksum: checksum(self.identity.key(hash), &bytes),
            };
            medium.write(slot.slot(), &label, &bytes)?;
            self.keep(job, depth, slot, label.checksum, prompt);
        }
        Ok(())
    }

    fn write_in_place<'a>(
        &self,
        job: &Job,
        batches: impl Iterator<Item = &'a [usize]>,
        prompt: &mut Chain,
    ) -> io::Result<()> {
        for depths in batches {
            let Some(source) = job.source() else { break };
            let mut slots: Vec<_> = depths
                .iter()
                .map_while(|_| self.slots.allocate(1)?.pop())
                .collect();
            source.copy_all(
                depths
                    .iter()
                    .copied()
                    .zip(slots.iter_mut().map(OpenBlock::bytes_mut))
                    .collect(),
            )?;
            let hashes: Vec<_> = depths
                .iter()
                .map(|depth| job.order.hashes[*depth])
                .collect();
            let sums = self.sums(
                &hashes,
                &slots
                    .iter_mut()
                    .map(|slot| &*slot.bytes_mut())
                    .collect::<Vec<_>>(),
            );
            let is_full = slots.len() < depths.len();
            slots
                .into_iter()
                .zip(depths)
                .zip(sums)
                .for_each(|((slot, depth), sum)| self.keep(job, *depth, slot, sum, prompt));
            if is_full {
                break;
            }
        }
        Ok(())
    }

    fn keep(&self, job: &Job, depth: usize, slot: OpenBlock, checksum: u64, prompt: &mut Chain) {
        self.checksums[slot.slot()].store(checksum, Relaxed);
        prompt.push(slot.seal(job.order.hashes[depth]));
        job.note_stored(depth);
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
        self.medium.iter().try_for_each(|medium| medium.erase_all())
    }
}
