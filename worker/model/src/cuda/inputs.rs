//! What the host tells the kernels about a step, in the form of `Row` in `common.cu`.

use std::ops::Range;

use super::tiling::Tiling;
use crate::config::Config;
use crate::layout::KvLayout;

const ROW_WORDS: usize = 3;

/// The most that one step may have.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub tokens: usize,
    /// It also limits the rows of logits.
    pub sequences: usize,
    pub tiling: Tiling,
}

/// The next tokens of one sequence, and the cache's slots that hold its blocks.
pub struct GpuChunk<'a> {
    pub tokens: &'a [u32],
    /// The position of `tokens[0]`. The blocks hold everything before it.
    pub position: usize,
    pub slots: Vec<u32>,
    /// For how many of its last tokens to compute the logits that follow them.
    pub logit_rows: usize,
}

impl GpuChunk<'_> {
    fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }
}

/// What decides which kernels a step launches.
pub(super) struct StepShape {
    pub rows: usize,
    /// How many of the rows want logits.
    pub outputs: usize,
    /// Their rows come after all others.
    pub tiled_chunks: Vec<TiledChunk>,
}

/// A chunk whose attention is computed in tiles.
pub(super) struct TiledChunk {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// Where its sequence's slots start in the block tables.
    pub table: usize,
}

impl StepShape {
    pub fn decoding(rows: usize) -> Self {
        Self {
            rows,
            outputs: rows,
            tiled_chunks: Vec::new(),
        }
    }

    pub fn untiled_rows(&self) -> usize {
        let first_tiled = self.tiled_chunks.first();
        first_tiled.map_or(self.rows, |chunk| chunk.first_row)
    }
}

/// One token of the step.
#[derive(Clone, Copy)]
struct Row {
    token: u32,
    position: i32,
    /// Where its sequence's slots start in the block tables.
    table: u32,
}

impl Row {
    /// Fills a recorded graph that has more rows than the step.
    const PADDING: Self = Self {
        token: 0,
        position: -1,
        table: 0,
    };

    fn words(self) -> [u32; ROW_WORDS] {
        [self.token, self.position.cast_unsigned(), self.table]
    }
}

/// The parts lie at fixed places, since recorded graphs hold their addresses:
///
/// ```text
/// a row per token of the limit | the rows that want logits | the block tables
/// ```
pub(super) struct StepInputs {
    pub words: Vec<u32>,
    pub shape: StepShape,
}

impl StepInputs {
    /// In words, as are the next two.
    pub fn outputs_start(limits: Limits) -> usize {
        limits.tokens * ROW_WORDS
    }

    pub fn tables_start(limits: Limits) -> usize {
        Self::outputs_start(limits) + limits.sequences
    }

    pub fn max_length(limits: Limits, config: &Config, layout: KvLayout) -> usize {
        let blocks_per_sequence = config.context_length.div_ceil(layout.block_size);
        Self::tables_start(limits) + limits.sequences * blocks_per_sequence
    }

    /// Panics unless every index that the kernels will use is in range.
    pub fn new(
        chunks: &[GpuChunk],
        limits: Limits,
        config: &Config,
        layout: KvLayout,
        cache_slots: usize,
    ) -> Self {
        let is_tiled = |chunk: &GpuChunk| limits.tiling.pays_for(&chunk.positions());
        let mut order: Vec<usize> = (0..chunks.len()).collect();
        order.sort_by_key(|index| is_tiled(&chunks[*index]));

        let mut rows = Vec::new();
        let mut last_rows = vec![0; chunks.len()];
        let mut tables = Vec::new();
        let mut tiled_chunks = Vec::new();
        for index in order {
            let chunk = &chunks[index];
            let slots = &chunk.slots[..chunk.positions().end.div_ceil(layout.block_size)];
            assert!(slots.iter().all(|slot| (*slot as usize) < cache_slots));
            assert!(!chunk.tokens.is_empty());
            if is_tiled(chunk) {
                tiled_chunks.push(TiledChunk {
                    first_row: rows.len(),
                    positions: chunk.positions(),
                    table: tables.len(),
                });
            }
            for (&token, position) in chunk.tokens.iter().zip(chunk.positions()) {
                assert!((token as usize) < config.vocab_size);
                rows.push(Row {
                    token,
                    position: position as i32,
                    table: tables.len() as u32,
                });
            }
            last_rows[index] = rows.len() as u32 - 1;
            tables.extend_from_slice(slots);
        }
        let mut output_rows = Vec::new();
        for (chunk, last_row) in chunks.iter().zip(last_rows) {
            assert!(chunk.logit_rows <= chunk.tokens.len());
            output_rows.extend(last_row + 1 - chunk.logit_rows as u32..last_row + 1);
        }
        assert!((1..=limits.tokens).contains(&rows.len()));
        assert!(chunks.len().max(output_rows.len()) <= limits.sequences);
        let shape = StepShape {
            rows: rows.len(),
            outputs: output_rows.len(),
            tiled_chunks,
        };

        rows.resize(limits.tokens, Row::PADDING);
        output_rows.resize(limits.sequences, 0);
        let mut words: Vec<u32> = rows.into_iter().flat_map(Row::words).collect();
        words.extend(output_rows);
        words.extend(tables);
        Self { words, shape }
    }
}
