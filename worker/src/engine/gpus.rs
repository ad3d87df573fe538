//! Which of the machine's GPUs a worker uses, and how it describes them to routers.

use baton_cuda::{Facts, Gpu};
use baton_protocol::wire::Device;

/// Under `baton up`, workers see all of the machine's GPUs, and take them in turn. In a pod, a
/// worker sees only its own.
#[derive(Debug, Clone, Copy, Default)]
pub struct GpuShare {
    /// How many GPUs the workers before this one ask for.
    pub first: usize,
    /// How many all of them ask for.
    pub of: usize,
}

impl GpuShare {
    /// How many workers use this one's first GPU, on a machine that has `gpu_count`.
    pub(super) fn sharers(self, gpu_count: usize) -> usize {
        let first_gpu = self.first % gpu_count;
        (first_gpu..self.of).step_by(gpu_count).len().max(1)
    }

    /// This worker's, which asks for `gpus`. None if CUDA cannot be used.
    pub(crate) fn devices(self, gpus: u16) -> Vec<Device> {
        let facts = (0..gpus.into()).filter_map(|gpu| self.facts(gpu));
        facts.map(describe).collect()
    }

    /// Of this worker's GPU number `gpu`, if CUDA can be used.
    pub(super) fn facts(self, gpu: usize) -> Option<Facts> {
        let gpu_count = Gpu::count().ok()?;
        Gpu::facts_of((self.first + gpu) % gpu_count).ok()
    }
}

pub(super) fn describe(facts: Facts) -> Device {
    Device {
        name: facts.name,
        uuid: facts.uuid,
        memory_bytes: facts.memory_bytes,
        pci_address: facts.pci_address,
        numa_node: facts.numa_node,
        peer_uuids: facts.peer_uuids,
    }
}
