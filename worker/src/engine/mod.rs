//! The interface to an engine: it is described once, then takes [`Command`]s and answers through
//! [`Outputs`] and [`State`]. Nothing else in the worker knows which engine runs.

mod native;
pub mod simulated;
mod step_loop;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use baton_blocks::BlockPool;
use baton_crds::{ByteSize, EngineKind, WorkerPoolSpec};
use baton_protocol::wire::{CacheIdentity, Tier};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use self::step_loop::{Executor, StepLoop};
use crate::outputs::Outputs;
use crate::scheduler::{Fetch, Request, Scheduler, Settings, StepTime};
use crate::state::State;
use crate::store::Store;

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
}

#[derive(Clone)]
pub struct Commands(mpsc::Sender<Command>);

impl Commands {
    pub async fn send(&self, command: Command) {
        // If the engine has stopped, the process is about to exit.
        let _ = self.0.send(command).await;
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

/// What the native and the Simulated engine each provide. They share the scheduler and the loop.
struct Model {
    description: Description,
    executor: Box<dyn Executor>,
    /// What a block counts for against `kvCache.device`.
    block_bytes: usize,
    has_kv_memory: bool,
    chunk_tokens: usize,
    step_time: StepTime,
    transfer_token_seconds: f64,
}

pub struct Loaded {
    pub description: Description,
    pub pool: BlockPool,
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
}

pub async fn load(spec: &WorkerPoolSpec, folder: &Path, state: &State) -> Result<Loaded> {
    let (own_spec, folder) = (spec.clone(), folder.to_owned());
    let model = tokio::task::spawn_blocking(move || match own_spec.engine.kind {
        EngineKind::Native => native::load(&own_spec, &folder),
        EngineKind::Simulated => simulated::load(&own_spec, &folder),
        EngineKind::Vllm => bail!("engine.kind: VLLM is not supported by this version of Baton"),
    });
    let Model {
        mut description,
        executor,
        block_bytes,
        has_kv_memory,
        chunk_tokens,
        step_time,
        transfer_token_seconds,
    } = model.await??;

    let size = spec.kv_cache.device.unwrap_or(DEFAULT_DEVICE_CACHE);
    let capacity = size.0 as usize / block_bytes;
    ensure!(
        capacity > 0,
        "kvCache.device is {size}, but one block of this model takes {}",
        ByteSize(block_bytes as u64)
    );
    let pool = BlockPool::new(capacity, if has_kv_memory { block_bytes } else { 0 }, state.listener(Tier::Device))
        .with_context(|| format!("cannot allocate {size} for kvCache.device"))?;
    description.max_tokens = description.max_tokens.min(capacity * description.block_size);
    let scheduler =
        Scheduler::new(pool.clone(), Settings { block_size: description.block_size, chunk_tokens, step_time });
    state.report([], |load| scheduler.report(load));
    state.with_rates(|rates| rates.transfer_token_seconds = transfer_token_seconds);
    Ok(Loaded { description, pool, scheduler, executor })
}

impl Loaded {
    /// Runs the engine on its own thread. The handle ends only if the engine fails.
    pub fn start(self, store: Store, state: State, outputs: Outputs) -> (Commands, JoinHandle<Result<()>>) {
        let (sender, inbox) = mpsc::channel(COMMAND_QUEUE);
        let commands = Commands(sender);
        let Self { scheduler, executor, .. } = self;
        let step_loop = StepLoop {
            scheduler,
            executor,
            store,
            state,
            outputs,
            commands: commands.clone(),
            fetches: Default::default(),
        };
        (commands, tokio::task::spawn_blocking(move || step_loop.run(inbox)))
    }
}
