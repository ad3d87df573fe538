//! What the links to workers and the requests share.

use std::time::Duration;

use baton_crds::{Disaggregation, Targets};
use baton_protocol::{FleetToken, RecentEvictions};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::registry::{LinkStatus, Registry};
use crate::discovery::Endpoint;
use crate::tenants::Tenants;
use crate::text::TextModels;

const EVICTIONS_KEPT: usize = 1 << 20;
/// A new router waits at most this long for the workers' snapshots.
pub(super) const FIRST_SYNC_LIMIT: Duration = Duration::from_secs(10);

pub struct Fleet {
    /// One lock, so that choosing and booking are one step and a worker that has left is never
    /// booked. Every request waits for it, so nothing slow is done under it. A session's lock may
    /// be taken while it is held, and never the reverse.
    pub(super) registry: Mutex<Registry>,
    pub tenants: Tenants,
    pub targets: Mutex<Targets>,
    pub(super) token: FleetToken,
    pub(super) disaggregation: Disaggregation,
    pub(super) text_models: TextModels,
    pub(super) evictions: RecentEvictions,
    has_synced: watch::Sender<bool>,
}

impl Fleet {
    pub(super) fn new(
        token: FleetToken,
        disaggregation: Disaggregation,
        tenants: Tenants,
        targets: Targets,
    ) -> Self {
        Self {
            tenants,
            targets: Mutex::new(targets),
            registry: Mutex::default(),
            token,
            disaggregation,
            text_models: TextModels::default(),
            evictions: RecentEvictions::new(EVICTIONS_KEPT),
            has_synced: watch::Sender::new(false),
        }
    }

    pub(super) fn set_link_status(&self, endpoint: &Endpoint, status: LinkStatus) {
        if let Some(known) = self.registry.lock().endpoints.get_mut(endpoint) {
            *known = status;
        }
        self.check_first_sync();
    }

    /// The first sync is over once every endpoint has given a snapshot or failed to.
    pub(super) fn check_first_sync(&self) {
        if !self.has_synced() && self.registry.lock().has_tried_every_endpoint() {
            self.end_first_sync();
        }
    }

    pub(super) fn end_first_sync(&self) {
        self.has_synced.send_replace(true);
    }

    fn has_synced(&self) -> bool {
        *self.has_synced.borrow()
    }

    /// The error is for a client, if discovery has not answered in as long as a first sync may take.
    pub async fn first_sync(&self) -> Result<(), &'static str> {
        if self.has_synced() {
            return Ok(());
        }
        let mut has_synced = self.has_synced.subscribe();
        let waiting = has_synced.wait_for(|synced| *synced);
        match tokio::time::timeout(FIRST_SYNC_LIMIT, waiting).await {
            Ok(_) => Ok(()),
            Err(_) => {
                Err("This router knows no pool yet, since it has not reached the API server.")
            }
        }
    }

    pub fn is_ready(&self) -> bool {
        if !self.has_synced() {
            return false;
        }
        let registry = self.registry.lock();
        let mut pools = registry.pools.iter();
        pools.all(|pool| registry.has_awaited_workers(pool))
    }
}
