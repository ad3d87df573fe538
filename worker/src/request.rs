//! A request, as the service hands it to an engine.

use std::sync::Arc;
use std::time::Duration;

pub use baton_model::LogitBias;
use baton_protocol::wire::{EngineReading, Image, Source};
use baton_protocol::{BlockHash, BlockSize, EvictionHint, Standing, Ticket};

use crate::lease::Lease;
use crate::lora::LoadedLora;
use crate::schema::SchemaConstraint;

pub struct Request {
    pub ticket: Ticket,
    /// Empty when the router has no API keys.
    pub tenant: String,
    pub standing: Standing,
    pub prompt: Vec<u32>,
    pub images: Option<Box<PromptImages>>,
    /// The parent of the prompt's first block.
    pub root: BlockHash,
    /// One for each of the prompt's complete blocks.
    pub hashes: Vec<BlockHash>,
    pub eviction_hint: EvictionHint,
    pub work: Work,
    /// A worker that holds more of the prompt than this one.
    pub peer: Option<Source>,
    /// For a prefill: how its decode worker follows it.
    pub lease: Option<Lease>,
    /// The LoRA adapter that computes it.
    pub lora: Option<Arc<LoadedLora>>,
    /// The compiled schema or grammar, unless the engine follows schemas by itself.
    pub constraint: Option<Box<SchemaConstraint>>,
}

pub struct PromptImages {
    pub images: Vec<Image>,
    /// The engine's front end renders it again, to get their tensors.
    pub chat: Arc<str>,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "most work is of the large kind")]
pub enum Work {
    /// Compute the prompt, and hold its blocks until they are pulled or `lease_duration` is over.
    Prefill { lease_duration: Duration },
    /// Compute or fetch the prompt, and generate an answer.
    Decode(Decode),
}

#[derive(Clone, Default)]
pub struct Decode {
    pub max_tokens: u32,
    pub sampling: Sampling,
    pub end_tokens: Vec<u32>,
    /// The worker that is computing the prompt. Whatever does not arrive from it is computed here.
    pub prefill: Option<Source>,
    /// Asks for each token's log-probability, and for those of this many of the likeliest.
    pub logprobs: Option<u32>,
    /// With `logprobs`: asks for those of the prompt's own tokens too, so no cached block is of use.
    pub scores_prompt: bool,
    pub json_schema: Option<Arc<str>>,
    /// In place of a schema, as [`baton_protocol::grammar`] describes.
    pub grammar: Option<Arc<str>>,
    /// No end token is drawn among the first this many tokens.
    pub min_tokens: u32,
    /// After a takeover: how many of the prompt's last tokens are this answer's first.
    pub resumed_tokens: u32,
    /// If it is there, the engine reads the reply.
    pub engine_reading: Option<Box<EngineReading>>,
}

impl Decode {
    /// Whether a schema or a grammar decides which tokens may come.
    pub fn is_constrained(&self) -> bool {
        let reading = self.engine_reading.as_ref();
        self.json_schema.is_some()
            || self.grammar.is_some()
            || reading.is_some_and(|reading| reading.follows_schema)
    }
}

/// The fields mean what they do in `worker.proto`.
#[derive(Clone)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: u32,
    pub min_p: f32,
    pub seed: u64,
    /// The client gave none.
    pub is_seed_optional: bool,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// 1 is none.
    pub repetition_penalty: f32,
    /// In order of token.
    pub logit_bias: Arc<[LogitBias]>,
}

/// Greedy, with no penalty or bias.
impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            seed: 0,
            is_seed_optional: false,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Arc::default(),
        }
    }
}

impl Request {
    /// A request with no tenant, peer, lease, adapter or schema.
    pub fn new(
        ticket: Ticket,
        prompt: Vec<u32>,
        root: BlockHash,
        block_size: BlockSize,
        work: Work,
    ) -> Self {
        Self {
            ticket,
            tenant: String::new(),
            standing: Standing::USUAL,
            hashes: root.chain(&prompt, block_size.get()),
            prompt,
            images: None,
            eviction_hint: EvictionHint::default(),
            root,
            work,
            peer: None,
            lease: None,
            lora: None,
            constraint: None,
        }
    }

    /// They become part of its blocks' names.
    pub fn set_images(&mut self, images: PromptImages, block_size: BlockSize) {
        self.hashes = self
            .root
            .chain_with_images(&self.prompt, block_size.get(), &images.images);
        self.images = Some(Box::new(images));
    }
}

impl Work {
    pub fn as_decode(&self) -> Option<&Decode> {
        match self {
            Self::Decode(decode) => Some(decode),
            Self::Prefill { .. } => None,
        }
    }

    pub fn scores_prompt(&self) -> bool {
        self.as_decode().is_some_and(|decode| decode.scores_prompt)
    }

    /// The worker that is computing the prompt for this one, if there is any.
    pub fn prefill_source(&self) -> Option<&Source> {
        self.as_decode()?.prefill.as_ref()
    }

    /// From here on, the prompt is computed by this worker.
    pub fn take_prefill_source(&mut self) -> Option<Source> {
        match self {
            Self::Decode(decode) => decode.prefill.take(),
            Self::Prefill { .. } => None,
        }
    }
}
