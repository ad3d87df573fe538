//! A released vLLM, as this worker's child.
//!
//! ```text
//! requests ──HTTP──▶ vLLM ──ZeroMQ──▶ events ──▶ the state stream
//!    ▲                │ └──metrics──▶ load
//!    └── connector ◀──┘      blocks are copied straight from and to its tensors
//! ```

mod arguments;
mod cache;
mod client;
mod connector;
mod events;
mod load;
mod metrics;
mod process;
mod request;
mod start;
mod vigil;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use baton_blocks::outside::OutsideCache;
use baton_protocol::Ticket;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

pub use self::arguments::check;
use self::client::Client;
use self::connector::Connector;
use self::events::{Follower, Mirror};
use self::load::{Accounts, Active};
pub use self::start::start;
use crate::command::Command;
use crate::outputs::Outputs;
use crate::reporter::Reporter;
use crate::request::{Request, Work};
use crate::stall_detector::StallDetector;
use crate::store::Store;

/// The pauses before each attempt at a reset. Blocks that a copy or a NIXL lease holds make one fail.
const RESET_PAUSES_MILLIS: [u64; 6] = [0, 200, 500, 1000, 2000, 4000];

struct Engine {
    client: Client,
    connector: Arc<Connector>,
    has_connector: bool,
    /// Of the process that schedules.
    pid: Option<u32>,
    /// `None` if its blocks cannot be copied.
    cache: Option<Arc<OutsideCache>>,
    mirror: Mutex<Mirror>,
    accounts: Mutex<Accounts>,
    block_size: usize,
    uses_nixl: bool,
    store: Store,
    reporter: Reporter,
    outputs: Outputs,
    stall_detector: StallDetector,
    cleared: watch::Sender<()>,
    has_work: Notify,
}

/// Takes a request off the accounts, however it ends.
struct Listed(Arc<Engine>, Ticket);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0
            .account(None, |accounts| _ = accounts.active.remove(&self.1));
    }
}

impl Engine {
    async fn run(self: Arc<Self>, inbox: mpsc::Receiver<Command>, sockets: &Path) {
        let [endpoint, replay_endpoint] = [arguments::EVENTS_SOCKET, arguments::REPLAY_SOCKET]
            .map(|name| format!("ipc://{}", sockets.join(name).display()));
        tokio::select! {
            never = Follower { mirror: &self.mirror, endpoint, replay_endpoint, next: 0 }.run() => match never {},
            never = self.follow_metrics() => match never {},
            never = self.keep_vigil() => match never {},
            () = self.obey(inbox) => {}
        }
    }

    async fn obey(self: &Arc<Self>, mut inbox: mpsc::Receiver<Command>) {
        // Each with whether it is a prefill.
        let mut jobs: HashMap<Ticket, (AbortHandle, bool)> = HashMap::new();
        let mut tasks = JoinSet::new();
        loop {
            let command = tokio::select! {
                command = inbox.recv() => command,
                Some(_) = tasks.join_next() => {
                    jobs.retain(|_, (job, _)| !job.is_finished());
                    continue;
                }
            };
            match command {
                Some(Command::Submit(request)) => {
                    let (ticket, is_prefill) = (request.ticket, request.lease.is_some());
                    jobs.insert(ticket, (tasks.spawn(self.submit(*request)), is_prefill));
                }
                Some(Command::Cancel(ticket)) => jobs
                    .remove(&ticket)
                    .into_iter()
                    .for_each(|(job, _)| job.abort()),
                Some(Command::Clear { device, done }) => {
                    self.cleared.send_replace(());
                    if device {
                        // Their decode workers compute the prompts instead.
                        jobs.values()
                            .filter(|(_, is_prefill)| *is_prefill)
                            .for_each(|(job, _)| job.abort());
                        self.mirror.lock().start_over();
                        self.store.tiers().release_device_blocks();
                    }
                    let engine = self.clone();
                    tasks.spawn(async move {
                        drop(done.send(if device { engine.reset().await } else { Ok(()) }))
                    });
                }
                Some(Command::PrefillSettled { .. } | Command::Fetched(..) | Command::Wake) => {}
                None => return,
            }
        }
    }

    fn submit(self: &Arc<Self>, request: Request) -> impl Future<Output = ()> + use<> {
        let (ticket, prompt_tokens) = (request.ticket, request.prompt.len());
        let (generates, is_handed_over) = match &request.work {
            Work::Decode(decode) => (true, decode.prefill.is_some()),
            Work::Prefill { .. } => (false, false),
        };
        let cached = self.mirror.lock().count_prefix(&request.hashes) * self.block_size;
        let uncached_tokens = if is_handed_over {
            0
        } else {
            prompt_tokens - cached
        };
        self.account(Some(ticket), |accounts| {
            accounts.requests += 1;
            accounts.active.insert(
                ticket,
                Active {
                    prompt_tokens,
                    uncached_tokens,
                    generates,
                    is_with_vllm: false,
                },
            );
        });
        let (listed, job) = (
            Listed(self.clone(), ticket),
            request::Job::new(self.clone(), request),
        );
        let run = async move {
            job.run().await;
            drop(listed);
        };
        run.instrument(self.outputs.span(ticket))
    }

    /// vLLM resets only while nothing holds a block, so after the first attempt it preempts what is running.
    async fn reset(&self) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for pause in RESET_PAUSES_MILLIS {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            outcome = self.client.reset_prefix_cache(pause > 0).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}
