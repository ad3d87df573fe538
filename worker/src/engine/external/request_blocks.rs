//! One request's blocks: those that are loaded into the engine for it, and those copied out.

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_protocol::wire::Reuse;
use baton_protocol::{Blocks, Tokens};
use tokio::sync::watch;

use super::cache::{EngineCache, LoadOrder, SaveOrder};
use super::connector::{Instructions, PendingLoad, PinnedBlocks};
use super::engine::ExternalEngine;
use crate::group::Call;
use crate::request::Request;

pub struct RequestBlocks {
    engine: Arc<ExternalEngine>,
    /// How many of the prompt's blocks may come from a cache. Its last token must be computed,
    /// and so must all that are scored.
    reusable: Blocks,
    /// It is fixed on arrival, so that after a clear nothing of this request is cached for others.
    salt: Option<String>,
    /// Once this has changed, the request loads and saves no more.
    clears: watch::Receiver<()>,
    /// `Some` from when the engine has first given the request its blocks.
    reuse: Option<Reuse>,
    /// The prefix that the engine has found or been given, or at first is expected to find. Unlike
    /// `reuse`, it counts what a prefill worker has computed for this request.
    present: Tokens,
    saved: Blocks,
    /// The engine has reported the last blocks, but had not kept their window.
    lacks_window: bool,
    /// Whether the engine has begun to compute the request.
    has_started: bool,
    /// For a prefill. Dropping them ends its lease on each follower.
    _follower_leases: Vec<Call>,
}

impl RequestBlocks {
    pub fn new(engine: &Arc<ExternalEngine>, request: &Request) -> Self {
        let reusable = if request.work.scores_prompt() {
            0
        } else {
            request.prompt.len() - 1
        };
        Self {
            reusable: engine.block_size.complete_blocks(Tokens(reusable)),
            salt: engine.mirror.lock().salt(request.root),
            clears: engine.clears.subscribe(),
            reuse: None,
            present: Tokens(0),
            saved: Blocks(0),
            lacks_window: false,
            has_started: false,
            _follower_leases: match request.lease {
                Some(_) => engine.followers.open_lease(request.ticket),
                None => Vec::new(),
            },
            engine: engine.clone(),
        }
    }

    pub fn reusable(&self) -> Blocks {
        self.reusable
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn lacks_window(&self) -> bool {
        self.lacks_window
    }

    pub fn reuse(&self) -> Option<Reuse> {
        self.reuse
    }

    pub fn salt(&self) -> Option<&str> {
        self.salt.as_deref()
    }

    fn was_cleared(&self) -> bool {
        self.clears.has_changed().unwrap_or(true)
    }

    /// The request is about to be sent. Returns [`Self::on_device`].
    pub fn note_sending(&mut self, request: &Request) -> Blocks {
        let on_device = self.on_device(request);
        if self.reuse.is_none() {
            self.present = self.engine.block_size.tokens_in(on_device);
        }
        on_device
    }

    /// The reusable blocks that the engine is believed to have.
    fn on_device(&self, request: &Request) -> Blocks {
        self.engine
            .mirror
            .lock()
            .count_prefix(&request.hashes[..self.reusable.0])
    }

    /// The engine's cache, if it has window groups.
    fn hybrid_cache(&self) -> Option<&EngineCache> {
        let cache = self.engine.cache.as_deref();
        cache.filter(|cache| cache.groups.has_windows())
    }

    /// Whether every reusable block is on this worker's device, host or disk.
    pub fn are_all_local(&self, request: &Request) -> bool {
        // The mirror does not know whether the engine still has a prefix's window.
        if let Some(EngineCache { groups, .. }) = self.hybrid_cache() {
            let prefix = &request.hashes[..groups.checkpoint(self.reusable).0];
            let hashes = groups.chain(prefix, Blocks(0)).hashes;
            return self.engine.store.tiers().count_prefix(&hashes) == hashes.len();
        }
        let rest = &request.hashes[self.on_device(request).0..self.reusable.0];
        self.engine.store.tiers().count_prefix(rest) == rest.len()
    }

    /// The length of the prefix that the worker expects to be able to load.
    pub async fn loadable(&self, request: &Request) -> Blocks {
        let Some(own) = self.engine.own_blocks() else {
            return Blocks(0);
        };
        if request.work.prefill_source().is_some() {
            return own.cache.groups.checkpoint(self.reusable);
        }
        let hashes = &request.hashes[..self.reusable.0];
        let on_device = self.on_device(request);
        let (here, on_followers) = tokio::join!(
            own.loadable(hashes, on_device),
            self.engine.followers.loadable(hashes, on_device),
        );
        let in_tiers = here.min(on_followers);
        match &request.peer {
            Some(peer) if !own.cache.groups.has_windows() => {
                in_tiers.max(Blocks(peer.blocks as usize).min(self.reusable))
            }
            _ => in_tiers,
        }
    }

    /// What the connector is to do for the request.
    pub fn instructions(&self, request: &Request, tag: &str, promised: Tokens) -> Instructions {
        let checkpoint = self
            .hybrid_cache()
            .map(|cache| cache.groups.checkpoint(self.reusable));
        Instructions {
            tag: tag.to_owned(),
            promised_tokens: promised.0,
            wants_blocks: self.are_wanted(request),
            checkpoint_tokens: checkpoint.map(|blocks| self.engine.block_size.tokens_in(blocks).0),
        }
    }

    /// Whether anything will want the prompt's blocks once they are computed.
    fn are_wanted(&self, request: &Request) -> bool {
        let has_tiers = !self.engine.store.tiers().is_empty();
        self.engine.cache.is_some() && (has_tiers || self.are_lent(request))
    }

    /// Whether a decode worker will pull them from this worker.
    pub fn are_lent(&self, request: &Request) -> bool {
        request.lease.is_some() && !self.engine.adapter.hands_over_itself()
    }

    /// The engine has given the request its blocks, and has `found` some of the prompt in them.
    pub async fn fill(&mut self, request: &mut Request, found: Tokens, load: Option<PendingLoad>) {
        let block_size = self.engine.block_size;
        // Later allocations follow a load or a preemption, and find what this request put there.
        let mut reuse = self.reuse.unwrap_or(Reuse {
            device: found.0 as u32,
            ..Reuse::default()
        });
        // After a load the request queues once more, and is allocated again.
        self.has_started = load.is_none();
        self.present = found;
        if let Some(load) = load {
            match self
                .load(request, block_size.complete_blocks(found), load)
                .await
            {
                Ok(loaded) => {
                    reuse = Reuse {
                        device: reuse.device,
                        ..loaded
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "computing the blocks that could not be loaded")
                }
            }
        }
        self.reuse = Some(reuse);
        if self.has_started {
            self.announce_start(request);
        }
    }

    /// The engine has computed the prompt, and says how much of it was `present` before.
    pub fn note_start(&mut self, request: &Request, present: Tokens) {
        let reuse = match self.reuse {
            Some(expected) => corrected(expected, self.present, present),
            None => corrected(Reuse::default(), Tokens(0), present),
        };
        self.reuse = Some(reuse);
        self.present = present;
        self.has_started = true;
        self.announce_start(request);
    }

    fn announce_start(&self, request: &Request) {
        if let Some(lease) = &request.lease {
            let reused = self
                .reuse
                .map_or(self.present, |reuse| Tokens(reuse.total() as usize));
            lease.computing_from(self.engine.block_size.complete_blocks(reused));
        }
    }

    async fn load(
        &mut self,
        request: &mut Request,
        found: Blocks,
        pending: PendingLoad,
    ) -> Result<Reuse> {
        let engine = &self.engine;
        let own = engine.own_blocks().context("nothing was promised")?;
        let order = LoadOrder {
            hashes: request.hashes.clone(),
            found,
            table: pending.table.clone(),
            peer: request.peer.take(),
            prefill: request.work.take_prefill_source(),
        };
        let pending = Arc::new(pending);
        let token_seconds = engine.load.time_to_compute(Tokens(1)).as_secs_f64();
        let on_followers = engine
            .followers
            .load(&order, token_seconds, pending.clone());
        let loaded = own
            .load(order, pending.clone(), self.until_cleared())
            .await?;
        let mut filled = Blocks(0);
        // Without this member's part, the others' are of no use.
        if loaded.filled > Blocks(0) {
            filled = tokio::select! {
                biased;
                everywhere = on_followers => loaded.filled.min(everywhere?),
                () = self.until_cleared() => Blocks(0),
            };
        }
        pending.set_filled(filled);
        let filled = engine.block_size.tokens_in(filled);
        self.present = Tokens(self.present.0 + filled.0);
        Ok(at_most(loaded.reuse, filled))
    }

    async fn until_cleared(&self) {
        let _ = self.clears.clone().changed().await;
    }

    /// Offloads those of the `pinned` blocks that are new, and lends them all to a decode worker.
    pub fn save(&mut self, request: &Request, pinned: PinnedBlocks) {
        let Some(own) = self.engine.own_blocks() else {
            return;
        };
        let computed = Blocks(pinned.table.blocks.len());
        if self.was_cleared() || computed <= self.saved {
            return;
        }
        // After a preemption the engine takes the answer so far for part of the prompt.
        let Some(hashes) = request.hashes.get(..computed.0) else {
            return;
        };
        let order = SaveOrder {
            hashes: hashes.to_vec(),
            table: pinned.table.clone(),
            saved: self.saved,
            eviction_hint: request.eviction_hint.clone(),
        };
        // The blocks may be reported before the start is.
        self.announce_start(request);
        let lease = request.lease.as_ref().filter(|_| self.are_lent(request));
        let pinned = Arc::new(pinned);
        let Some(saved) = own.save(&order, pinned.clone(), lease) else {
            return;
        };
        let ticket = lease.map(|_| request.ticket);
        self.engine.followers.save(order, ticket, pinned);
        let is_last = computed == own.cache.groups.checkpoint(self.reusable);
        self.lacks_window = is_last && !saved.is_whole;
        self.saved = computed;
    }
}

/// What was `loaded`, but no more than `limit`. The store counts a window's blocks as if they had
/// tokens of their own, and also the blocks of a load that failed as a whole.
fn at_most(mut loaded: Reuse, limit: Tokens) -> Reuse {
    let mut left = limit.0 as u32;
    let Reuse {
        host,
        disk,
        pool,
        peer,
        ..
    } = &mut loaded;
    // In the order in which the store tries them.
    for tokens in [host, disk, peer, pool] {
        *tokens = left.min(*tokens);
        left -= *tokens;
    }
    loaded
}

/// The `reuse` of a request that was `expected` to have a prefix, and had the `actual` one. An engine
/// may drop a load that failed in part, evict one before it is used, or find more by then.
fn corrected(reuse: Reuse, expected: Tokens, actual: Tokens) -> Reuse {
    if actual >= expected {
        let device = reuse.device + (actual.0 - expected.0) as u32;
        return Reuse { device, ..reuse };
    }
    let device = reuse.device.min(actual.0 as u32);
    let loaded = at_most(reuse, Tokens(actual.0 - device as usize));
    Reuse { device, ..loaded }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuse_is_what_the_engine_had_in_the_end_but_never_what_a_prefill_computed() {
        // Another 64 tokens came from a prefill worker.
        let reuse = Reuse {
            device: 16,
            host: 32,
            ..Reuse::default()
        };
        let with = |actual| {
            let Reuse { device, host, .. } = corrected(reuse, Tokens(112), Tokens(actual));
            [device, host]
        };
        assert_eq!(with(112), [16, 32]);
        assert_eq!(with(128), [32, 32]);
        assert_eq!(with(32), [16, 16]);
        assert_eq!(with(16), [16, 0]);
        assert_eq!(with(0), [0, 0]);
    }
}
