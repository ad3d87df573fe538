//! What an engine's cache holds, under Baton's names for the blocks. It does no I/O.

use std::sync::Arc;

use baton_blocks::Change;
use baton_protocol::wire::{CacheGroup, routing_group};
use baton_protocol::{BlockHash, Blocks};
use hashbrown::HashMap;

use super::decode::{EngineHash, Event, Stored};

/// The kind of a cache group that nothing has described yet.
pub const UNKNOWN_KIND: &str = "unknown";
/// More than any model has.
const MAX_GROUPS: usize = 256;

pub struct Mirror {
    groups: Vec<CacheGroup>,
    /// For each group, whether the connector described it. Events cannot improve on that.
    is_described: Vec<bool>,
    /// The root of a request that has no scope.
    plain_root: BlockHash,
    /// Part of every salt. Raising it puts all of the engine's blocks out of reach, even those that
    /// are still being computed.
    epoch: u64,
    blocks: HashMap<EngineHash, MirroredBlock>,
    /// How many of the engine's hashes stand for each of ours. There may be several where a
    /// version's events hide the salt.
    alias_counts: HashMap<BlockHash, u32>,
    listener: Box<dyn FnMut(Change) + Send>,
    stored_events: u64,
}

struct MirroredBlock {
    hash: BlockHash,
    /// An engine may compute a block again while it has it.
    copies: u32,
    lora: Option<Arc<str>>,
}

/// The group whose blocks routers are told of.
#[derive(PartialEq)]
struct RoutingGroup {
    index: usize,
    block_size: usize,
}

impl Mirror {
    pub fn new(
        groups: Vec<CacheGroup>,
        plain_root: BlockHash,
        listener: impl FnMut(Change) + Send + 'static,
    ) -> Self {
        Self {
            is_described: groups.iter().map(|group| group.block_size > 0).collect(),
            groups,
            plain_root,
            epoch: 0,
            blocks: HashMap::new(),
            alias_counts: HashMap::new(),
            listener: Box::new(listener),
            stored_events: 0,
        }
    }

    pub fn groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    /// How many events have said that blocks were stored, whoever they belonged to.
    pub fn stored_events(&self) -> u64 {
        self.stored_events
    }

    /// The salt for a request. It carries the root, so that the blocks in an event can be named
    /// without knowing their request.
    pub fn salt(&self, root: BlockHash) -> Option<String> {
        let needs_salt = self.epoch > 0 || root != self.plain_root;
        needs_salt.then(|| format!("{}-{root:?}", self.epoch))
    }

    /// `None` for a salt of an earlier epoch, or one that is not ours.
    fn root_of(&self, salt: Option<&str>) -> Option<BlockHash> {
        let Some(salt) = salt else {
            return (self.epoch == 0).then_some(self.plain_root);
        };
        let (epoch, root) = salt.split_once('-')?;
        if epoch.parse() != Ok(self.epoch) {
            return None;
        }
        let root = u128::from_str_radix(root, 16).ok()?;
        Some(BlockHash(root.to_be_bytes()))
    }

    pub fn count_prefix(&self, hashes: &[BlockHash]) -> Blocks {
        let is_cached = |hash: &&BlockHash| self.alias_counts.contains_key(*hash);
        Blocks(hashes.iter().take_while(is_cached).count())
    }

    /// Makes the engine's cache and this picture of it agree, by making both as good as empty.
    pub fn start_over(&mut self) {
        self.epoch += 1;
        self.forget_all();
    }

    fn forget_all(&mut self) {
        self.blocks.clear();
        for (hash, _) in self.alias_counts.drain() {
            (self.listener)(Change::Removed(hash));
        }
    }

    /// For an engine that can no longer find the blocks of the LoRA with this name.
    pub fn forget_lora(&mut self, name: &str) {
        let is_its =
            |_: &EngineHash, block: &mut MirroredBlock| block.lora.as_deref() == Some(name);
        let hashes: Vec<BlockHash> = self
            .blocks
            .extract_if(is_its)
            .map(|(_, block)| block.hash)
            .collect();
        for hash in hashes {
            self.remove_alias(hash);
        }
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Stored(stored) => {
                self.stored_events += 1;
                self.learn_group(&stored);
                let group = RoutingGroup {
                    index: stored.group.unwrap_or(0),
                    block_size: stored.block_size,
                };
                if self.routing_group() == Some(group) {
                    self.store(&stored);
                }
            }
            Event::Removed { hashes, group } => {
                if routing_group(&self.groups) == Some(group.unwrap_or(0)) {
                    for hash in hashes {
                        self.remove_copy(hash);
                    }
                }
            }
            Event::Cleared => self.forget_all(),
        }
    }

    fn routing_group(&self) -> Option<RoutingGroup> {
        let index = routing_group(&self.groups)?;
        Some(RoutingGroup {
            index,
            block_size: self.groups[index].block_size as usize,
        })
    }

    fn learn_group(&mut self, stored: &Stored) {
        let index = stored.group.unwrap_or(0);
        if index >= MAX_GROUPS || self.is_described.get(index) == Some(&true) {
            return;
        }
        let before = self.routing_group();
        while self.groups.len() <= index {
            self.groups.push(CacheGroup {
                kind: UNKNOWN_KIND.into(),
                ..CacheGroup::default()
            });
        }
        let kind = match &stored.kind {
            Some(kind) => kind,
            // Versions that name no group send events only for models that have one.
            None if stored.group.is_none() => "full_attention",
            None => UNKNOWN_KIND,
        };
        // An event for part of a block gives a smaller size.
        let block_size = self.groups[index].block_size.max(stored.block_size as u32);
        self.groups[index] = CacheGroup {
            kind: kind.into(),
            block_size,
            window: stored.window,
        };
        if self.routing_group() != before {
            self.forget_all();
        }
    }

    fn store(&mut self, stored: &Stored) {
        let parent = match stored.parent {
            Some(parent) => self.blocks.get(&parent).map(|block| block.hash),
            // The root of a LoRA's blocks is in their salt, and is never the plain one.
            None if stored.lora.is_some() && stored.salt.is_none() => None,
            None => self.root_of(stored.salt.as_deref()),
        };
        let Some(parent) = parent else {
            return;
        };
        if stored.tokens.len() != stored.hashes.len() * stored.block_size {
            return;
        }
        let lora: Option<Arc<str>> = stored.lora.as_deref().map(Arc::from);
        let mut hash = parent;
        for (index, tokens) in stored.tokens.chunks_exact(stored.block_size).enumerate() {
            let images = stored.images.get(index).map_or(&[][..], Vec::as_slice);
            hash = hash.child_with_images(tokens, images);
            self.add_copy(stored.hashes[index], hash, lora.clone());
        }
    }

    fn add_copy(&mut self, engine_hash: EngineHash, hash: BlockHash, lora: Option<Arc<str>>) {
        if let Some(block) = self.blocks.get_mut(&engine_hash) {
            block.copies += 1;
            return;
        }
        self.blocks.insert(
            engine_hash,
            MirroredBlock {
                hash,
                copies: 1,
                lora,
            },
        );
        let aliases = self.alias_counts.entry(hash).or_default();
        *aliases += 1;
        if *aliases == 1 {
            (self.listener)(Change::Stored(hash));
        }
    }

    fn remove_copy(&mut self, engine_hash: EngineHash) {
        let Some(block) = self.blocks.get_mut(&engine_hash) else {
            return;
        };
        block.copies -= 1;
        if block.copies > 0 {
            return;
        }
        let hash = block.hash;
        self.blocks.remove(&engine_hash);
        self.remove_alias(hash);
    }

    fn remove_alias(&mut self, hash: BlockHash) {
        let aliases = self
            .alias_counts
            .get_mut(&hash)
            .expect("every mirrored block is counted");
        *aliases -= 1;
        if *aliases == 0 {
            self.alias_counts.remove(&hash);
            (self.listener)(Change::Removed(hash));
        }
    }
}
