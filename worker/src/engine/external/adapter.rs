//! What the worker needs of one kind of external engine.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use baton_protocol::Tokens;
use baton_protocol::wire::{CacheIdentity, Image, Output};
use futures::stream::BoxStream;
use serde_json::{Map, Value};
use tokio::process::Command;

use super::connector::{Connector, Instructions};
use super::events::Endpoints;
use super::metrics::Metrics;
use super::shares::QueueOrder;
use super::split::Split;
use crate::front_end::FrontEnd;
use crate::group::Rendezvous;
use crate::lora::LoadedLora;
use crate::request::Decode;

#[tonic::async_trait]
pub trait Adapter: Send + Sync {
    /// What messages call the engine.
    fn name(&self) -> &'static str;

    /// The version that the conformance suite has been run on.
    fn tested_version(&self) -> &'static str;

    /// The version that is running.
    async fn version(&self) -> Result<String>;

    /// The engine's program, with its arguments and the variables that only it reads.
    fn command(&self, launch: &Launch) -> Result<Command>;

    /// The same engine, as one of its data-parallel ranks.
    fn for_rank(&self, rank: usize) -> Box<dyn Adapter>;

    /// What the engine's Python calls. It is asked for once.
    fn connector(&self) -> Arc<Connector> {
        Arc::default()
    }

    /// What to try if the engine exits before it is ready.
    fn second_try(&self) -> Option<SecondTry> {
        None
    }

    /// It is called once, when the engine is ready.
    async fn open_front_end(&self) -> Result<Option<Arc<dyn FrontEnd>>> {
        Ok(None)
    }

    /// Turns the images of a chat that its front end has rendered into the model's input.
    async fn load_images(&self, _chat: &str) -> Result<LoadedImages> {
        bail!("{} takes no images", self.name())
    }

    /// The most tokens that a request may have. It fails until the engine is ready.
    async fn context_length(&self) -> Result<Tokens>;

    /// `fingerprint` names everything that the bytes of a block depend on.
    fn cache_identity(&self, fingerprint: &str) -> CacheIdentity;

    /// Whether it follows a [`Decode::grammar`]. It is asked after [`Self::open_front_end`].
    fn follows_grammars(&self, _model_folder: &Path) -> bool {
        false
    }

    fn queue_order(&self) -> QueueOrder;

    /// Refuses a request that would harm the engine.
    fn check(&self, decode: &Decode) -> Result<(), Invalid>;

    /// Sends a request. Dropping the stream stops it.
    async fn generate(&self, generation: Generation<'_>) -> Result<Chunks>;

    /// Whether its model embeds, and so does not generate. It is asked when the engine is ready.
    async fn embeds(&self, model_folder: &Path) -> Result<bool>;

    async fn embed(&self, input: EmbeddingInput<'_>) -> Result<Vec<f32>>;

    async fn metrics(&self) -> Result<Metrics>;

    /// Empties the engine's cache, or fails. With `preempts`, running requests do not prevent it.
    async fn reset_cache(&self, preempts: bool) -> Result<()>;

    /// These four are as in [`crate::lora::LoraHost`].
    fn lora_capacity(&self) -> usize;

    fn check_lora(&self, _config: &Value) -> Result<()> {
        Ok(())
    }

    async fn load_lora(&self, digest: &str, folder: &Path) -> Result<LoadedLora>;

    async fn unload_lora(&self, lora: &LoadedLora) -> Result<()>;

    /// Whether it finds a LoRA's blocks again when that has been unloaded and loaded.
    fn keeps_blocks_of_unloaded_loras(&self) -> bool;

    /// Whether blocks go from prefill to decode by the engine's own means, and not through Baton.
    fn hands_over_itself(&self) -> bool {
        false
    }

    /// How much of the prompt the prefill that wrote `note` found in its cache.
    fn reused_by_prefill(&self, _note: &Note) -> Tokens {
        Tokens(0)
    }
}

/// Another start, which asks less of the engine.
pub struct SecondTry {
    pub adapter: Box<dyn Adapter>,
    /// What it does without.
    pub without: &'static str,
    /// It is of use only if the engine did not know a flag.
    pub is_for_unknown_flags: bool,
}

/// What an engine is started with.
pub struct Launch<'a> {
    pub model_folder: &'a Path,
    /// Where it must publish its KV events.
    pub events: &'a Endpoints,
    /// Where other workers reach this one.
    pub host: IpAddr,
    pub split: Split,
    /// `None` for a worker on one node.
    pub member: Option<Member<'a>>,
}

/// One of the nodes that an engine spans.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// The leader is 0, and has the engine's HTTP server.
    pub number: usize,
    pub rendezvous: &'a Rendezvous,
}

impl Launch<'_> {
    pub fn is_follower(&self) -> bool {
        self.member.is_some_and(|member| member.number > 0)
    }
}

/// One request, as it is sent to the engine.
pub struct Generation<'a> {
    pub prompt: &'a [u32],
    pub images: Option<LoadedImages>,
    pub decode: &'a Decode,
    pub lora: Option<&'a LoadedLora>,
    /// The engine must share no blocks between salts, and must name the salt in its events.
    pub salt: Option<&'a str>,
    /// Lower goes first. It is given only if the engine orders its queue by it.
    pub priority: Option<u64>,
    /// They must reach the connector with the request.
    pub instructions: Option<Instructions>,
    pub own_hand_over: Option<OwnHandOver>,
}

/// The fields are as those of a [`Generation`].
pub struct EmbeddingInput<'a> {
    pub prompt: &'a [u32],
    pub lora: Option<&'a LoadedLora>,
    pub salt: Option<&'a str>,
    pub priority: Option<u64>,
}

#[derive(Default)]
pub struct LoadedImages {
    /// In the order of the prompt. The engine must name these digests in its events.
    pub images: Vec<Image>,
    /// One per image, in a form of the engine's own.
    pub inputs: Vec<Value>,
}

/// A request's part in a hand-over by the engine's own means.
pub enum OwnHandOver {
    /// The engine keeps the prompt's blocks, and answers with a note.
    Send,
    Receive(Note),
}

/// What a prefill engine tells a decode engine, so that it can fetch the blocks.
pub type Note = Map<String, Value>;

pub type Chunks = BoxStream<'static, Result<Chunk>>;

/// A piece of an answer. It may be empty.
#[derive(Default)]
pub struct Chunk {
    pub output: Output,
    pub note: Option<Note>,
    /// The engine has stopped at a token that is no end token of the request, and must be asked
    /// for the rest.
    pub is_cut_short: bool,
}

/// The request itself is at fault, so no other worker would serve it either.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
