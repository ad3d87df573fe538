//! The one owner of what routers are told: a snapshot of the worker's blocks, and then numbered
//! changes with its load.
//!
//! It is a single task with no lock of its own. The rest of the worker leaves news with the
//! [`Reporter`], and the task asks the tiers and the stall detector for theirs while it holds
//! nothing.

mod inventory;
mod parts;

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::tiers::{self, Level, Tiers};
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::{Adapters, BlockChange, Changes, Hello, Load, StateUpdate, TierStatus};
use baton_protocol::{BlockSize, HEARTBEAT};
use futures::{Stream, StreamExt, stream};
use tokio::sync::{broadcast, mpsc, oneshot};
use tokio::time::sleep;
use tokio_stream::wrappers::BroadcastStream;

pub use self::inventory::CachedBlocks;
use self::inventory::Inventory;
use self::parts::Parts;
use crate::reporter::{Report, Reporter};
use crate::stall_detector::StallDetector;

/// A change after a quiet spell goes out at once. Later ones gather for this long.
const MIN_INTERVAL: Duration = Duration::from_millis(4);
/// A subscriber that falls further behind sees a gap, and starts again from a snapshot.
const MAX_UNREAD_UPDATES: usize = 1024;
/// Callers wait when there are more.
const MAX_QUEUED_QUERIES: usize = 64;

/// A handle to the task, which ends with the last handle.
#[derive(Clone)]
pub struct Publisher {
    queries: mpsc::Sender<Query>,
    updates: broadcast::Sender<StateUpdate>,
}

/// Each is answered just after a publication, so the answer includes all that was reported before.
enum Query {
    Sequence(oneshot::Sender<u64>),
    CachedBlocks(oneshot::Sender<CachedBlocks>),
    Subscribe(oneshot::Sender<Subscription>),
}

struct Subscription {
    /// The number of the last change that the snapshot includes.
    sequence: u64,
    snapshot: Vec<BlockChange>,
    changes: broadcast::Receiver<StateUpdate>,
}

struct PublisherTask {
    reporter: Reporter,
    tiers: Tiers,
    block_size: BlockSize,
    stall_detector: StallDetector,
    /// What every subscriber has been told.
    adapters: Option<Arc<Adapters>>,
    parts: Parts,
    inventory: Inventory,
    sequence: u64,
    updates: broadcast::Sender<StateUpdate>,
}

impl Publisher {
    /// `followers` counts those that hold a part of each block.
    pub fn start(
        reporter: Reporter,
        tiers: Tiers,
        block_size: BlockSize,
        followers: usize,
        stall_detector: StallDetector,
    ) -> Self {
        let (queries, inbox) = mpsc::channel(MAX_QUEUED_QUERIES);
        let updates = broadcast::Sender::new(MAX_UNREAD_UPDATES);
        let task = PublisherTask {
            reporter,
            tiers,
            block_size,
            stall_detector,
            adapters: None,
            parts: Parts::new(followers),
            inventory: Inventory::default(),
            sequence: 0,
            updates: updates.clone(),
        };
        tokio::spawn(task.run(inbox));
        Self { queries, updates }
    }

    /// Sends what has been reported so far, and returns the number of that message.
    pub async fn publish_now(&self) -> u64 {
        self.ask(Query::Sequence).await
    }

    pub async fn cached_blocks(&self) -> CachedBlocks {
        self.ask(Query::CachedBlocks).await
    }

    pub fn has_subscribers(&self) -> bool {
        self.updates.receiver_count() > 0
    }

    pub async fn subscribe(&self, hello: Hello) -> impl Stream<Item = StateUpdate> + use<> {
        let subscription = self.ask(Query::Subscribe).await;
        let sequence = subscription.sequence;
        let snapshot = subscription.snapshot.into_iter().map(Update::Snapshot);
        let opening = std::iter::once(Update::Hello(hello))
            .chain(snapshot)
            .map(move |update| StateUpdate {
                sequence,
                update: Some(update),
            });
        let changes =
            BroadcastStream::new(subscription.changes).filter_map(async |update| update.ok());
        stream::iter(opening).chain(changes)
    }

    async fn ask<T>(&self, query: fn(oneshot::Sender<T>) -> Query) -> T {
        let (reply, answer) = oneshot::channel();
        let _ = self.queries.send(query(reply)).await;
        answer.await.expect("the task outlives its handles")
    }
}

impl PublisherTask {
    async fn run(mut self, mut inbox: mpsc::Receiver<Query>) {
        loop {
            let query = tokio::select! {
                query = inbox.recv() => match query {
                    Some(query) => Some(query),
                    None => return,
                },
                () = self.reporter.news() => None,
                () = sleep(HEARTBEAT - MIN_INTERVAL) => None,
            };
            self.publish();
            match query {
                Some(query) => self.answer(query),
                None => sleep(MIN_INTERVAL).await,
            }
        }
    }

    /// A caller that has gone away is no error.
    fn answer(&mut self, query: Query) {
        match query {
            Query::Sequence(reply) => {
                let _ = reply.send(self.sequence);
            }
            Query::CachedBlocks(reply) => {
                let _ = reply.send(self.inventory.count());
            }
            Query::Subscribe(reply) => {
                let subscription = Subscription {
                    sequence: self.sequence,
                    snapshot: self.inventory.snapshot(),
                    changes: self.updates.subscribe(),
                };
                self.adapters = None;
                // The first Changes tells the subscriber that the snapshot is whole.
                self.publish();
                let _ = reply.send(subscription);
            }
        }
    }

    fn publish(&mut self) {
        let report = self.reporter.collect();
        let mut load = combined_load(&report, self.tiers.statuses(), self.block_size);
        load.stalled = self.stall_detector.is_stalled();
        let mut block_changes = self.parts.apply(0, report.block_changes);
        for (member, follower) in report.followers {
            block_changes.extend(self.parts.apply(member, follower.block_changes));
        }
        let is_known =
            report.adapters.as_ref().map(Arc::as_ptr) == self.adapters.as_ref().map(Arc::as_ptr);
        self.adapters = report.adapters;
        let changes = Changes {
            adapters: self.adapters.as_deref().filter(|_| !is_known).cloned(),
            blocks: self.inventory.apply(block_changes),
            accepted: report.accepted.iter().map(|ticket| ticket.0).collect(),
            load: Some(load),
            spendings: report.spendings,
            inventory_digests: self.inventory.digests(),
        };
        self.sequence += 1;
        // Having no subscriber is no error.
        let _ = self.updates.send(StateUpdate {
            sequence: self.sequence,
            update: Some(Update::Changes(changes)),
        });
    }
}

/// The engine's load, with what the store and the tiers add to it.
fn combined_load(report: &Report, tiers: Vec<tiers::Status>, block_size: BlockSize) -> Load {
    let mut load = report.engine_load.clone();
    load.draining = report.is_draining;

    let totals = load.totals.get_or_insert_default();
    totals.received_blocks = report.block_totals.received;
    totals.offloaded_blocks = report.block_totals.offloaded;
    totals.rejected_blocks = report.block_totals.rejected;
    for follower in report.followers.values() {
        totals.rejected_blocks += follower.rejected_blocks;
    }

    let rates = load.rates.get_or_insert_default();
    rates.transfer_token_seconds = report.transfer_token_seconds;
    for tier in tiers {
        let token_seconds = tier.block_seconds / block_size.get() as f64;
        match tier.level {
            Level::Host => rates.host_token_seconds = token_seconds,
            Level::Disk => rates.disk_token_seconds = token_seconds,
            Level::SharedPool => {}
        }
        let on_a_follower = report.followers.iter().find_map(|(member, follower)| {
            let problem = follower.tier_problems.get(tier.level.name())?;
            Some(format!("on follower {member}: {problem}"))
        });
        load.tiers.push(TierStatus {
            name: tier.level.name().into(),
            capacity_blocks: tier.capacity as u64,
            problem: tier.problem.or(on_a_follower).unwrap_or_default(),
        });
    }
    load
}
