//! Baton's own engine, on a GPU.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use baton_blocks::{BlockCache, OpenBlock, SealedBlock};
use baton_crds::{ByteSize, WorkerPoolSpec};
use baton_cuda::{Facts, Gpu};
use baton_model::{Checkpoint, Config, CudaModel, GpuChunk, KvLayout, Limits};
use baton_protocol::wire::{CacheIdentity, Device};

use super::picking::{self, Pick};
use super::step_loop::{Executor, Model};
use super::{BlockBytes, GpuShare, TRANSFER_BYTES_A_SECOND};
use crate::scheduler::{MAX_RUNNING, Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;

const CHUNK_TOKENS: usize = 2048;
/// Of a GPU's memory, for weights and blocks. The rest is for graphs, cuBLAS and the driver.
const USABLE_SHARE: f64 = 0.9;

struct NativeGpu {
    model: CudaModel,
    bytes_a_second: f64,
    context_length: usize,
    block_size: usize,
}

pub(super) fn describe(facts: Facts) -> Device {
    let Facts {
        name,
        uuid,
        memory_bytes,
        pci_address,
        numa_node,
        peer_uuids,
        ..
    } = facts;
    Device {
        name,
        uuid,
        memory_bytes,
        pci_address,
        numa_node,
        peer_uuids,
    }
}

pub(super) fn load(spec: &WorkerPoolSpec, folder: &Path, share: GpuShare) -> Result<Model> {
    let count = Gpu::count().context("gpus is 1, but CUDA cannot be used")?;
    let (gpu, config) = (Gpu::open(share.first % count)?, Config::read(folder)?);
    let (facts, block_size) = (gpu.facts()?, spec.kv_cache.block_size as usize);
    let (layout, vocab_size, context_length) = (
        KvLayout::new(&config, block_size)?,
        config.vocab_size,
        config.context_length,
    );
    let limits = Limits {
        tokens: CHUNK_TOKENS + MAX_RUNNING,
        sequences: MAX_RUNNING,
    };
    let model = CudaModel::load(&gpu, Checkpoint::open(folder)?, config, layout, limits)
        .with_context(|| format!("cannot load the model on {}", facts.name))?;

    let (free, total) = gpu.memory_bytes()?;
    let reserved = (total as f64 * (1.0 - USABLE_SHARE)) as usize;
    let own_share =
        ((total - reserved) / share.sharers(count)).saturating_sub(model.weight_bytes());
    let room = own_share.min(free.saturating_sub(reserved));
    ensure!(
        spec.kv_cache.device.is_some() || room >= layout.block_bytes(),
        "{} has no memory left for KV blocks",
        facts.name
    );
    Ok(Model {
        weights_digest: model.digest(),
        // The bytes are laid out as on a CPU, but are rounded along another path.
        cache_identity: CacheIdentity {
            dtype: KvLayout::DTYPE.into(),
            layout: format!("cuda/{}", layout.name()),
        },
        vocab_size,
        context_length,
        block_bytes: BlockBytes {
            counted: layout.block_bytes(),
            stored: layout.block_bytes(),
        },
        default_cache: ByteSize(room as u64),
        chunk_tokens: CHUNK_TOKENS,
        transfer_token_seconds: (layout.block_bytes() / block_size) as f64
            / TRANSFER_BYTES_A_SECOND,
        executor: Box::new(NativeGpu {
            model,
            bytes_a_second: facts.memory_bytes_a_second,
            context_length,
            block_size,
        }),
        gpu: Some((gpu, describe(facts))),
    })
}

impl Executor for NativeGpu {
    fn prepare(&mut self, pool: &BlockCache) -> Result<StepTime> {
        self.model
            .attach_cache(pool.gpu_memory().expect("the pool is on the GPU"));
        let prompt = vec![
            0;
            256.min(self.context_length)
                .min(pool.capacity() * self.block_size)
        ];
        let blocks = pool
            .allocate(prompt.len().div_ceil(self.block_size))
            .expect("the pool is new");
        let mut time = |tokens| {
            let slots = blocks.iter().map(|block| block.slot() as u32).collect();
            let started = Instant::now();
            self.model.forward(&[GpuChunk {
                tokens,
                position: 0,
                slots,
                wants_logits: true,
            }])?;
            anyhow::Ok(started.elapsed().as_secs_f64())
        };
        // The first of each also loads cuBLAS's kernels.
        let (step, whole) = (
            time(&prompt[..1]).and(time(&prompt[..1]))?,
            time(&prompt).and(time(&prompt))?,
        );
        let context_token =
            (pool.block_bytes() / self.block_size) as f64 / self.bytes_a_second.max(1e9);
        Ok(StepTime {
            step,
            token: (whole - step).max(whole / 10.0) / prompt.len() as f64,
            context_token,
        })
    }

    fn execute(
        &mut self,
        batch: Vec<&mut Sequence>,
        _: StepShape,
        _: &StallDetector,
    ) -> Result<Vec<Pick>> {
        let chunks = batch.iter().map(|sequence| {
            let slots = sequence
                .sealed
                .iter()
                .map(SealedBlock::slot)
                .chain(sequence.open.iter().map(OpenBlock::slot));
            GpuChunk {
                tokens: &sequence.tokens[sequence.computed..][..sequence.scheduled],
                position: sequence.computed,
                slots: slots.map(|slot| slot as u32).collect(),
                wants_logits: sequence.sampling().is_some(),
            }
        });
        self.model.forward(&chunks.collect::<Vec<_>>())?;
        let (mut draws, mut on_host) = (Vec::new(), Vec::new());
        for sequence in batch {
            let Some(decode) = sequence.sampling() else {
                continue;
            };
            draws.push((picking::draw(decode), sequence.tokens.len()));
            let logits = picking::needs_logits(decode)
                .then(|| self.model.logits(on_host.len()))
                .transpose()?;
            on_host.push(logits.map(|mut logits| picking::pick(sequence, &mut logits)));
        }
        let tokens = self.model.sample(&draws)?.into_iter().zip(on_host);
        Ok(tokens
            .map(|(token, picked)| {
                picked.unwrap_or(Pick {
                    token,
                    ..Pick::default()
                })
            })
            .collect())
    }
}
