//! Causal attention over paged keys and values, with grouped queries and an optional window.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::isa::{Isa, Kernel};
use super::lanes::{Lanes, Strided, Tile};
use super::math::{exp, from_bf16, to_bf16};
use super::output::SharedOutput;
use crate::cpu::chunk::SequenceChunk;
use crate::layout::{KvLayout, LANES};

/// Query rows that share one pass over the keys. Their scores should stay in the L2 cache.
const ROWS_PER_TASK: usize = 24;

/// One layer's attention for a whole batch.
pub(crate) struct Attention<'a> {
    pub layout: KvLayout,
    pub layer: usize,
    pub heads: usize,
    pub window: Option<usize>,
    /// `[rows][row_length]` bf16 values, where each row starts with its `[heads][head_size]`
    /// queries.
    pub queries: &'a [u16],
    pub row_length: usize,
}

impl Attention<'_> {
    /// Fills `output`, `[rows][heads][head_size]` in bf16. The chunks' own keys and values must be
    /// stored already.
    pub fn run(&self, isa: Isa, chunks: &[SequenceChunk], output: &mut [u16]) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        let output = SharedOutput::new(output);
        let tokens_per_task = (ROWS_PER_TASK / self.group()).max(1);
        let mut tasks = Vec::new();
        let mut chunk_row = 0;
        for chunk in chunks {
            for kv_head in 0..self.layout.kv_heads {
                for offset in (0..chunk.tokens.len()).step_by(tokens_per_task) {
                    let end = chunk.tokens.len().min(offset + tokens_per_task);
                    let positions = chunk.position + offset..chunk.position + end;
                    tasks.push(Task {
                        attention: self,
                        chunk,
                        kv_head,
                        positions,
                        first_row: chunk_row + offset,
                        output: &output,
                    });
                }
            }
            chunk_row += chunk.tokens.len();
        }
        tasks.par_iter().with_max_len(1).for_each(|task| {
            SCRATCH.with_borrow_mut(|scratch| isa.run(RunningTask { task, scratch }))
        });
    }

    /// Query heads that share a KV head.
    fn group(&self) -> usize {
        self.heads / self.layout.kv_heads
    }

    fn first_visible(&self, position: usize) -> usize {
        self.window
            .map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// A few neighbouring tokens of one sequence, for the query heads of one KV head. Its rows are
/// `[token][group]`.
struct Task<'a> {
    attention: &'a Attention<'a>,
    chunk: &'a SequenceChunk<'a>,
    kv_head: usize,
    positions: Range<usize>,
    first_row: usize,
    output: &'a SharedOutput<'a, u16>,
}

#[derive(Default)]
struct Scratch {
    queries: Vec<u32>,
    /// `[row][position]`. They are turned into weights in place.
    scores: Vec<f32>,
    /// Those weights as pairs, for lanes that take them so.
    weights: Vec<u32>,
    totals: Vec<f32>,
}

/// The keys of up to 16 neighbouring tokens in one block.
#[derive(Clone, Copy)]
struct KeyRun<'a> {
    first_position: usize,
    /// The block's head, from the first of these keys on.
    pairs: &'a [u32],
}

struct RunningTask<'a> {
    task: &'a Task<'a>,
    scratch: &'a mut Scratch,
}

impl Kernel for RunningTask<'_> {
    #[inline(always)]
    unsafe fn run<L: Lanes>(self) {
        let Self { task, scratch } = self;
        let rows = task.positions.len() * task.attention.group();
        // SAFETY: the caller promises that the CPU supports `L`.
        unsafe {
            if L::WIDE {
                task.attend::<L, 4>(scratch, 6)
            } else if rows <= 2 {
                task.attend::<L, 2>(scratch, 2)
            } else {
                task.attend::<L, 1>(scratch, 6)
            }
        }
    }
}

impl Task<'_> {
    /// Works in tiles of `C` vectors by at most `max_height` rows, which must fit `L`'s registers.
    ///
    /// # Safety
    /// The CPU must support `L`.
    #[inline(always)]
    unsafe fn attend<L: Lanes, const C: usize>(&self, scratch: &mut Scratch, max_height: usize) {
        let layout = &self.attention.layout;
        let rows = self.positions.len() * self.attention.group();
        let stride = self.score_stride();
        self.gather_queries::<L>(&mut scratch.queries);
        grow(&mut scratch.scores, rows * stride);
        if L::WIDE {
            grow(&mut scratch.weights, rows * stride / 2);
        }
        grow(&mut scratch.totals, rows);

        // Runs of 16 keys, in order. A run that passes its block's end is overwritten by the next
        // one.
        let mut runs = self.blocks().flat_map(|block| {
            let head = self.head(block);
            (0..layout.block_size)
                .step_by(LANES)
                .map(move |slot| KeyRun {
                    first_position: block * layout.block_size + slot,
                    pairs: &head[slot..],
                })
        });
        while let Some(first) = runs.next() {
            let mut keys = [first; C];
            for column in 1..C {
                keys[column] = runs.next().unwrap_or(keys[column - 1]);
            }
            let mut row = 0;
            while row < rows {
                let limit = max_height.min(rows - row);
                row += with_tile_height!(limit, [6, 4, 3, 2, 1], R => {
                    // SAFETY: the caller promises that the CPU supports `L`.
                    unsafe { self.score::<L, R, C>(scratch, row, keys) }
                });
            }
        }

        let scale = 1.0 / (layout.head_size as f32).sqrt();
        for row in 0..rows {
            let position = self.positions.start + row / self.attention.group();
            let scores = &mut scratch.scores[row * stride..][..stride];
            scratch.totals[row] = softmax(
                scores,
                self.attention.first_visible(position)..position + 1,
                scale,
            );
            if L::WIDE {
                let weights: &mut [u16] =
                    bytemuck::cast_slice_mut(&mut scratch.weights[row * stride / 2..]);
                // The scores have been rounded already, so their low halves are zero.
                for (weight, score) in weights.iter_mut().zip(scores) {
                    *weight = (score.to_bits() >> 16) as u16;
                }
            }
        }

        for column in (0..layout.head_size).step_by(C * LANES) {
            let mut row = 0;
            while row < rows {
                let limit = max_height.min(rows - row);
                row += with_tile_height!(limit, [6, 4, 3, 2, 1], R => {
                    // SAFETY: the caller promises that the CPU supports `L`.
                    unsafe { self.mix::<L, R, C>(scratch, row, column) }
                });
            }
        }
    }

    /// Scores `R` query rows against `C` runs of keys.
    ///
    /// # Safety
    /// The CPU must support `L`.
    #[inline(always)]
    unsafe fn score<L: Lanes, const R: usize, const C: usize>(
        &self,
        scratch: &mut Scratch,
        first_row: usize,
        keys: [KeyRun; C],
    ) {
        let KvLayout {
            block_size,
            head_size,
            ..
        } = self.attention.layout;
        let pairs = head_size / 2;
        let queries =
            &scratch.queries[first_row * pairs * L::INPUT_WORDS..][..R * pairs * L::INPUT_WORDS];
        // The values follow the keys, so even a run that passes the block's last slot stays inside
        // the head.
        let columns = keys.map(|run| run.pairs[..(pairs - 1) * block_size + LANES].as_ptr());
        let mut tile = Tile::<L, R, C>::ZERO;
        // SAFETY: the slices above span every pair that is read.
        unsafe {
            let queries = Strided {
                start: queries.as_ptr(),
                stride: pairs,
            };
            tile.accumulate(
                queries,
                Strided {
                    start: columns,
                    stride: block_size,
                },
                pairs,
                None,
            );
        }
        let stride = self.score_stride();
        for row in 0..R {
            for (column, run) in keys.iter().enumerate() {
                let start = (first_row + row) * stride + run.first_position;
                let scores = &mut scratch.scores[start..][..LANES];
                scores.copy_from_slice(&tile.0[row][column].to_array());
            }
        }
    }

    /// Sums the values by the weights of `R` rows, for `C` vectors of the head from `first_column`
    /// on.
    ///
    /// # Safety
    /// The CPU must support `L`.
    #[inline(always)]
    unsafe fn mix<L: Lanes, const R: usize, const C: usize>(
        &self,
        scratch: &Scratch,
        first_row: usize,
        first_column: usize,
    ) {
        let Attention { layout, heads, .. } = self.attention;
        let stride = self.score_stride() / 2;
        let padded = layout.padded_head_size();
        let pairs = layout.block_size / 2;
        // A head narrower than the tile repeats its last vector.
        let columns: [usize; C] =
            std::array::from_fn(|vector| (first_column + vector * LANES).min(padded - LANES));
        let weights: &[u32] = if L::WIDE {
            &scratch.weights
        } else {
            bytemuck::cast_slice(&scratch.scores)
        };
        let mut tile = Tile::<L, R, C>::ZERO;
        for block in self.blocks() {
            let values = &self.head(block)[layout.key_pairs()..][..pairs * padded];
            let weights = &weights[(first_row * stride + block * pairs) * L::INPUT_WORDS..]
                [..((R - 1) * stride + pairs) * L::INPUT_WORDS];
            let values = Strided {
                start: columns.map(|column| values.as_ptr().wrapping_add(column)),
                stride: padded,
            };
            // SAFETY: the slices above span every pair that is read, since no column passes `padded
            // - LANES`.
            unsafe {
                tile.accumulate(
                    Strided {
                        start: weights.as_ptr(),
                        stride,
                    },
                    values,
                    pairs,
                    None,
                )
            };
        }
        let sums = tile.0.map(|row| row.map(L::to_array));
        let group = self.attention.group();
        for (row, sums) in (first_row..).zip(sums) {
            let head = (self.first_row + row / group) * heads + self.kv_head * group + row % group;
            // SAFETY: each token's head belongs to one task, which holds one such part at a time.
            let out = unsafe { self.output.part(head * layout.head_size, layout.head_size) };
            let total = scratch.totals[row];
            for (column, sums) in columns.into_iter().zip(sums) {
                for (out, sum) in out[column..].iter_mut().zip(&sums) {
                    *out = to_bf16(sum / total);
                }
            }
        }
    }

    #[inline(always)]
    fn gather_queries<L: Lanes>(&self, queries: &mut Vec<u32>) {
        let width = self.attention.group() * self.attention.layout.head_size;
        queries.resize(self.positions.len() * width / 2 * L::INPUT_WORDS, 0);
        let rows = self
            .attention
            .queries
            .chunks_exact(self.attention.row_length)
            .skip(self.first_row);
        for (gathered, row) in queries
            .chunks_exact_mut(width / 2 * L::INPUT_WORDS)
            .zip(rows)
        {
            let row = &row[self.kv_head * width..][..width];
            if L::WIDE {
                bytemuck::cast_slice_mut(gathered).copy_from_slice(row);
            } else {
                for (word, value) in gathered.iter_mut().zip(row) {
                    *word = from_bf16(*value).to_bits();
                }
            }
        }
    }

    /// The blocks that any of the task's tokens can see.
    #[inline(always)]
    fn blocks(&self) -> Range<usize> {
        let block_size = self.attention.layout.block_size;
        self.attention.first_visible(self.positions.start) / block_size
            ..self.positions.end.div_ceil(block_size)
    }

    /// Leaves room for the last run of keys, and is a whole number of vectors.
    #[inline(always)]
    fn score_stride(&self) -> usize {
        (self.blocks().end * self.attention.layout.block_size).next_multiple_of(LANES) + LANES
    }

    #[inline(always)]
    fn head(&self, block: usize) -> &[u32] {
        let Attention { layout, layer, .. } = self.attention;
        let pairs: &[u32] = bytemuck::cast_slice(self.chunk.block(block));
        &pairs[layout.head_range(*layer, self.kv_head)]
    }
}

fn grow<T: Clone + Default>(buffer: &mut Vec<T>, length: usize) {
    buffer.resize(buffer.len().max(length), T::default());
}

/// Turns scores into unnormalised weights, rounded to bf16 and zero outside `visible`, and returns
/// their total. A position always falls in the same lane, so the total does not depend on which
/// other rows are in the task.
#[inline(always)]
fn softmax(scores: &mut [f32], visible: Range<usize>, scale: f32) -> f32 {
    let start = visible.start / LANES * LANES;
    let end = visible.end.next_multiple_of(LANES);
    scores[..start].fill(0.0);
    scores[start..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..end].fill(f32::NEG_INFINITY);
    scores[end..].fill(0.0);
    let scores = &mut scores[start..end];

    // Floats ordered as integers, because the compiler vectorises an integer maximum but not a
    // float one.
    let reorder = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let peak = scores.iter().fold(i32::MIN, |peak, score| {
        peak.max(reorder(score.to_bits() as i32))
    });
    let peak = f32::from_bits(reorder(peak) as u32);
    for score in scores.iter_mut() {
        *score = from_bf16(to_bf16(exp((*score - peak) * scale)));
    }
    let mut totals = [0.0; LANES];
    for chunk in scores.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            totals[lane] += chunk[lane];
        }
    }
    totals.iter().sum()
}
