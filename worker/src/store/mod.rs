//! Moves KV blocks between the device cache, the tiers below it and other workers.

mod fill;
mod hints;
mod hot_prefixes;
mod migration;
mod serve;
mod supply;
#[cfg(test)]
mod tests;
pub mod tiers;

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_blocks::transfer::Endpoint;
use baton_cuda::Gpu;
use baton_protocol::{BlockSize, FleetToken, Identity};
use baton_routing::ReuseLearner;
use parking_lot::Mutex;

pub use self::hot_prefixes::HotPrefixes;
pub use self::migration::adoption_room;
use crate::lease::Leases;
use crate::reporter::Reporter;

/// Clones share everything.
#[derive(Clone)]
pub struct Store {
    device: BlockCache,
    tiers: Tiers,
    block_size: BlockSize,
    identity: Identity,
    endpoint: Endpoint,
    reporter: Reporter,
    leases: Leases,
    hot_prefixes: Arc<Mutex<HotPrefixes>>,
    /// `None` until a request comes without a hint.
    learner: Arc<Mutex<Option<ReuseLearner>>>,
}

impl Store {
    pub fn new(
        device: BlockCache,
        tiers: Tiers,
        block_size: BlockSize,
        identity: Identity,
        token: FleetToken,
        reporter: Reporter,
    ) -> Self {
        Self {
            device,
            tiers,
            block_size,
            identity,
            endpoint: Endpoint::new(token),
            reporter,
            leases: Leases::default(),
            hot_prefixes: Arc::default(),
            learner: Arc::default(),
        }
    }

    /// For a worker whose blocks are on this GPU, and perhaps on others.
    pub fn with_gpu(mut self, gpu: Arc<Gpu>) -> Self {
        self.endpoint = self.endpoint.with_gpu(gpu);
        self
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn tiers(&self) -> &Tiers {
        &self.tiers
    }

    /// How long the engine takes to compute one block, as measured.
    fn block_compute_time(&self) -> Duration {
        Duration::from_secs_f64(self.reporter.token_seconds() * self.block_size.get() as f64)
    }
}
