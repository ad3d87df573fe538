//! The router's picture of its workers. One lock covers workers, index and booked load, so choosing
//! and booking are one step, and a worker that has left is never booked.

mod bequest;
mod clear;
mod cursor;
mod dispatch;
mod heat;
mod link;
mod order;
mod revision;
mod session;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use baton_crds::Disaggregation;
use baton_protocol::wire::{self, BlockChange, CacheGroup, Changes, Role, routing_group};
use baton_protocol::{BlockHash, FleetToken, RecentEvictions};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use self::clear::{Cleared, Selection};
pub use self::dispatch::{Assignment, Attempt, Dispatch, Eligible, Unplaced, WorkerClass};
use self::heat::Heat;
pub use self::order::{Order, SharedOrder};
pub use self::revision::{Absent, PinnedRevision, Revision};
pub use self::session::Session;
use crate::discovery::{Endpoint, Membership, Pool};
use crate::index::{Index, Slot};
use crate::placement::{Ledger, Sketch};
use crate::text::TextModels;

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
    briefs: Vec<Brief>,
    index: Index,
    revisions: revision::Revisions,
    requests: u64,
    index_lookups: u64,
}

/// What is read of every worker for every request, kept small and apart from the rest.
#[derive(Clone, Copy, Default)]
struct Brief {
    /// The number of its revision, or 0 while it cannot be routed to.
    revision: u32,
    max_tokens: u32,
    /// 0 while it is routed to by load alone.
    block_size: u32,
    identity: u32,
    sketch: Sketch,
}

/// A worker that has said hello.
struct Worker {
    revision: Arc<Revision>,
    role: Role,
    max_tokens: u32,
    /// Its cache identity and its place, as numbers to compare.
    identity: u64,
    gpu_island: u64,
    node: u64,
    zone: u64,
    /// The number of the last change after which the index agreed with it. `None` until its first snapshot is whole.
    mirrored: Option<u64>,
    ledger: Ledger,
    heat: Heat,
    session: Arc<Session>,
    load: wire::Load,
    endpoint: Endpoint,
    hello: wire::Hello,
}

impl Worker {
    fn is_routable(&self) -> bool {
        self.mirrored.is_some() && !self.load.draining
    }

    /// An engine may reveal them only once it has served.
    fn cache_groups(&self) -> &[CacheGroup] {
        if self.load.cache_groups.is_empty() {
            &self.hello.cache_groups
        } else {
            &self.load.cache_groups
        }
    }

    fn block_size(&self) -> Option<u32> {
        routing_group(self.cache_groups()).map(|group| self.cache_groups()[group].block_size)
    }

    /// Why it is routed to by load alone.
    fn routing_problem(&self) -> Option<&str> {
        let reported =
            Some(self.load.routing_problem.as_str()).filter(|problem| !problem.is_empty());
        reported.or(self
            .block_size()
            .is_none()
            .then_some("its block size is not known yet"))
    }

    fn brief(&self) -> Brief {
        Brief {
            revision: if self.is_routable() {
                self.revision.number
            } else {
                0
            },
            max_tokens: self.max_tokens,
            block_size: self
                .block_size()
                .filter(|_| self.routing_problem().is_none())
                .unwrap_or(0),
            identity: self.identity as u32,
            sketch: Sketch::of(&self.candidate()),
        }
    }
}

impl State {
    fn workers(&self) -> impl Iterator<Item = (Slot, &Worker)> + Clone {
        (0..)
            .zip(&self.workers)
            .filter_map(|(slot, worker)| Some((slot, worker.as_ref()?)))
    }

    /// The one way to change a worker that has joined, since its brief must follow.
    fn edit<T>(&mut self, slot: Slot, edit: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        let worker = self.workers[usize::from(slot)].as_mut()?;
        let outcome = edit(worker);
        self.briefs[usize::from(slot)] = worker.brief();
        Some(outcome)
    }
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
            let Some(Membership {
                mut pools,
                mut endpoints,
            }) = updates.borrow_and_update().clone()
            else {
                continue;
            };
            pools.sort_by(|a, b| a.name.cmp(&b.name));
            // A dual-stack pod is listed once for each address family.
            endpoints.sort_by(|a, b| (&a.id, a.address).cmp(&(&b.id, b.address)));
            endpoints.dedup_by(|a, b| a.id == b.id);
            let mut state = self.state.lock();
            state.pools = pools;
            state.endpoints = endpoints
                .into_iter()
                .map(|endpoint| {
                    (
                        endpoint.clone(),
                        state.endpoints.remove(&endpoint).flatten(),
                    )
                })
                .collect();
            links.retain(|endpoint, _| state.endpoints.contains_key(endpoint));
            for endpoint in state.endpoints.keys() {
                let link = || {
                    AbortOnDropHandle::new(tokio::spawn(link::maintain(
                        self.clone(),
                        endpoint.clone(),
                    )))
                };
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
            state
                .workers()
                .filter(|(_, worker)| worker.endpoint.pool == pool.name && worker.is_routable())
                .count()
        };
        *self.synced.borrow()
            && state
                .pools
                .iter()
                .all(|pool| pool.awaited == 0 || routable(pool) >= pool.awaited)
    }

    fn apply_blocks(&self, state: &mut State, slot: Slot, change: &BlockChange) {
        // A tier that this version does not know is not one to route by.
        let Ok(tier) = wire::Tier::try_from(change.tier) else {
            return;
        };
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
        changes
            .blocks
            .iter()
            .for_each(|change| self.apply_blocks(&mut state, slot, change));
        let agrees = state
            .index
            .digests(slot)
            .iter()
            .zip(&changes.inventory_digests)
            .all(|(ours, its)| ours == its);
        let joined = state.edit(slot, |worker| {
            worker.load = changes.load.unwrap_or_default();
            worker.ledger.report(&worker.load, worker.block_size().unwrap_or(0) as usize, &changes.accepted);
            (agrees && worker.mirrored.replace(sequence).is_none()).then(|| {
                tracing::info!(worker = worker.endpoint.id, role = ?worker.role, model = worker.revision.model, "worker joined");
                worker.endpoint.clone()
            })
        });
        joined
            .flatten()
            .inspect(|endpoint| self.note_outcome(&mut state, endpoint, String::new()));
        agrees
    }
}
