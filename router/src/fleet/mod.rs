//! The router's picture of its workers. One lock covers workers, index and booked load, so choosing
//! and booking are one step, and a worker that has left is never booked.

mod clear;
mod cursor;
mod dispatch;
mod link;
mod session;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use baton_crds::Disaggregation;
use baton_protocol::wire::{self, BlockChange, Changes, Role};
use baton_protocol::{BlockHash, FleetToken, RecentEvictions};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use self::clear::{Cleared, Selection};
pub use self::dispatch::{Dispatch, Order, Unplaced};
use self::session::Session;
use crate::discovery::{Endpoint, Membership, Pool};
use crate::index::{Index, Slot};
use crate::placement::Ledger;
use crate::text::{TextModel, TextModels};

/// A new router waits at most this long for discovery and for the workers' snapshots.
const FIRST_SYNC_LIMIT: Duration = Duration::from_secs(10);
const EVICTIONS_KEPT: usize = 1 << 20;

pub struct Fleet {
    state: Mutex<State>,
    token: FleetToken,
    disaggregation: Disaggregation,
    text_models: TextModels,
    evictions: RecentEvictions,
    synced: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    pools: Vec<Pool>,
    /// Every endpoint that discovery names, and why it has no worker, once that has been tried.
    endpoints: HashMap<Endpoint, Option<String>>,
    /// By slot.
    workers: Vec<Option<Worker>>,
    index: Index,
    requests: u64,
    index_lookups: u64,
}

/// One set of weights and text files. A request stays with one from start to end.
pub struct Revision {
    pub model: String,
    pub weights_digest: Vec<u8>,
    pub text: Arc<TextModel>,
    pub vocab_size: u32,
}

/// A worker that has said hello. What placement reads for every request comes first.
struct Worker {
    revision: Arc<Revision>,
    role: Role,
    max_tokens: u32,
    block_size: Option<usize>,
    /// Its cache identity, node and zone, as numbers to compare.
    identity: u64,
    node: u64,
    zone: u64,
    /// The number of the last change after which the index agreed with it. `None` until its first snapshot is whole.
    mirrored: Option<u64>,
    ledger: Ledger,
    session: Arc<Session>,
    load: wire::Load,
    endpoint: Endpoint,
    hello: wire::Hello,
}

impl Worker {
    fn is_routable(&self) -> bool {
        self.mirrored.is_some() && !self.load.draining
    }
}

impl State {
    fn workers(&self) -> impl Iterator<Item = (Slot, &Worker)> + Clone {
        (0..).zip(&self.workers).filter_map(|(slot, worker)| Some((slot, worker.as_ref()?)))
    }
}

/// Why a model cannot be served.
pub enum Absent {
    UnknownModel,
    NoWorker(String),
}

impl Fleet {
    pub fn start(
        membership: watch::Receiver<Option<Membership>>,
        token: FleetToken,
        disaggregation: Disaggregation,
    ) -> Arc<Self> {
        let fleet = Arc::new(Self {
            state: Mutex::default(),
            token,
            disaggregation,
            text_models: TextModels::default(),
            evictions: RecentEvictions::new(EVICTIONS_KEPT),
            synced: watch::Sender::new(false),
        });
        tokio::spawn(fleet.clone().follow(membership));
        let patient = fleet.clone();
        tokio::spawn(async move {
            tokio::time::sleep(FIRST_SYNC_LIMIT).await;
            patient.synced.send_replace(true);
        });
        fleet
    }

    /// Keeps one link running for each endpoint.
    async fn follow(self: Arc<Self>, mut updates: watch::Receiver<Option<Membership>>) {
        let mut links: HashMap<Endpoint, AbortOnDropHandle<()>> = HashMap::new();
        updates.mark_changed();
        while updates.changed().await.is_ok() {
            let Some(Membership { mut pools, mut endpoints }) = updates.borrow_and_update().clone() else { continue };
            pools.sort_by(|a, b| a.name.cmp(&b.name));
            // A dual-stack pod is listed once for each address family.
            endpoints.sort_by(|a, b| (&a.id, a.address).cmp(&(&b.id, b.address)));
            endpoints.dedup_by(|a, b| a.id == b.id);
            let mut state = self.state.lock();
            state.pools = pools;
            state.endpoints = endpoints
                .into_iter()
                .map(|endpoint| (endpoint.clone(), state.endpoints.remove(&endpoint).flatten()))
                .collect();
            links.retain(|endpoint, _| state.endpoints.contains_key(endpoint));
            for endpoint in state.endpoints.keys() {
                let link = || AbortOnDropHandle::new(tokio::spawn(link::maintain(self.clone(), endpoint.clone())));
                links.entry(endpoint.clone()).or_insert_with(link);
            }
            self.note_progress(&state);
        }
        // Discovery has ended, but the workers that it named can still serve.
        std::future::pending().await
    }

    /// The first sync is over once every endpoint has given a snapshot or failed to.
    fn note_progress(&self, state: &State) {
        if !*self.synced.borrow() && state.endpoints.values().all(Option::is_some) {
            self.synced.send_replace(true);
        }
    }

    fn note_outcome(&self, state: &mut State, endpoint: &Endpoint, problem: String) {
        if let Some(outcome) = state.endpoints.get_mut(endpoint) {
            *outcome = Some(problem);
        }
        self.note_progress(state);
    }

    pub async fn first_sync(&self) {
        let _ = self.synced.subscribe().wait_for(|synced| *synced).await;
    }

    pub fn is_ready(&self) -> bool {
        let state = self.state.lock();
        let routable = |pool: &Pool| {
            state.workers().filter(|(_, worker)| worker.endpoint.pool == pool.name && worker.is_routable()).count()
        };
        *self.synced.borrow() && state.pools.iter().all(|pool| pool.awaited == 0 || routable(pool) >= pool.awaited)
    }

    /// Every model of the pools, with its longest context while a worker is up.
    pub fn models(&self) -> std::collections::BTreeMap<String, Option<u32>> {
        let state = self.state.lock();
        let mut models: std::collections::BTreeMap<_, _> =
            state.pools.iter().map(|pool| (pool.model.clone(), None)).collect();
        for (_, worker) in state.workers().filter(|(_, worker)| worker.role != Role::Prefill) {
            let longest = models.entry(worker.revision.model.clone()).or_default();
            *longest = Some(worker.max_tokens).max(*longest);
        }
        models
    }

    /// Pins a request to a revision, each in proportion to its workers, and gives its longest context.
    pub fn pin(&self, model: &str) -> Result<(Arc<Revision>, u32), Absent> {
        let state = self.state.lock();
        let able =
            |worker: &&Worker| worker.is_routable() && worker.role != Role::Prefill && worker.revision.model == model;
        let decoders: Vec<&Worker> = state.workers.iter().flatten().filter(able).collect();
        let Some(drawn) = fastrand::choice(&decoders) else { return Err(state.why_absent(model)) };
        let peers = decoders.iter().filter(|worker| Arc::ptr_eq(&worker.revision, &drawn.revision));
        Ok((drawn.revision.clone(), peers.map(|worker| worker.max_tokens).max().unwrap_or(0)))
    }

    fn apply_blocks(&self, state: &mut State, slot: Slot, change: &BlockChange) {
        // A tier that this version does not know is not one to route by.
        let Ok(tier) = wire::Tier::try_from(change.tier) else { return };
        for hash in BlockHash::unpack(&change.hashes) {
            if change.removed {
                state.index.remove(slot, tier, hash);
                self.evictions.record(hash);
            } else {
                state.index.insert(slot, tier, hash);
            }
        }
    }

    /// Returns whether the index now agrees with the worker.
    fn apply_changes(&self, slot: Slot, sequence: u64, changes: Changes) -> bool {
        let mut state = self.state.lock();
        changes.blocks.iter().for_each(|change| self.apply_blocks(&mut state, slot, change));
        let agrees = state.index.digests(slot).iter().zip(&changes.inventory_digests).all(|(ours, its)| ours == its);
        let worker = state.workers[usize::from(slot)].as_mut().expect("a link holds its slot");
        worker.load = changes.load.unwrap_or_default();
        worker.ledger.report(&worker.load, worker.block_size.unwrap_or(0), &changes.accepted);
        if agrees && worker.mirrored.replace(sequence).is_none() {
            let endpoint = worker.endpoint.clone();
            tracing::info!(worker = endpoint.id, role = ?worker.role, model = worker.revision.model, "worker joined");
            self.note_outcome(&mut state, &endpoint, String::new());
        }
        agrees
    }
}

impl State {
    fn why_absent(&self, model: &str) -> Absent {
        let pools: Vec<_> = self.pools.iter().filter(|pool| pool.model == model).collect();
        let decoding =
            |name: &str| pools.iter().any(|pool| pool.name == name && pool.role != baton_crds::Role::Prefill);
        if pools.is_empty() {
            return Absent::UnknownModel;
        }
        let reason = if !pools.iter().any(|pool| decoding(&pool.name)) {
            "it has only Prefill pools, and needs one with the role Decode or Both".to_owned()
        } else {
            match self.endpoints.keys().filter(|endpoint| decoding(&endpoint.pool)).count() {
                0 => "its Decode and Both pools have no running worker".to_owned(),
                count => format!("its {count} decode worker(s) are starting, stopping or out of reach"),
            }
        };
        Absent::NoWorker(format!("No worker can serve {model} now: {reason}."))
    }
}
