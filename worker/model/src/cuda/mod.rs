//! The forward pass on a GPU: cuBLAS for the products, and the kernels of `kernels.cu` for the rest. Every call
//! waits for its work, so no block is in use on the GPU between steps.
#![allow(unsafe_code)]

mod pass;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_cuda::{Gpu, Graph, Memory, Stream};
use bytemuck::{cast_slice, cast_slice_mut};

use self::pass::{Linear, Pass};
use crate::weights::{Packer, Weights};
use crate::{Checkpoint, Config, KvLayout, Sampling};

pub const KERNEL_SOURCE: &str = include_str!("kernels.cu");

/// These match `kernels.cu`.
const THREADS: u32 = 128;
const SAMPLING_THREADS: u32 = 1024;
const MAX_HEAD_SIZE: usize = 256;
const HEADS_A_PASS: usize = 8;
const ROW_WORDS: usize = 3;
const DRAW_WORDS: usize = 5;

/// Earlier GPUs have no bf16 products.
const OLDEST_GPU: i32 = 80;

/// The most that one step may have.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub tokens: usize,
    pub sequences: usize,
}

/// The next tokens of one sequence, and the cache's slots that hold its blocks.
pub struct GpuChunk<'a> {
    pub tokens: &'a [u32],
    /// The position of `tokens[0]`. The blocks hold everything before it.
    pub position: usize,
    pub slots: Vec<u32>,
    pub wants_logits: bool,
}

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
    bytes: std::cell::Cell<usize>,
}

impl Uploader<'_> {
    fn upload(&self, bytes: &[u8]) -> Result<Memory> {
        let memory = Memory::new(self.gpu, bytes.len())?;
        self.stream.upload(&memory, 0, bytes)?;
        self.bytes.update(|total| total + bytes.len());
        Ok(memory)
    }
}

impl Packer for Uploader<'_> {
    type Matrix = Linear;
    type Vector = Memory;

    fn matrix(&self, weights: &[u16], bias: &[f32], inputs: usize) -> Result<Linear> {
        let bias = (!bias.is_empty())
            .then(|| self.upload(cast_slice(bias)))
            .transpose()?;
        Ok(Linear {
            weights: self.upload(cast_slice(weights))?,
            bias,
            inputs,
            outputs: weights.len() / inputs,
        })
    }

    fn gated(&self, [gate, up]: [(Vec<u16>, Vec<f32>); 2], inputs: usize) -> Result<Linear> {
        self.matrix(&[gate.0, up.0].concat(), &[gate.1, up.1].concat(), inputs)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Memory> {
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
            facts.compute_capability >= OLDEST_GPU,
            "{} has no bf16; it takes compute capability 8.0",
            facts.name
        );
        ensure!(
            config.head_size <= MAX_HEAD_SIZE,
            "head_dim {} is above the {MAX_HEAD_SIZE} that the GPU kernels take",
            config.head_size
        );
        let tools = pass::Tools::new(gpu, facts.compute_capability)?;
        let uploader = Uploader {
            gpu,
            stream: &tools.stream,
            bytes: 0.into(),
        };
        let weights = Weights::load(&mut checkpoint, &config, &uploader)?;
        let (frequencies, weight_bytes) = (
            uploader.vector(config.rope.frequencies.clone())?,
            uploader.bytes.get(),
        );
        let digest = checkpoint.finish(&config);
        let pass = Pass::new(gpu, tools, weights, frequencies, config, layout, limits)?;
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

    /// It must be called once, before the first step. It is separate so that the cache can take what the weights leave.
    pub fn attach_cache(&mut self, cache: Arc<Memory>) {
        assert!(self.cache.replace(cache).is_none());
    }

    /// Stores the chunks' keys and values, and leaves a row of logits on the GPU for each chunk that wants one.
    /// The caller must hold the slots, and be the only writer of those that receive tokens.
    ///
    /// Panics if a token or a slot is out of range, the slots do not cover a chunk, or the step is above the limits.
    pub fn forward(&mut self, chunks: &[GpuChunk]) -> Result<()> {
        let (pass, cache) = (
            &self.pass,
            self.cache.as_deref().expect("a cache has been attached"),
        );
        let only_decodes = chunks
            .iter()
            .all(|chunk| chunk.tokens.len() == 1 && chunk.wants_logits);
        let (inputs, rows, outputs) = pack(chunks, pass, cache.bytes() / pass.layout.block_bytes());
        pass.stream().upload(&pass.inputs, 0, cast_slice(&inputs))?;
        // A few sizes of graph serve every batch.
        let padded = rows.next_power_of_two().min(pass.limits.sequences);
        // SAFETY: `pack` has checked every index that the kernels use, and `self` and the caller keep the memory
        // until the wait below, which happens even if queueing fails.
        let queued = unsafe {
            match self.graphs.get(&padded).filter(|_| only_decodes) {
                Some(graph) => pass.stream().replay(graph),
                None if only_decodes => pass.queue(cache, padded, padded),
                None => pass.queue(cache, rows, outputs),
            }
        };
        queued.and(pass.stream().finish())?;
        if only_decodes && !self.graphs.contains_key(&padded) {
            // The run above has let cuBLAS load what it needs, which it may not do while it is being recorded.
            // SAFETY: nothing runs now, and each replay is one of the steps above.
            self.graphs.insert(
                padded,
                pass.stream()
                    .record(|| unsafe { pass.queue(cache, padded, padded) })?,
            );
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
        let words = |(sampling, position): &(Sampling, usize)| {
            let Sampling {
                temperature,
                top_p,
                min_p,
                top_k,
                ..
            } = *sampling;
            let [a, b, c, d] = [
                temperature,
                top_p,
                min_p.clamp(0.0, 1.0).abs(),
                sampling.uniform(*position) as f32,
            ]
            .map(f32::to_bits);
            [
                a,
                b,
                c,
                d,
                if top_k < self.pass.config.vocab_size {
                    top_k as u32
                } else {
                    0
                },
            ]
        };
        let words: Vec<[u32; DRAW_WORDS]> = draws.iter().map(words).collect();
        self.pass
            .stream()
            .upload(&self.pass.draws, 0, cast_slice(&words))?;
        // SAFETY: the upload has checked the number of draws against the limit, and the download waits.
        unsafe { self.pass.queue_sampling(draws.len())? };
        self.pass
            .stream()
            .download(&self.pass.tokens, 0, cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }
}

/// The rows, the rows that want logits and the block tables, as [`Pass`] lays them out. Also counts the first two.
fn pack(chunks: &[GpuChunk], pass: &Pass, slots: usize) -> (Vec<u32>, usize, usize) {
    const PADDING: [u32; ROW_WORDS] = [0, u32::MAX, 0];
    let (mut rows, mut picks, mut tables) = (Vec::new(), Vec::new(), Vec::new());
    for chunk in chunks {
        let blocks =
            &chunk.slots[..(chunk.position + chunk.tokens.len()).div_ceil(pass.layout.block_size)];
        assert!(blocks.iter().all(|slot| (*slot as usize) < slots));
        assert!(
            !chunk.tokens.is_empty()
                && chunk
                    .tokens
                    .iter()
                    .all(|token| (*token as usize) < pass.config.vocab_size)
        );
        rows.extend(
            chunk
                .tokens
                .iter()
                .zip(chunk.position as u32..)
                .map(|(token, position)| [*token, position, tables.len() as u32]),
        );
        picks.extend(chunk.wants_logits.then(|| rows.len() as u32 - 1));
        tables.extend(blocks);
    }
    let (row_count, output_count) = (rows.len(), picks.len());
    assert!(
        row_count > 0 && row_count <= pass.limits.tokens && chunks.len() <= pass.limits.sequences
    );
    rows.resize(pass.limits.tokens, PADDING);
    picks.resize(pass.limits.sequences, 0);
    (
        [rows.as_flattened(), &picks, &tables].concat(),
        row_count,
        output_count,
    )
}
