//! Carries out the worker's commands, with one task per request.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_protocol::Ticket;
use hashbrown::HashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use super::engine::ExternalEngine;
use super::request::RequestTask;
use crate::command::Command;
use crate::request::Request;

struct Dispatcher {
    engine: Arc<ExternalEngine>,
    tasks: JoinSet<()>,
    requests: HashMap<Ticket, RequestHandle>,
}

/// Aborting a request's task drops its guards, which frees all that it holds.
struct RequestHandle {
    task: AbortHandle,
    is_prefill: bool,
}

/// Returns when nothing can send commands any more.
pub async fn run_commands(engine: Arc<ExternalEngine>, mut inbox: mpsc::Receiver<Command>) {
    let mut dispatcher = Dispatcher {
        engine,
        tasks: JoinSet::new(),
        requests: HashMap::new(),
    };
    loop {
        tokio::select! {
            command = inbox.recv() => match command {
                Some(command) => dispatcher.run(command),
                None => return,
            },
            Some(_) = dispatcher.tasks.join_next() => {
                dispatcher.requests.retain(|_, request| !request.task.is_finished());
            }
        }
    }
}

impl Dispatcher {
    fn run(&mut self, command: Command) {
        match command {
            Command::Submit(request) => self.submit(*request),
            // Followers may still be sending their parts. The router cancels at the first token.
            Command::Pulled(_) if !self.engine.followers.is_empty() => {}
            Command::Cancel(ticket) | Command::Pulled(ticket) => {
                if let Some(request) = self.requests.remove(&ticket) {
                    request.task.abort();
                }
            }
            Command::Clear { device, done } => self.clear(device, done),
            Command::PrefillSettled { .. } | Command::Fetched(..) | Command::Wake => {}
        }
    }

    fn submit(&mut self, request: Request) {
        let ticket = request.ticket;
        let is_prefill = request.lease.is_some();
        let span = self.engine.outputs.span(ticket);
        let task = RequestTask::new(self.engine.clone(), request);
        let task = self.tasks.spawn(task.run().instrument(span));
        self.requests
            .insert(ticket, RequestHandle { task, is_prefill });
    }

    fn clear(&mut self, clears_device: bool, done: oneshot::Sender<Result<()>>) {
        self.engine.clears.send_replace(());
        if !clears_device {
            let _ = done.send(Ok(()));
            return;
        }
        // Their decode workers compute the prompts instead.
        for request in self.requests.values().filter(|request| request.is_prefill) {
            request.task.abort();
        }
        self.engine.mirror.lock().start_over();
        self.engine.give_up_copies(Duration::ZERO);
        let engine = self.engine.clone();
        self.tasks.spawn(async move {
            let _ = done.send(engine.reset_cache().await);
        });
    }
}
