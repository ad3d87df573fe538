//! Copies stored blocks out of the engine's memory, and into it.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_blocks::outside::{BlockPart, OutsideCache};
use baton_blocks::{BlockSink, BlockSource};
use baton_protocol::{BlockHash, Blocks};

use super::groups::{Chain, GroupBlock, Groups};
use super::heads::{HeadLayout, Regrouping};
use crate::engine::external::connector::BlockTable;
use crate::group::Hold;

pub struct EngineCache {
    pub groups: Groups,
    /// By group.
    pub(super) tensors: Vec<OutsideCache>,
    /// By group. `None` if the blocks cannot be regrouped.
    pub(super) heads: Option<Vec<HeadLayout>>,
    pub(super) tensor_ranks: usize,
}

/// A block as the engine numbers them.
#[derive(Clone, Copy)]
struct EngineBlock {
    group: usize,
    id: usize,
}

impl EngineCache {
    /// Of a stored block.
    pub fn block_bytes(&self) -> usize {
        let group_bytes = |group: usize| self.tensors[group].block_bytes();
        self.groups.stored_bytes(group_bytes)
    }

    /// For each stored block from `first` on, the engine's blocks. `None` if `table` lacks one.
    fn locate(
        &self,
        chain: &Chain,
        first: usize,
        table: &BlockTable,
    ) -> Option<Vec<Vec<EngineBlock>>> {
        let find = |&GroupBlock { group, index }: &GroupBlock| {
            let id = if group == self.groups.routing_group() {
                *table.blocks.get(index - first)?
            } else {
                table.find_in_other_group(group, index)?
            };
            Some(EngineBlock { group, id })
        };
        let contents = chain.contents[first..].iter();
        contents
            .map(|blocks| blocks.iter().map(find).collect())
            .collect()
    }

    fn regroupings(&self, their_ranks: usize) -> Result<Vec<Regrouping>> {
        let layouts = self.heads.as_ref();
        let layouts = layouts.context("this model's blocks cannot be regrouped")?;
        let regrouping = |layout: &HeadLayout| layout.regrouping(their_ranks, self.tensor_ranks);
        layouts.iter().map(regrouping).collect()
    }
}

/// A prompt's leading blocks, held in the engine's memory.
pub struct EnginePrefix {
    /// Of the stored blocks. Those of the window follow the prompt's own.
    pub hashes: Vec<BlockHash>,
    /// Whether it has all that an engine needs to go on from it.
    pub is_whole: bool,
    blocks: Vec<Vec<EngineBlock>>,
    cache: Arc<EngineCache>,
    _hold: Hold,
}

impl EnginePrefix {
    /// `None` if the `table`'s blocks are not those of a start of the `prompt`.
    pub fn new(
        cache: Arc<EngineCache>,
        prompt: &[BlockHash],
        table: &BlockTable,
        hold: Hold,
    ) -> Option<Self> {
        let prefix = prompt.get(..table.blocks.len())?;
        let is_checkpoint = cache.groups.checkpoint(Blocks(prefix.len())).0 == prefix.len();
        let mut chain = cache.groups.chain(prefix, Blocks(0));
        let mut blocks = cache.locate(&chain, 0, table);
        // The window is pinned only with the last blocks.
        let is_whole = blocks.is_some() && is_checkpoint;
        if !is_whole {
            chain = cache.groups.chain_without_window(prefix);
            blocks = cache.locate(&chain, 0, table);
        }
        Some(Self {
            hashes: chain.hashes,
            is_whole,
            blocks: blocks?,
            cache,
            _hold: hold,
        })
    }
}

impl BlockSource for EnginePrefix {
    fn count(&self) -> usize {
        self.blocks.len()
    }

    fn block_bytes(&self) -> usize {
        self.cache.block_bytes()
    }

    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        let tensors = &self.cache.tensors;
        let mut by_group: Vec<Vec<_>> = tensors.iter().map(|_| Vec::new()).collect();
        for (index, mut unfilled) in targets {
            for block in &self.blocks[index] {
                let part = unfilled.split_off_mut(..tensors[block.group].block_bytes());
                by_group[block.group].push((block.id, part.expect("it is a stored block long")));
            }
            unfilled.fill(0);
        }
        for (tensors, targets) in tensors.iter().zip(by_group) {
            if !targets.is_empty() {
                tensors.read(targets)?;
            }
        }
        Ok(())
    }
}

/// The blocks that the engine has set aside for a load. They are held until all clones of this,
/// and all of its sinks, have dropped.
#[derive(Clone)]
pub struct EngineLoad(Arc<LoadTargets>);

struct LoadTargets {
    /// Of the stored blocks, from the start of the prompt.
    hashes: Vec<BlockHash>,
    found: Blocks,
    /// For the stored blocks after the `found` ones.
    blocks: Vec<Vec<EngineBlock>>,
    cache: Arc<EngineCache>,
    /// Of the prompt's blocks.
    asked_for: usize,
    _hold: Hold,
}

impl EngineLoad {
    /// The engine has the first `found` blocks of the `prompt`.
    pub fn new(
        cache: Arc<EngineCache>,
        prompt: &[BlockHash],
        found: Blocks,
        table: &BlockTable,
        hold: Hold,
    ) -> Result<Self> {
        let prefix = prompt.get(..found.0 + table.blocks.len());
        let prefix = prefix.context("more was asked for than promised")?;
        let chain = cache.groups.chain(prefix, found);
        let blocks = cache.locate(&chain, found.0, table);
        let blocks = blocks.context("the engine has set too few blocks aside")?;
        // A block that was left unfilled would pass for loaded.
        ensure!(
            blocks.iter().flatten().count() == table.count(),
            "the engine waits for blocks that are not stored"
        );
        Ok(Self(Arc::new(LoadTargets {
            hashes: chain.hashes,
            found,
            blocks,
            cache,
            asked_for: table.blocks.len(),
            _hold: hold,
        })))
    }

    pub fn hashes(&self) -> &[BlockHash] {
        &self.0.hashes
    }

    /// For blocks in this engine's own layout.
    pub fn sink(&self) -> Arc<dyn BlockSink> {
        self.0.clone()
    }

    /// For the blocks of an engine of the same family that has `tensor_ranks`.
    pub fn regrouping_sink(&self, tensor_ranks: usize) -> Result<Arc<dyn BlockSink>> {
        Ok(Arc::new(RegroupingSink {
            regroupings: self.0.cache.regroupings(tensor_ranks)?,
            targets: self.0.clone(),
        }))
    }

    /// Says that the first `present` of [`Self::hashes`] are in the engine. Returns how many more
    /// of the prompt's blocks the engine has by that.
    pub fn finish(self, present: Blocks) -> Blocks {
        let targets = &self.0;
        let filled = if present.0 == targets.hashes.len() {
            targets.asked_for
        } else if targets.cache.tensors.len() == 1 {
            present.0 - targets.found.0
        } else {
            // With several groups, an engine takes a load whole or not at all.
            0
        };
        Blocks(filled)
    }
}

impl LoadTargets {
    fn blocks_of(&self, index: usize) -> &[EngineBlock] {
        &self.blocks[index - self.found.0]
    }
}

impl BlockSink for LoadTargets {
    fn block_bytes(&self) -> usize {
        self.cache.block_bytes()
    }

    fn write_all(&self, sources: Vec<(usize, &[u8])>) -> io::Result<()> {
        let tensors = &self.cache.tensors;
        let mut by_group = vec![Vec::new(); tensors.len()];
        for (index, mut unread) in sources {
            for block in self.blocks_of(index) {
                let part = unread.split_off(..tensors[block.group].block_bytes());
                by_group[block.group].push((block.id, part.expect("it is a stored block long")));
            }
        }
        for (tensors, sources) in tensors.iter().zip(by_group) {
            if !sources.is_empty() {
                tensors.write(sources)?;
            }
        }
        Ok(())
    }
}

struct RegroupingSink {
    targets: Arc<LoadTargets>,
    /// By group.
    regroupings: Vec<Regrouping>,
}

impl BlockSink for RegroupingSink {
    fn block_bytes(&self) -> usize {
        let group_bytes = |group: usize| self.regroupings[group].block_bytes;
        self.targets.cache.groups.stored_bytes(group_bytes)
    }

    fn write_all(&self, sources: Vec<(usize, &[u8])>) -> io::Result<()> {
        let tensors = &self.targets.cache.tensors;
        let mut by_group: Vec<Vec<_>> = tensors.iter().map(|_| Vec::new()).collect();
        for (index, mut unread) in sources {
            for block in self.targets.blocks_of(index) {
                let regrouping = &self.regroupings[block.group];
                let theirs = unread.split_off(..regrouping.block_bytes);
                let theirs = theirs.expect("it is a stored block long");
                by_group[block.group].extend(regrouping.moves.iter().map(|piece| BlockPart {
                    block: block.id,
                    start: piece.to,
                    bytes: &theirs[piece.from..][..piece.bytes],
                }));
            }
        }
        for (tensors, parts) in tensors.iter().zip(by_group) {
            if !parts.is_empty() {
                tensors.write_parts(parts)?;
            }
        }
        Ok(())
    }
}
