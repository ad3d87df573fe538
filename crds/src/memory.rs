//! What a worker's spec asks of its node's memory. The operator requests that much, and a worker
//! keeps within its limit by the same figures.

use crate::{ByteSize, EngineKind, WorkerPoolSpec};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The default `kvCache.device` of Baton's engines without a GPU.
pub const DEFAULT_CACHE_IN_RAM: ByteSize = ByteSize(GIB);

impl WorkerPoolSpec {
    /// What its processes take beside weights and caches. Those for a GPU and for other engines are
    /// estimates.
    pub fn process_memory(&self) -> ByteSize {
        ByteSize(match self.engine.kind {
            EngineKind::Simulated => 64 * MIB,
            EngineKind::Native if self.gpus == 0 => 80 * MIB,
            EngineKind::Native => 2 * GIB,
            EngineKind::Vllm | EngineKind::Sglang => 2 * GIB + 2 * GIB * u64::from(self.gpus),
        })
    }

    /// `None` if that cache is on a GPU, takes no memory, or has a size that its engine chooses.
    pub fn device_cache_in_ram(&self) -> Option<ByteSize> {
        match self.engine.kind {
            _ if self.gpus > 0 => None,
            EngineKind::Simulated => None,
            EngineKind::Native => Some(self.kv_cache.device.unwrap_or(DEFAULT_CACHE_IN_RAM)),
            EngineKind::Vllm | EngineKind::Sglang => self.kv_cache.device,
        }
    }

    /// That cache and the host tier.
    pub fn caches_in_ram(&self) -> ByteSize {
        let host = self
            .kv_cache
            .host
            .filter(|_| self.engine.kind != EngineKind::Simulated);
        let sizes = [self.device_cache_in_ram(), host].into_iter().flatten();
        ByteSize(sizes.fold(0, |total, size| size.0.saturating_add(total)))
    }
}
