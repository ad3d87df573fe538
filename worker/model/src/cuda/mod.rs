//! The forward pass on a GPU: cuBLAS for the products, and the kernels of `kernels.cu` for the
//! rest. Every call waits for its work, so no block is in use on the GPU between steps.
#![allow(unsafe_code)]

mod inputs;
mod kernels;
mod pass;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_cuda::{Gpu, Graph, Memory, Stream};
use bytemuck::{cast_slice, cast_slice_mut};

pub use self::inputs::{GpuChunk, Limits};
use self::inputs::{StepInputs, draw_words};
pub use self::kernels::KERNEL_SOURCE;
use self::kernels::{Kernels, MAX_HEAD_SIZE};
use self::pass::{Linear, Pass};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::layout::KvLayout;
use crate::sampling::Sampling;
use crate::weights::{Packer, RawLinear, Weights};

/// Earlier GPUs have no bf16 products.
const MIN_COMPUTE_CAPABILITY: i32 = 80;

pub struct CudaModel {
    /// By the number of rows, for steps that only decode.
    graphs: HashMap<usize, Graph>,
    pass: Pass,
    /// Its address is part of the graphs, so it never changes.
    cache: Option<Arc<Memory>>,
    digest: [u8; 32],
    weight_bytes: usize,
}

struct Uploader<'a> {
    gpu: &'a Arc<Gpu>,
    stream: &'a Stream,
    uploaded_bytes: usize,
}

impl Uploader<'_> {
    fn upload(&mut self, bytes: &[u8]) -> Result<Memory> {
        let memory = Memory::new(self.gpu, bytes.len())?;
        self.stream.upload(&memory, 0, bytes)?;
        self.uploaded_bytes += bytes.len();
        Ok(memory)
    }
}

impl Packer for Uploader<'_> {
    type Matrix = Linear;
    type Vector = Memory;

    fn matrix(&mut self, linear: RawLinear) -> Result<Linear> {
        let bias = match &linear.bias {
            Some(bias) => Some(self.upload(cast_slice(bias))?),
            None => None,
        };
        Ok(Linear {
            weights: self.upload(cast_slice(&linear.weights))?,
            bias,
            inputs: linear.inputs,
            outputs: linear.outputs(),
        })
    }

    fn gated(&mut self, gate: RawLinear, up: RawLinear) -> Result<Linear> {
        self.matrix(gate.followed_by(up))
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Memory> {
        self.upload(cast_slice(&values))
    }
}

impl CudaModel {
    pub fn load(
        gpu: &Arc<Gpu>,
        mut checkpoint: Checkpoint,
        config: Config,
        layout: KvLayout,
        limits: Limits,
    ) -> Result<Self> {
        let facts = gpu.facts()?;
        ensure!(
            facts.compute_capability >= MIN_COMPUTE_CAPABILITY,
            "{} has no bf16; it takes compute capability 8.0",
            facts.name
        );
        ensure!(
            config.head_size <= MAX_HEAD_SIZE,
            "head_dim {} is above the {MAX_HEAD_SIZE} that the GPU kernels take",
            config.head_size
        );
        let kernels = Kernels::load(gpu, facts.compute_capability)?;
        let mut uploader = Uploader {
            gpu,
            stream: &kernels.stream,
            uploaded_bytes: 0,
        };
        let weights = Weights::load(&mut checkpoint, &config, &mut uploader)?;
        let frequencies = uploader.vector(config.rope.frequencies.clone())?;
        let weight_bytes = uploader.uploaded_bytes;
        let digest = checkpoint.finish(&config);
        let pass = Pass::new(gpu, kernels, weights, frequencies, config, layout, limits)?;
        Ok(Self {
            graphs: HashMap::new(),
            pass,
            cache: None,
            digest,
            weight_bytes,
        })
    }

    /// As [`crate::CpuModel::digest`].
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// It must be called once, before the first step. It is separate so that the cache can take
    /// what the weights leave.
    pub fn attach_cache(&mut self, cache: Arc<Memory>) {
        assert!(self.cache.replace(cache).is_none());
    }

    /// Stores the chunks' keys and values, and leaves a row of logits on the GPU for each chunk
    /// that wants one. The caller must hold the slots, and be the only writer of those that receive
    /// tokens.
    ///
    /// Panics if a token or a slot is out of range, the slots do not cover a chunk, or the step is
    /// above the limits.
    pub fn forward(&mut self, chunks: &[GpuChunk]) -> Result<()> {
        let pass = &self.pass;
        let cache = self.cache.as_deref().expect("a cache has been attached");
        let cache_slots = cache.bytes() / pass.layout.block_bytes();
        let step = StepInputs::new(chunks, pass.limits, &pass.config, pass.layout, cache_slots);
        pass.stream()
            .upload(&pass.inputs, 0, cast_slice(&step.words))?;
        let only_decodes = chunks
            .iter()
            .all(|chunk| chunk.tokens.len() == 1 && chunk.wants_logits);
        // A few sizes of graph serve every batch.
        let padded = step.rows.next_power_of_two().min(pass.limits.sequences);
        // SAFETY: `StepInputs::new` has checked every index that the kernels use, and `self` and
        // the caller keep the memory until the wait below, which happens even if queueing fails.
        let queued = unsafe {
            if !only_decodes {
                pass.queue(cache, step.rows, step.outputs)
            } else if let Some(graph) = self.graphs.get(&padded) {
                pass.stream().replay(graph)
            } else {
                pass.queue(cache, padded, padded)
            }
        };
        let finished = pass.stream().finish();
        queued?;
        finished?;
        if only_decodes && !self.graphs.contains_key(&padded) {
            // The run above has let cuBLAS load what it needs, which it may not do while it is
            // being recorded.
            // SAFETY: nothing runs now, and each replay is one of the steps above.
            let queue = || unsafe { pass.queue(cache, padded, padded) };
            self.graphs.insert(padded, pass.stream().record(queue)?);
        }
        Ok(())
    }

    /// One of the last step's rows. It must be read before [`Self::sample`].
    pub fn logits(&self, row: usize) -> Result<Vec<f32>> {
        let mut logits = vec![0f32; self.pass.config.vocab_size];
        self.pass.stream().download(
            &self.pass.logits,
            row * size_of_val(&logits[..]),
            cast_slice_mut(&mut logits),
        )?;
        Ok(logits)
    }

    /// A token for each of the last step's first rows, given how to draw it and its position.
    pub fn sample(&mut self, draws: &[(Sampling, usize)]) -> Result<Vec<u32>> {
        let mut tokens = vec![0; draws.len()];
        if draws.is_empty() {
            return Ok(tokens);
        }
        let mut words = Vec::new();
        for (sampling, position) in draws {
            words.extend(draw_words(sampling, *position, self.pass.config.vocab_size));
        }
        self.pass
            .stream()
            .upload(&self.pass.draws, 0, cast_slice(&words))?;
        // SAFETY: the upload has checked the number of draws against the limit, and the download
        // waits.
        unsafe { self.pass.queue_sampling(draws.len())? };
        self.pass
            .stream()
            .download(&self.pass.tokens, 0, cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }
}
