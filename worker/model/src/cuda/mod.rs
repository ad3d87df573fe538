//! The forward pass on a GPU: cuBLAS for the products, and the kernels in `kernels/` for the
//! rest. Every call waits for its work, so no block is in use on the GPU between steps.
#![allow(unsafe_code)]

/// A kernel's arguments.
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { &[$(baton_cuda::Argument::from($argument)),*] };
}

mod attention;
mod inputs;
mod kernels;
mod pass;
mod picker;
#[cfg(test)]
mod tests;
mod tiled_attention;
mod tiling;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_cuda::{Gpu, Graph, Memory, Stream};
use bytemuck::{cast_slice, cast_slice_mut};

pub use self::inputs::{GpuChunk, Limits};
use self::inputs::{StepInputs, StepShape};
pub use self::kernels::kernel_source;
use self::kernels::{Kernels, MAX_HEAD_SIZE};
use self::pass::{Linear, Pass};
use self::picker::Picker;
pub use self::tiling::Tiling;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::draw::{Draw, Drawn};
use crate::layout::KvLayout;
use crate::weights::{Packer, RawLinear, Weights};

/// Earlier GPUs have no bf16 products.
const MIN_COMPUTE_CAPABILITY: i32 = 80;

pub struct CudaModel {
    /// By the number of rows, for steps that only decode.
    graphs: HashMap<usize, Graph>,
    pass: Pass,
    picker: Picker,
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
        let kernels = Kernels::load(
            gpu,
            facts.compute_capability,
            config.heads / config.kv_heads,
        )?;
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
            picker: Picker::new(gpu, pass.config.vocab_size, limits.sequences)?,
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

    /// Stores the chunks' keys and values, and leaves on the GPU the rows of logits that they
    /// ask for. The caller must hold the slots, and be the only writer of those that receive
    /// tokens. Unless the step only decodes, it calls `on_layer` as the GPU completes each layer.
    ///
    /// Panics if a token or a slot is out of range, the slots do not cover a chunk, or the step is
    /// above the limits.
    pub fn forward(&mut self, chunks: &[GpuChunk], on_layer: &dyn Fn()) -> Result<()> {
        let pass = &self.pass;
        let cache = self.cache.as_deref().expect("a cache has been attached");
        let cache_slots = cache.bytes() / pass.layout.block_bytes();
        let step = StepInputs::new(chunks, pass.limits, &pass.config, pass.layout, cache_slots);
        pass.stream()
            .upload(&pass.inputs, 0, cast_slice(&step.words))?;
        let only_decodes = chunks
            .iter()
            .all(|chunk| chunk.tokens.len() == 1 && chunk.logit_rows == 1);
        // A few sizes of graph serve every batch.
        let padded_rows = chunks.len().next_power_of_two().min(pass.limits.sequences);
        let padded = StepShape::decoding(padded_rows);
        // SAFETY: `StepInputs::new` has checked every index that the kernels use, and `self` and
        // the caller keep the memory until the wait below, which happens even if queueing fails.
        let queued = unsafe {
            if !only_decodes {
                pass.queue_with_progress(cache, &step.shape, on_layer)
            } else if let Some(graph) = self.graphs.get(&padded_rows) {
                pass.stream().replay(graph)
            } else {
                pass.queue(cache, &padded)
            }
        };
        let finished = pass.stream().finish();
        queued?;
        finished?;
        if only_decodes && !self.graphs.contains_key(&padded_rows) {
            // The run above has let cuBLAS load what it needs, which it may not do while it is
            // being recorded.
            // SAFETY: nothing runs now, and each replay is one of the steps above.
            let queue = || unsafe { pass.queue(cache, &padded) };
            self.graphs
                .insert(padded_rows, pass.stream().record(queue)?);
        }
        Ok(())
    }

    /// One of the last step's rows, for checks. Serving leaves logits on the GPU.
    pub fn logits(&self, row: usize) -> Result<Vec<f32>> {
        let mut logits = vec![0f32; self.pass.config.vocab_size];
        self.pass.stream().download(
            &self.pass.logits,
            row * size_of_val(&logits[..]),
            cast_slice_mut(&mut logits),
        )?;
        Ok(logits)
    }

    /// As [`Draw::pick`], for each of the last step's first rows. The same random number may give
    /// another token than on a CPU, from the same distribution.
    ///
    /// Panics if a penalty counts a token outside the vocabulary.
    pub fn pick(&mut self, draws: &[Draw]) -> Result<Vec<Drawn>> {
        let pass = &self.pass;
        Ok(self.picker.pick(&pass.kernels, &pass.logits, draws)?)
    }
}
