//! The loop that connects the scheduler to an executor, a clock and the rest of the worker.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_blocks::{BlockCache, Place};
use baton_crds::WorkerPoolSpec;
use baton_protocol::wire::{CacheGroup, Output, Source, Tier};
use baton_protocol::{Blocks, Ticket};
use hashbrown::HashMap;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::executor::{Executor, LoadedModel};
use super::picking::Pick;
use crate::command::{Command, Commands};
use crate::engine::gpus::GpuShare;
use crate::engine::setup::{Description, RankSetup, Setup, block_size_of};
use crate::fetch::Fetch;
use crate::outputs::Outputs;
use crate::reporter::Reporter;
use crate::scheduler::{Scheduler, Settings, StepShape};
use crate::store::Store;

/// How often a worker that holds requests but cannot run any plans again, so that leases expire.
const REPLAN_INTERVAL: Duration = Duration::from_millis(100);
/// The most that waiting for schemas' masks may add to a step, as a share of its time.
const MASK_WAIT_SHARE: f64 = 0.125;

pub struct StepLoop {
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
    store: Store,
    reporter: Reporter,
    outputs: Outputs,
    commands: Commands,
    /// For each decode whose prefill has not started, the task that waits for that.
    prefill_waits: HashMap<Ticket, AbortOnDropHandle<()>>,
    /// Dropping an entry stops that fetch.
    fetches: HashMap<Ticket, oneshot::Sender<()>>,
    /// Requests that routers have not yet been told are counted in the load.
    accepted: Vec<Ticket>,
}

pub struct Running {
    pub description: Description,
    pub store: Store,
    /// It ends only if the engine fails.
    pub handle: JoinHandle<Result<()>>,
}

/// Loads the model, and runs it on a thread of its own.
pub async fn start(
    setup: &Setup<'_>,
    rank: RankSetup,
    load: fn(&WorkerPoolSpec, &Path, GpuShare) -> Result<LoadedModel>,
) -> Result<Running> {
    let spec = setup.spec.clone();
    let folder = setup.folder.to_owned();
    let gpu_share = setup.gpu_share;
    let mut model = spawn_blocking(move || load(&spec, &folder, gpu_share)).await??;

    let block_size = block_size_of(setup.spec)?;
    let cache = allocate_cache(setup, &rank, &model)?;
    let cache_tokens = block_size.tokens_in(Blocks(cache.capacity()));
    let description = Description {
        weights_digest: model.weights_digest,
        cache_identity: model.cache_identity,
        cache_groups: vec![CacheGroup {
            kind: "full_attention".into(),
            block_size: block_size.get() as u32,
            window: None,
        }],
        block_size,
        vocab_size: model.vocab_size,
        max_tokens: model.context_length.min(cache_tokens).0,
        embeds: false,
        lends_blocks: true,
        follows_schemas: false,
        follows_grammars: true,
        devices: model.devices,
        front_end: None,
        version: None,
    };
    let store = setup.open_store(
        &rank,
        description.identity(),
        block_size,
        cache.clone(),
        model.gpu,
        Some(model.block_bytes),
    )?;
    let settings = Settings {
        block_size,
        chunk_tokens: model.chunk_tokens,
        step_time: model.executor.prepare(&cache)?,
    };
    let scheduler = Scheduler::new(cache, store.tiers().clone(), settings);
    rank.reporter.set_engine_load(scheduler.load(), &[]);
    rank.reporter
        .set_transfer_token_seconds(model.transfer_token_seconds);

    let step_loop = StepLoop::new(
        scheduler,
        model.executor,
        store.clone(),
        rank.reporter.clone(),
        rank.outputs.clone(),
        rank.commands.clone(),
    );
    let inbox = rank.inbox;
    Ok(Running {
        description,
        store,
        handle: spawn_blocking(move || step_loop.run(inbox)),
    })
}

fn allocate_cache(setup: &Setup<'_>, rank: &RankSetup, model: &LoadedModel) -> Result<BlockCache> {
    let size = setup.spec.kv_cache.device.unwrap_or(model.default_cache);
    let capacity = model.block_bytes.capacity("kvCache.device", size)?;
    let place = model.gpu.as_ref().map_or(Place::Host, Place::Gpu);
    let reporter = rank.reporter.clone();
    let listener = move |change| reporter.record(Tier::Device, change);
    BlockCache::at(place, capacity.0, model.block_bytes.stored, listener)
        .with_context(|| format!("cannot allocate {size} for kvCache.device"))
}

impl StepLoop {
    pub fn new(
        scheduler: Scheduler,
        executor: Box<dyn Executor>,
        store: Store,
        reporter: Reporter,
        outputs: Outputs,
        commands: Commands,
    ) -> Self {
        Self {
            scheduler,
            executor,
            store,
            reporter,
            outputs,
            commands,
            prefill_waits: HashMap::new(),
            fetches: HashMap::new(),
            accepted: Vec::new(),
        }
    }

    /// Returns only if the engine fails. It must run on a blocking thread of a runtime.
    pub fn run(mut self, mut inbox: mpsc::Receiver<Command>) -> Result<()> {
        let stall_detector = self.commands.stall_detector.clone();
        let mut awaited = None;
        loop {
            stall_detector.record_progress();
            if let Some(command) = awaited.take() {
                self.apply(command);
            }
            // Only those that are there now, so that a flood of commands cannot hold up the step.
            for _ in 0..inbox.len() {
                if let Ok(command) = inbox.try_recv() {
                    self.apply(command);
                }
            }
            if let Some(shape) = self.plan() {
                self.step(shape)?;
            } else if self.scheduler.is_idle() {
                stall_detector.mark_idle_unless(|| !inbox.is_empty());
                awaited = Some(
                    inbox
                        .blocking_recv()
                        .context("nothing can send it commands")?,
                );
            } else {
                let next = tokio::time::timeout(REPLAN_INTERVAL, inbox.recv());
                awaited = Handle::current().block_on(next).unwrap_or_default();
            }
        }
    }

    fn apply(&mut self, command: Command) {
        match command {
            Command::Submit(request) => {
                self.accepted.push(request.ticket);
                if let Some(prefill) = request.work.prefill_source() {
                    self.await_prefill(request.ticket, prefill.clone());
                }
                self.scheduler.submit(*request);
            }
            Command::PrefillSettled {
                ticket,
                has_started,
            } => {
                self.prefill_waits.remove(&ticket);
                self.scheduler.settle_prefill(ticket, has_started);
            }
            Command::Cancel(ticket) | Command::Pulled(ticket) => {
                self.prefill_waits.remove(&ticket);
                self.fetches.remove(&ticket);
                self.scheduler.cancel(ticket);
            }
            Command::Fetched(ticket, fetch) => {
                self.fetches.remove(&ticket);
                self.scheduler.fetched(ticket, *fetch);
            }
            Command::Wake => {}
            Command::Clear { device, done } => {
                self.scheduler.clear(device);
                let _ = done.send(Ok(()));
            }
        }
    }

    /// Plans a step, starts the fetches that the plan asks for, and reports the load.
    fn plan(&mut self) -> Option<StepShape> {
        let shape = self.scheduler.plan(Instant::now());
        for (ticket, fetch) in self.scheduler.take_fetches() {
            self.start_fetch(ticket, fetch);
        }
        self.reporter
            .set_engine_load(self.scheduler.load(), &self.accepted);
        self.accepted.clear();
        shape
    }

    fn step(&mut self, shape: StepShape) -> Result<()> {
        let started = Instant::now();
        let batch = self.scheduler.batch().collect();
        let picks = self
            .executor
            .execute(batch, shape, &self.commands.stall_detector)?;
        let took = started.elapsed();
        self.scheduler.learn(shape, took);
        self.await_masks(took.mul_f64(MASK_WAIT_SHARE));

        let token_of = |pick: &Pick| match pick {
            Pick::Token { token, .. } => *token,
            // Any token will do, because the request is cancelled below and this is never sent.
            Pick::Failed(_) => 0,
        };
        let sampled: Vec<u32> = picks.iter().map(token_of).collect();
        let mut outputs = self.scheduler.complete(&sampled, Instant::now());
        let with_tokens = outputs
            .iter_mut()
            .filter(|output| !output.tokens.is_empty());
        for (output, pick) in with_tokens.zip(picks) {
            match pick {
                Pick::Token { logprobs, .. } => output.logprobs.extend(logprobs),
                Pick::Failed(cause) => {
                    self.scheduler.cancel(Ticket(output.ticket));
                    *output = Output::invalid(output.ticket, cause);
                }
            }
        }
        self.outputs.deliver(outputs);
        Ok(())
    }

    /// Gives the batch's next masks a moment to arrive. A sequence whose mask is later misses a
    /// step.
    fn await_masks(&mut self, patience: Duration) {
        let deadline = Instant::now() + patience;
        for sequence in self.scheduler.batch() {
            if let Some(constraint) = &sequence.constraint {
                constraint.wait_until(deadline);
            }
        }
    }

    fn await_prefill(&mut self, ticket: Ticket, prefill: Source) {
        let store = self.store.clone();
        let commands = self.commands.clone();
        let task = async move {
            let has_started = store.await_prefill_start(&prefill).await;
            commands
                .send(Command::PrefillSettled {
                    ticket,
                    has_started,
                })
                .await;
        };
        let task = tokio::spawn(task.instrument(self.outputs.span(ticket)));
        self.prefill_waits
            .insert(ticket, AbortOnDropHandle::new(task));
    }

    /// The fetch comes back even if it is stopped, since it holds the request's blocks.
    fn start_fetch(&mut self, ticket: Ticket, mut fetch: Fetch) {
        let (keep_going, stopped) = oneshot::channel();
        self.fetches.insert(ticket, keep_going);
        let store = self.store.clone();
        let commands = self.commands.clone();
        let task = async move {
            tokio::select! {
                () = store.fill(&mut fetch) => {}
                _ = stopped => {}
            }
            commands
                .send(Command::Fetched(ticket, Box::new(fetch)))
                .await;
        };
        tokio::spawn(task.instrument(self.outputs.span(ticket)));
    }
}
