//! Picks each sequence's next token, on either device. A pick depends only on the request and its
//! tokens so far, so a worker that takes over picks as the first one would have.

use anyhow::{Result, ensure};
use baton_model::{Draw, Drawn, Penalties};
use baton_protocol::wire::Logprobs;

use crate::scheduler::Sequence;

pub enum Pick {
    Token {
        token: u32,
        logprobs: Option<Logprobs>,
    },
    /// The request cannot go on, for this reason.
    Failed(String),
}

/// Picks a token for each sequence of the batch that asks for one, in order. `draw_all` has the
/// logits, a row for each of those.
pub fn pick_all(
    mut batch: Vec<&mut Sequence>,
    vocab_size: usize,
    draw_all: impl FnOnce(&[Draw]) -> Result<Vec<Drawn>>,
) -> Result<Vec<Pick>> {
    batch.retain(|sequence| sequence.sampling().is_some());
    let mut masks = Vec::new();
    for sequence in &mut batch {
        masks.push(sequence.allowed_tokens(vocab_size));
    }
    let mut draws = Vec::new();
    for (sequence, mask) in batch.iter().zip(&masks) {
        // A sequence whose mask failed still has its row. Its token is dropped below.
        let allowed = mask.as_ref().ok().and_then(Option::as_deref);
        draws.push(draw_of(sequence, allowed));
    }

    let mut outcomes = Vec::new();
    for (draw, drawn) in draws.iter().zip(draw_all(&draws)?) {
        outcomes.push(check_allowed(draw, drawn));
    }
    let mut picks = Vec::new();
    for ((sequence, mask), outcome) in batch.into_iter().zip(masks).zip(outcomes) {
        let pick = mask.and(outcome).and_then(|drawn| follow(sequence, drawn));
        picks.push(pick.unwrap_or_else(|error| Pick::Failed(format!("{error:#}"))));
    }
    Ok(picks)
}

/// The sequence must be about to sample.
fn draw_of<'a>(sequence: &'a Sequence, allowed: Option<&'a [u8]>) -> Draw<'a> {
    let decode = sequence.sampling().expect("it is about to sample");
    let sampling = &decode.sampling;
    let (prompt, answer) = sequence.tokens.split_at(sequence.answer_start());
    let has_penalties = sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0
        || sampling.repetition_penalty != 1.0;
    Draw {
        sampling: baton_model::Sampling {
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k as usize,
            min_p: sampling.min_p,
            seed: sampling.seed,
        },
        position: sequence.tokens.len(),
        biases: &sampling.logit_bias,
        penalties: has_penalties.then_some(Penalties {
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            repetition: sampling.repetition_penalty,
            prompt,
            answer,
        }),
        allowed,
        logprobs: decode.logprobs.map(|count| count as usize),
    }
}

fn check_allowed(draw: &Draw, drawn: Drawn) -> Result<Drawn> {
    ensure!(
        draw.allows(drawn.token),
        "no token can go on within the schema"
    );
    Ok(drawn)
}

fn follow(sequence: &mut Sequence, drawn: Drawn) -> Result<Pick> {
    sequence.follow_pick(drawn.token)?;
    Ok(Pick::Token {
        token: drawn.token,
        logprobs: drawn.logprobs.map(to_wire),
    })
}

pub fn to_wire(logprobs: baton_model::Logprobs) -> Logprobs {
    Logprobs {
        chosen: logprobs.chosen,
        top_tokens: logprobs.top_tokens,
        top_values: logprobs.top_values,
    }
}
