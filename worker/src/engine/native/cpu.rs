//! Baton's own engine, on the CPU.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use baton_blocks::{BlockCache, OpenBlock, SealedBlock};
use baton_crds::{DEFAULT_CACHE_IN_RAM, WorkerPoolSpec};
use baton_model::{Checkpoint, Config, CpuModel, Isa, KvLayout, SequenceChunk};
use baton_protocol::wire::CacheIdentity;
use baton_protocol::{BlockSize, Tokens};

use super::executor::{Executor, LoadedModel};
use super::picking::{self, Pick};
use super::scoring;
use crate::engine::gpus::GpuShare;
use crate::engine::setup::{block_size_of, guess_transfer_token_seconds};
use crate::scheduler::{Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use crate::store::tiers::BlockBytes;
use crate::weights_digest::native_memo;

/// The kernels reach their full speed well below this, and running decodes wait for one chunk.
const CHUNK_TOKENS: Tokens = Tokens(128);
/// A first guess, until real steps have been measured.
const CONTEXT_THAT_DOUBLES_A_STEP: f64 = 10_000.0;
/// Timed at the start, for a first rate.
const TRIAL_PROMPT: [u32; 48] = [0; 48];

struct CpuExecutor {
    model: CpuModel,
    layout: KvLayout,
    vocab_size: usize,
    block_size: BlockSize,
}

pub fn load(spec: &WorkerPoolSpec, folder: &Path, _: GpuShare) -> Result<LoadedModel> {
    let memo = native_memo(folder)?;
    let config = Config::read(folder)?;
    let block_size = block_size_of(spec)?;
    let layout = KvLayout::new(&config, block_size.get())?;
    let threads = match spec.engine.threads {
        Some(threads) => usize::from(threads),
        None => std::thread::available_parallelism().map_or(1, usize::from),
    };
    let vocab_size = config.vocab_size;
    let context_length = Tokens(config.context_length);
    let isa = Isa::best();
    tracing::debug!(folder = %folder.display(), %isa, threads, "loading the model");
    let checkpoint = Checkpoint::open(folder)?.with_digest(memo.digest());
    let model = CpuModel::load(checkpoint, config, isa, threads)?;
    memo.keep(model.digest())?;
    Ok(LoadedModel {
        weights_digest: model.digest(),
        cache_identity: CacheIdentity {
            dtype: KvLayout::DTYPE.into(),
            layout: layout.name(),
            ..CacheIdentity::default()
        },
        vocab_size,
        context_length,
        block_bytes: BlockBytes::real(layout.block_bytes()),
        chunk_tokens: CHUNK_TOKENS,
        default_cache: DEFAULT_CACHE_IN_RAM,
        gpu: None,
        devices: Vec::new(),
        transfer_token_seconds: guess_transfer_token_seconds(layout.block_bytes(), block_size),
        executor: Box::new(CpuExecutor {
            model,
            layout,
            vocab_size,
            block_size,
        }),
    })
}

impl CpuExecutor {
    /// Returns the seconds that a forward pass over `tokens` takes.
    fn time_forward_pass(&mut self, tokens: &[u32], blocks: &mut [OpenBlock]) -> f64 {
        let chunk = SequenceChunk {
            tokens,
            position: 0,
            sealed: Vec::new(),
            open: blocks.iter_mut().map(OpenBlock::bytes_mut).collect(),
            logit_rows: 1,
        };
        let started = Instant::now();
        self.model.forward(self.layout, &mut [chunk], &|| {});
        started.elapsed().as_secs_f64()
    }
}

impl Executor for CpuExecutor {
    fn prepare(&mut self, _: &BlockCache) -> Result<StepTime> {
        let count = self.block_size.blocks_to_hold(Tokens(TRIAL_PROMPT.len()));
        let scratch = BlockCache::new(count.0, self.layout.block_bytes(), |_| {})?;
        let mut blocks = scratch.allocate(count.0).expect("the cache is new");
        // The first pass only warms up.
        self.time_forward_pass(&TRIAL_PROMPT[..1], &mut blocks);
        let step = self.time_forward_pass(&TRIAL_PROMPT[..1], &mut blocks);
        let prompt = self.time_forward_pass(&TRIAL_PROMPT, &mut blocks);
        Ok(StepTime {
            step,
            token: prompt / TRIAL_PROMPT.len() as f64,
            context_token: step / CONTEXT_THAT_DOUBLES_A_STEP,
        })
    }

    fn execute(
        &mut self,
        mut batch: Vec<&mut Sequence>,
        _: StepShape,
        stall_detector: &StallDetector,
    ) -> Result<Vec<Pick>> {
        let on_layer = &|| stall_detector.record_progress();
        scoring::score(&mut batch, |sequence, positions, draws| {
            let chunk = chunk_of(sequence, positions, draws.len());
            let mut logits = self.model.forward(self.layout, &mut [chunk], on_layer);
            Ok(self.model.pick(draws, &mut logits))
        })?;

        batch.retain(|sequence| !sequence.unscored_positions().is_empty());
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let mut chunks = Vec::with_capacity(batch.len());
        for sequence in &mut batch {
            let logit_rows = sequence.sampling().is_some().into();
            chunks.push(chunk_of(
                sequence,
                sequence.unscored_positions(),
                logit_rows,
            ));
        }
        let mut logits = self.model.forward(self.layout, &mut chunks, on_layer);
        picking::pick_all(batch, self.vocab_size, |draws| {
            Ok(self.model.pick(draws, &mut logits))
        })
    }
}

fn chunk_of(
    sequence: &mut Sequence,
    positions: Range<usize>,
    logit_rows: usize,
) -> SequenceChunk<'_> {
    SequenceChunk {
        position: positions.start,
        tokens: &sequence.tokens[positions],
        sealed: sequence.sealed.iter().map(SealedBlock::bytes).collect(),
        open: sequence.open.iter_mut().map(OpenBlock::bytes_mut).collect(),
        logit_rows,
    }
}
