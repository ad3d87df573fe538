//! Copies on their way from the device to the tiers. They hold their device blocks only while the
//! engine can spare them. Nothing here reads a clock.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use baton_protocol::wire::Tier;
use baton_protocol::{BlockHash, EvictionHint, Rank};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::level::{Event, Listener};
use crate::source::BlockSource;
use crate::staging::StagingBuffer;

/// Beyond it, writes are left out. A later request for the same prompt makes up for them.
const MAX_QUEUED_WRITES: usize = 1024;

/// The blocks that all tiers are asked to store.
pub(super) struct Offload {
    /// From the start of the prompt, so that a tier can treat the whole prefix as recently used.
    hashes: Vec<BlockHash>,
    /// The index of the first block to store.
    from: usize,
    hint: EvictionHint,
    queued_at: Instant,
    /// For each block from `from` on, whether some tier has it.
    is_stored: Vec<AtomicBool>,
}

impl Offload {
    pub fn new(
        hashes: &[BlockHash],
        from: usize,
        hint: EvictionHint,
        now: Instant,
        is_stored: impl Fn(BlockHash) -> bool,
    ) -> Self {
        let flag = |hash: &BlockHash| AtomicBool::new(is_stored(*hash));
        Self {
            hashes: hashes.to_vec(),
            from,
            hint,
            queued_at: now,
            is_stored: hashes[from..].iter().map(flag).collect(),
        }
    }
}

/// One tier's share of an offload.
pub(super) struct PendingWrite {
    offload: Arc<Offload>,
    /// The whole prefix, so that letting go keeps the device's order of eviction. `None` once the
    /// write has been abandoned.
    source: Mutex<Option<Arc<dyn BlockSource>>>,
    progress: AtomicUsize,
    listener: Listener,
}

impl PendingWrite {
    /// From the start of the prompt.
    pub fn hashes(&self) -> &[BlockHash] {
        &self.offload.hashes
    }

    /// For each of those.
    pub fn ranks(&self, tier: Tier) -> impl Iterator<Item = Rank> {
        self.offload.hint.ranks(tier, self.offload.queued_at)
    }

    /// Which of those are to be stored.
    pub fn indices(&self) -> Range<usize> {
        self.offload.from..self.offload.hashes.len()
    }

    /// `None` once the write has been abandoned. It must not be kept while a disk or a server is
    /// waited for, since it holds the device blocks.
    pub fn source(&self) -> Option<Arc<dyn BlockSource>> {
        self.note_progress();
        self.source.lock().clone()
    }

    /// Fills the buffer with these blocks, and says whether the write still had them. It blocks.
    pub fn download(&self, indices: &[usize], buffer: &mut StagingBuffer) -> io::Result<bool> {
        let Some(source) = self.source() else {
            return Ok(false);
        };
        buffer.download(source.as_ref(), indices)?;
        Ok(true)
    }

    pub fn is_abandoned(&self) -> bool {
        self.source.lock().is_none()
    }

    /// A number that grows for as long as the write has not stalled.
    pub fn progress(&self) -> usize {
        self.progress.load(Relaxed)
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    pub fn note_stored(&self, index: usize) {
        let was_stored = self.offload.is_stored[index - self.offload.from].swap(true, Relaxed);
        if !was_stored {
            (self.listener)(Event::Offloaded);
        }
    }

    /// Lets go of the device blocks, and says whether it still had them.
    fn abandon(&self) -> bool {
        let source = self.source.lock().take();
        source.is_some()
    }
}

/// One tier's writes, oldest first.
pub(super) struct WriteQueue {
    /// The first is under way.
    writes: Mutex<VecDeque<Arc<PendingWrite>>>,
    pushed: Notify,
    listener: Listener,
}

impl WriteQueue {
    pub fn new(listener: Listener) -> Self {
        Self {
            writes: Mutex::default(),
            pushed: Notify::new(),
            listener,
        }
    }

    pub fn push(&self, offload: Arc<Offload>, blocks: Arc<dyn BlockSource>) {
        let mut writes = self.writes.lock();
        if writes.len() < MAX_QUEUED_WRITES {
            writes.push_back(Arc::new(PendingWrite {
                offload,
                source: Mutex::new(Some(blocks)),
                progress: AtomicUsize::new(0),
                listener: self.listener.clone(),
            }));
            self.pushed.notify_one();
        }
    }

    /// Waits for a write, and leaves it in the queue until [`Self::finish_first`].
    pub async fn first(&self) -> Arc<PendingWrite> {
        loop {
            if let Some(write) = self.writes.lock().front() {
                return write.clone();
            }
            self.pushed.notified().await;
        }
    }

    pub fn finish_first(&self) {
        let finished = self.writes.lock().pop_front();
        if let Some(write) = finished {
            write.abandon();
        }
        (self.listener)(Event::Released);
    }

    /// Takes the device blocks from all writes, and says whether any still had them.
    pub fn abandon_all(&self) -> bool {
        self.abandon_while(|_| true)
    }

    /// As [`Self::abandon_all`], but only from writes that are at least `age` old at `now`.
    pub fn abandon_older_than(&self, age: Duration, now: Instant) -> bool {
        self.abandon_while(|offload| now.duration_since(offload.queued_at) >= age)
    }

    fn abandon_while(&self, is_due: impl Fn(&Offload) -> bool) -> bool {
        let mut released = false;
        for write in self.writes.lock().iter() {
            if !is_due(&write.offload) {
                break;
            }
            released |= write.abandon();
        }
        if released {
            (self.listener)(Event::Released);
        }
        released
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.writes.lock().is_empty()
    }
}
