//! Blocks in a GPU's memory: our own arena, vLLM's tensors, or a neighbouring worker's arena.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use baton_cuda::{Copier, Gpu, IpcHandle, Memory};
use parking_lot::Mutex;

use crate::outside::Region;

/// Mapping a large arena takes a while, but a mapping also keeps a dead neighbour's memory from being freed.
const MAPPING_KEPT: Duration = Duration::from_secs(5);

pub struct GpuRegion {
    /// One each way, since the link carries both at once. They are declared first so that they finish first.
    inward: Mutex<Copier>,
    outward: Mutex<Copier>,
    pub(crate) memory: Arc<Memory>,
    start: usize,
    /// Its own UUID, and then those that it can reach.
    uuids: Vec<String>,
    neighbours: Mutex<Vec<(IpcHandle, Weak<Memory>)>>,
}

impl GpuRegion {
    pub(crate) fn new(memory: Memory, start: usize) -> io::Result<Self> {
        let (facts, inward, outward) = (
            memory.gpu.facts()?,
            Copier::new(&memory.gpu)?.into(),
            Copier::new(&memory.gpu)?.into(),
        );
        let uuids = [facts.uuid].into_iter().chain(facts.peer_uuids).collect();
        Ok(Self {
            inward,
            outward,
            memory: Arc::new(memory),
            start,
            uuids,
            neighbours: Mutex::default(),
        })
    }

    /// Another process's allocation, from `start` on.
    pub fn import(uuid: &str, handle: IpcHandle, start: usize) -> io::Result<Self> {
        Self::new(Memory::import(&Gpu::with_uuid(uuid)?, handle)?, start)
    }

    /// What a neighbour needs to map it: the handle, and then the GPU's UUID.
    pub(crate) fn offer(&self) -> io::Result<Vec<u8>> {
        Ok([&self.memory.export()?[..], self.uuids[0].as_bytes()].concat())
    }

    /// `None` if the offer's GPU cannot be reached from here, as is usual between pods.
    pub(crate) fn map(&self, offer: &[u8]) -> Option<Arc<Memory>> {
        let (handle, uuid) = offer.split_first_chunk()?;
        self.uuids.iter().find(|known| known.as_bytes() == uuid)?;
        let mut neighbours = self.neighbours.lock();
        neighbours.retain(|(_, memory)| memory.strong_count() > 0);
        let memory = match neighbours
            .iter()
            .find(|(known, _)| known == handle)
            .and_then(|(_, memory)| memory.upgrade())
        {
            Some(memory) => memory,
            None => {
                let imported = Memory::import(&self.memory.gpu, *handle);
                let memory = Arc::new(
                    imported
                        .inspect_err(|error| tracing::debug!(%error, "cannot map a neighbour"))
                        .ok()?,
                );
                neighbours.push((*handle, Arc::downgrade(&memory)));
                memory
            }
        };
        let kept = memory.clone();
        tokio::spawn(async move {
            tokio::time::sleep(MAPPING_KEPT).await;
            drop(kept);
        });
        Some(memory)
    }

    pub(crate) fn copy_from(
        &self,
        source: (&Memory, usize),
        offset: usize,
        bytes: usize,
    ) -> io::Result<()> {
        self.inward
            .lock()
            .transfer(source, (&self.memory, self.start + offset), bytes)
    }
}

impl Region for GpuRegion {
    fn bytes(&self) -> usize {
        self.memory.bytes().saturating_sub(self.start)
    }

    fn gather(&self, mut parts: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        parts
            .iter_mut()
            .for_each(|(offset, _)| *offset += self.start);
        self.outward.lock().download(&self.memory, &mut parts)
    }

    fn scatter(&self, mut parts: Vec<(usize, &[u8])>) -> io::Result<()> {
        parts
            .iter_mut()
            .for_each(|(offset, _)| *offset += self.start);
        self.inward.lock().upload(&self.memory, &parts)
    }
}
