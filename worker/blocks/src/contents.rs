//! The ways in and out of a block's bytes, on the host or on a GPU.
#![allow(unsafe_code)]

use std::io;

use baton_cuda::{Location, Memory};

use crate::cache::{Chain, OpenBlock, SealedBlock};
use crate::region::Region;
use crate::source::BlockSource;

impl OpenBlock {
    /// For a block on a GPU this is a draft on the host, which counts only after [`Self::commit`].
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let arena = self.guard.arena();
        match arena.on_host(self.slot()) {
            // SAFETY: the slot is in bounds, the guard keeps the arena alive, and an open block is
            // its slot's only guard.
            Some(bytes) => unsafe { &mut *bytes },
            None => {
                self.draft.resize(arena.slot_bytes, 0);
                &mut self.draft
            }
        }
    }

    pub fn commit(&mut self) -> io::Result<()> {
        let draft = std::mem::take(&mut self.draft);
        if draft.is_empty() {
            return Ok(());
        }
        Self::fill_all(&mut [self], &[&draft])
    }

    /// Fills blocks of one cache. On a GPU it takes one kernel for all.
    pub(crate) fn fill_all(blocks: &mut [&mut Self], sources: &[&[u8]]) -> io::Result<()> {
        for block in blocks.iter_mut() {
            block.draft = Vec::new();
        }
        let Some(gpu) = blocks.first().and_then(|first| first.guard.arena().gpu()) else {
            for (block, source) in blocks.iter_mut().zip(sources) {
                block.bytes_mut().copy_from_slice(source);
            }
            return Ok(());
        };
        let mut parts = Vec::new();
        for (block, source) in blocks.iter().zip(sources) {
            assert_eq!(source.len(), block.guard.arena().slot_bytes);
            parts.push((block.guard.offset(), *source));
        }
        gpu.scatter(parts)
    }

    /// Copies a slot of a neighbouring worker's arena.
    pub(crate) fn fill_from(&mut self, neighbour: &Memory, slot: usize) -> io::Result<()> {
        self.draft = Vec::new();
        let arena = self.guard.arena();
        let gpu = arena.gpu().ok_or(io::ErrorKind::InvalidData)?;
        if slot >= neighbour.bytes() / arena.slot_bytes {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let source = Location {
            memory: neighbour,
            offset: slot * arena.slot_bytes,
        };
        gpu.copy_from(source, self.guard.offset(), arena.slot_bytes)
    }
}

impl SealedBlock {
    /// Panics for a block on a GPU.
    pub fn bytes(&self) -> &[u8] {
        let bytes = self.guard.arena().on_host(self.slot());
        let bytes = bytes.expect("the block is on the host");
        // SAFETY: the slot is in bounds, the guard keeps the arena alive, and the cache does not
        // open a slot for writing while it has a guard.
        unsafe { &*bytes }
    }

    /// The bytes, wherever they are. `buffer` is used only for a block on a GPU.
    pub fn read<'a>(&'a self, buffer: &'a mut Vec<u8>) -> io::Result<&'a [u8]> {
        let arena = self.guard.arena();
        let Some(gpu) = arena.gpu() else {
            return Ok(self.bytes());
        };
        buffer.resize(arena.slot_bytes, 0);
        gpu.gather(vec![(self.guard.offset(), buffer)])?;
        Ok(buffer)
    }
}

impl BlockSource for Chain {
    fn count(&self) -> usize {
        self.len()
    }

    fn block_bytes(&self) -> usize {
        self.first()
            .map_or(0, |block| block.guard.arena().slot_bytes)
    }

    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        let Some(gpu) = self.first().and_then(|block| block.guard.arena().gpu()) else {
            for (index, target) in targets {
                target.copy_from_slice(self[index].bytes());
            }
            return Ok(());
        };
        let parts = targets
            .into_iter()
            .map(|(index, target)| (self[index].guard.offset(), target));
        gpu.gather(parts.collect())
    }
}
