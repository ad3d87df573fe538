//! The loop that connects the scheduler to an executor, a clock and the rest of the worker.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use baton_blocks::{BlockCache, Place};
use baton_crds::{ByteSize, WorkerPoolSpec};
use baton_cuda::Gpu;
use baton_protocol::wire::{CacheGroup, CacheIdentity, Device, Output, Tier};
use hashbrown::HashMap;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tracing::Instrument;

use super::picking::Pick;
use super::{BlockBytes, Command, Commands, Description, GpuShare, Running, Setup};
use crate::outputs::Outputs;
use crate::publisher::Publisher;
use crate::scheduler::{Fetch, Scheduler, Sequence, Settings, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use crate::store::Store;

/// For an engine whose blocks are in RAM.
pub(super) const DEFAULT_CACHE: ByteSize = ByteSize(1 << 30);
/// How often a worker that holds requests but cannot run any looks for expired leases.
const LEASE_CHECK: Duration = Duration::from_millis(100);

pub(super) trait Executor: Send {
    /// Is given its pool, and says how fast it expects to be, so that routers have rates before the first request.
    fn prepare(&mut self, pool: &BlockCache) -> Result<StepTime>;
    /// Computes the batch, and picks a token for each sequence that asks for one, in order.
    fn execute(
        &mut self,
        batch: Vec<&mut Sequence>,
        shape: StepShape,
        stall_detector: &StallDetector,
    ) -> Result<Vec<Pick>>;
}

/// What the native and the Simulated engine each provide. They share the scheduler and this loop.
pub(super) struct Model {
    pub executor: Box<dyn Executor>,
    pub weights_digest: [u8; 32],
    pub cache_identity: CacheIdentity,
    pub vocab_size: usize,
    pub context_length: usize,
    pub block_bytes: BlockBytes,
    pub chunk_tokens: usize,
    pub default_cache: ByteSize,
    pub gpu: Option<(Arc<Gpu>, Device)>,
    pub transfer_token_seconds: f64,
}

struct StepLoop {
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
    store: Store,
    publisher: Publisher,
    outputs: Outputs,
    commands: Commands,
    /// Dropping an entry stops that fetch.
    fetches: HashMap<u64, oneshot::Sender<()>>,
}

/// Loads the model, and runs it on a thread of its own.
pub(super) async fn start(
    setup: Setup<'_>,
    load: fn(&WorkerPoolSpec, &Path, GpuShare) -> Result<Model>,
) -> Result<Running> {
    let (spec, folder, publisher) = (
        setup.spec.clone(),
        setup.folder.to_owned(),
        setup.publisher.clone(),
    );
    let share = setup.gpu_share;
    let mut model = spawn_blocking(move || load(&spec, &folder, share)).await??;
    let (gpu, device) = model.gpu.take().unzip();
    let (size, block_size) = (
        setup.spec.kv_cache.device.unwrap_or(model.default_cache),
        setup.spec.kv_cache.block_size,
    );
    let (capacity, heard) = (
        model.block_bytes.capacity("kvCache.device", size)?,
        publisher.clone(),
    );
    let place = gpu.as_ref().map_or(Place::Host, Place::Gpu);
    let pool = BlockCache::at(place, capacity, model.block_bytes.stored, move |change| {
        heard.record(Tier::Device, change)
    })
    .with_context(|| format!("cannot allocate {size} for kvCache.device"))?;
    let description = Description {
        weights_digest: model.weights_digest,
        cache_identity: model.cache_identity,
        cache_groups: vec![CacheGroup {
            kind: "full_attention".into(),
            block_size,
            window: None,
        }],
        block_size: block_size as usize,
        vocab_size: model.vocab_size,
        max_tokens: model.context_length.min(capacity * block_size as usize),
        lends_blocks: true,
        guides_by_itself: false,
        devices: device.into_iter().collect(),
    };
    let store = setup.store(&description, pool.clone(), gpu, Some(model.block_bytes))?;
    let settings = Settings {
        block_size: block_size as usize,
        chunk_tokens: model.chunk_tokens,
        step_time: model.executor.prepare(&pool)?,
    };
    let scheduler = Scheduler::new(pool, store.tiers().clone(), settings);
    publisher.report([], |load| scheduler.report(load));
    publisher.with_rates(|rates| rates.transfer_token_seconds = model.transfer_token_seconds);
    let (outputs, commands, inbox) = (setup.outputs.clone(), setup.commands.clone(), setup.inbox);
    let step_loop = StepLoop {
        scheduler,
        executor: model.executor,
        store: store.clone(),
        publisher,
        outputs,
        commands,
        fetches: HashMap::new(),
    };
    Ok(Running {
        description,
        store,
        handle: spawn_blocking(move || step_loop.run(inbox)),
    })
}

impl StepLoop {
    fn run(mut self, mut inbox: mpsc::Receiver<Command>) -> Result<()> {
        let runtime = Handle::current();
        let mut awaited = None;
        let stall_detector = self.commands.stall_detector.clone();
        loop {
            stall_detector.beat();
            let mut accepted = Vec::new();
            let queued = (0..inbox.len()).map_while(|_| inbox.try_recv().ok());
            for command in awaited.take().into_iter().chain(queued) {
                self.apply(command, &mut accepted);
            }
            let shape = self.scheduler.plan(Instant::now());
            for fetch in self.scheduler.take_fetches() {
                self.start_fetch(fetch);
            }
            self.publisher
                .report(accepted, |load| self.scheduler.report(load));

            if let Some(shape) = shape {
                let started = Instant::now();
                let picks = self.executor.execute(
                    self.scheduler.batch().collect(),
                    shape,
                    &stall_detector,
                )?;
                self.scheduler.learn(shape, started.elapsed());
                self.deliver(picks, Instant::now());
            } else if self.scheduler.is_idle() {
                stall_detector.rest_unless(|| !inbox.is_empty());
                let Some(command) = inbox.blocking_recv() else {
                    bail!("nothing can send it commands")
                };
                awaited = Some(command);
            } else {
                awaited = runtime
                    .block_on(tokio::time::timeout(LEASE_CHECK, inbox.recv()))
                    .ok()
                    .flatten();
            }
        }
    }

    fn deliver(&mut self, picks: Vec<Pick>, now: Instant) {
        let mut outputs = self.scheduler.complete(
            &picks.iter().map(|pick| pick.token).collect::<Vec<_>>(),
            now,
        );
        for (output, pick) in outputs
            .iter_mut()
            .filter(|output| !output.tokens.is_empty())
            .zip(picks)
        {
            output.logprobs.extend(pick.logprobs);
            if let Some(failure) = pick.failure {
                self.scheduler.cancel(output.ticket);
                *output = Output::invalid(output.ticket, failure);
            }
        }
        self.outputs.deliver(outputs);
    }

    fn apply(&mut self, command: Command, accepted: &mut Vec<u64>) {
        match command {
            Command::Submit(request) => {
                accepted.push(request.ticket);
                self.scheduler.submit(*request);
            }
            Command::Cancel(ticket) => {
                self.fetches.remove(&ticket);
                self.scheduler.cancel(ticket);
            }
            Command::Fetched(fetch) => {
                self.fetches.remove(&fetch.ticket);
                self.scheduler.fetched(*fetch);
            }
            Command::Wake => {}
            Command::Clear { device, done } => {
                self.scheduler.clear(device);
                let _ = done.send(Ok(()));
            }
        }
    }

    fn start_fetch(&mut self, mut fetch: Fetch) {
        let (keep_going, stopped) = oneshot::channel();
        self.fetches.insert(fetch.ticket, keep_going);
        let (store, commands, span) = (
            self.store.clone(),
            self.commands.clone(),
            self.outputs.span(fetch.ticket),
        );
        let task = async move {
            tokio::select! {
                () = store.fill(&mut fetch) => {}
                _ = stopped => {}
            }
            commands.send(Command::Fetched(Box::new(fetch))).await;
        };
        tokio::spawn(task.instrument(span));
    }
}
