//! What the host tells the kernels about a step, in the form of `Row` and `Draw` in `kernels.cu`.

use crate::config::Config;
use crate::layout::KvLayout;
use crate::sampling::Sampling;

/// The kernels' `int` and `float` are each one word.
pub(super) const WORD_BYTES: usize = size_of::<u32>();
pub(super) const ROW_WORDS: usize = 3;
pub(super) const DRAW_WORDS: usize = 5;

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
/// a row per token of the limit | a row's number per sequence of the limit | the block tables
/// ```
pub(super) struct StepInputs {
    pub words: Vec<u32>,
    pub rows: usize,
    /// How many of the rows want logits. The second part lists them.
    pub outputs: usize,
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
        let mut rows = Vec::new();
        let mut output_rows = Vec::new();
        let mut tables = Vec::new();
        for chunk in chunks {
            let end = chunk.position + chunk.tokens.len();
            let slots = &chunk.slots[..end.div_ceil(layout.block_size)];
            assert!(slots.iter().all(|slot| (*slot as usize) < cache_slots));
            assert!(!chunk.tokens.is_empty());
            for (&token, position) in chunk.tokens.iter().zip(chunk.position..) {
                assert!((token as usize) < config.vocab_size);
                rows.push(Row {
                    token,
                    position: position as i32,
                    table: tables.len() as u32,
                });
            }
            if chunk.wants_logits {
                output_rows.push(rows.len() as u32 - 1);
            }
            tables.extend_from_slice(slots);
        }
        let row_count = rows.len();
        let outputs = output_rows.len();
        assert!((1..=limits.tokens).contains(&row_count));
        assert!(chunks.len() <= limits.sequences);

        rows.resize(limits.tokens, Row::PADDING);
        output_rows.resize(limits.sequences, 0);
        let mut words: Vec<u32> = rows.into_iter().flat_map(Row::words).collect();
        words.extend(output_rows);
        words.extend(tables);
        Self {
            words,
            rows: row_count,
            outputs,
        }
    }
}

/// How to draw the token at `position`.
pub(super) fn draw_words(
    sampling: &Sampling,
    position: usize,
    vocab_size: usize,
) -> [u32; DRAW_WORDS] {
    // The kernel orders floors by their bits, which a negative zero would upset.
    let min_p = sampling.min_p.clamp(0.0, 1.0).abs();
    let uniform = sampling.uniform(position) as f32;
    // As in `Sampling`, 0 is no limit.
    let top_k = if sampling.top_k < vocab_size {
        sampling.top_k as u32
    } else {
        0
    };
    [
        sampling.temperature.to_bits(),
        sampling.top_p.to_bits(),
        min_p.to_bits(),
        uniform.to_bits(),
        top_k,
    ]
}
