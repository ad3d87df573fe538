//! Baton's own engine, on the CPU.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use baton_blocks::{BlockPool, OpenBlock, SealedBlock};
use baton_crds::WorkerPoolSpec;
use baton_model::{Config, CpuModel, Isa, KvLayout, Sampling, SequenceChunk};
use baton_protocol::wire::CacheIdentity;

use super::step_loop::Executor;
use super::{BlockBytes, Description, Model};
use crate::scheduler::{Sequence, StepShape, StepTime};

/// The kernels reach their full speed well below this, and running decodes wait for one chunk.
const CHUNK_TOKENS: usize = 128;
/// First guesses, until real steps and transfers have been measured.
const CONTEXT_THAT_DOUBLES_A_STEP: f64 = 10_000.0;
const TRANSFER_BYTES_A_SECOND: f64 = 1e9;

struct Native {
    model: CpuModel,
    layout: KvLayout,
    vocab_size: usize,
}

pub(super) fn load(spec: &WorkerPoolSpec, folder: &Path) -> Result<Model> {
    let config = Config::read(folder)?;
    let block_size = spec.kv_cache.block_size as usize;
    let layout = KvLayout::new(&config, block_size)?;
    let threads =
        spec.engine.threads.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from);
    let (vocab_size, max_tokens, isa) = (config.vocab_size, config.context_length, Isa::best());
    tracing::debug!(folder = %folder.display(), %isa, threads, "loading the model");
    let native = Native { model: CpuModel::load(folder, config, isa, threads)?, layout, vocab_size };
    Ok(Model {
        description: Description {
            weights_digest: native.model.digest(),
            cache_identity: CacheIdentity { dtype: KvLayout::DTYPE.into(), layout: layout.name() },
            block_size,
            vocab_size,
            max_tokens,
        },
        block_bytes: BlockBytes { counted: layout.block_bytes(), stored: layout.block_bytes() },
        chunk_tokens: CHUNK_TOKENS,
        step_time: native.measure(block_size)?,
        transfer_token_seconds: (layout.block_bytes() / block_size) as f64 / TRANSFER_BYTES_A_SECOND,
        executor: Box::new(native),
    })
}

impl Native {
    /// Times a decode step and a short prompt, so that routers have rates before the first request.
    fn measure(&self, block_size: usize) -> Result<StepTime> {
        const PROMPT: [u32; 48] = [0; 48];
        let scratch = BlockPool::new(PROMPT.len().div_ceil(block_size), self.layout.block_bytes(), |_| {})?;
        let mut blocks = scratch.allocate(scratch.capacity()).expect("the pool is new");
        let [_warm_up, step, prompt] = [1, 1, PROMPT.len()].map(|length| {
            let open = blocks.iter_mut().map(OpenBlock::bytes_mut).collect();
            let chunk =
                SequenceChunk { tokens: &PROMPT[..length], position: 0, sealed: Vec::new(), open, wants_logits: true };
            let started = Instant::now();
            self.model.forward(self.layout, &mut [chunk]);
            started.elapsed().as_secs_f64()
        });
        Ok(StepTime { step, token: prompt / PROMPT.len() as f64, context_token: step / CONTEXT_THAT_DOUBLES_A_STEP })
    }
}

impl Executor for Native {
    fn execute(&mut self, batch: Vec<&mut Sequence>, _: StepShape) -> Vec<u32> {
        let draws: Vec<_> =
            batch.iter().filter_map(|sequence| Some((sequence.sampling()?, sequence.tokens.len()))).collect();
        let mut chunks: Vec<_> = batch
            .into_iter()
            .map(|sequence| SequenceChunk {
                wants_logits: sequence.sampling().is_some(),
                tokens: &sequence.tokens[sequence.computed..][..sequence.scheduled],
                position: sequence.computed,
                sealed: sequence.sealed.iter().map(SealedBlock::bytes).collect(),
                open: sequence.open.iter_mut().map(OpenBlock::bytes_mut).collect(),
            })
            .collect();
        let logits = self.model.forward(self.layout, &mut chunks);
        let rows = logits.chunks_exact(self.vocab_size).zip(draws);
        rows.map(|(logits, (wanted, position))| {
            let baton_protocol::wire::Sampling { temperature, top_p, top_k, min_p, seed } = wanted;
            Sampling { temperature, top_p, top_k: top_k as usize, min_p, seed }.pick(logits, position)
        })
        .collect()
    }
}
