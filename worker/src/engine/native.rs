//! Baton's own engine, on the CPU.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use baton_blocks::{BlockCache, OpenBlock, SealedBlock};
use baton_crds::WorkerPoolSpec;
use baton_model::{Checkpoint, Config, CpuModel, Isa, KvLayout, SequenceChunk};
use baton_protocol::wire::CacheIdentity;

use super::picking::{self, Pick};
use super::step_loop::{DEFAULT_CACHE, Executor, Model};
use super::{BlockBytes, TRANSFER_BYTES_A_SECOND};
use crate::scheduler::{Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;

/// The kernels reach their full speed well below this, and running decodes wait for one chunk.
const CHUNK_TOKENS: usize = 128;
/// A first guess, until real steps have been measured.
const CONTEXT_THAT_DOUBLES_A_STEP: f64 = 10_000.0;

struct Native {
    model: CpuModel,
    layout: KvLayout,
    vocab_size: usize,
    block_size: usize,
}

pub(super) fn load(spec: &WorkerPoolSpec, folder: &Path) -> Result<Model> {
    let config = Config::read(folder)?;
    let block_size = spec.kv_cache.block_size as usize;
    let layout = KvLayout::new(&config, block_size)?;
    let threads = spec.engine.threads.map_or_else(
        || std::thread::available_parallelism().map_or(1, usize::from),
        usize::from,
    );
    let (vocab_size, context_length, isa) = (config.vocab_size, config.context_length, Isa::best());
    tracing::debug!(folder = %folder.display(), %isa, threads, "loading the model");
    let native = Native {
        model: CpuModel::load(Checkpoint::open(folder)?, config, isa, threads)?,
        layout,
        vocab_size,
        block_size,
    };
    Ok(Model {
        weights_digest: native.model.digest(),
        cache_identity: CacheIdentity {
            dtype: KvLayout::DTYPE.into(),
            layout: layout.name(),
        },
        vocab_size,
        context_length,
        block_bytes: BlockBytes {
            counted: layout.block_bytes(),
            stored: layout.block_bytes(),
        },
        chunk_tokens: CHUNK_TOKENS,
        default_cache: DEFAULT_CACHE,
        gpu: None,
        transfer_token_seconds: (layout.block_bytes() / block_size) as f64
            / TRANSFER_BYTES_A_SECOND,
        executor: Box::new(native),
    })
}

impl Executor for Native {
    fn prepare(&mut self, _: &BlockCache) -> Result<StepTime> {
        const PROMPT: [u32; 48] = [0; 48];
        let scratch = BlockCache::new(
            PROMPT.len().div_ceil(self.block_size),
            self.layout.block_bytes(),
            |_| {},
        )?;
        let mut blocks = scratch
            .allocate(scratch.capacity())
            .expect("the pool is new");
        let [_warm_up, step, prompt] = [1, 1, PROMPT.len()].map(|length| {
            let open = blocks.iter_mut().map(OpenBlock::bytes_mut).collect();
            let chunk = SequenceChunk {
                tokens: &PROMPT[..length],
                position: 0,
                sealed: Vec::new(),
                open,
                wants_logits: true,
            };
            let started = Instant::now();
            self.model.forward(self.layout, &mut [chunk], &|| {});
            started.elapsed().as_secs_f64()
        });
        Ok(StepTime {
            step,
            token: prompt / PROMPT.len() as f64,
            context_token: step / CONTEXT_THAT_DOUBLES_A_STEP,
        })
    }

    fn execute(
        &mut self,
        mut batch: Vec<&mut Sequence>,
        _: StepShape,
        stall_detector: &StallDetector,
    ) -> Result<Vec<Pick>> {
        let mut chunks: Vec<_> = batch
            .iter_mut()
            .map(|sequence| SequenceChunk {
                wants_logits: sequence.sampling().is_some(),
                tokens: &sequence.tokens[sequence.computed..][..sequence.scheduled],
                position: sequence.computed,
                sealed: sequence.sealed.iter().map(SealedBlock::bytes).collect(),
                open: sequence.open.iter_mut().map(OpenBlock::bytes_mut).collect(),
            })
            .collect();
        let mut logits = self
            .model
            .forward(self.layout, &mut chunks, &|| stall_detector.beat());
        let sampling = batch
            .into_iter()
            .filter(|sequence| sequence.sampling().is_some());
        Ok(sampling
            .zip(logits.chunks_exact_mut(self.vocab_size))
            .map(|(sequence, row)| picking::pick(sequence, row))
            .collect())
    }
}
