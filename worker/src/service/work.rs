//! Checks the work that a router asks for, and turns it into the engine's own types.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::logit_bias;
use baton_protocol::wire::{self, Role, start};

use super::interner::Interner;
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
        (start::Work::Decode(decode), _) if decode.embeds != engine.embeds => {
            let task = if engine.embeds { "embeds" } else { "generates" };
            return Err(format!("its model only {task}"));
        }
        (start::Work::Decode(_), _) if engine.embeds => 0,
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

/// The choices of one request come as separate messages, each with the same schema, biases and
/// images.
#[derive(Default)]
pub struct SharedSettings {
    schemas: Interner<str>,
    biases: Interner<[LogitBias]>,
    chats: Interner<str>,
}

impl SharedSettings {
    fn schema(&self, schema: String) -> Option<Arc<str>> {
        if schema.is_empty() {
            return None;
        }
        let digest = blake3::hash(schema.as_bytes());
        Some(self.schemas.intern(digest, || schema.into()))
    }

    pub fn chat(&self, chat: String) -> Arc<str> {
        self.chats
            .intern(blake3::hash(chat.as_bytes()), || chat.into())
    }

    fn biases(&self, packed: &[u8]) -> Arc<[LogitBias]> {
        if packed.is_empty() {
            return Arc::default();
        }
        self.biases.intern(blake3::hash(packed), || {
            let entries = logit_bias::unpack(packed);
            entries
                .map(|(token, bias)| LogitBias { token, bias })
                .collect()
        })
    }
}

pub fn from_wire(work: start::Work, shared: &SharedSettings) -> Work {
    let decode = match work {
        start::Work::Decode(decode) => decode,
        start::Work::Prefill(prefill) => {
            let lease_duration = Duration::from_millis(prefill.lease_millis.into());
            return Work::Prefill { lease_duration };
        }
    };
    Work::Decode(Decode {
        max_tokens: decode.max_tokens,
        sampling: sampling_from_wire(decode.sampling.unwrap_or_default(), shared),
        end_tokens: decode.end_tokens,
        prefill: decode.prefill,
        logprobs: decode.logprobs,
        scores_prompt: decode.scores_prompt && decode.logprobs.is_some(),
        json_schema: shared.schema(decode.json_schema),
        grammar: shared.schema(decode.grammar),
        min_tokens: decode.min_tokens.min(decode.max_tokens),
        resumed_tokens: decode.resumed_tokens,
        engine_reading: decode.engine_reading.map(Box::new),
    })
}

fn sampling_from_wire(sampling: wire::Sampling, shared: &SharedSettings) -> Sampling {
    // An older router sends the map.
    let packed_biases = if sampling.logit_bias.is_empty() {
        sampling.packed_logit_bias
    } else {
        logit_bias::pack(&sampling.logit_bias)
    };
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
        is_seed_optional: sampling.is_seed_optional,
        presence_penalty: sampling.presence_penalty,
        frequency_penalty: sampling.frequency_penalty,
        repetition_penalty,
        logit_bias: shared.biases(&packed_biases),
    }
}
