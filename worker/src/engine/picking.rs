//! From a row of logits to a token, with everything that a request may ask for. It depends only on the request
//! and its tokens so far, so a worker that takes over picks as the first one would have.

use baton_model::Sampling;
use baton_protocol::wire::{self, Decode, Logprobs};
use hashbrown::HashMap;

use crate::scheduler::Sequence;

/// The token of a request that has failed. It is never delivered.
const NO_TOKEN: u32 = 0;

#[derive(Default)]
pub struct Pick {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
    /// Why the request cannot go on.
    pub failure: Option<String>,
}

pub fn draw(decode: &Decode) -> Sampling {
    let plain = wire::Sampling::default();
    let wire::Sampling {
        temperature,
        top_p,
        top_k,
        min_p,
        seed,
        ..
    } = *decode.sampling.as_ref().unwrap_or(&plain);
    Sampling {
        temperature,
        top_p,
        top_k: top_k as usize,
        min_p,
        seed,
    }
}

/// Whether [`draw`] alone would not do.
pub fn needs_logits(decode: &Decode) -> bool {
    let adjusts =
        |sampling: &wire::Sampling| has_penalties(sampling) || !sampling.logit_bias.is_empty();
    decode.logprobs.is_some()
        || !decode.json_schema.is_empty()
        || decode.sampling.as_ref().is_some_and(adjusts)
}

fn has_penalties(sampling: &wire::Sampling) -> bool {
    sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0
        || ![0.0, 1.0].contains(&sampling.repetition_penalty)
}

/// The sequence must be about to sample.
pub fn pick(sequence: &mut Sequence, logits: &mut [f32]) -> Pick {
    let decode = sequence.sampling().expect("it is about to sample");
    let (draw, position) = (draw(decode), sequence.tokens.len());
    let original = decode
        .logprobs
        .map(|count| (logits.to_vec(), count as usize));
    decode
        .sampling
        .iter()
        .for_each(|sampling| adjust(sampling, &sequence.tokens, sequence.answer_start(), logits));
    let picked = match &mut sequence.guide {
        Some(guide) => guide.pick(logits, |logits| draw.pick(logits, position)),
        None => Ok(draw.pick(logits, position)),
    };
    match picked {
        Ok(token) => Pick {
            token,
            logprobs: original.map(|(logits, count)| logprobs(&logits, token, count)),
            failure: None,
        },
        Err(error) => Pick {
            token: NO_TOKEN,
            logprobs: None,
            failure: Some(format!("{error:#}")),
        },
    }
}

/// The bias, and then the penalties, as vLLM applies them.
fn adjust(sampling: &wire::Sampling, tokens: &[u32], answer_start: usize, logits: &mut [f32]) {
    for (token, bias) in &sampling.logit_bias {
        logits
            .get_mut(*token as usize)
            .into_iter()
            .for_each(|logit| *logit += bias);
    }
    if !has_penalties(sampling) {
        return;
    }
    let mut times_answered = HashMap::<u32, f32>::new();
    for (position, token) in tokens.iter().enumerate() {
        *times_answered.entry(*token).or_default() += f32::from(position >= answer_start);
    }
    let repetition = if sampling.repetition_penalty > 0.0 {
        sampling.repetition_penalty
    } else {
        1.0
    };
    for (token, times) in times_answered {
        let logit = &mut logits[token as usize];
        *logit = if *logit > 0.0 {
            *logit / repetition
        } else {
            *logit * repetition
        };
        *logit -= times * sampling.frequency_penalty + times.min(1.0) * sampling.presence_penalty;
    }
}

fn logprobs(logits: &[f32], chosen: u32, count: usize) -> Logprobs {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_total = peak
        + logits
            .iter()
            .map(|logit| f64::from((logit - peak).exp()))
            .sum::<f64>()
            .ln() as f32;
    let likelier_first = |a: &u32, b: &u32| {
        logits[*b as usize]
            .total_cmp(&logits[*a as usize])
            .then(a.cmp(b))
    };
    let mut top_tokens: Vec<u32> = (0..logits.len() as u32).collect();
    if count < top_tokens.len() {
        top_tokens.select_nth_unstable_by(count, likelier_first);
        top_tokens = top_tokens[..count].to_vec();
    }
    top_tokens.sort_unstable_by(likelier_first);
    let of = |token: &u32| logits[*token as usize] - log_total;
    Logprobs {
        chosen: of(&chosen),
        top_values: top_tokens.iter().map(of).collect(),
        top_tokens,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_counts_the_prompt_and_the_other_penalties_only_the_answer() {
        let sampling = wire::Sampling {
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            repetition_penalty: 2.0,
            logit_bias: [(3, 7.0), (99, 1.0)].into(),
            ..Default::default()
        };
        let mut logits = [4.0, -4.0, 4.0, 4.0];
        adjust(&sampling, &[0, 1, 2, 2], 2, &mut logits);
        assert_eq!(logits, [2.0, -8.0, 1.0, 11.0]);
    }

    #[test]
    fn logprobs_are_normalised_and_sorted() {
        let found = logprobs(&[0.1f32, 0.6, 0.3].map(|share| share.ln() + 5.0), 0, 2);
        assert_eq!(found.top_tokens, [1, 2]);
        let shares = [found.chosen, found.top_values[0], found.top_values[1]]
            .map(|value| (value.exp() * 100.0).round());
        assert_eq!(shares, [10.0, 60.0, 30.0]);
    }
}
