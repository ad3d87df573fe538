//! The order of a step's kernels and products, and the memory between them.

use std::io::Result;
use std::sync::Arc;

use baton_cuda::{Argument, Gpu, Memory, Product, Stream, Update};

use super::inputs::{DRAW_WORDS, Limits, StepInputs, WORD_BYTES};
use super::kernels::{HEADS_PER_PASS, Kernels, SAMPLING_THREADS, THREADS};
use crate::config::Config;
use crate::layout::KvLayout;
use crate::weights::{Layer, Weights};

/// A few rows would leave most of the GPU idle, so their contexts are split until there are about
/// this many parts.
const PARTS_WANTED: usize = 64;
const MAX_SPLITS: usize = 16;
/// Blocks of the kernel that share the zeroing of one KV block.
const ZEROING_PARTS: usize = 32;
/// A null pointer, for a kernel's optional parameter.
const NULL: u64 = 0;

macro_rules! arguments {
    ($($argument:expr),*) => { &[$(Argument::from($argument)),*] };
}

pub(super) struct Linear {
    pub weights: Memory,
    pub bias: Option<Memory>,
    pub inputs: usize,
    pub outputs: usize,
}

pub(super) struct Pass {
    kernels: Kernels,
    weights: Weights<Linear, Memory>,
    frequencies: Memory,
    pub config: Config,
    pub layout: KvLayout,
    pub limits: Limits,
    /// Holds the [`StepInputs`].
    pub inputs: Memory,
    pub logits: Memory,
    pub draws: Memory,
    pub tokens: Memory,
    residual: Memory,
    /// The bf16 input of the next product.
    product_input: Memory,
    /// The f32 output of the last product.
    product_output: Memory,
    /// What attention has summed for each split of a context.
    partials: Memory,
}

fn context_splits(rows: usize) -> usize {
    (PARTS_WANTED / rows).clamp(1, MAX_SPLITS)
}

impl Pass {
    pub fn new(
        gpu: &Arc<Gpu>,
        kernels: Kernels,
        weights: Weights<Linear, Memory>,
        frequencies: Memory,
        config: Config,
        layout: KvLayout,
        limits: Limits,
    ) -> Result<Self> {
        let Limits { tokens, sequences } = limits;
        assert!(sequences <= tokens);
        let words = |count: usize| Memory::new(gpu, count * WORD_BYTES);
        let widest_input = config
            .hidden_size
            .max(config.intermediate_size)
            .max(config.heads * config.head_size);
        let widest_output = config.qkv_size().max(2 * config.intermediate_size);
        // A head's sums are followed by their peak score and their total weight.
        let partial_words = config.heads * (config.head_size + 2);
        Ok(Self {
            inputs: words(StepInputs::max_length(limits, &config, layout))?,
            logits: words(sequences * config.vocab_size)?,
            draws: words(sequences * DRAW_WORDS)?,
            tokens: words(sequences)?,
            residual: words(tokens * config.hidden_size)?,
            product_input: words(tokens * widest_input / 2)?,
            product_output: words(tokens * widest_output)?,
            partials: words(tokens.max(PARTS_WANTED) * partial_words)?,
            kernels,
            weights,
            frequencies,
            config,
            layout,
            limits,
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.kernels.stream
    }

    fn output_rows_address(&self) -> u64 {
        self.inputs.address() + (StepInputs::outputs_start(self.limits) * WORD_BYTES) as u64
    }

    fn tables_address(&self) -> u64 {
        self.inputs.address() + (StepInputs::tables_start(self.limits) * WORD_BYTES) as u64
    }

    /// # Safety
    /// The inputs must be within the limits, the vocabulary and the cache when the work runs, and
    /// the cache and `self` must outlive it. The private methods below ask the same.
    pub unsafe fn queue(&self, cache: &Memory, rows: usize, outputs: usize) -> Result<()> {
        let weights = &self.weights;
        // SAFETY: each list of arguments follows its kernel's parameters, and `new` sized the
        // memory for the limits.
        unsafe {
            self.embed(cache, rows)?;
            for (index, layer) in weights.layers.iter().enumerate() {
                self.normalise(&layer.attention_norm, None, rows)?;
                self.multiply(&layer.qkv, &self.product_output, rows, Update::Store)?;
                self.attend(cache, index, layer, rows)?;
                self.multiply(&layer.output, &self.residual, rows, Update::Add)?;
                self.normalise(&layer.mlp_norm, None, rows)?;
                self.multiply(&layer.gate_up, &self.product_output, rows, Update::Store)?;
                self.gate(rows)?;
                self.multiply(&layer.down, &self.residual, rows, Update::Add)?;
            }
            if outputs > 0 {
                self.normalise(
                    &weights.final_norm,
                    Some(self.output_rows_address()),
                    outputs,
                )?;
                self.multiply(weights.head(), &self.logits, outputs, Update::Store)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// There must be a draw for each row, and `self` must outlive the work.
    pub unsafe fn queue_sampling(&self, rows: usize) -> Result<()> {
        let Kernels { stream, sample, .. } = &self.kernels;
        let arguments = arguments![
            &self.logits,
            &self.draws,
            &self.tokens,
            self.config.vocab_size
        ];
        // SAFETY: the arguments follow the kernel's parameters, and the caller promises the rest.
        unsafe { stream.launch(sample, [rows, 1, 1], SAMPLING_THREADS, arguments) }
    }

    unsafe fn embed(&self, cache: &Memory, rows: usize) -> Result<()> {
        let Kernels { stream, embed, .. } = &self.kernels;
        let arguments = arguments![
            &self.inputs,
            self.tables_address(),
            &self.weights.embedding.weights,
            &self.residual,
            cache,
            self.config.hidden_size,
            self.layout.block_size,
            self.layout.block_pairs()
        ];
        // SAFETY: as in `queue`.
        unsafe { stream.launch(embed, [rows, ZEROING_PARTS, 1], THREADS, arguments) }
    }

    /// It takes the residual's first rows, unless `row_list` is the address of their numbers.
    unsafe fn normalise(&self, weights: &Memory, row_list: Option<u64>, rows: usize) -> Result<()> {
        let Kernels {
            stream, rms_norm, ..
        } = &self.kernels;
        let arguments = arguments![
            &self.residual,
            row_list.unwrap_or(NULL),
            weights,
            &self.product_input,
            self.config.hidden_size,
            self.config.norm_epsilon
        ];
        // SAFETY: as in `queue`.
        unsafe { stream.launch(rms_norm, [rows, 1, 1], 4 * THREADS, arguments) }
    }

    unsafe fn multiply(
        &self,
        linear: &Linear,
        output: &Memory,
        rows: usize,
        update: Update,
    ) -> Result<()> {
        let Kernels {
            stream,
            blas,
            add_bias,
            ..
        } = &self.kernels;
        let product = Product {
            input: &self.product_input,
            weights: &linear.weights,
            output,
            rows,
            inputs: linear.inputs,
            outputs: linear.outputs,
            update,
        };
        // SAFETY: as in `queue`.
        unsafe {
            blas.multiply(product)?;
            if let Some(bias) = &linear.bias {
                let grid = thread_per_value(rows, linear.outputs);
                stream.launch(
                    add_bias,
                    grid,
                    THREADS,
                    arguments![output, bias, linear.outputs],
                )?;
            }
        }
        Ok(())
    }

    unsafe fn gate(&self, rows: usize) -> Result<()> {
        let Kernels { stream, gate, .. } = &self.kernels;
        let width = self.config.intermediate_size;
        let arguments = arguments![&self.product_output, &self.product_input, width];
        // SAFETY: as in `queue`.
        unsafe { stream.launch(gate, thread_per_value(rows, width), THREADS, arguments) }
    }

    unsafe fn attend(
        &self,
        cache: &Memory,
        index: usize,
        layer: &Layer<Linear, Memory>,
        rows: usize,
    ) -> Result<()> {
        let Self {
            kernels,
            config,
            layout,
            ..
        } = self;
        let layer_offset = layout.head_range(index, 0).start * WORD_BYTES;
        let step = arguments![
            &self.inputs,
            self.tables_address(),
            &self.product_output,
            cache.address() + layer_offset as u64
        ];
        let shape = arguments![
            config.heads,
            config.kv_heads,
            config.head_size,
            layout.padded_head_size(),
            layout.block_size,
            layout.block_pairs()
        ];
        let norms = layer.qk_norms.as_ref();
        let query_norm = norms.map_or(NULL, |norms| norms.query.address());
        let key_norm = norms.map_or(NULL, |norms| norms.key.address());
        let rotation = [
            &step[..],
            arguments![&self.frequencies, query_norm, key_norm],
            shape,
            arguments![config.rope.scale, config.norm_epsilon],
        ]
        .concat();
        // The kernel takes a window of 0 for none.
        let window = config.windows[index].unwrap_or(0);
        let attention = [
            &step[..],
            arguments![&self.partials],
            shape,
            arguments![window],
        ]
        .concat();
        let splits = context_splits(rows);
        let combination = arguments![
            &self.partials,
            &self.product_input,
            config.head_size,
            splits
        ];

        let passes = (config.heads / config.kv_heads).div_ceil(HEADS_PER_PASS);
        let rotation_grid = [rows, config.heads + 2 * config.kv_heads, 1];
        let attention_grid = [rows, config.kv_heads * passes, splits];
        let combination_grid = [rows, config.heads, 1];
        let stream = &kernels.stream;
        // SAFETY: as in `queue`.
        unsafe {
            stream.launch(&kernels.rotate_and_store, rotation_grid, THREADS, &rotation)?;
            stream.launch(&kernels.attend, attention_grid, THREADS, &attention)?;
            stream.launch(&kernels.combine, combination_grid, THREADS, combination)
        }
    }
}

fn thread_per_value(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(THREADS as usize), 1]
}
