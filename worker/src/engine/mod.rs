//! The interface to an engine: it is described once, then takes [`Command`]s and answers through
//! [`Outputs`] and [`Publisher`]. Nothing else in the worker knows which engine runs.

mod model_config;
mod native;
mod native_gpu;
mod picking;
pub mod simulated;
mod step_loop;
pub mod vllm;

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_crds::{EngineKind, WorkerPoolSpec};
use baton_cuda::{Facts, Gpu};
use baton_protocol::wire::{CacheGroup, CacheIdentity, Device};
use baton_protocol::{FleetToken, Identity};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use self::model_config::ModelConfig;
use crate::outputs::Outputs;
use crate::publisher::Publisher;
use crate::scheduler::{Fetch, Request};
use crate::stall_detector::StallDetector;
use crate::store::tiers::{self, BlockBytes};
use crate::store::{self, Store};

/// When it is full, routers' streams wait for the engine's next step.
const COMMAND_QUEUE: usize = 1024;
/// A first guess, until a transfer has been measured.
const TRANSFER_BYTES_A_SECOND: f64 = 1e9;

pub enum Command {
    Submit(Box<Request>),
    /// Stops a request or ends its lease.
    Cancel(u64),
    Fetched(Box<Fetch>),
    /// Blocks were released outside the engine.
    Wake,
    /// Requests under way offload nothing more. With `device`, its cache is emptied and they add nothing to that either.
    Clear {
        device: bool,
        done: oneshot::Sender<Result<()>>,
    },
}

#[derive(Clone)]
pub struct Commands {
    sender: mpsc::Sender<Command>,
    pub stall_detector: StallDetector,
}

impl Commands {
    pub fn channel() -> (Self, mpsc::Receiver<Command>) {
        let (sender, inbox) = mpsc::channel(COMMAND_QUEUE);
        (
            Self {
                sender,
                stall_detector: StallDetector::default(),
            },
            inbox,
        )
    }

    pub async fn send(&self, command: Command) {
        let is_work = matches!(command, Command::Submit(_));
        // If the engine has stopped, the process is about to exit.
        let Ok(place) = self.sender.reserve().await else {
            return;
        };
        self.stall_detector
            .expect_if(is_work, || place.send(command));
    }

    pub fn wake(&self) {
        // A full queue wakes it too.
        let _ = self.sender.try_send(Command::Wake);
    }
}

/// Under `baton up`, workers see all of the machine's GPUs, and take them in turn. In a pod, a worker sees only its own.
#[derive(Debug, Clone, Copy, Default)]
pub struct GpuShare {
    /// How many GPUs the workers before this one ask for.
    pub first: usize,
    /// How many all of them ask for.
    pub of: usize,
}

impl GpuShare {
    /// How many workers use this one's first GPU, if there are `count`.
    fn sharers(self, count: usize) -> usize {
        (self.first % count..self.of).step_by(count).len().max(1)
    }

    fn facts(self, gpu: usize) -> Option<Facts> {
        Gpu::facts_of((self.first + gpu) % Gpu::count().ok()?).ok()
    }
}

#[derive(Clone)]
pub struct Description {
    pub weights_digest: [u8; 32],
    pub cache_identity: CacheIdentity,
    pub cache_groups: Vec<CacheGroup>,
    /// Of the blocks that are stored and sent.
    pub block_size: usize,
    pub vocab_size: usize,
    /// Prompt and output together.
    pub max_tokens: usize,
    /// Whether peers can pull what it has cached.
    pub lends_blocks: bool,
    /// Whether it follows a JSON schema without a [`crate::schema::SchemaConstraint`].
    pub guides_by_itself: bool,
    pub devices: Vec<Device>,
}

/// What an engine is started with.
pub struct Setup<'a> {
    pub spec: &'a WorkerPoolSpec,
    pub folder: &'a Path,
    /// Where other workers reach this one.
    pub host: IpAddr,
    pub gpu_share: GpuShare,
    pub pool_password: Option<&'a str>,
    pub token: &'a FleetToken,
    pub publisher: &'a Publisher,
    pub outputs: &'a Outputs,
    pub commands: &'a Commands,
    pub inbox: mpsc::Receiver<Command>,
}

pub struct Running {
    pub description: Description,
    pub store: Store,
    /// It ends only if the engine fails.
    pub handle: JoinHandle<Result<()>>,
}

/// Returns when the engine can serve.
pub async fn start(setup: Setup<'_>) -> Result<Running> {
    match setup.spec.engine.kind {
        EngineKind::Native if setup.spec.gpus > 0 => {
            step_loop::start(setup, native_gpu::load).await
        }
        EngineKind::Native => {
            step_loop::start(setup, |spec, folder, _| native::load(spec, folder)).await
        }
        EngineKind::Simulated => {
            step_loop::start(setup, |spec, folder, _| simulated::load(spec, folder)).await
        }
        EngineKind::Vllm => vllm::start(setup).await,
    }
}

impl Setup<'_> {
    /// Without `block_bytes` the engine's blocks cannot be copied, and it has no lower tiers.
    fn store(
        &self,
        description: &Description,
        device: BlockCache,
        gpu: Option<Arc<Gpu>>,
        block_bytes: Option<BlockBytes>,
    ) -> Result<Store> {
        let (block_size, identity) = (
            description.block_size,
            Identity::new(&description.weights_digest, &description.cache_identity),
        );
        let tiers = match block_bytes {
            Some(bytes) => {
                let config =
                    tiers::config(&self.spec.kv_cache, self.pool_password, identity, bytes)?;
                tiers::start(
                    baton_blocks::tiers::Config { gpu, ..config },
                    block_size,
                    self.publisher,
                    self.commands,
                )?
            }
            None => Tiers::default(),
        };
        let (token, publisher, leases) = (
            self.token.clone(),
            self.publisher.clone(),
            Default::default(),
        );
        Ok(Store::new(store::Parts {
            device,
            tiers,
            identity,
            token,
            publisher,
            block_size,
            leases,
            hot: Default::default(),
        }))
    }
}
