//! Lets a pull follow a prefill that is still under way.

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::BlockSource;
use baton_protocol::BlockHash;
use hashbrown::HashMap;
use tokio::sync::watch;

/// A prompt's names, and its leading blocks.
type Loan = (Arc<[BlockHash]>, Arc<dyn BlockSource>);

#[derive(Clone, Default)]
pub(super) struct Progress {
    /// The index of the first block that the prefill computed rather than found, once it has started.
    pub first_fresh: Option<usize>,
    /// From an outside engine. Our own engines' blocks are found in the device pool.
    lent: Option<Loan>,
    /// From an engine that hands over by its own means: what its peer must be told.
    pub note: Option<String>,
}

/// The prefills that a pull may wait for, by ticket.
#[derive(Clone, Default)]
pub struct Leases(watch::Sender<HashMap<u64, watch::Receiver<Progress>>>);

impl Leases {
    pub fn open(&self, ticket: u64) -> Lease {
        let (progress, follower) = watch::channel(Progress::default());
        self.0
            .send_modify(|leases| drop(leases.insert(ticket, follower)));
        Lease {
            leases: self.clone(),
            ticket,
            progress,
        }
    }

    /// A router starts both workers at once, so a pull can arrive a little before its prefill does.
    pub(super) async fn find(
        &self,
        ticket: u64,
        patience: Duration,
    ) -> Option<watch::Receiver<Progress>> {
        let mut leases = self.0.subscribe();
        let found = tokio::time::timeout(
            patience,
            leases.wait_for(|leases| leases.contains_key(&ticket)),
        )
        .await;
        found.ok()?.ok()?.get(&ticket).cloned()
    }
}

/// Travels with a prefill request. Dropping it tells the pull that no more blocks will come.
pub struct Lease {
    leases: Leases,
    ticket: u64,
    progress: watch::Sender<Progress>,
}

impl Lease {
    /// Only the first call counts. It also wakes the pull, for blocks that came from a cache.
    pub fn computing_from(&self, block: usize) {
        self.progress
            .send_if_modified(|Progress { first_fresh, .. }| {
                first_fresh.is_none() && first_fresh.replace(block).is_none()
            });
    }

    pub fn announce_progress(&self) {
        self.progress.send_modify(|_| {});
    }

    pub fn lend(&self, prompt: &[BlockHash], blocks: Arc<dyn BlockSource>) {
        self.progress
            .send_modify(|progress| progress.lent = Some((prompt.into(), blocks)));
    }

    pub fn leave_note(&self, note: Option<String>) {
        self.progress.send_modify(|progress| progress.note = note);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A slow pull must not keep the blocks beyond the lease.
        self.progress.send_modify(|progress| progress.lent = None);
        self.leases
            .0
            .send_modify(|leases| drop(leases.remove(&self.ticket)));
    }
}

impl Progress {
    /// Copies a lent block, if it is there by now.
    pub fn copy(&self, index: usize, hash: BlockHash, bytes: &mut Vec<u8>) -> bool {
        let has_it = |(names, blocks): &&Loan| index < blocks.count() && names[index] == hash;
        self.lent
            .as_ref()
            .filter(has_it)
            .is_some_and(|(_, blocks)| blocks.copy(index, bytes))
    }
}
