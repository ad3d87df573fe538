//! Models with seeded random weights, and one sequence's steps through them.

use std::sync::Arc;

use anyhow::Result;
use baton_blocks::{BlockCache, OpenBlock};
use baton_cuda::{Gpu, Memory};
use baton_model::{
    Checkpoint, Config, CpuModel, CudaModel, Isa, KvLayout, Limits, SequenceChunk, Tiling,
};
use serde_json::{Value, json};

const GPU_LIMITS: Limits = Limits {
    tokens: 160,
    sequences: 4,
    // Small, so that a short prompt has several tiles each way.
    tiling: Tiling {
        tokens: 48,
        keys: 64,
        min_scores: 1000,
    },
};

pub struct RandomModel {
    pub config: Config,
    layout: KvLayout,
}

impl RandomModel {
    /// `fields` are those of `config.json`.
    pub fn new(mut fields: Value, block_size: usize) -> Result<Self> {
        fields["max_position_embeddings"] = json!(4096);
        let config = Config::parse(&fields.to_string())?;
        let layout = KvLayout::new(&config, block_size)?;
        Ok(Self { config, layout })
    }

    pub fn on_cpu(&self, isa: Isa, threads: usize) -> Result<CpuModel> {
        CpuModel::load(Checkpoint::random(), self.config.clone(), isa, threads)
    }

    /// With a cache of this many blocks.
    pub fn on_gpu(&self, gpu: &Arc<Gpu>, blocks: usize) -> Result<CudaModel> {
        let config = self.config.clone();
        let mut model =
            CudaModel::load(gpu, Checkpoint::random(), config, self.layout, GPU_LIMITS)?;
        let cache = Memory::new(gpu, blocks * self.layout.block_bytes())?;
        model.attach_cache(Arc::new(cache));
        Ok(model)
    }

    pub fn cpu_sequence(&self, blocks: usize) -> Result<CpuSequence> {
        let cache = BlockCache::new(blocks, self.layout.block_bytes(), |_| {})?;
        Ok(CpuSequence {
            layout: self.layout,
            blocks: cache.allocate(blocks).expect("the cache is new"),
        })
    }
}

pub struct CpuSequence {
    layout: KvLayout,
    blocks: Vec<OpenBlock>,
}

impl CpuSequence {
    /// Gives the logits that follow `tokens`.
    pub fn step(&mut self, model: &CpuModel, tokens: &[u32], position: usize) -> Vec<f32> {
        let chunk = SequenceChunk {
            tokens,
            position,
            sealed: Vec::new(),
            open: self.blocks.iter_mut().map(OpenBlock::bytes_mut).collect(),
            logit_rows: 1,
        };
        model.forward(self.layout, &mut [chunk], &|| {})
    }
}
