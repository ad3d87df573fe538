//! Carries an engine's outputs to the router that asked for them. The engine never has to wait.

use std::sync::Arc;

use baton_protocol::wire::{Finish, Output, OutputBatch};
use baton_protocol::{Ticket, Tokens, trace};
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Requests that a worker holds at once. Beyond it, they are refused.
const MAX_REQUESTS: usize = 8192;
/// A prompt's scores or its vector come all at once, and many would be too large for a message.
const MAX_ENTRIES_IN_A_BATCH: usize = 64 << 10;

/// The unsent outputs of one router. A request's outputs merge, so a slow router costs four bytes
/// per token.
#[derive(Default)]
pub struct Outbox {
    unsent: Mutex<HashMap<Ticket, Output>>,
    filled: Notify,
}

impl Outbox {
    /// The output waits for the next [`Self::flush`].
    pub fn push(&self, output: Output) {
        match self.unsent.lock().entry(Ticket(output.ticket)) {
            Entry::Vacant(entry) => {
                entry.insert(output);
            }
            Entry::Occupied(mut entry) => entry.get_mut().absorb(output),
        }
    }

    pub fn flush(&self) {
        self.filled.notify_one();
    }

    pub async fn next_batch(&self) -> OutputBatch {
        loop {
            self.filled.notified().await;
            let outputs = self.take_batch();
            if !outputs.is_empty() {
                return OutputBatch { outputs };
            }
        }
    }

    fn take_batch(&self) -> Vec<Output> {
        let mut unsent = self.unsent.lock();
        let mut entries = 0;
        let fits = |_: &Ticket, output: &mut Output| {
            let has_room = entries < MAX_ENTRIES_IN_A_BATCH;
            entries += output.prompt_logprobs.len() + output.embedding.len();
            has_room
        };
        let batch = unsent.extract_if(fits).map(|(_, output)| output).collect();
        if !unsent.is_empty() {
            self.flush();
        }
        batch
    }
}

/// Where one request's outputs go.
pub struct Destination {
    pub outbox: Arc<Outbox>,
    /// The request's span, which carries its id.
    pub span: tracing::Span,
    /// How much of the prompt this worker remembers having evicted. It goes with the first output.
    pub evicted_prefix: Tokens,
}

/// The requests under way.
#[derive(Clone, Default)]
pub struct Outputs(Arc<Mutex<HashMap<Ticket, Destination>>>);

impl Outputs {
    pub fn open(&self, ticket: Ticket, destination: Destination) -> Result<(), &'static str> {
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

    pub fn close(&self, ticket: Ticket) {
        self.0.lock().remove(&ticket);
    }

    /// Closes a router's requests, and returns their tickets.
    pub fn close_all(&self, outbox: &Arc<Outbox>) -> Vec<Ticket> {
        self.0
            .lock()
            .extract_if(|_, destination| Arc::ptr_eq(&destination.outbox, outbox))
            .map(|(ticket, _)| ticket)
            .collect()
    }

    pub fn is_open(&self, ticket: Ticket) -> bool {
        self.0.lock().contains_key(&ticket)
    }

    pub fn tickets(&self) -> Vec<Ticket> {
        self.0.lock().keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn span(&self, ticket: Ticket) -> tracing::Span {
        match self.0.lock().get(&ticket) {
            Some(destination) => destination.span.clone(),
            None => tracing::Span::none(),
        }
    }

    /// Sends one step's outputs, as one batch per router.
    pub fn deliver(&self, outputs: impl IntoIterator<Item = Output>) {
        let mut requests = self.0.lock();
        let mut to_flush: Vec<Arc<Outbox>> = Vec::new();
        for mut output in outputs {
            let ticket = Ticket(output.ticket);
            let finish = output.finish();
            let Some(destination) = requests.get(&ticket) else {
                continue;
            };
            if output.reuse.is_some() {
                output.evicted_prefix = destination.evicted_prefix.0 as u32;
            }
            let outbox = &destination.outbox;
            outbox.push(output);
            if !to_flush.iter().any(|seen| Arc::ptr_eq(seen, outbox)) {
                to_flush.push(outbox.clone());
            }
            if finish != Finish::None {
                tracing::debug!(parent: &destination.span, ?finish, "finished");
            }
            if matches!(finish, Finish::Refused | Finish::Invalid) {
                trace::mark_failed(&destination.span, finish.as_str_name());
            }
            // A lease stays open until its router cancels it or goes away.
            if !matches!(finish, Finish::None | Finish::Prefilled) {
                requests.remove(&ticket);
            }
        }
        for outbox in to_flush {
            outbox.flush();
        }
    }
}
