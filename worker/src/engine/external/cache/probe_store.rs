//! Where one member keeps its part of the probe's blocks, in place of a tier.

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_blocks::BlockSource;
use baton_protocol::{BlockHash, Blocks};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::copies::{EngineCache, EngineLoad, EnginePrefix};
use crate::engine::external::connector::BlockTable;
use crate::group::Hold;

/// A prompt, and where the engine has its first blocks or wants them.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProbedBlocks {
    pub hashes: Vec<BlockHash>,
    pub table: BlockTable,
}

#[derive(Default)]
pub struct ProbeStore(HashMap<BlockHash, Vec<u8>>);

impl ProbeStore {
    pub async fn store(
        &mut self,
        cache: &Arc<EngineCache>,
        probed: &ProbedBlocks,
        hold: Hold,
    ) -> Result<()> {
        let prefix = EnginePrefix::new(cache.clone(), &probed.hashes, &probed.table, hold);
        let prefix = prefix.context("the engine reported other blocks")?;
        let hashes = prefix.hashes.clone();
        let copy = move || {
            let mut blocks = vec![vec![0; prefix.block_bytes()]; prefix.count()];
            let targets = blocks.iter_mut().map(Vec::as_mut_slice).enumerate();
            prefix.copy_all(targets.collect()).map(|()| blocks)
        };
        let blocks = spawn_blocking(copy).await??;
        for (hash, block) in hashes.into_iter().zip(blocks) {
            // As in a tier, the first block of a name stays.
            self.0.entry(hash).or_insert(block);
        }
        Ok(())
    }

    /// Fills all of the table's blocks, and returns their number.
    pub async fn load(
        &mut self,
        cache: &Arc<EngineCache>,
        probed: &ProbedBlocks,
        hold: Hold,
    ) -> Result<Blocks> {
        let load = EngineLoad::new(
            cache.clone(),
            &probed.hashes,
            Blocks(0),
            &probed.table,
            hold,
        )?;
        let blocks = load.hashes().iter().map(|hash| self.0.remove(hash));
        let blocks: Option<Vec<Vec<u8>>> = blocks.collect();
        let blocks = blocks.context("the engine did not report all of the prompt's blocks")?;
        let count = Blocks(blocks.len());
        let sink = load.sink();
        let write = move || sink.write_all(blocks.iter().map(Vec::as_slice).enumerate().collect());
        spawn_blocking(write).await??;
        Ok(load.finish(count))
    }
}
