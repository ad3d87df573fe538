//! The memory behind a pool, on the host or a GPU, cut into equal slots, and the ways in and out of a block.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use baton_cuda::{Gpu, Memory, PageLockedMemory};
use memmap2::{MmapMut, MmapRaw};

use crate::outside::Region;
use crate::{BlockSource, Chain, GpuRegion, OpenBlock, SealedBlock};

/// Where a pool keeps its bytes.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// Pages are taken from the system when they are first written.
    Host,
    /// Host memory that this GPU copies to and from directly.
    PinnedFor(&'a Arc<Gpu>),
    Gpu(&'a Arc<Gpu>),
}

pub(crate) struct Arena {
    backing: Backing,
    pub slot_bytes: usize,
}

enum Backing {
    /// The pin comes first, so that it ends before the mapping does.
    Host {
        _pinned: Option<PageLockedMemory>,
        memory: MmapRaw,
    },
    Gpu(Box<GpuRegion>),
}

impl Arena {
    pub fn new(place: Place, slots: usize, slot_bytes: usize) -> io::Result<Self> {
        let bytes = slots
            .checked_mul(slot_bytes)
            .ok_or(io::ErrorKind::OutOfMemory)?
            .max(1);
        if let Place::Gpu(gpu) = place {
            return Ok(Self {
                backing: Backing::Gpu(Box::new(GpuRegion::new(Memory::new(gpu, bytes)?, 0)?)),
                slot_bytes,
            });
        }
        let memory = MmapRaw::from(MmapMut::map_anon(bytes)?);
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let pinned = match place {
            Place::PinnedFor(gpu) => {
                // SAFETY: the mapping is kept beside the pin, and outlives it.
                Some(unsafe { PageLockedMemory::new(gpu, memory.as_mut_ptr(), bytes)? })
            }
            _ => None,
        };
        Ok(Self {
            backing: Backing::Host {
                _pinned: pinned,
                memory,
            },
            slot_bytes,
        })
    }

    pub fn gpu(&self) -> Option<&GpuRegion> {
        match &self.backing {
            Backing::Gpu(region) => Some(region),
            Backing::Host { .. } => None,
        }
    }

    fn on_host(&self, slot: usize) -> Option<*mut [u8]> {
        let Backing::Host { memory, .. } = &self.backing else {
            return None;
        };
        assert!((slot + 1) * self.slot_bytes <= memory.len());
        Some(std::ptr::slice_from_raw_parts_mut(
            memory.as_mut_ptr().wrapping_add(slot * self.slot_bytes),
            self.slot_bytes,
        ))
    }
}

impl OpenBlock {
    pub fn slot(&self) -> usize {
        self.guard.slot()
    }

    /// For a block on a GPU this is a draft on the host, which counts only after [`Self::commit`].
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self.guard.arena().on_host(self.slot()) {
            // SAFETY: the slot is in bounds, the guard keeps the arena alive, and an open block is its slot's only guard.
            Some(slot) => unsafe { &mut *slot },
            None => {
                self.draft.resize(self.guard.arena().slot_bytes, 0);
                &mut self.draft
            }
        }
    }

    pub fn commit(&mut self) -> io::Result<()> {
        let draft = std::mem::take(&mut self.draft);
        if draft.is_empty() {
            Ok(())
        } else {
            Self::fill_all(&mut [self], &[&draft])
        }
    }

    /// Fills blocks of one pool. On a GPU it takes one kernel for all.
    pub(crate) fn fill_all(blocks: &mut [&mut Self], sources: &[&[u8]]) -> io::Result<()> {
        blocks.iter_mut().for_each(|block| block.draft = Vec::new());
        let Some(gpu) = blocks.first().and_then(|first| first.guard.arena().gpu()) else {
            blocks
                .iter_mut()
                .zip(sources)
                .for_each(|(block, source)| block.bytes_mut().copy_from_slice(source));
            return Ok(());
        };
        assert!(
            sources
                .iter()
                .all(|source| source.len() == blocks[0].guard.arena().slot_bytes)
        );
        gpu.scatter(
            blocks
                .iter()
                .zip(sources)
                .map(|(block, source)| (block.slot() * source.len(), *source))
                .collect(),
        )
    }

    /// Copies a slot of a neighbour's arena.
    pub(crate) fn fill_from(&mut self, neighbour: &Memory, slot: usize) -> io::Result<()> {
        self.draft = Vec::new();
        let arena = self.guard.arena();
        let gpu = arena
            .gpu()
            .filter(|_| slot < neighbour.bytes() / arena.slot_bytes)
            .ok_or(io::ErrorKind::InvalidData)?;
        gpu.copy_from(
            (neighbour, slot * arena.slot_bytes),
            self.slot() * arena.slot_bytes,
            arena.slot_bytes,
        )
    }
}

impl SealedBlock {
    pub fn slot(&self) -> usize {
        self.0.slot()
    }

    /// Panics for a block on a GPU.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the slot is in bounds, the guard keeps the arena alive, and the pool does not open a
        // slot for writing while it has a guard.
        unsafe {
            &*self
                .0
                .arena()
                .on_host(self.slot())
                .expect("the block is on the host")
        }
    }

    /// The bytes, wherever they are. `buffer` is used only for a block on a GPU.
    pub fn read<'a>(&'a self, buffer: &'a mut Vec<u8>) -> io::Result<&'a [u8]> {
        let arena = self.0.arena();
        let Some(gpu) = arena.gpu() else {
            return Ok(self.bytes());
        };
        buffer.resize(arena.slot_bytes, 0);
        gpu.gather(vec![(self.slot() * arena.slot_bytes, buffer)])?;
        Ok(buffer)
    }
}

impl BlockSource for Chain {
    fn count(&self) -> usize {
        self.len()
    }

    fn block_bytes(&self) -> usize {
        self.first().map_or(0, |block| block.0.arena().slot_bytes)
    }

    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        let Some(gpu) = self.first().and_then(|block| block.0.arena().gpu()) else {
            targets
                .into_iter()
                .for_each(|(index, target)| target.copy_from_slice(self[index].bytes()));
            return Ok(());
        };
        gpu.gather(
            targets
                .into_iter()
                .map(|(index, target)| (self[index].slot() * self.block_bytes(), target))
                .collect(),
        )
    }
}
