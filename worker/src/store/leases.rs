//! Lets a pull follow a prefill that is still under way.

use std::time::Duration;

use hashbrown::HashMap;
use tokio::sync::watch;

/// The index of the first block that the prefill computed rather than found, once it has started.
pub(super) type Progress = watch::Receiver<Option<usize>>;

/// The prefills that a pull may wait for, by ticket.
#[derive(Clone, Default)]
pub struct Leases(watch::Sender<HashMap<u64, Progress>>);

impl Leases {
    pub fn open(&self, ticket: u64) -> Lease {
        let (progress, follower) = watch::channel(None);
        self.0.send_modify(|leases| drop(leases.insert(ticket, follower)));
        Lease { leases: self.clone(), ticket, progress }
    }

    /// A router starts both workers at once, so a pull can arrive a little before its prefill does.
    pub(super) async fn find(&self, ticket: u64, patience: Duration) -> Option<Progress> {
        let mut leases = self.0.subscribe();
        let found = tokio::time::timeout(patience, leases.wait_for(|leases| leases.contains_key(&ticket))).await;
        found.ok()?.ok()?.get(&ticket).cloned()
    }
}

/// Travels with a prefill request. Dropping it tells the pull that no more blocks will come.
pub struct Lease {
    leases: Leases,
    ticket: u64,
    progress: watch::Sender<Option<usize>>,
}

impl Lease {
    /// Only the first call counts. It also wakes the pull, for blocks that came from a cache.
    pub fn computing_from(&self, block: usize) {
        self.progress.send_if_modified(|first| first.is_none() && first.replace(block).is_none());
    }

    pub fn announce_progress(&self) {
        self.progress.send_modify(|_| {});
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.0.send_modify(|leases| drop(leases.remove(&self.ticket)));
    }
}
