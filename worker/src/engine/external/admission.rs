//! Lets each tenant's requests into the engine a few at a time, and takes them out again when
//! [`Shares`] says so.

use std::sync::{Arc, Weak};

use baton_protocol::{Ticket, Tokens};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::shares::{QueueOrder, Shares};
use crate::request::Request;

/// The most requests of one tenant that wait inside the engine. That keeps its steps full, while
/// one tenant's burst cannot bury another's request in its HTTP server.
const QUEUE_SLOTS: u32 = 64;
/// A request takes one slot for every so many tokens that it must compute.
const TOKENS_PER_SLOT: usize = 512;

pub struct Admission {
    order: QueueOrder,
    /// By tenant.
    queues: Mutex<HashMap<String, Weak<Semaphore>>>,
    shares: Mutex<Shares>,
    /// Wakes every request in the engine, so that those that must leave find out.
    preemptions: Notify,
}

/// A request's place among its tenant's waiting requests in the engine.
pub type QueueSlots = OwnedSemaphorePermit;

impl Admission {
    pub fn new(order: QueueOrder) -> Self {
        Self {
            order,
            queues: Mutex::default(),
            shares: Mutex::default(),
            preemptions: Notify::new(),
        }
    }

    /// A tenant's requests get their slots in the order in which they ask.
    pub async fn await_slots(&self, tenant: &str, uncomputed: Tokens) -> QueueSlots {
        let slots = uncomputed
            .0
            .div_ceil(TOKENS_PER_SLOT)
            .clamp(1, QUEUE_SLOTS as usize);
        let acquired = self.queue_of(tenant).acquire_many_owned(slots as u32).await;
        acquired.expect("the semaphore is never closed")
    }

    fn queue_of(&self, tenant: &str) -> Arc<Semaphore> {
        let mut queues = self.queues.lock();
        if let Some(queue) = queues.get(tenant).and_then(Weak::upgrade) {
            return queue;
        }
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::new(Semaphore::new(QUEUE_SLOTS as usize));
        queues.insert(tenant.to_owned(), Arc::downgrade(&queue));
        queue
    }

    /// For a request that is about to be sent.
    pub fn enter(
        self: &Arc<Self>,
        request: &Request,
        size: Tokens,
        slots: Option<QueueSlots>,
    ) -> Share {
        let Request {
            ticket,
            ref tenant,
            standing,
            ..
        } = *request;
        let rank = self
            .shares
            .lock()
            .add(ticket, tenant, standing, size, self.order);
        Share {
            admission: self.clone(),
            ticket,
            rank,
            slots,
        }
    }

    pub fn preempt_for_waiting_tenants(&self) {
        let victims = self.shares.lock().preempt();
        if !victims.is_empty() {
            self.preemptions.notify_waiters();
        }
    }
}

/// A request's part of its tenant's share, for as long as the engine has it.
pub struct Share {
    admission: Arc<Admission>,
    ticket: Ticket,
    rank: u64,
    slots: Option<QueueSlots>,
}

impl Share {
    /// `None` if the engine takes none.
    pub fn priority(&self) -> Option<u64> {
        (self.admission.order == QueueOrder::Priority).then_some(self.rank)
    }

    pub fn note_waiting(&self) {
        self.admission.shares.lock().note_waiting(self.ticket);
    }

    pub fn note_admitted(&mut self) {
        self.slots = None;
        self.admission.shares.lock().note_admitted(self.ticket);
    }

    pub fn set_preemptible(&self, is_preemptible: bool) {
        self.admission
            .shares
            .lock()
            .set_preemptible(self.ticket, is_preemptible);
    }

    /// Returns when the request must leave the engine.
    pub async fn preempted(&self) {
        loop {
            let notified = self.admission.preemptions.notified();
            if self.admission.shares.lock().is_leaving(self.ticket) {
                return;
            }
            notified.await;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.admission.shares.lock().remove(self.ticket);
    }
}
