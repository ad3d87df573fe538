//! Baton's own engine, on a GPU.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use baton_blocks::{BlockCache, OpenBlock, SealedBlock};
use baton_crds::{ByteSize, WorkerPoolSpec};
use baton_cuda::Gpu;
use baton_model::{Checkpoint, Config, CudaModel, GpuChunk, KvLayout, Limits, Tiling};
use baton_protocol::wire::CacheIdentity;
use baton_protocol::{BlockSize, Blocks, Tokens};

use super::executor::{Executor, LoadedModel};
use super::picking::{self, Pick};
use super::scoring;
use crate::engine::gpus::{GpuShare, describe};
use crate::engine::setup::{block_size_of, guess_transfer_token_seconds};
use crate::scheduler::{MAX_RUNNING, Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use crate::store::tiers::BlockBytes;
use crate::weights_digest::native_memo;

const CHUNK_TOKENS: Tokens = Tokens(2048);
/// Of a GPU's memory, for weights and blocks. The rest is for graphs, cuBLAS and the driver.
const USABLE_SHARE: f64 = 0.9;
/// Timed at the start, for a first rate.
const TRIAL_PROMPT_TOKENS: Tokens = Tokens(256);
/// Assumed of a GPU that reports less, or nothing.
const MIN_MEMORY_BYTES_PER_SECOND: f64 = 1e9;
const _: () = assert!(scoring::MAX_ROWS <= MAX_RUNNING);

struct GpuExecutor {
    model: CudaModel,
    vocab_size: usize,
    memory_bytes_per_second: f64,
    context_length: Tokens,
    block_size: BlockSize,
}

pub fn load(spec: &WorkerPoolSpec, folder: &Path, share: GpuShare) -> Result<LoadedModel> {
    let gpu_count = Gpu::count().context("gpus is 1, but CUDA cannot be used")?;
    let gpu = Gpu::open(share.first % gpu_count)?;
    let memo = native_memo(folder)?;
    let config = Config::read(folder)?;
    let facts = gpu.facts()?;
    let block_size = block_size_of(spec)?;
    let layout = KvLayout::new(&config, block_size.get())?;
    let vocab_size = config.vocab_size;
    let context_length = Tokens(config.context_length);
    let limits = Limits {
        tokens: CHUNK_TOKENS.0 + MAX_RUNNING,
        sequences: MAX_RUNNING,
        tiling: Tiling::DEFAULT,
    };
    let checkpoint = Checkpoint::open(folder)?.with_digest(memo.digest());
    let model = CudaModel::load(&gpu, checkpoint, config, layout, limits)
        .with_context(|| format!("cannot load the model on {}", facts.name))?;
    memo.keep(model.digest())?;

    let (free, total) = gpu.memory_bytes()?;
    let reserved = (total as f64 * (1.0 - USABLE_SHARE)) as usize;
    let per_worker = (total - reserved) / share.sharers(gpu_count);
    let room = per_worker
        .saturating_sub(model.weight_bytes())
        .min(free.saturating_sub(reserved));
    ensure!(
        spec.kv_cache.device.is_some() || room >= layout.block_bytes(),
        "{} has no memory left for KV blocks",
        facts.name
    );
    Ok(LoadedModel {
        weights_digest: model.digest(),
        // The bytes are laid out as on a CPU, but are rounded along another path.
        cache_identity: CacheIdentity {
            dtype: KvLayout::DTYPE.into(),
            layout: format!("cuda/{}", layout.name()),
            ..CacheIdentity::default()
        },
        vocab_size,
        context_length,
        block_bytes: BlockBytes::real(layout.block_bytes()),
        default_cache: ByteSize(room as u64),
        chunk_tokens: CHUNK_TOKENS,
        transfer_token_seconds: guess_transfer_token_seconds(layout.block_bytes(), block_size),
        executor: Box::new(GpuExecutor {
            model,
            vocab_size,
            memory_bytes_per_second: facts.memory_bytes_per_second,
            context_length,
            block_size,
        }),
        gpu: Some(gpu),
        devices: vec![describe(facts)],
    })
}

impl GpuExecutor {
    /// Returns the seconds that a forward pass over `tokens` takes. It runs twice, because the
    /// first pass of each shape also loads cuBLAS's kernels.
    fn time_forward_pass(&mut self, tokens: &[u32], blocks: &[OpenBlock]) -> Result<f64> {
        let chunks = [GpuChunk {
            tokens,
            position: 0,
            slots: blocks.iter().map(|block| block.slot() as u32).collect(),
            logit_rows: 1,
        }];
        self.model.forward(&chunks, &|| {})?;
        let started = Instant::now();
        self.model.forward(&chunks, &|| {})?;
        Ok(started.elapsed().as_secs_f64())
    }
}

impl Executor for GpuExecutor {
    fn prepare(&mut self, cache: &BlockCache) -> Result<StepTime> {
        self.model
            .attach_cache(cache.gpu_memory().expect("the cache is on the GPU"));
        let cache_tokens = self.block_size.tokens_in(Blocks(cache.capacity()));
        let length = TRIAL_PROMPT_TOKENS
            .min(self.context_length)
            .min(cache_tokens);
        let prompt = vec![0; length.0];
        let blocks = cache
            .allocate(self.block_size.blocks_to_hold(length).0)
            .expect("the cache is new");
        let step = self.time_forward_pass(&prompt[..1], &blocks)?;
        let whole = self.time_forward_pass(&prompt, &blocks)?;
        // On a fast GPU the difference can be lost in noise.
        let for_tokens = (whole - step).max(whole / 10.0);
        let token_bytes = (cache.block_bytes() / self.block_size.get()) as f64;
        let bytes_per_second = self
            .memory_bytes_per_second
            .max(MIN_MEMORY_BYTES_PER_SECOND);
        Ok(StepTime {
            step,
            token: for_tokens / prompt.len() as f64,
            context_token: token_bytes / bytes_per_second,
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
            self.model
                .forward(&[chunk_of(sequence, positions, draws.len())], on_layer)?;
            self.model.pick(draws)
        })?;

        batch.retain(|sequence| !sequence.unscored_positions().is_empty());
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let mut chunks = Vec::with_capacity(batch.len());
        for sequence in &batch {
            let logit_rows = sequence.sampling().is_some().into();
            chunks.push(chunk_of(
                sequence,
                sequence.unscored_positions(),
                logit_rows,
            ));
        }
        self.model.forward(&chunks, on_layer)?;
        picking::pick_all(batch, self.vocab_size, |draws| self.model.pick(draws))
    }
}

fn chunk_of(sequence: &Sequence, positions: Range<usize>, logit_rows: usize) -> GpuChunk<'_> {
    let sealed = sequence.sealed.iter().map(SealedBlock::slot);
    let open = sequence.open.iter().map(OpenBlock::slot);
    GpuChunk {
        position: positions.start,
        tokens: &sequence.tokens[positions],
        slots: sealed.chain(open).map(|slot| slot as u32).collect(),
        logit_rows,
    }
}
