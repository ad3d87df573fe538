//! What workers are asked to do.

use std::sync::Arc;

use baton_protocol::Standing;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::{
    CacheScope, Decode, EngineFrontEnd, Image, Output, Prefill, Source, Start,
};
use baton_routing::LEASE;

use super::adapters::PinnedAdapter;
use super::revision::Revision;
use super::steering::Steering;

/// What all of a request's choices have in common. Its biases and its schema can be large, so it
/// is kept once, and copied only while a message is being sent.
pub struct SharedOrder {
    pub request_id: String,
    pub trace_parent: String,
    pub revision: Arc<Revision>,
    pub adapter: Option<PinnedAdapter>,
    pub scope: CacheScope,
    pub standing: Standing,
    pub steering: Steering,
    /// The front end that rendered it, unless that was Baton's own.
    pub engine: Option<Arc<EngineFrontEnd>>,
    /// A request with images has one prompt.
    pub images: Vec<Image>,
    /// What was rendered, if it has images.
    pub chat_with_images: String,
    /// Each choice sets its own `max_tokens`, `resumed_tokens` and `prefill`.
    pub decode: Decode,
    /// Whether the client left `max_tokens` out. A worker with less room may then begin an answer,
    /// and one with a longer context goes on if that room runs out.
    pub is_allowance_defaulted: bool,
}

/// One choice, or what is left of it.
#[derive(Clone)]
pub struct Order {
    pub request: Arc<SharedOrder>,
    /// Its number among the choices of its prompt, which is added to the seed.
    pub nth: u32,
    /// With the answer so far.
    pub prompt: Vec<u32>,
    pub max_tokens: u32,
    /// How many of the prompt's last tokens are the answer's first.
    pub resumed_tokens: u32,
    /// If the engine reads the reply: the number of those tokens in each of its pieces.
    pub piece_lengths: Vec<u32>,
}

/// A worker's part in an order.
pub(super) enum Task {
    Prefill,
    Decode {
        max_tokens: u32,
        prefill: Option<Source>,
    },
}

impl SharedOrder {
    /// The room for an answer that a decode worker should have, to be chosen.
    pub fn wanted_room(&self, max_tokens: u32) -> u32 {
        // Not every engine can take over an answer that has a schema, and none can go on with one
        // that its parser has seen end.
        let decode = &self.decode;
        if decode.json_schema.is_empty()
            && decode.grammar.is_empty()
            && decode.engine_reading.is_none()
        {
            self.least_room(max_tokens)
        } else {
            max_tokens
        }
    }

    /// The room that will do if no worker has the wanted room.
    pub(super) fn least_room(&self, max_tokens: u32) -> u32 {
        if self.is_allowance_defaulted {
            max_tokens.min(1)
        } else {
            max_tokens
        }
    }
}

impl Order {
    /// No cached block is of use to it then.
    pub fn scores_prompt(&self) -> bool {
        self.request.decode.scores_prompt && self.resumed_tokens == 0
    }

    pub fn advance(&mut self, output: &Output) {
        let count = output.tokens.len() as u32;
        self.prompt.extend(&output.tokens);
        self.piece_lengths.extend(output.piece_lengths());
        self.max_tokens = self.max_tokens.saturating_sub(count);
        self.resumed_tokens += count;
    }

    /// `peer` is a worker that holds more of the prompt.
    pub(super) fn into_message(self, task: Task, peer: Option<Source>) -> Start {
        let work = match task {
            Task::Prefill => Work::Prefill(Prefill {
                lease_millis: LEASE.as_millis() as u32,
            }),
            Task::Decode {
                max_tokens,
                prefill,
            } => {
                let mut decode = Decode {
                    max_tokens,
                    prefill,
                    resumed_tokens: self.resumed_tokens,
                    scores_prompt: self.scores_prompt(),
                    ..self.request.decode.clone()
                };
                decode.min_tokens = decode.min_tokens.saturating_sub(self.resumed_tokens);
                if let Some(reading) = &mut decode.engine_reading {
                    reading.piece_lengths = self.piece_lengths;
                }
                if let Some(sampling) = &mut decode.sampling {
                    sampling.seed = sampling.seed.wrapping_add(self.nth.into());
                }
                Work::Decode(decode)
            }
        };
        Start {
            request_id: self.request.request_id.clone(),
            prompt: self.prompt,
            scope: Some(self.request.scope.clone()),
            work: Some(work),
            peer,
            trace_parent: self.request.trace_parent.clone(),
            images: self.request.images.clone(),
            chat_with_images: self.request.chat_with_images.clone(),
            weight: self.request.standing.weight,
            is_batch: self.request.standing.is_batch,
            eviction_hint: None,
        }
    }
}
