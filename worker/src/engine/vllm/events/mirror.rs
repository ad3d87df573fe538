//! What vLLM's cache holds, in Baton's names. It does no I/O.

use baton_blocks::Change;
use baton_protocol::BlockHash;
use baton_protocol::wire::{CacheGroup, routing_group};
use hashbrown::HashMap;

use super::decode::{EngineHash, Event, Stored};

/// More than any model has.
const MAX_GROUPS: usize = 256;

pub struct Mirror {
    pub groups: Vec<CacheGroup>,
    /// The groups whose description came from vLLM's configuration, which events cannot improve on.
    settled: Vec<bool>,
    /// Of a request with no scope.
    plain_root: BlockHash,
    /// It is part of every salt. Raising it puts all of vLLM's blocks out of reach, even those still being computed.
    epoch: u64,
    /// With how many copies vLLM has of each.
    blocks: HashMap<EngineHash, (BlockHash, u32)>,
    /// With how many of vLLM's names stand for each. There may be several where a version's events hide the salt.
    names: HashMap<BlockHash, u32>,
    listener: Box<dyn FnMut(Change) + Send>,
    pub stored_events: u64,
}

impl Mirror {
    pub fn new(
        groups: Vec<CacheGroup>,
        plain_root: BlockHash,
        listener: impl FnMut(Change) + Send + 'static,
    ) -> Self {
        let (settled, listener) = (
            groups.iter().map(|group| group.block_size > 0).collect(),
            Box::new(listener),
        );
        Self {
            groups,
            settled,
            plain_root,
            epoch: 0,
            blocks: HashMap::new(),
            names: HashMap::new(),
            listener,
            stored_events: 0,
        }
    }

    /// The `cache_salt` for a request. It carries the root, so that events can be named without knowing their request.
    pub fn salt(&self, root: BlockHash) -> Option<String> {
        (self.epoch > 0 || root != self.plain_root).then(|| format!("{}-{root:?}", self.epoch))
    }

    fn root_of(&self, salt: Option<&str>) -> Option<BlockHash> {
        let Some(salt) = salt else {
            return (self.epoch == 0).then_some(self.plain_root);
        };
        let (epoch, root) = salt.split_once('-')?;
        (epoch.parse() == Ok(self.epoch)).then_some(BlockHash(
            u128::from_str_radix(root, 16).ok()?.to_be_bytes(),
        ))
    }

    pub fn count_prefix(&self, hashes: &[BlockHash]) -> usize {
        hashes
            .iter()
            .take_while(|hash| self.names.contains_key(*hash))
            .count()
    }

    /// Makes vLLM's cache and this picture of it agree, by making both as good as empty.
    pub fn start_over(&mut self) {
        self.epoch += 1;
        self.forget_all();
    }

    fn forget_all(&mut self) {
        self.blocks.clear();
        self.names
            .drain()
            .for_each(|(hash, _)| (self.listener)(Change::Removed(hash)));
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Stored(stored) => {
                self.stored_events += 1;
                self.learn_group(&stored);
                if self.indexed() == Some((stored.group.unwrap_or(0), stored.block_size)) {
                    self.store(&stored);
                }
            }
            Event::Removed { hashes, group }
                if self
                    .indexed()
                    .is_some_and(|(index, _)| index == group.unwrap_or(0)) =>
            {
                hashes.into_iter().for_each(|hash| self.remove(hash));
            }
            Event::Removed { .. } => {}
            Event::Cleared => self.forget_all(),
        }
    }

    /// The group that is routed by, and its block size.
    fn indexed(&self) -> Option<(usize, usize)> {
        routing_group(&self.groups).map(|index| (index, self.groups[index].block_size as usize))
    }

    fn learn_group(&mut self, stored: &Stored) {
        let index = stored.group.unwrap_or(0);
        if index >= MAX_GROUPS || self.settled.get(index) == Some(&true) {
            return;
        }
        let before = self.indexed();
        let unknown = CacheGroup {
            kind: "unknown".into(),
            ..CacheGroup::default()
        };
        self.groups
            .resize(self.groups.len().max(index + 1), unknown);
        // Versions that name no group send events only for models that have one.
        let kind = stored.kind.as_deref().unwrap_or(if stored.group.is_none() {
            "full_attention"
        } else {
            "unknown"
        });
        // An event for part of a block gives a smaller size.
        let block_size = self.groups[index].block_size.max(stored.block_size as u32);
        self.groups[index] = CacheGroup {
            kind: kind.into(),
            block_size,
            window: stored.window,
        };
        if self.indexed() != before {
            self.forget_all();
        }
    }

    fn store(&mut self, stored: &Stored) {
        let parent = match stored.parent {
            Some(parent) => self.blocks.get(&parent).map(|(hash, _)| *hash),
            None => self.root_of(stored.salt.as_deref()),
        };
        let Some(parent) =
            parent.filter(|_| stored.tokens.len() == stored.hashes.len() * stored.block_size)
        else {
            return;
        };
        for (theirs, ours) in stored
            .hashes
            .iter()
            .zip(parent.chain(&stored.tokens, stored.block_size))
        {
            let (_, copies) = self.blocks.entry(*theirs).or_insert_with(|| {
                *self.names.entry(ours).or_insert_with(|| {
                    (self.listener)(Change::Stored(ours));
                    0
                }) += 1;
                (ours, 0)
            });
            *copies += 1;
        }
    }

    fn remove(&mut self, theirs: EngineHash) {
        let Some((ours, copies)) = self.blocks.get_mut(&theirs) else {
            return;
        };
        *copies -= 1;
        if let (ours, 0) = (*ours, *copies) {
            self.blocks.remove(&theirs);
            self.names.entry(ours).and_replace_entry_with(|_, names| {
                if names == 1 {
                    (self.listener)(Change::Removed(ours));
                }
                (names > 1).then(|| names - 1)
            });
        }
    }
}
