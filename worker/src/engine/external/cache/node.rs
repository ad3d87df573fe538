//! Moves blocks between the store and the engine's ranks on this node.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use baton_protocol::wire::{Reuse, Source};
use baton_protocol::{BlockHash, Blocks, EvictionHint};
use serde::{Deserialize, Serialize};

use super::copies::{EngineCache, EngineLoad, EnginePrefix};
use crate::engine::external::connector::BlockTable;
use crate::fetch::Fetch;
use crate::group::Hold;
use crate::lease::Lease;
use crate::store::Store;

#[derive(Clone, Copy)]
pub struct NodeBlocks<'a> {
    pub cache: &'a Arc<EngineCache>,
    pub store: &'a Store,
}

#[derive(Serialize, Deserialize)]
pub struct LoadOrder {
    /// Of the prompt.
    pub hashes: Vec<BlockHash>,
    /// How many of them the engine has. The table has room for those that follow.
    pub found: Blocks,
    pub table: BlockTable,
    pub peer: Option<Source>,
    pub prefill: Option<Source>,
}

pub struct Loaded {
    /// How many of the table's blocks are complete.
    pub filled: Blocks,
    pub reuse: Reuse,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SaveOrder {
    /// Of the table's blocks, which are a prompt's first.
    pub hashes: Vec<BlockHash>,
    pub table: BlockTable,
    /// How many of them have been saved before.
    pub saved: Blocks,
    pub eviction_hint: EvictionHint,
}

pub struct Saved {
    /// Whether it has all that an engine needs to go on from it.
    pub is_whole: bool,
}

impl NodeBlocks<'_> {
    /// How long a prefix of `hashes` the tiers can make, for an engine that has some `on_device`.
    pub async fn loadable(self, hashes: &[BlockHash], on_device: Blocks) -> Blocks {
        if self.cache.groups.has_windows() {
            self.last_stored_checkpoint(hashes).await
        } else {
            self.store.reach(hashes, on_device).await
        }
    }

    /// The longest start of `hashes` that the tiers have together with its window.
    async fn last_stored_checkpoint(self, hashes: &[BlockHash]) -> Blocks {
        let Self { cache, store } = self;
        let end = cache
            .groups
            .checkpoint(store.reach(hashes, Blocks(0)).await);
        let prefix = &hashes[..end.0];
        // Usually an earlier prompt ended here. Only for that is the shared pool asked.
        let chain = cache.groups.chain(prefix, Blocks(0)).hashes;
        if store.reach(&chain, end).await == Blocks(chain.len()) {
            return end;
        }
        let is_local = |hash| store.tiers().count_prefix(&[hash]) == 1;
        cache.groups.longest_with_window(prefix, is_local)
    }

    /// Loads what it can before it is `interrupted`. A copy under way may outlast it, and keeps a
    /// clone of `hold`.
    pub async fn load(
        self,
        order: LoadOrder,
        hold: Hold,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Loaded> {
        let cache = self.cache.clone();
        let load = EngineLoad::new(cache, &order.hashes, order.found, &order.table, hold)?;
        let mut fetch = Fetch::with_sink(load.hashes().to_vec(), order.found, load.sink());
        fetch.peer = order.peer.filter(|_| !self.cache.groups.has_windows());
        fetch.prefill = order.prefill;
        tokio::select! {
            biased;
            () = interrupted => {}
            () = self.fetch(&load, &mut fetch) => {}
        }
        Ok(Loaded {
            filled: load.finish(fetch.present()),
            reuse: fetch.reuse,
        })
    }

    async fn fetch(self, load: &EngineLoad, fetch: &mut Fetch) {
        let has_other_layout = |prefill: &mut Source| !prefill.identity.is_empty();
        let other_layout = fetch.prefill.take_if(has_other_layout);
        self.store.fill(fetch).await;
        let Some(prefill) = other_layout else {
            return;
        };
        let sink = match load.regrouping_sink(prefill.tensor_ranks as usize) {
            Ok(sink) => sink,
            Err(error) => {
                tracing::warn!(%error, "computing a prompt whose blocks cannot be regrouped");
                return;
            }
        };
        let reuse = fetch.reuse;
        *fetch = Fetch::with_sink(load.hashes().to_vec(), fetch.present(), sink);
        fetch.reuse = reuse;
        fetch.prefill = Some(prefill);
        self.store.pull_from_prefill(fetch).await;
    }

    /// Starts to offload the blocks that are new, and lends them all under the `lease`. `None` if
    /// the table does not fit the hashes.
    pub fn save(self, order: &SaveOrder, hold: Hold, lease: Option<&Lease>) -> Option<Saved> {
        let prefix = EnginePrefix::new(self.cache.clone(), &order.hashes, &order.table, hold)?;
        let prefix = Arc::new(prefix);
        let tiers = self.store.tiers();
        tiers.offload(
            &prefix.hashes,
            prefix.clone(),
            order.saved.0,
            &order.eviction_hint,
            Instant::now(),
        );
        if let Some(lease) = lease {
            lease.lend(&prefix.hashes, prefix.clone());
        }
        Some(Saved {
            is_whole: prefix.is_whole,
        })
    }
}
