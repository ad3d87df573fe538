//! The one stream that carries all of this router's requests to a worker, and their outputs back.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use baton_protocol::wire::command::Action;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::worker_client::WorkerClient;
use baton_protocol::wire::{
    Cancel, Command, EvictionHint, Finish, Hello, Output, OutputBatch, Source, Spending, Start,
};
use baton_protocol::{FleetToken, Ticket, logit_bias};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::mpsc::OwnedPermit;
use tokio::sync::{Notify, mpsc};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use super::order::{Order, Task};
use crate::discovery::Endpoint;

/// Each request keeps one place for its cancellation, so this also bounds the requests on a worker.
const COMMAND_QUEUE: usize = 8192;

pub(super) type Client = WorkerClient<InterceptedService<Channel, FleetToken>>;

pub struct Session {
    pub worker_id: String,
    pub pool: String,
    pub(super) client: Client,
    commands: mpsc::Sender<QueuedCommand>,
    calls: Mutex<Calls>,
}

#[derive(Default)]
struct Calls {
    mailboxes: HashMap<Ticket, Arc<Mailbox>>,
    ending: Option<Ending>,
    /// When the latest probe that the worker has answered was sent.
    last_seen_alive: Option<Instant>,
}

/// How a session ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// The worker had said that it was shutting down.
    Drained,
    /// The worker died, froze or stalled, or was cut off.
    Crashed,
}

struct QueuedCommand {
    ticket: Ticket,
    action: QueuedAction,
}

/// It becomes a message only when the connection is ready for it.
enum QueuedAction {
    Start(Box<QueuedStart>),
    Probe,
    Spending(Spending),
    Cancel,
}

pub(super) struct QueuedStart {
    pub order: Order,
    pub task: Task,
    pub peer: Option<Source>,
    pub eviction_hint: Option<EvictionHint>,
}

impl QueuedCommand {
    fn into_message(self) -> Command {
        let action = match self.action {
            QueuedAction::Start(start) => Action::Start(Start {
                eviction_hint: start.eviction_hint,
                ..start.order.into_message(start.task, start.peer)
            }),
            // Every version of the worker refuses a request that has no work, and does so at once.
            QueuedAction::Probe => Action::Start(Start::default()),
            QueuedAction::Spending(spending) => Action::Spending(spending),
            QueuedAction::Cancel => Action::Cancel(Cancel {}),
        };
        Command {
            ticket: self.ticket.0,
            action: Some(action),
        }
    }
}

/// For an older worker, which would ignore packed biases.
fn unpack_logit_bias(message: &mut Command) {
    if let Some(Action::Start(start)) = &mut message.action
        && let Some(Work::Decode(decode)) = &mut start.work
        && let Some(sampling) = &mut decode.sampling
    {
        let packed = std::mem::take(&mut sampling.packed_logit_bias);
        sampling.logit_bias = logit_bias::unpack(&packed).collect();
    }
}

/// A request's unread outputs. They merge, so a slow client costs four bytes per token and delays
/// nobody else.
#[derive(Default)]
struct Mailbox {
    unread: Mutex<Option<Output>>,
    filled: Notify,
}

impl Mailbox {
    fn put(&self, output: Output) {
        match &mut *self.unread.lock() {
            Some(unread) => unread.absorb(output),
            empty => *empty = Some(output),
        }
        self.filled.notify_one();
    }
}

impl Session {
    pub(super) async fn open(
        mut client: Client,
        endpoint: &Endpoint,
        hello: &Hello,
    ) -> Result<(Arc<Self>, Streaming<OutputBatch>)> {
        let (commands, queue) = mpsc::channel(COMMAND_QUEUE);
        let reads_packed_logit_bias = hello.reads_packed_logit_bias;
        let messages = ReceiverStream::new(queue).map(move |command: QueuedCommand| {
            let mut message = command.into_message();
            if !reads_packed_logit_bias {
                unpack_logit_bias(&mut message);
            }
            message
        });
        let outputs = client
            .generate(messages)
            .await
            .context("cannot open a request stream")?
            .into_inner();
        let session = Self {
            worker_id: endpoint.id.clone(),
            pool: endpoint.pool.clone(),
            client,
            commands,
            calls: Mutex::default(),
        };
        Ok((Arc::new(session), outputs))
    }

    /// Passes outputs to their requests until the stream ends.
    pub(super) async fn relay(&self, mut batches: Streaming<OutputBatch>) -> Result<Infallible> {
        while let Some(batch) = batches.message().await.context("the connection broke")? {
            let mailboxes = &mut self.calls.lock().mailboxes;
            for output in batch.outputs {
                let ticket = Ticket(output.ticket);
                // After any other finish, the worker has forgotten the request.
                let stays_open = matches!(output.finish(), Finish::None | Finish::Prefilled);
                if let Some(mailbox) = mailboxes.get(&ticket) {
                    mailbox.put(output);
                }
                if !stays_open {
                    mailboxes.remove(&ticket);
                }
            }
        }
        bail!("it closed the request stream")
    }

    /// Fails every request that the worker still has.
    pub(super) fn end(&self, ending: Ending) {
        let mut calls = self.calls.lock();
        calls.ending = Some(ending);
        for (ticket, mailbox) in calls.mailboxes.drain() {
            mailbox.put(Output::refusal(ticket.0, "the connection was lost"));
        }
    }

    pub fn has_ended(&self) -> bool {
        self.calls.lock().ending.is_some()
    }

    pub fn has_crashed(&self) -> bool {
        self.calls.lock().ending == Some(Ending::Crashed)
    }

    pub fn last_seen_alive(&self) -> Option<Instant> {
        self.calls.lock().last_seen_alive
    }

    /// Returns when the worker has shown that it was alive after `time`, or the session has ended.
    /// A session that is full is not probed.
    pub async fn probe(self: &Arc<Self>, time: Instant) {
        if self.last_seen_alive() > Some(time) {
            return;
        }
        let Some(mut call) = self.reserve(random_ticket()) else {
            return;
        };
        let sent = Instant::now();
        call.send_first(QueuedAction::Probe);
        call.next().await;
        let mut calls = self.calls.lock();
        if calls.ending.is_none() {
            calls.last_seen_alive = calls.last_seen_alive.max(Some(sent));
        }
    }

    /// Returns whether there was room for it.
    pub(super) fn relay_spending(&self, spending: Spending) -> bool {
        let command = QueuedCommand {
            ticket: Ticket(0),
            action: QueuedAction::Spending(spending),
        };
        self.commands.try_send(command).is_ok()
    }

    /// Makes room for a request. `None` if the worker has gone, reads nothing or has too many.
    pub(super) fn reserve(self: &Arc<Self>, ticket: Ticket) -> Option<Call> {
        let start = self.commands.clone().try_reserve_owned().ok()?;
        let cancel = self.commands.clone().try_reserve_owned().ok()?;
        let mailbox = Arc::<Mailbox>::default();
        let mut calls = self.calls.lock();
        if calls.ending.is_some() {
            return None;
        }
        calls.mailboxes.insert(ticket, mailbox.clone());
        Some(Call {
            session: self.clone(),
            ticket,
            mailbox,
            start: Some(start),
            cancel: Some(cancel),
        })
    }
}

pub(super) fn random_ticket() -> Ticket {
    Ticket(fastrand::u64(1..))
}

/// One request on one worker. Dropping it cancels whatever the worker still does or holds for it.
pub(super) struct Call {
    pub session: Arc<Session>,
    pub ticket: Ticket,
    mailbox: Arc<Mailbox>,
    start: Option<OwnedPermit<QueuedCommand>>,
    cancel: Option<OwnedPermit<QueuedCommand>>,
}

impl Call {
    pub fn start(&mut self, start: QueuedStart) {
        self.send_first(QueuedAction::Start(Box::new(start)));
    }

    fn send_first(&mut self, action: QueuedAction) {
        if let Some(permit) = self.start.take() {
            permit.send(QueuedCommand {
                ticket: self.ticket,
                action,
            });
        }
    }

    /// Everything that has arrived since the last call.
    pub async fn next(&self) -> Output {
        loop {
            if let Some(output) = self.try_next() {
                return output;
            }
            self.mailbox.filled.notified().await;
        }
    }

    pub fn try_next(&self) -> Option<Output> {
        self.mailbox.unread.lock().take()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mailbox = self.session.calls.lock().mailboxes.remove(&self.ticket);
        let is_known_to_worker = mailbox.is_some() && self.start.is_none();
        if is_known_to_worker && let Some(permit) = self.cancel.take() {
            permit.send(QueuedCommand {
                ticket: self.ticket,
                action: QueuedAction::Cancel,
            });
        }
    }
}
