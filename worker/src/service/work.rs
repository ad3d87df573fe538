//! Checks the work that a router asks for, and turns it into the engine's own types.

use std::time::Duration;

use baton_protocol::wire::{self, Role, start};

use crate::engine::Description;
use crate::request::{Decode, LogitBias, Sampling, Work};

/// An error says why this worker refuses the request.
pub fn check(
    prompt: &[u32],
    work: &start::Work,
    role: Role,
    engine: &Description,
) -> Result<(), String> {
    let output_tokens = match (work, role) {
        (start::Work::Prefill(_), Role::Prefill) => 0,
        (start::Work::Decode(decode), Role::Decode | Role::Both)
            if decode.max_tokens > 0 && decode.resumed_tokens as usize <= prompt.len() =>
        {
            decode.max_tokens as usize
        }
        _ => return Err(format!("a {role:?} worker cannot do this work")),
    };
    let limit = engine.max_tokens;
    if prompt.is_empty() || prompt.len() + output_tokens > limit {
        return Err(format!("the request must have from 1 to {limit} tokens"));
    }
    match prompt
        .iter()
        .find(|token| **token as usize >= engine.vocab_size)
    {
        Some(token) => Err(format!("token {token} is outside the vocabulary")),
        None => Ok(()),
    }
}

pub fn from_wire(work: start::Work) -> Work {
    let decode = match work {
        start::Work::Decode(decode) => decode,
        start::Work::Prefill(prefill) => {
            let lease_duration = Duration::from_millis(prefill.lease_millis.into());
            return Work::Prefill { lease_duration };
        }
    };
    let mut json_schema = None;
    if !decode.json_schema.is_empty() {
        json_schema = Some(decode.json_schema.into());
    }
    Work::Decode(Decode {
        max_tokens: decode.max_tokens,
        sampling: sampling_from_wire(decode.sampling.unwrap_or_default()),
        end_tokens: decode.end_tokens,
        prefill: decode.prefill,
        logprobs: decode.logprobs,
        json_schema,
        resumed_tokens: decode.resumed_tokens,
    })
}

fn sampling_from_wire(sampling: wire::Sampling) -> Sampling {
    let mut logit_bias: Vec<_> = sampling
        .logit_bias
        .into_iter()
        .map(|(token, bias)| LogitBias { token, bias })
        .collect();
    logit_bias.sort_unstable_by_key(|entry| entry.token);
    // A message that leaves the field out has 0 there.
    let repetition_penalty = if sampling.repetition_penalty > 0.0 {
        sampling.repetition_penalty
    } else {
        1.0
    };
    Sampling {
        temperature: sampling.temperature,
        top_p: sampling.top_p,
        top_k: sampling.top_k,
        min_p: sampling.min_p,
        seed: sampling.seed,
        presence_penalty: sampling.presence_penalty,
        frequency_penalty: sampling.frequency_penalty,
        repetition_penalty,
        logit_bias: logit_bias.into(),
    }
}
