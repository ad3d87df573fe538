//! The one stream that carries all of this router's requests to a worker, and their outputs back.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use baton_protocol::wire::command::Action;
use baton_protocol::wire::{Cancel, Command, Finish, Output, OutputBatch, Start};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::mpsc::OwnedPermit;
use tokio::sync::{Notify, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::link::Client;

/// Each request keeps one place for its cancellation, so this also bounds the requests on a worker.
const COMMAND_QUEUE: usize = 8192;

pub struct Session {
    pub worker_id: String,
    pub(super) client: Client,
    commands: mpsc::Sender<Command>,
    mailboxes: Mutex<HashMap<u64, Arc<Mailbox>>>,
}

/// A request's unread outputs. They merge, so a slow client costs four bytes a token and delays nobody else.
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
        worker_id: &str,
    ) -> Result<(Arc<Self>, Streaming<OutputBatch>)> {
        let (commands, queue) = mpsc::channel(COMMAND_QUEUE);
        let outputs = client
            .generate(ReceiverStream::new(queue))
            .await
            .context("cannot open a request stream")?
            .into_inner();
        Ok((
            Arc::new(Self {
                worker_id: worker_id.to_owned(),
                client,
                commands,
                mailboxes: Mutex::default(),
            }),
            outputs,
        ))
    }

    pub(super) async fn relay(&self, mut batches: Streaming<OutputBatch>) -> Result<Infallible> {
        while let Some(batch) = batches.message().await.context("the connection broke")? {
            let mut mailboxes = self.mailboxes.lock();
            for output in batch.outputs {
                let (ticket, finish) = (output.ticket, output.finish());
                mailboxes
                    .get(&ticket)
                    .inspect(|mailbox| mailbox.put(output));
                // The worker has forgotten it, unless it holds a lease.
                if !matches!(finish, Finish::None | Finish::Prefilled) {
                    mailboxes.remove(&ticket);
                }
            }
        }
        bail!("it closed the request stream")
    }

    pub(super) fn fail_all(&self) {
        for (ticket, mailbox) in self.mailboxes.lock().drain() {
            mailbox.put(Output::refusal(ticket, "the connection was lost"));
        }
    }

    /// Makes room for a request. `None` if the worker has stopped reading, or has too many.
    pub(super) fn reserve(self: &Arc<Self>, ticket: u64) -> Option<Call> {
        let permit = || self.commands.clone().try_reserve_owned().ok();
        let (start, cancel, mailbox) =
            (Some(permit()?), Some(permit()?), Arc::<Mailbox>::default());
        self.mailboxes.lock().insert(ticket, mailbox.clone());
        Some(Call {
            session: self.clone(),
            ticket,
            mailbox,
            start,
            cancel,
        })
    }
}

/// One request on one worker. Dropping it cancels whatever the worker still does or holds for it.
pub struct Call {
    pub session: Arc<Session>,
    pub ticket: u64,
    mailbox: Arc<Mailbox>,
    start: Option<OwnedPermit<Command>>,
    cancel: Option<OwnedPermit<Command>>,
}

impl Call {
    pub(super) fn start(&mut self, start: Start) {
        if let Some(permit) = self.start.take() {
            permit.send(Command {
                ticket: self.ticket,
                action: Some(Action::Start(start)),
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
        let known_to_worker =
            self.session.mailboxes.lock().remove(&self.ticket).is_some() && self.start.is_none();
        if let Some(permit) = self.cancel.take().filter(|_| known_to_worker) {
            permit.send(Command {
                ticket: self.ticket,
                action: Some(Action::Cancel(Cancel {})),
            });
        }
    }
}
