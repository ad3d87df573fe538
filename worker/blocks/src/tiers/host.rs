//! The host tier: each slot of the pool's own memory holds a block and then its checksum.

use std::io;

use baton_protocol::Identity;

use super::shelf::{self, Label, Medium, Shelf};
use super::{Level, Listener};
use crate::{OpenBlock, SealedBlock};

/// A cache line, so that blocks stay aligned.
const TRAILER_BYTES: usize = 64;

struct Memory;

pub(super) fn open(identity: Identity, block_bytes: usize, capacity: usize, listener: &Listener) -> io::Result<Shelf> {
    let slots = shelf::slots(Level::Host, capacity, block_bytes + TRAILER_BYTES, listener)?;
    Ok(Shelf { slots, medium: Box::new(Memory), identity })
}

impl Medium for Memory {
    fn write(&self, slot: &mut OpenBlock, label: &Label, bytes: &[u8]) -> io::Result<()> {
        let (block, trailer) = slot.bytes_mut().split_at_mut(bytes.len());
        block.copy_from_slice(bytes);
        trailer[..8].copy_from_slice(&label.checksum.to_le_bytes());
        Ok(())
    }

    fn read(&self, slot: &SealedBlock, bytes: &mut [u8]) -> io::Result<u64> {
        let (block, trailer) = slot.bytes().split_at(bytes.len());
        bytes.copy_from_slice(block);
        Ok(u64::from_le_bytes(*trailer.first_chunk().expect("the trailer holds a checksum")))
    }
}
