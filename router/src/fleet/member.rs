//! A worker's place in the fleet, and the mirror of its blocks in the index.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::{BlockChange, Changes, StateUpdate, Tier};
use baton_protocol::{BlockHash, Blocks};
use baton_routing::Slot;
use parking_lot::MutexGuard;
use tokio::task::yield_now;
use tokio_util::task::AbortOnDropHandle;

use super::cursor::Verdict;
use super::migration::{migrate_prefixes, warm_up};
use super::registry::LinkStatus;
use super::session::{Client, Ending};
use super::shared::Fleet;
use super::subscription::Subscription;
use super::worker::ConnectedWorker;

/// The most blocks that enter or leave the index while placement waits.
const BLOCKS_PER_LOCK: Blocks = Blocks(1024);
const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(50);

/// Dropping it removes the worker and its blocks, and fails its requests over.
pub(super) struct Member {
    fleet: Arc<Fleet>,
    slot: Slot,
}

impl Member {
    pub fn join(fleet: Arc<Fleet>, worker: ConnectedWorker) -> Result<Self> {
        let slot = fleet.registry.lock().add_worker(worker);
        Ok(Self {
            slot: slot.context("the router has too many workers")?,
            fleet,
        })
    }

    /// Keeps the index equal to the worker's inventory. Requests go on while a snapshot is fetched
    /// again.
    pub async fn mirror(
        &self,
        client: Client,
        mut subscription: Subscription,
    ) -> Result<Infallible> {
        let mut migration = None;
        loop {
            let StateUpdate { sequence, update } = subscription.next().await?;
            let mut is_draining = false;
            let is_in_sync = match update {
                Some(Update::Snapshot(part)) if sequence == subscription.cursor.0 => {
                    self.apply_blocks(&part).await;
                    true
                }
                Some(Update::Changes(changes)) => {
                    if let Some(load) = &changes.load {
                        if load.stalled {
                            bail!("its engine has stopped stepping");
                        }
                        is_draining = load.draining;
                    }
                    match subscription.cursor.advance(sequence) {
                        Verdict::Next => self.apply_changes(sequence, changes).await,
                        Verdict::Repeat => true,
                        Verdict::Gap => false,
                    }
                }
                _ => true,
            };
            if is_draining && migration.is_none() {
                let leaving = self.fleet.registry.lock().worker(self.slot).clone();
                let task = tokio::spawn(migrate_prefixes(self.fleet.clone(), leaving));
                migration = Some(AbortOnDropHandle::new(task));
            }
            if !is_in_sync {
                let slot = self.slot.0;
                tracing::debug!(slot, sequence, "missed a change; taking a new snapshot");
                tokio::time::sleep(RESUBSCRIBE_PAUSE).await;
                let fresh = Subscription::open(client.clone()).await?;
                ensure!(fresh.hello == subscription.hello, "it has restarted");
                forget_blocks(self.fleet.clone(), self.slot).await;
                subscription = fresh;
            }
        }
    }

    /// A snapshot or a cleared cache can be millions of blocks, so placement gets turns in between.
    async fn apply_blocks(&self, change: &BlockChange) {
        // A tier that this version does not know is not one to route by.
        let Ok(tier) = Tier::try_from(change.tier) else {
            return;
        };
        let part_bytes = BLOCKS_PER_LOCK.0 * size_of::<BlockHash>();
        for part in change.hashes.chunks(part_bytes) {
            self.apply_part(tier, change.removed, part);
            if part.len() == part_bytes {
                yield_now().await;
            }
        }
    }

    fn apply_part(&self, tier: Tier, are_removed: bool, packed_hashes: &[u8]) {
        let mut registry = self.fleet.registry.lock();
        for hash in BlockHash::unpack(packed_hashes) {
            if are_removed {
                registry.picker.index.remove(self.slot, tier, hash);
                self.fleet.evictions.record(hash);
            } else {
                registry.picker.index.insert(self.slot, tier, hash);
            }
        }
        MutexGuard::unlock_fair(registry);
    }

    /// Returns whether the index now agrees with the worker.
    async fn apply_changes(&self, sequence: u64, changes: Changes) -> bool {
        for spending in &changes.spendings {
            self.fleet.tenants.quotas.hear(spending);
        }
        for change in &changes.blocks {
            self.apply_blocks(change).await;
        }
        let load = Arc::new(changes.load.unwrap_or_default());

        let adapters = changes.adapters.map(|offered| Arc::new(offered.into()));
        let mut registry = self.fleet.registry.lock();
        let digests = registry.picker.index.digests(self.slot);
        let agrees = Tier::ALL
            .into_iter()
            .zip(&changes.inventory_digests)
            .all(|(tier, reported)| digests[tier] == *reported);
        let worker = registry.worker_mut(self.slot);
        if let Some(adapters) = adapters {
            worker.adapters = adapters;
        }
        let has_just_joined = agrees && worker.mirrored.is_none();
        if agrees {
            worker.mirrored = Some(sequence);
        }
        registry.update_load(self.slot, load, &changes.accepted);
        let just_joined = has_just_joined.then(|| registry.worker(self.slot).clone());
        drop(registry);

        if let Some(worker) = just_joined {
            tracing::info!(
                worker = worker.endpoint.id,
                role = ?worker.profile.role,
                model = worker.revision.model,
                "worker joined"
            );
            self.fleet
                .set_link_status(&worker.endpoint, LinkStatus::Synced);
            tokio::spawn(warm_up(self.fleet.clone(), self.slot, worker));
        }
        agrees
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let Some(worker) = self.fleet.registry.lock().remove_worker(self.slot) else {
            return;
        };
        let ending = if worker.load.draining {
            Ending::Drained
        } else {
            Ending::Crashed
        };
        worker.session.end(ending);
        // There is no runtime while the process exits.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(forget_blocks(self.fleet.clone(), self.slot));
        }
    }
}

/// Removes a worker's blocks from the index in parts, with turns for placement in between.
async fn forget_blocks(fleet: Arc<Fleet>, slot: Slot) {
    let forget_part = || {
        let mut registry = fleet.registry.lock();
        let is_done = registry.picker.forget_some_blocks(slot, BLOCKS_PER_LOCK);
        MutexGuard::unlock_fair(registry);
        is_done
    };
    while !forget_part() {
        yield_now().await;
    }
}
