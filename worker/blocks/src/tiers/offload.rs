//! Copies on their way from the device to one tier. They hold their device blocks only while the engine can spare them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use baton_protocol::BlockHash;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Event, Listener};
use crate::BlockSource;

/// Beyond it, copies are left out. A later request for the same prompt makes up for them.
const QUEUE_LIMIT: usize = 1024;

/// What all tiers are asked to store.
pub(super) struct Order {
    /// From the start of the prompt, so that a tier can treat the whole prefix as recently used.
    pub hashes: Vec<BlockHash>,
    pub from: usize,
    pub queued: Instant,
    /// For each block from `from` on, whether some tier has it.
    stored: Vec<AtomicBool>,
}

impl Order {
    pub fn new(
        hashes: &[BlockHash],
        from: usize,
        queued: Instant,
        is_stored: impl Fn(&BlockHash) -> bool,
    ) -> Arc<Self> {
        let stored = hashes[from..]
            .iter()
            .map(|hash| AtomicBool::new(is_stored(hash)))
            .collect();
        Arc::new(Self {
            hashes: hashes.to_vec(),
            from,
            queued,
            stored,
        })
    }
}

/// One tier's share of an order.
pub(super) struct Job {
    pub order: Arc<Order>,
    /// The whole prefix, so that letting go keeps the device's order of eviction.
    source: Mutex<Option<Arc<dyn BlockSource>>>,
    /// Grows as the job gets on.
    pub progress: AtomicUsize,
    listener: Listener,
}

impl Job {
    /// `None` once the job has been abandoned. No I/O may wait while this is held.
    pub fn source(&self) -> Option<Arc<dyn BlockSource>> {
        self.progress.fetch_add(1, Relaxed);
        self.source.lock().clone()
    }

    pub fn copy(&self, index: usize, buffer: &mut Vec<u8>) -> bool {
        self.source()
            .is_some_and(|blocks| blocks.copy(index, buffer))
    }

    pub fn is_abandoned(&self) -> bool {
        self.source.lock().is_none()
    }

    pub fn note_stored(&self, index: usize) {
        if !self.order.stored[index - self.order.from].swap(true, Relaxed) {
            (self.listener)(Event::Offloaded);
        }
    }
}

pub(super) struct Queue {
    /// The first is under way.
    jobs: Mutex<VecDeque<Arc<Job>>>,
    filled: Notify,
    listener: Listener,
}

impl Queue {
    pub fn new(listener: Listener) -> Self {
        Self {
            jobs: Mutex::default(),
            filled: Notify::new(),
            listener,
        }
    }

    pub fn push(&self, order: Arc<Order>, blocks: Arc<dyn BlockSource>) {
        let mut jobs = self.jobs.lock();
        if jobs.len() < QUEUE_LIMIT {
            let (source, listener) = (Mutex::new(Some(blocks)), self.listener.clone());
            jobs.push_back(Arc::new(Job {
                order,
                source,
                progress: 0.into(),
                listener,
            }));
            self.filled.notify_one();
        }
    }

    pub async fn first(&self) -> Arc<Job> {
        loop {
            if let Some(job) = self.jobs.lock().front() {
                return job.clone();
            }
            self.filled.notified().await;
        }
    }

    pub fn finish_first(&self) {
        let finished = self.jobs.lock().pop_front();
        finished.inspect(|job| drop(job.source.lock().take()));
        (self.listener)(Event::Released);
    }

    pub fn abandon_all(&self) -> bool {
        self.abandon(|_| true)
    }

    /// Takes the device blocks from the oldest jobs while `is_old` holds, and says whether any still had them.
    pub fn abandon(&self, is_old: impl Fn(&Order) -> bool) -> bool {
        let jobs = self.jobs.lock();
        let old = jobs.iter().take_while(|job| is_old(&job.order));
        let any = old.filter_map(|job| job.source.lock().take()).count() > 0;
        if any {
            (self.listener)(Event::Released);
        }
        any
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.jobs.lock().is_empty()
    }
}
