//! The loop that connects the scheduler to an executor, a clock and the rest of the worker.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use hashbrown::HashMap;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use super::{Command, Commands};
use crate::outputs::Outputs;
use crate::scheduler::{Fetch, Scheduler, Sequence, StepShape};
use crate::state::State;
use crate::store::Store;

/// How often a worker that holds requests but cannot run any looks for expired leases.
const LEASE_CHECK: Duration = Duration::from_millis(100);

pub(super) trait Executor: Send {
    /// Computes the batch, and returns a token for each sequence that asks for one, in order.
    fn execute(&mut self, batch: Vec<&mut Sequence>, shape: StepShape) -> Vec<u32>;
}

pub(super) struct StepLoop {
    pub scheduler: Scheduler,
    pub executor: Box<dyn Executor>,
    pub store: Store,
    pub state: State,
    pub outputs: Outputs,
    pub commands: Commands,
    /// Dropping an entry stops that fetch.
    pub fetches: HashMap<u64, oneshot::Sender<()>>,
}

impl StepLoop {
    pub fn run(mut self, mut inbox: mpsc::Receiver<Command>) -> Result<()> {
        let (runtime, epoch) = (Handle::current(), Instant::now());
        let mut awaited = None;
        loop {
            let mut accepted = Vec::new();
            let queued = (0..inbox.len()).map_while(|_| inbox.try_recv().ok());
            for command in awaited.take().into_iter().chain(queued) {
                self.apply(command, &mut accepted);
            }
            let shape = self.scheduler.plan(epoch.elapsed());
            for fetch in self.scheduler.take_fetches() {
                self.start_fetch(fetch);
            }
            self.state.report(accepted, |load| self.scheduler.report(load));

            if let Some(shape) = shape {
                let started = Instant::now();
                let sampled = self.executor.execute(self.scheduler.batch().collect(), shape);
                self.scheduler.learn(shape, started.elapsed());
                self.outputs.deliver(self.scheduler.complete(&sampled, epoch.elapsed()));
            } else if self.scheduler.is_idle() {
                let Some(command) = inbox.blocking_recv() else { bail!("nothing can send it commands") };
                awaited = Some(command);
            } else {
                awaited = runtime.block_on(tokio::time::timeout(LEASE_CHECK, inbox.recv())).ok().flatten();
            }
        }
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
                let _ = done.send(());
            }
        }
    }

    fn start_fetch(&mut self, mut fetch: Fetch) {
        let (keep_going, stopped) = oneshot::channel();
        self.fetches.insert(fetch.ticket, keep_going);
        let (store, commands, span) = (self.store.clone(), self.commands.clone(), self.outputs.span(fetch.ticket));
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
