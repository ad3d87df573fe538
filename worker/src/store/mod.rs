//! Moves KV blocks between the device pool and other workers.

mod fetch;
mod leases;
mod serve;

use std::sync::Arc;

use baton_blocks::BlockPool;
use baton_protocol::{FleetToken, Identity};

pub use self::leases::{Lease, Leases};
use crate::state::State;

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    device: BlockPool,
    identity: Identity,
    token: FleetToken,
    state: State,
    block_size: usize,
    leases: Leases,
}

impl Store {
    pub fn new(device: BlockPool, identity: Identity, token: FleetToken, state: State, block_size: usize) -> Self {
        Self(Arc::new(Shared { device, identity, token, state, block_size, leases: Leases::default() }))
    }

    pub fn leases(&self) -> &Leases {
        &self.0.leases
    }
}
