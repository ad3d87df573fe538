//! What a worker tells routers: its blocks and its load, as a snapshot and then numbered changes.

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::Change;
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::{BlockChange, Changes, Hello, Load, Rates, StateUpdate, Tier, Totals};
use baton_protocol::{BlockHash, HEARTBEAT, RecentEvictions};
use futures::{Stream, StreamExt, stream};
use hashbrown::HashSet;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};
use tokio_stream::wrappers::BroadcastStream;

/// A change after a quiet spell goes out at once. Later ones gather for this long.
const GATHER: Duration = Duration::from_millis(4);
/// A subscriber that falls further behind sees a gap, and starts again from a snapshot.
const BACKLOG: usize = 1024;
/// A router holds its index's lock for one part at a time.
const SNAPSHOT_PART: usize = 8192;
const EVICTIONS_KEPT: usize = 1 << 18;

#[derive(Clone)]
pub struct Publisher(Arc<Shared>);

struct Shared {
    inner: Mutex<Inner>,
    evictions: RecentEvictions,
    changed: Notify,
    updates: broadcast::Sender<StateUpdate>,
}

#[derive(Default)]
struct Inner {
    sequence: u64,
    inventory: [HashSet<BlockHash>; Tier::ALL.len()],
    digests: [u64; Tier::ALL.len()],
    unsent: Vec<BlockChange>,
    accepted: Vec<u64>,
    load: Load,
    refresh: Vec<Refresh>,
}

type Refresh = Box<dyn Fn(&mut Load) + Send>;

impl Publisher {
    pub fn start() -> Self {
        let shared = Arc::new(Shared {
            inner: Mutex::default(),
            evictions: RecentEvictions::new(EVICTIONS_KEPT),
            changed: Notify::new(),
            updates: broadcast::Sender::new(BACKLOG),
        });
        let publisher = Self(shared.clone());
        tokio::spawn(async move {
            loop {
                let _ = tokio::time::timeout(HEARTBEAT - GATHER, shared.changed.notified()).await;
                shared.publish(&mut shared.inner.lock());
                tokio::time::sleep(GATHER).await;
            }
        });
        publisher
    }

    pub fn record(&self, tier: Tier, change: Change) {
        if let Change::Removed(hash) = change {
            self.0.evictions.record(hash);
        }
        self.0.inner.lock().record(tier, change);
        self.0.changed.notify_one();
    }

    /// For figures that change without anyone's saying so. `refresh` runs under the state's lock.
    pub fn before_publishing(&self, refresh: impl Fn(&mut Load) + Send + 'static) {
        self.0.inner.lock().refresh.push(Box::new(refresh));
    }

    /// Sends what has gathered, and gives its number.
    pub fn publish_now(&self) -> u64 {
        let mut inner = self.0.inner.lock();
        self.0.publish(&mut inner);
        inner.sequence
    }

    /// Edits the load, which from now on counts the `accepted` tickets. Pools call [`Self::record`] under their locks,
    /// so `edit` must not wait for one.
    pub fn report(&self, accepted: impl IntoIterator<Item = u64>, edit: impl FnOnce(&mut Load)) {
        // Figures that move with every step ride along with the next message instead of causing one.
        let news = |load: &Load| {
            (
                load.running,
                load.waiting,
                load.queued_prefill_tokens,
                load.held_blocks,
                load.draining,
            )
        };
        let mut inner = self.0.inner.lock();
        let before = news(&inner.load);
        edit(&mut inner.load);
        inner.accepted.extend(accepted);
        if news(&inner.load) != before || !inner.accepted.is_empty() {
            self.0.changed.notify_one();
        }
    }

    pub fn count(&self, edit: impl FnOnce(&mut Totals)) {
        edit(self.0.inner.lock().load.totals.get_or_insert_default());
        self.0.changed.notify_one();
    }

    pub fn with_rates<T>(&self, access: impl FnOnce(&mut Rates) -> T) -> T {
        access(self.0.inner.lock().load.rates.get_or_insert_default())
    }

    pub fn evictions(&self) -> &RecentEvictions {
        &self.0.evictions
    }

    /// On the device, or in the fuller of the tiers `below` it.
    pub fn count_blocks(&self, below: bool) -> usize {
        let [device, host, disk] = self.0.inner.lock().inventory.each_ref().map(HashSet::len);
        if below { host.max(disk) } else { device }
    }

    pub fn has_subscribers(&self) -> bool {
        self.0.updates.receiver_count() > 0
    }

    pub fn is_draining(&self) -> bool {
        self.0.inner.lock().load.draining
    }

    pub fn subscribe(&self, hello: Hello) -> impl Stream<Item = StateUpdate> + use<> {
        let mut inner = self.0.inner.lock();
        // The inventory includes the unsent changes, so they must be numbered before the snapshot is.
        self.0.publish(&mut inner);
        let mut opening = vec![Update::Hello(hello)];
        for (tier, blocks) in Tier::ALL.into_iter().zip(&inner.inventory) {
            let hashes: Vec<_> = blocks.iter().map(|hash| hash.0).collect();
            let part = |hashes: &[[u8; 16]]| BlockChange {
                tier: tier.into(),
                removed: false,
                hashes: hashes.concat(),
            };
            opening.extend(hashes.chunks(SNAPSHOT_PART).map(part).map(Update::Snapshot));
        }
        let sequence = inner.sequence;
        let changes =
            BroadcastStream::new(self.0.updates.subscribe()).filter_map(async |update| update.ok());
        // The first Changes tells the subscriber that the snapshot is whole.
        self.0.changed.notify_one();
        stream::iter(opening)
            .map(move |update| StateUpdate {
                sequence,
                update: Some(update),
            })
            .chain(changes)
    }
}

impl Shared {
    fn publish(&self, inner: &mut Inner) {
        inner.sequence += 1;
        inner
            .refresh
            .iter()
            .for_each(|refresh| refresh(&mut inner.load));
        let changes = Changes {
            blocks: std::mem::take(&mut inner.unsent),
            accepted: std::mem::take(&mut inner.accepted),
            load: Some(inner.load.clone()),
            inventory_digests: inner.digests.to_vec(),
        };
        // Having no subscriber is no error.
        let _ = self.updates.send(StateUpdate {
            sequence: inner.sequence,
            update: Some(Update::Changes(changes)),
        });
    }
}

impl Inner {
    fn record(&mut self, tier: Tier, change: Change) {
        let inventory = &mut self.inventory[tier as usize];
        let (hash, removed, is_news) = match change {
            Change::Stored(hash) => (hash, false, inventory.insert(hash)),
            Change::Removed(hash) => (hash, true, inventory.remove(&hash)),
        };
        if !is_news {
            return;
        }
        self.digests[tier as usize] ^= hash.short();
        match self.unsent.last_mut() {
            Some(run) if run.tier() == tier && run.removed == removed => run.hashes.extend(hash.0),
            _ => self.unsent.push(BlockChange {
                tier: tier.into(),
                removed,
                hashes: hash.0.to_vec(),
            }),
        }
    }
}
