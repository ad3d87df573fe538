//! What every engine is started with, and how it describes itself.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_crds::{KvCache, WorkerPoolSpec};
use baton_cuda::Gpu;
use baton_protocol::wire::{CacheGroup, CacheIdentity, Device, EngineVersion};
use baton_protocol::{BlockSize, FleetToken, Identity};
use tokio::sync::mpsc;

use super::gpus::GpuShare;
use crate::command::{Command, Commands};
use crate::front_end::FrontEnd;
use crate::group::Group;
use crate::outputs::Outputs;
use crate::reporter::Reporter;
use crate::store::Store;
use crate::store::tiers::{self, BlockBytes};

/// A first guess, until a transfer has been measured.
const TRANSFER_BYTES_PER_SECOND: f64 = 1e9;

pub struct Setup<'a> {
    pub spec: &'a WorkerPoolSpec,
    /// The model's files.
    pub folder: &'a Path,
    /// Where other workers reach this one.
    pub host: IpAddr,
    pub gpu_share: GpuShare,
    pub shared_pool_password: Option<&'a str>,
    pub token: &'a FleetToken,
    pub group: &'a Group,
}

/// What each data-parallel rank on this node has for itself. Most engines are one rank.
pub struct RankSetup {
    /// Its share of the pod's tiers.
    pub kv_cache: KvCache,
    /// For an external engine: its share of the pod's GPUs.
    pub devices: Vec<Device>,
    pub reporter: Reporter,
    pub outputs: Outputs,
    pub commands: Commands,
    pub inbox: mpsc::Receiver<Command>,
}

/// What an engine is like. It does not change while the engine runs.
#[derive(Clone)]
pub struct Description {
    pub weights_digest: [u8; 32],
    pub cache_identity: CacheIdentity,
    pub cache_groups: Vec<CacheGroup>,
    /// Of the blocks that are stored and sent.
    pub block_size: BlockSize,
    pub vocab_size: usize,
    /// Prompt and output together.
    pub max_tokens: usize,
    /// Whether its model turns prompts into vectors, and generates nothing.
    pub embeds: bool,
    /// Whether peers can pull what it has cached.
    pub lends_blocks: bool,
    /// Whether it follows a JSON schema without a [`crate::schema::SchemaConstraint`].
    pub follows_schemas: bool,
    /// Whether a request for it may have a grammar.
    pub follows_grammars: bool,
    pub devices: Vec<Device>,
    pub front_end: Option<Arc<dyn FrontEnd>>,
    /// Of an external engine.
    pub version: Option<EngineVersion>,
}

impl Description {
    pub fn identity(&self) -> Identity {
        Identity::new(&self.weights_digest, &self.cache_identity)
    }
}

impl RankSetup {
    /// For the one with this `index` among the `count` on this node.
    pub fn new(spec: &WorkerPoolSpec, gpus: &[Device], index: usize, count: usize) -> Self {
        let mut kv_cache = spec.kv_cache.clone();
        let disk = kv_cache.disk.as_mut().map(|disk| &mut disk.size);
        for size in kv_cache.host.iter_mut().chain(disk) {
            size.0 /= count as u64;
        }
        let own_gpus = gpus.len() / count;
        let (commands, inbox) = Commands::channel();
        Self {
            kv_cache,
            devices: gpus[index * own_gpus..][..own_gpus].to_vec(),
            reporter: Reporter::default(),
            outputs: Outputs::default(),
            commands,
            inbox,
        }
    }
}

impl Setup<'_> {
    /// Opens the lower tiers. Without `block_bytes` the engine's blocks cannot be copied, so it
    /// gets none.
    pub(super) fn open_store(
        &self,
        rank: &RankSetup,
        identity: Identity,
        block_size: BlockSize,
        device: BlockCache,
        gpu: Option<Arc<Gpu>>,
        block_bytes: Option<BlockBytes>,
    ) -> Result<Store> {
        let mut lower_tiers = Tiers::default();
        if let Some(bytes) = block_bytes {
            let password = self.shared_pool_password;
            let mut config = tiers::config(&rank.kv_cache, password, identity, bytes)?;
            config.gpu = gpu.clone();
            lower_tiers = tiers::start(config, rank.reporter.clone(), rank.commands.clone())?;
        }
        let store = Store::new(
            device,
            lower_tiers,
            block_size,
            identity,
            self.token.clone(),
            rank.reporter.clone(),
        );
        match gpu {
            Some(gpu) => Ok(store.with_gpu(gpu)),
            None => Ok(store),
        }
    }
}

/// The spec's `kvCache.blockSize`, or the usual one.
pub(super) fn block_size_of(spec: &WorkerPoolSpec) -> Result<BlockSize> {
    let tokens = spec.kv_cache.block_size_or_default();
    BlockSize::new(tokens as usize).context("kvCache.blockSize must not be 0")
}

/// How long one token's KV is expected to take from another worker, before any has come.
pub(super) fn guess_transfer_token_seconds(block_bytes: usize, block_size: BlockSize) -> f64 {
    (block_bytes / block_size.get()) as f64 / TRANSFER_BYTES_PER_SECOND
}
