//! What the step loop needs of a model.

use std::sync::Arc;

use anyhow::Result;
use baton_blocks::BlockCache;
use baton_crds::ByteSize;
use baton_cuda::Gpu;
use baton_protocol::Tokens;
use baton_protocol::wire::{CacheIdentity, Device};

use super::picking::Pick;
use crate::scheduler::{Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use crate::store::tiers::BlockBytes;

pub trait Executor: Send {
    /// Is given its cache, and says how fast it expects to be, so that routers have rates before
    /// the first request.
    fn prepare(&mut self, cache: &BlockCache) -> Result<StepTime>;

    /// Computes the batch, and picks a token for each sequence that asks for one, in order.
    fn execute(
        &mut self,
        batch: Vec<&mut Sequence>,
        shape: StepShape,
        stall_detector: &StallDetector,
    ) -> Result<Vec<Pick>>;
}

pub struct LoadedModel {
    pub executor: Box<dyn Executor>,
    pub weights_digest: [u8; 32],
    pub cache_identity: CacheIdentity,
    pub vocab_size: usize,
    pub context_length: Tokens,
    pub block_bytes: BlockBytes,
    /// Prompt tokens per step.
    pub chunk_tokens: Tokens,
    pub default_cache: ByteSize,
    /// Where the blocks go, unless it is RAM.
    pub gpu: Option<Arc<Gpu>>,
    pub devices: Vec<Device>,
    /// A first guess.
    pub transfer_token_seconds: f64,
}
