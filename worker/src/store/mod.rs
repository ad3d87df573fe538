//! Moves KV blocks between the device pool, the tiers below it and other workers.

mod fetch;
mod hot;
mod inherit;
mod leases;
mod serve;
pub mod tiers;

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_protocol::{FleetToken, Identity};
use parking_lot::Mutex;

use self::hot::HotPrefixes;
pub use self::leases::{Lease, Leases};
use crate::publisher::Publisher;

#[derive(Clone)]
pub struct Store(Arc<Parts>);

pub struct Parts {
    pub device: BlockCache,
    pub tiers: Tiers,
    pub identity: Identity,
    pub token: FleetToken,
    pub publisher: Publisher,
    pub block_size: usize,
    pub leases: Leases,
    pub hot: Mutex<HotPrefixes>,
}

impl Store {
    pub fn new(parts: Parts) -> Self {
        Self(Arc::new(parts))
    }

    pub fn leases(&self) -> &Leases {
        &self.0.leases
    }

    pub fn tiers(&self) -> &Tiers {
        &self.0.tiers
    }

    /// Of one block, as measured.
    fn recompute_time(&self) -> Duration {
        Duration::from_secs_f64(
            self.0.publisher.with_rates(|rates| rates.token_seconds) * self.0.block_size as f64,
        )
    }
}
