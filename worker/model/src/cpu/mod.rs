//! The forward pass on a CPU. Weights, KV and the inputs of products are bf16; sums and the
//! residual are f32.

mod chunk;
mod kernels;

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;

pub use self::chunk::SequenceChunk;
pub use self::kernels::Isa;
use self::kernels::{Attention, Matrix, Output, Slabs, rms_norm, to_bf16};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::draw::{Draw, Drawn};
use crate::layout::KvLayout;
use crate::rope;
use crate::weights::{Packer, RawLinear, Weights};

/// Fewer rows than this are not worth handing to another thread.
const MIN_ROWS_PER_TASK: usize = 8;

pub struct CpuModel {
    config: Config,
    weights: Weights<Matrix, Vec<f32>>,
    digest: [u8; 32],
    isa: Isa,
    threads: rayon::ThreadPool,
}

type Layer = crate::weights::Layer<Matrix, Vec<f32>>;

impl Packer for Slabs {
    type Matrix = Matrix;
    type Vector = Vec<f32>;

    fn matrix(&mut self, linear: RawLinear) -> Result<Matrix> {
        Ok(Matrix::new(self, &linear)?)
    }

    fn gated(&mut self, gate: RawLinear, up: RawLinear) -> Result<Matrix> {
        Ok(Matrix::gated(self, &gate, &up)?)
    }

    fn vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }
}

impl CpuModel {
    pub fn load(
        mut checkpoint: Checkpoint,
        config: Config,
        isa: Isa,
        threads: usize,
    ) -> Result<Self> {
        let weights = Weights::load(&mut checkpoint, &config, &mut Slabs::default())?;
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|n| format!("compute-{n}"))
            .build()?;
        Ok(Self {
            digest: checkpoint.finish(&config),
            config,
            weights,
            isa,
            threads,
        })
    }

    /// Covers the weights and every setting that changes what they compute.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// Stores the chunks' keys and values, and returns the rows of `vocab_size` logits that they
    /// ask for. It calls `on_layer` after each layer.
    ///
    /// Panics if a token is outside the vocabulary, a chunk is empty, or its blocks do not cover
    /// it.
    pub fn forward(
        &self,
        layout: KvLayout,
        chunks: &mut [SequenceChunk],
        on_layer: &(dyn Fn() + Sync),
    ) -> Vec<f32> {
        self.threads.install(|| {
            let mut pass = Pass::embed(self, layout, chunks);
            for (index, layer) in self.weights.layers.iter().enumerate() {
                pass.project(index, layer, chunks);
                if index + 1 == self.weights.layers.len() {
                    pass.keep_output_rows(chunks);
                }
                pass.attend(index, layer, chunks);
                pass.feed_forward(layer);
                on_layer();
            }
            pass.logits()
        })
    }

    /// As [`Draw::pick`], for each row of `logits`, on the model's threads.
    pub fn pick(&self, draws: &[Draw], logits: &mut [f32]) -> Vec<Drawn> {
        if let [draw] = draws {
            // One row is not worth waking a thread for.
            return vec![draw.pick(logits)];
        }
        self.threads.install(|| {
            let rows = logits.par_chunks_exact_mut(self.config.vocab_size);
            rows.zip(draws).map(|(row, draw)| draw.pick(row)).collect()
        })
    }
}

/// The activations of one step, one row per token. A `u32` is a pair of bf16 values.
struct Pass<'a> {
    model: &'a CpuModel,
    layout: KvLayout,
    /// For each chunk, the positions of its rows.
    positions: Vec<Range<usize>>,
    residual: Vec<f32>,
    angles: Vec<f32>,
    normed: Vec<u32>,
    qkv: Vec<f32>,
    rotated: Vec<u16>,
    attended: Vec<u32>,
    gated: Vec<u32>,
    widened: Vec<[u32; 2]>,
}

impl<'a> Pass<'a> {
    fn embed(model: &'a CpuModel, layout: KvLayout, chunks: &[SequenceChunk]) -> Self {
        let config = &model.config;
        let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let mut residual = vec![0.0; rows * config.hidden_size];
        let mut angles = vec![0.0; rows * config.head_size];
        let tokens = chunks
            .iter()
            .flat_map(|chunk| chunk.tokens.iter().zip(chunk.position..));
        let outputs = residual
            .chunks_exact_mut(config.hidden_size)
            .zip(angles.chunks_exact_mut(config.head_size));
        for ((token, position), (row, angles)) in tokens.zip(outputs) {
            model.weights.embedding.read_row(*token as usize, row);
            config.rope.angles(position, angles);
        }
        Self {
            model,
            layout,
            positions: chunks.iter().map(SequenceChunk::positions).collect(),
            residual,
            angles,
            normed: vec![0; rows * config.hidden_size / 2],
            qkv: vec![0.0; rows * config.qkv_size()],
            rotated: vec![0; rows * config.qkv_size()],
            attended: vec![0; rows * config.heads * config.head_size / 2],
            gated: vec![0; rows * config.intermediate_size / 2],
            widened: Vec::new(),
        }
    }

    fn normalise(&mut self, weights: &[f32]) {
        let Config {
            hidden_size,
            norm_epsilon,
            ..
        } = self.model.config;
        let outputs =
            cast_slice_mut::<u32, u16>(&mut self.normed).par_chunks_exact_mut(hidden_size);
        outputs
            .zip(self.residual.par_chunks_exact(hidden_size))
            .with_min_len(MIN_ROWS_PER_TASK)
            .for_each(|(out, row)| {
                for (out, value) in out.iter_mut().zip(rms_norm(row, weights, norm_epsilon)) {
                    *out = to_bf16(value);
                }
            });
    }

    /// Computes the rows' queries, and stores their keys and values.
    fn project(&mut self, index: usize, layer: &Layer, chunks: &mut [SequenceChunk]) {
        let isa = &self.model.isa;
        self.normalise(&layer.attention_norm);
        layer.qkv.multiply(
            *isa,
            &self.normed,
            Output::Store(&mut self.qkv),
            &mut self.widened,
        );
        self.rotate(layer);
        self.store_keys_and_values(index, chunks);
    }

    /// Drops all but the rows whose logits are wanted. Once the last layer's keys and values are
    /// stored, nothing else depends on the others.
    fn keep_output_rows(&mut self, chunks: &[SequenceChunk]) {
        let config = &self.model.config;
        let mut kept = Vec::new();
        let mut rows = 0;
        for (chunk, positions) in chunks.iter().zip(&mut self.positions) {
            rows += positions.len();
            kept.extend(rows - chunk.logit_rows..rows);
            positions.start = positions.end - chunk.logit_rows;
        }
        keep_rows(&mut self.residual, config.hidden_size, &kept);
        keep_rows(&mut self.rotated, config.qkv_size(), &kept);
        self.normed.truncate(kept.len() * config.hidden_size / 2);
        self.attended
            .truncate(kept.len() * config.heads * config.head_size / 2);
        self.gated
            .truncate(kept.len() * config.intermediate_size / 2);
    }

    fn attend(&mut self, index: usize, layer: &Layer, chunks: &[SequenceChunk]) {
        let CpuModel { config, isa, .. } = self.model;
        let attention = Attention {
            layout: self.layout,
            layer: index,
            heads: config.heads,
            window: config.windows[index],
            positions: &self.positions,
            queries: &self.rotated,
            row_length: config.qkv_size(),
        };
        attention.run(*isa, chunks, cast_slice_mut(&mut self.attended));
        layer.output.multiply(
            *isa,
            &self.attended,
            Output::Add(&mut self.residual),
            &mut self.widened,
        );
    }

    /// Applies positions to queries and keys, and rounds them and the values to bf16.
    fn rotate(&mut self, layer: &Layer) {
        let config = &self.model.config;
        let size = config.qkv_size();
        let rows = self
            .qkv
            .par_chunks_exact_mut(size)
            .zip(self.angles.par_chunks_exact(config.head_size));
        let rows = rows
            .zip(self.rotated.par_chunks_exact_mut(size))
            .with_min_len(MIN_ROWS_PER_TASK);
        rows.for_each_init(Vec::new, |normed, ((row, angles), out)| {
            let heads = row.chunks_exact_mut(config.head_size);
            let queries_and_keys = heads.take(config.heads + config.kv_heads);
            for (index, head) in queries_and_keys.enumerate() {
                if let Some(norms) = &layer.qk_norms {
                    let is_query = index < config.heads;
                    let weights = if is_query { &norms.query } else { &norms.key };
                    normed.clear();
                    normed.extend(rms_norm(head, weights, config.norm_epsilon));
                    head.copy_from_slice(normed);
                }
                rope::rotate(head, angles);
            }
            for (out, value) in out.iter_mut().zip(row) {
                *out = to_bf16(*value);
            }
        });
    }

    fn store_keys_and_values(&self, layer: usize, chunks: &mut [SequenceChunk]) {
        let config = &self.model.config;
        let block_size = self.layout.block_size;
        let mut rows = self.rotated.chunks_exact(config.qkv_size());
        for chunk in chunks {
            for (position, row) in chunk.positions().zip(&mut rows) {
                let (keys, values) = row[config.heads * config.head_size..]
                    .split_at(config.kv_heads * config.head_size);
                let block = &mut chunk.open[position / block_size - chunk.sealed.len()];
                self.layout
                    .store(block, layer, position % block_size, keys, values);
            }
        }
    }

    fn feed_forward(&mut self, layer: &Layer) {
        self.normalise(&layer.mlp_norm);
        layer.gate_up.multiply(
            self.model.isa,
            &self.normed,
            Output::Gate(cast_slice_mut(&mut self.gated)),
            &mut self.widened,
        );
        layer.down.multiply(
            self.model.isa,
            &self.gated,
            Output::Add(&mut self.residual),
            &mut self.widened,
        );
    }

    fn logits(mut self) -> Vec<f32> {
        let CpuModel {
            config,
            weights,
            isa,
            ..
        } = self.model;
        self.normalise(&weights.final_norm);
        let rows = self.residual.len() / config.hidden_size;
        let mut logits = vec![0.0; rows * config.vocab_size];
        weights.head().multiply(
            *isa,
            &self.normed,
            Output::Store(&mut logits),
            &mut self.widened,
        );
        logits
    }
}

/// `kept` is in ascending order.
fn keep_rows<T: Copy>(values: &mut Vec<T>, row_length: usize, kept: &[usize]) {
    for (target, source) in kept.iter().enumerate() {
        let start = source * row_length;
        values.copy_within(start..start + row_length, target * row_length);
    }
    values.truncate(kept.len() * row_length);
}
