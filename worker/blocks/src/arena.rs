//! The memory behind a pool: one mapping, cut into equal slots.
#![allow(unsafe_code)]

use std::io;

use memmap2::{MmapMut, MmapRaw};

pub(crate) struct Arena {
    memory: MmapRaw,
    pub slot_bytes: usize,
}

impl Arena {
    /// Pages are taken from the system when they are first written.
    pub fn new(slots: usize, slot_bytes: usize) -> io::Result<Self> {
        let bytes = slots.checked_mul(slot_bytes).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = MmapMut::map_anon(bytes.max(1))?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self { memory: memory.into(), slot_bytes })
    }

    fn slot(&self, slot: usize) -> *mut [u8] {
        assert!((slot + 1) * self.slot_bytes <= self.memory.len());
        std::ptr::slice_from_raw_parts_mut(
            self.memory.as_mut_ptr().wrapping_add(slot * self.slot_bytes),
            self.slot_bytes,
        )
    }
}

impl crate::OpenBlock {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the slot is in bounds, the guard keeps the arena alive, and an open block is its slot's only guard.
        unsafe { &mut *self.0.arena().slot(self.0.slot()) }
    }
}

impl crate::SealedBlock {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the slot is in bounds, the guard keeps the arena alive, and the pool does not open a
        // slot for writing while it has a guard.
        unsafe { &*self.0.arena().slot(self.0.slot()) }
    }
}
