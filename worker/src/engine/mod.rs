//! The interface to an engine: it is described once, then takes [`Command`]s and answers through
//! [`Outputs`] and [`State`]. Nothing else in the worker knows which engine runs.

mod native;
pub mod simulated;
mod step_loop;

use std::path::Path;

use anyhow::{Context, Result, bail};
use baton_blocks::BlockPool;
use baton_blocks::tiers::Tiers;
use baton_crds::{ByteSize, EngineKind, WorkerPoolSpec};
use baton_protocol::Identity;
use baton_protocol::wire::{CacheIdentity, Tier};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use self::step_loop::{Executor, StepLoop};
use crate::outputs::Outputs;
use crate::scheduler::{Fetch, Request, Scheduler, Settings, StepTime};
use crate::state::State;
use crate::store::Store;
use crate::store::tiers::{self, BlockBytes};

const DEFAULT_DEVICE_CACHE: ByteSize = ByteSize(1 << 30);
/// When it is full, routers' streams wait for the engine's next step.
const COMMAND_QUEUE: usize = 1024;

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
        done: oneshot::Sender<()>,
    },
}

#[derive(Clone)]
pub struct Commands(mpsc::Sender<Command>);

impl Commands {
    pub async fn send(&self, command: Command) {
        // If the engine has stopped, the process is about to exit.
        let _ = self.0.send(command).await;
    }

    pub fn wake(&self) {
        // A full queue wakes it too.
        let _ = self.0.try_send(Command::Wake);
    }
}

#[derive(Clone)]
pub struct Description {
    pub weights_digest: [u8; 32],
    pub cache_identity: CacheIdentity,
    pub block_size: usize,
    pub vocab_size: usize,
    /// Prompt and output together.
    pub max_tokens: usize,
}

impl Description {
    pub fn identity(&self) -> Identity {
        Identity::new(&self.weights_digest, &self.cache_identity)
    }
}

/// What the native and the Simulated engine each provide. They share the scheduler and the loop.
struct Model {
    description: Description,
    executor: Box<dyn Executor>,
    block_bytes: BlockBytes,
    chunk_tokens: usize,
    step_time: StepTime,
    transfer_token_seconds: f64,
}

pub struct Loaded {
    pub description: Description,
    pub pool: BlockPool,
    pub tiers: Tiers,
    pub commands: Commands,
    inbox: mpsc::Receiver<Command>,
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
}

pub async fn load(spec: &WorkerPoolSpec, pool_password: Option<&str>, folder: &Path, state: &State) -> Result<Loaded> {
    let (own_spec, folder) = (spec.clone(), folder.to_owned());
    let model = tokio::task::spawn_blocking(move || match own_spec.engine.kind {
        EngineKind::Native => native::load(&own_spec, &folder),
        EngineKind::Simulated => simulated::load(&own_spec, &folder),
        EngineKind::Vllm => bail!("engine.kind: VLLM is not supported by this version of Baton"),
    });
    let Model { mut description, executor, block_bytes, chunk_tokens, step_time, transfer_token_seconds } =
        model.await??;

    let size = spec.kv_cache.device.unwrap_or(DEFAULT_DEVICE_CACHE);
    let (capacity, heard) = (block_bytes.capacity("kvCache.device", size)?, state.clone());
    let pool = BlockPool::new(capacity, block_bytes.stored, move |change| heard.record(Tier::Device, change))
        .with_context(|| format!("cannot allocate {size} for kvCache.device"))?;
    let block_size = description.block_size;
    description.max_tokens = description.max_tokens.min(capacity * block_size);

    let (sender, inbox) = mpsc::channel(COMMAND_QUEUE);
    let commands = Commands(sender);
    let config = tiers::config(&spec.kv_cache, pool_password, description.identity(), block_bytes)?;
    let tiers = tiers::start(config, block_size, state, &commands)?;
    let scheduler = Scheduler::new(pool.clone(), tiers.clone(), Settings { block_size, chunk_tokens, step_time });
    state.report([], |load| scheduler.report(load));
    state.with_rates(|rates| rates.transfer_token_seconds = transfer_token_seconds);
    Ok(Loaded { description, pool, tiers, commands, inbox, scheduler, executor })
}

impl Loaded {
    /// Runs the engine on its own thread. The handle ends only if the engine fails.
    pub fn start(self, store: Store, state: State, outputs: Outputs) -> JoinHandle<Result<()>> {
        let Self { scheduler, executor, commands, inbox, .. } = self;
        let step_loop = StepLoop { scheduler, executor, store, state, outputs, commands, fetches: Default::default() };
        tokio::task::spawn_blocking(move || step_loop.run(inbox))
    }
}
