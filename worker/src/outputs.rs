//! Carries an engine's outputs to the router that asked for them, without ever making the engine wait.

use std::sync::Arc;

use baton_protocol::wire::{Finish, Output, OutputBatch};
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Requests that a worker holds at once. Beyond it, they are refused.
const MAX_REQUESTS: usize = 8192;

/// The unsent outputs of one router. A request's outputs merge, so a slow router costs four bytes a token.
#[derive(Default)]
pub struct Outbox {
    unsent: Mutex<HashMap<u64, Output>>,
    filled: Notify,
}

impl Outbox {
    pub fn push(&self, output: Output) {
        match self.unsent.lock().entry(output.ticket) {
            Entry::Vacant(entry) => drop(entry.insert(output)),
            Entry::Occupied(mut entry) => entry.get_mut().absorb(output),
        }
    }

    pub fn flush(&self) {
        self.filled.notify_one();
    }

    pub async fn next_batch(&self) -> OutputBatch {
        loop {
            self.filled.notified().await;
            let outputs: Vec<_> = self
                .unsent
                .lock()
                .drain()
                .map(|(_, output)| output)
                .collect();
            if !outputs.is_empty() {
                return OutputBatch { outputs };
            }
        }
    }
}

pub struct Destination {
    pub outbox: Arc<Outbox>,
    /// The request's span, which carries its id.
    pub span: tracing::Span,
    pub evicted_prefix: u32,
}

/// The requests under way, by ticket.
#[derive(Clone, Default)]
pub struct Outputs(Arc<Mutex<HashMap<u64, Destination>>>);

impl Outputs {
    pub fn open(&self, ticket: u64, destination: Destination) -> Result<(), &'static str> {
        let mut requests = self.0.lock();
        if requests.len() >= MAX_REQUESTS {
            return Err("the worker's queue is full");
        }
        let Entry::Vacant(entry) = requests.entry(ticket) else {
            return Err("the ticket is in use");
        };
        entry.insert(destination);
        Ok(())
    }

    pub fn close(&self, ticket: u64) {
        self.0.lock().remove(&ticket);
    }

    /// Closes a router's requests, and returns their tickets.
    pub fn close_all(&self, outbox: &Arc<Outbox>) -> Vec<u64> {
        self.0
            .lock()
            .extract_if(|_, open| Arc::ptr_eq(&open.outbox, outbox))
            .map(|(ticket, _)| ticket)
            .collect()
    }

    pub fn is_open(&self, ticket: u64) -> bool {
        self.0.lock().contains_key(&ticket)
    }

    pub fn tickets(&self) -> Vec<u64> {
        self.0.lock().keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn span(&self, ticket: u64) -> tracing::Span {
        self.0
            .lock()
            .get(&ticket)
            .map_or_else(tracing::Span::none, |open| open.span.clone())
    }

    /// Sends one step's outputs, as one batch a router.
    pub fn deliver(&self, outputs: impl IntoIterator<Item = Output>) {
        let mut requests = self.0.lock();
        let mut touched: Vec<Arc<Outbox>> = Vec::new();
        for output in outputs {
            let (ticket, finish) = (output.ticket, output.finish());
            let Some(Destination {
                outbox,
                span,
                evicted_prefix,
            }) = requests.get(&ticket)
            else {
                continue;
            };
            outbox.push(Output {
                evicted_prefix: if output.reuse.is_some() {
                    *evicted_prefix
                } else {
                    0
                },
                ..output
            });
            if !touched.iter().any(|seen| Arc::ptr_eq(seen, outbox)) {
                touched.push(outbox.clone());
            }
            if finish != Finish::None {
                tracing::debug!(parent: span, ?finish, "finished");
            }
            // A lease stays open until its router cancels it or goes away.
            if !matches!(finish, Finish::None | Finish::Prefilled) {
                requests.remove(&ticket);
            }
        }
        touched.iter().for_each(|outbox| outbox.flush());
    }
}
