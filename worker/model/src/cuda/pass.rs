//! The order of a step's kernels and products, and the memory between them.

use std::io::Result;
use std::sync::Arc;

use baton_cuda::{Argument, Blas, Gpu, Kernel, Memory, Module, Product, Stream, Target, compile};

use super::{
    DRAW_WORDS, HEADS_A_PASS, KERNEL_SOURCE, Limits, ROW_WORDS, SAMPLING_THREADS, THREADS,
};
use crate::weights::{Layer, Weights};
use crate::{Config, KvLayout};

/// A few rows would leave most of the GPU idle, so their contexts are split until there are about this many parts.
const PARTS_WANTED: usize = 64;
const MAX_SPLITS: usize = 16;
/// Blocks of the kernel that share the zeroing of one KV block.
const ZEROING_PARTS: usize = 32;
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

pub(super) struct Tools {
    blas: Blas,
    pub stream: Stream,
    embed: Kernel,
    rms_norm: Kernel,
    add_bias: Kernel,
    gate: Kernel,
    rotate_and_store: Kernel,
    attend: Kernel,
    combine: Kernel,
    sample: Kernel,
}

impl Tools {
    pub fn new(gpu: &Arc<Gpu>, compute_capability: i32) -> Result<Self> {
        // An NVRTC that is older than the GPU has no machine code for it, but the driver can compile its PTX.
        let image = compile(KERNEL_SOURCE, Target::Cubin(compute_capability))
            .or_else(|_| compile(KERNEL_SOURCE, Target::Ptx(80)))?;
        let (module, stream) = (Module::load(gpu, &image)?, Stream::new(gpu)?);
        Ok(Self {
            // SAFETY: the stream is kept beside it, and drops later.
            blas: unsafe { Blas::new(&stream)? },
            stream,
            embed: module.kernel(c"embed")?,
            rms_norm: module.kernel(c"rms_norm")?,
            add_bias: module.kernel(c"add_bias")?,
            gate: module.kernel(c"gate")?,
            rotate_and_store: module.kernel(c"rotate_and_store")?,
            attend: module.kernel(c"attend")?,
            combine: module.kernel(c"combine")?,
            sample: module.kernel(c"sample")?,
        })
    }
}

pub(super) struct Pass {
    tools: Tools,
    weights: Weights<Linear, Memory>,
    frequencies: Memory,
    pub config: Config,
    pub layout: KvLayout,
    pub limits: Limits,
    /// The most rows, then the most picks of rows, then the block tables.
    pub inputs: Memory,
    pub logits: Memory,
    pub draws: Memory,
    pub tokens: Memory,
    residual: Memory,
    /// The bf16 input of the next product.
    narrow: Memory,
    /// The f32 output of the last product.
    wide: Memory,
    partials: Memory,
}

fn splits(rows: usize) -> usize {
    (PARTS_WANTED / rows).clamp(1, MAX_SPLITS)
}

impl Pass {
    pub fn new(
        gpu: &Arc<Gpu>,
        tools: Tools,
        weights: Weights<Linear, Memory>,
        frequencies: Memory,
        config: Config,
        layout: KvLayout,
        limits: Limits,
    ) -> Result<Self> {
        let (Limits { tokens, sequences }, words) =
            (limits, |count: usize| Memory::new(gpu, count * 4));
        let Config {
            hidden_size,
            intermediate_size,
            heads,
            kv_heads,
            head_size,
            ..
        } = config;
        assert!(sequences <= tokens);
        Ok(Self {
            inputs: words(
                tokens * ROW_WORDS
                    + sequences * (1 + config.context_length.div_ceil(layout.block_size)),
            )?,
            logits: words(sequences * config.vocab_size)?,
            draws: words(sequences * DRAW_WORDS)?,
            tokens: words(sequences)?,
            residual: words(tokens * hidden_size)?,
            narrow: words(tokens * hidden_size.max(intermediate_size).max(heads * head_size) / 2)?,
            wide: words(tokens * (2 * intermediate_size).max((heads + 2 * kv_heads) * head_size))?,
            partials: words(tokens.max(PARTS_WANTED) * heads * (head_size + 2))?,
            tools,
            weights,
            frequencies,
            config,
            layout,
            limits,
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.tools.stream
    }

    fn picks(&self) -> u64 {
        self.inputs.address() + (self.limits.tokens * ROW_WORDS * 4) as u64
    }

    fn tables(&self) -> u64 {
        self.picks() + (self.limits.sequences * 4) as u64
    }

    /// # Safety
    /// The inputs must be within the limits, the vocabulary and the cache when the work runs, and the cache and
    /// `self` must outlive it. The private methods below ask the same.
    pub unsafe fn queue(&self, cache: &Memory, rows: usize, outputs: usize) -> Result<()> {
        let (
            Tools {
                stream,
                embed,
                gate,
                ..
            },
            Weights {
                embedding,
                layers,
                final_norm,
                head,
            },
        ) = (&self.tools, &self.weights);
        let Config {
            hidden_size,
            intermediate_size,
            ..
        } = self.config;
        let (block_size, block_pairs) = (self.layout.block_size, self.layout.block_bytes() / 4);
        // SAFETY: each list of arguments follows its kernel's parameters, and `new` sized the memory for the limits.
        unsafe {
            let embedded = arguments![
                &self.inputs,
                self.tables(),
                &embedding.weights,
                &self.residual,
                cache,
                hidden_size,
                block_size,
                block_pairs
            ];
            stream.launch(embed, [rows, ZEROING_PARTS, 1], THREADS, embedded)?;
            for (index, layer) in layers.iter().enumerate() {
                self.normalise(&layer.attention_norm, NULL, rows)?;
                self.multiply(&layer.qkv, &self.wide, rows, false)?;
                self.attend(cache, index, layer, rows)?;
                self.multiply(&layer.output, &self.residual, rows, true)?;
                self.normalise(&layer.mlp_norm, NULL, rows)?;
                self.multiply(&layer.gate_up, &self.wide, rows, false)?;
                stream.launch(
                    gate,
                    across(rows, intermediate_size),
                    THREADS,
                    arguments![&self.wide, &self.narrow, intermediate_size],
                )?;
                self.multiply(&layer.down, &self.residual, rows, true)?;
            }
            if outputs > 0 {
                self.normalise(final_norm, self.picks(), outputs)?;
                self.multiply(
                    head.as_ref().unwrap_or(embedding),
                    &self.logits,
                    outputs,
                    false,
                )?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// There must be a draw for each row, and `self` must outlive the work.
    pub unsafe fn queue_sampling(&self, rows: usize) -> Result<()> {
        let arguments = arguments![
            &self.logits,
            &self.draws,
            &self.tokens,
            self.config.vocab_size
        ];
        // SAFETY: the arguments follow the kernel's parameters, and the caller promises the rest.
        unsafe {
            self.stream().launch(
                &self.tools.sample,
                [rows, 1, 1],
                SAMPLING_THREADS,
                arguments,
            )
        }
    }

    unsafe fn normalise(&self, weights: &Memory, picks: u64, rows: usize) -> Result<()> {
        let arguments = arguments![
            &self.residual,
            picks,
            weights,
            &self.narrow,
            self.config.hidden_size,
            self.config.norm_epsilon
        ];
        // SAFETY: as in `queue`.
        unsafe {
            self.stream()
                .launch(&self.tools.rms_norm, [rows, 1, 1], 4 * THREADS, arguments)
        }
    }

    unsafe fn multiply(
        &self,
        linear: &Linear,
        output: &Memory,
        rows: usize,
        adds: bool,
    ) -> Result<()> {
        let Linear {
            weights,
            bias,
            inputs,
            outputs,
        } = linear;
        // SAFETY: as in `queue`.
        unsafe {
            self.tools.blas.multiply(Product {
                input: &self.narrow,
                weights,
                output,
                rows,
                inputs: *inputs,
                outputs: *outputs,
                adds,
            })?;
            let add = |bias| {
                self.stream().launch(
                    &self.tools.add_bias,
                    across(rows, *outputs),
                    THREADS,
                    arguments![output, bias, *outputs],
                )
            };
            bias.iter().try_for_each(add)
        }
    }

    unsafe fn attend(
        &self,
        cache: &Memory,
        index: usize,
        layer: &Layer<Linear, Memory>,
        rows: usize,
    ) -> Result<()> {
        let (
            Tools {
                stream,
                rotate_and_store,
                attend,
                combine,
                ..
            },
            layout,
        ) = (&self.tools, self.layout);
        let Config {
            heads,
            kv_heads,
            head_size,
            norm_epsilon,
            ref rope,
            ref windows,
            ..
        } = self.config;
        let [query_norm, key_norm] = layer
            .qk_norms
            .as_ref()
            .map_or([NULL; 2], |norms| norms.each_ref().map(Memory::address));
        let step = arguments![
            &self.inputs,
            self.tables(),
            &self.wide,
            cache.address() + layout.head_range(index, 0).start as u64 * 4
        ];
        let shape = arguments![
            heads,
            kv_heads,
            head_size,
            layout.padded_head_size(),
            layout.block_size,
            layout.block_bytes() / 4
        ];
        let rotation = [
            &step[..],
            arguments![&self.frequencies, query_norm, key_norm],
            shape,
            arguments![rope.scale, norm_epsilon],
        ];
        let attention = [
            &step[..],
            arguments![&self.partials],
            shape,
            arguments![windows[index].unwrap_or(0)],
        ];
        let (splits, passes) = (splits(rows), (heads / kv_heads).div_ceil(HEADS_A_PASS));
        // SAFETY: as in `queue`.
        unsafe {
            stream.launch(
                rotate_and_store,
                [rows, heads + 2 * kv_heads, 1],
                THREADS,
                &rotation.concat(),
            )?;
            stream.launch(
                attend,
                [rows, kv_heads * passes, splits],
                THREADS,
                &attention.concat(),
            )?;
            stream.launch(
                combine,
                [rows, heads, 1],
                THREADS,
                arguments![&self.partials, &self.narrow, head_size, splits],
            )
        }
    }
}

/// A thread for each value of each row.
fn across(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(THREADS as usize), 1]
}
