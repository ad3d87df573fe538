//! Finds the log-probabilities of a prompt's own tokens, on either device.

use std::ops::Range;

use anyhow::Result;
use baton_model::{Draw, Drawn, LogitBias, Sampling};

use super::picking::to_wire;
use crate::scheduler::Sequence;

/// Each row of logits is as long as the vocabulary, so a pass has only this many.
pub const MAX_ROWS: usize = 128;
const GREEDY: Sampling = Sampling {
    temperature: 0.0,
    top_p: 1.0,
    top_k: 0,
    min_p: 0.0,
    seed: 0,
};

/// Computes those of the step's tokens that are scored, in passes of their own. `run` computes the
/// tokens at some positions, and draws from the logits of the last of them, one for each draw.
pub fn score(
    batch: &mut [&mut Sequence],
    mut run: impl FnMut(&mut Sequence, Range<usize>, &[Draw]) -> Result<Vec<Drawn>>,
) -> Result<()> {
    for sequence in batch {
        let Some(likeliest) = sequence.scoring() else {
            continue;
        };
        let end = sequence.unscored_positions().start;
        for start in (sequence.computed..end).step_by(MAX_ROWS) {
            let positions = start..end.min(start + MAX_ROWS);
            // A preempted sequence computes some again that it has scored.
            let first_new = sequence.scores.len().min(positions.end);
            // A draw can only take the token with this bias, and gives its unbiased probability.
            let next_tokens = sequence.tokens[first_new + 1..=positions.end].iter();
            let biases: Vec<_> = next_tokens
                .map(|&token| [LogitBias { token, bias: 1e30 }])
                .collect();
            let draws: Vec<_> = biases
                .iter()
                .map(|biases| Draw {
                    biases,
                    logprobs: Some(likeliest),
                    ..Draw::plain(GREEDY, 0)
                })
                .collect();
            let drawn = run(sequence, positions, &draws)?;
            let scores = drawn.into_iter().filter_map(|drawn| drawn.logprobs);
            sequence.scores.extend(scores.map(to_wire));
        }
    }
    Ok(())
}
