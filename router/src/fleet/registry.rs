//! The pools, endpoints and workers that the router knows, with the picker that chooses among them.

use std::sync::Arc;

use baton_protocol::topology::RouterTotals;
use baton_protocol::wire::Load;
use baton_routing::{Picker, Report, Slot};
use hashbrown::HashMap;

use super::revision::Revisions;
use super::session::Session;
use super::worker::ConnectedWorker;
use crate::discovery::{Endpoint, Pool};

#[derive(Default)]
pub(super) struct Registry {
    pub pools: Vec<Pool>,
    /// Every endpoint that discovery names, and their other data-parallel ranks.
    pub endpoints: HashMap<Endpoint, LinkStatus>,
    pub revisions: Revisions,
    pub picker: Picker,
    pub totals: RouterTotals,
    /// By slot.
    workers: Vec<Option<ConnectedWorker>>,
    unusual_workers: usize,
}

/// What came of the latest attempt to follow a worker.
#[derive(Clone, Default, PartialEq)]
pub(super) enum LinkStatus {
    #[default]
    Untried,
    Synced,
    Failed(String),
}

impl Registry {
    /// `None` if there is no slot left.
    pub fn add_worker(&mut self, worker: ConnectedWorker) -> Option<Slot> {
        let slot = self.picker.join(worker.profile)?;
        if self.workers.len() <= slot.index() {
            self.workers.resize(slot.index() + 1, None);
        }
        if worker.is_unusual() {
            self.unusual_workers += 1;
        }
        self.workers[slot.index()] = Some(worker);
        Some(slot)
    }

    /// Its blocks stay in the index until the picker is told to forget them.
    pub fn remove_worker(&mut self, slot: Slot) -> Option<ConnectedWorker> {
        self.picker.leave(slot);
        let worker = self.workers[slot.index()].take()?;
        if worker.is_unusual() {
            self.unusual_workers -= 1;
        }
        Some(worker)
    }

    /// Without any, a request for text need not look at each worker's abilities.
    pub fn has_unusual_workers(&self) -> bool {
        self.unusual_workers > 0
    }

    /// For a slot that the picker has just given, or that the caller holds.
    pub fn worker(&self, slot: Slot) -> &ConnectedWorker {
        self.workers[slot.index()]
            .as_ref()
            .expect("the slot is taken")
    }

    pub fn worker_mut(&mut self, slot: Slot) -> &mut ConnectedWorker {
        self.workers[slot.index()]
            .as_mut()
            .expect("the slot is taken")
    }

    /// `None` if the session's worker has left.
    pub fn slot_of(&self, session: &Arc<Session>) -> Option<Slot> {
        self.workers()
            .find(|(_, worker)| Arc::ptr_eq(&worker.session, session))
            .map(|(slot, _)| slot)
    }

    pub fn workers(&self) -> impl Iterator<Item = (Slot, &ConnectedWorker)> {
        self.workers
            .iter()
            .enumerate()
            .filter_map(|(index, worker)| Some((Slot(index as u16), worker.as_ref()?)))
    }

    /// `accepted` has the tickets that `load` counts for the first time.
    pub fn update_load(&mut self, slot: Slot, load: Arc<Load>, accepted: &[u64]) {
        let worker = self.worker_mut(slot);
        worker.load = load.clone();
        let report = Report {
            load: &load,
            accepted,
            block_size: worker.block_size(),
            takes_requests: worker.takes_requests(),
            is_index_reliable: worker.routing_problem().is_none(),
        };
        self.picker.report(slot, &report);
    }

    pub fn has_tried_every_endpoint(&self) -> bool {
        self.endpoints
            .values()
            .all(|status| *status != LinkStatus::Untried)
    }

    pub fn has_awaited_workers(&self, pool: &Pool) -> bool {
        let ready = self
            .workers()
            .filter(|(_, worker)| worker.endpoint.pool == pool.name && worker.takes_requests());
        ready.take(pool.awaited).count() == pool.awaited
    }
}
