//! The worker's part in prefix migration: offering its prefixes, and adopting a peer's.

use baton_protocol::{BlockHash, Blocks, wire};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio_util::task::TaskTracker;
use tonic::Status;

use crate::engine::FollowerBlocks;
use crate::publisher::Publisher;
use crate::store::Store;

pub struct PrefixMigration {
    store: Store,
    followers: FollowerBlocks,
    publisher: Publisher,
    /// A router keeps its call open until the peers have pulled the prefixes.
    open_offers: TaskTracker,
    has_offered: watch::Sender<bool>,
    /// Held for each adoption, so that they take turns.
    adopting: Mutex<()>,
    interruptions: watch::Sender<()>,
}

impl PrefixMigration {
    pub fn new(store: Store, followers: FollowerBlocks, publisher: Publisher) -> Self {
        Self {
            store,
            followers,
            publisher,
            open_offers: TaskTracker::new(),
            has_offered: watch::Sender::new(false),
            adopting: Mutex::new(()),
            interruptions: watch::Sender::new(()),
        }
    }

    /// One message with the prefixes. The offer then stays open until the stream is dropped.
    pub fn offer(&self) -> BoxStream<'static, Result<wire::Prefixes, Status>> {
        let open_offer = self.open_offers.token();
        let has_offered = self.has_offered.send_replace(true);
        let prefixes = self.hottest(Blocks(if has_offered { 0 } else { usize::MAX }));
        let until_dropped = stream::once(async move {
            let _open_offer = open_offer;
            std::future::pending().await
        });
        stream::iter([Ok(prefixes)]).chain(until_dropped).boxed()
    }

    pub fn hottest(&self, limit: Blocks) -> wire::Prefixes {
        let pack = |hashes: Vec<BlockHash>| hashes.iter().flat_map(|hash| hash.0).collect();
        wire::Prefixes {
            prefixes: self.store.offer(limit).into_iter().map(pack).collect(),
        }
    }

    pub fn has_offered(&self) -> bool {
        *self.has_offered.borrow()
    }

    pub fn has_open_offers(&self) -> bool {
        !self.open_offers.is_empty()
    }

    pub async fn adopt(&self, source: &wire::Source, packed_prefixes: &[Vec<u8>]) {
        let mut interrupted = self.interruptions.subscribe();
        let _turn = self.adopting.lock().await;
        let prefixes: Vec<Vec<BlockHash>> = packed_prefixes
            .iter()
            .map(|packed| BlockHash::unpack(packed).collect())
            .collect();
        let cached = self.publisher.cached_blocks().await;
        let own = self.store.adopt(source, &prefixes, cached);
        let others = self.followers.adopt(source, &prefixes, cached);
        tokio::select! {
            biased;
            _ = interrupted.changed() => {}
            _ = futures::future::join(own, others) => {}
        }
    }

    /// Stops the adoptions that have been asked for, and keeps new ones waiting while the guard
    /// lives.
    pub async fn pause_adoptions(&self) -> MutexGuard<'_, ()> {
        self.interruptions.send_replace(());
        self.adopting.lock().await
    }
}
