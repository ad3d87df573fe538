//! Blocks in a GPU's memory: our own arena, vLLM's tensors, or a neighbouring worker's arena.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use baton_cuda::{Copier, Gpu, IpcHandle, Location, Memory};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::region::Region;

/// Mapping a large arena takes a while, but a mapping also keeps a dead neighbour's memory from
/// being freed.
const MAPPING_KEPT: Duration = Duration::from_secs(5);

pub struct GpuRegion {
    /// One each way, since the link carries both at once. They are declared first so that they
    /// finish first.
    inward: Mutex<Copier>,
    outward: Mutex<Copier>,
    pub(crate) memory: Arc<Memory>,
    /// Where the region starts in `memory`.
    start: usize,
    uuid: String,
    /// The other GPUs that this one can reach.
    peer_uuids: Vec<String>,
    /// Other workers' memory that is mapped now.
    neighbours: Mutex<HashMap<IpcHandle, Weak<Memory>>>,
}

impl GpuRegion {
    pub(crate) fn new(memory: Memory, start: usize) -> io::Result<Self> {
        let facts = memory.gpu.facts()?;
        Ok(Self {
            inward: Mutex::new(Copier::new(&memory.gpu)?),
            outward: Mutex::new(Copier::new(&memory.gpu)?),
            memory: Arc::new(memory),
            start,
            uuid: facts.uuid,
            peer_uuids: facts.peer_uuids,
            neighbours: Mutex::default(),
        })
    }

    /// Another process's allocation, from `start` on.
    pub fn import(uuid: &str, handle: IpcHandle, start: usize) -> io::Result<Self> {
        Self::new(Memory::import(&Gpu::with_uuid(uuid)?, handle)?, start)
    }

    /// What a neighbour needs to map it: the handle, and then the GPU's UUID.
    pub(crate) fn offer(&self) -> io::Result<Vec<u8>> {
        Ok([&self.memory.export()?[..], self.uuid.as_bytes()].concat())
    }

    /// `None` if the offer's GPU cannot be reached from here, as is usual between pods.
    pub(crate) fn map(&self, offer: &[u8]) -> Option<Arc<Memory>> {
        let (handle, uuid) = offer.split_first_chunk()?;
        let uuid = std::str::from_utf8(uuid).ok()?;
        if uuid != self.uuid && !self.peer_uuids.iter().any(|peer| peer == uuid) {
            return None;
        }
        let memory = match self.mapping_of(*handle) {
            Ok(memory) => memory,
            Err(error) => {
                tracing::debug!(%error, "cannot map a neighbour");
                return None;
            }
        };
        let kept = memory.clone();
        tokio::spawn(async move {
            tokio::time::sleep(MAPPING_KEPT).await;
            drop(kept);
        });
        Some(memory)
    }

    fn mapping_of(&self, handle: IpcHandle) -> io::Result<Arc<Memory>> {
        let mut neighbours = self.neighbours.lock();
        neighbours.retain(|_, memory| memory.strong_count() > 0);
        if let Some(memory) = neighbours.get(&handle).and_then(Weak::upgrade) {
            return Ok(memory);
        }
        let memory = Arc::new(Memory::import(&self.memory.gpu, handle)?);
        neighbours.insert(handle, Arc::downgrade(&memory));
        Ok(memory)
    }

    pub(crate) fn copy_from(
        &self,
        source: Location,
        offset: usize,
        bytes: usize,
    ) -> io::Result<()> {
        let target = Location {
            memory: &self.memory,
            offset: self.start + offset,
        };
        self.inward.lock().transfer(source, target, bytes)
    }
}

impl Region for GpuRegion {
    fn bytes(&self) -> usize {
        self.memory.bytes().saturating_sub(self.start)
    }

    fn gather(&self, mut parts: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        for (offset, _) in &mut parts {
            *offset += self.start;
        }
        self.outward.lock().download(&self.memory, &mut parts)
    }

    fn scatter(&self, mut parts: Vec<(usize, &[u8])>) -> io::Result<()> {
        for (offset, _) in &mut parts {
            *offset += self.start;
        }
        self.inward.lock().upload(&self.memory, &parts)
    }
}
