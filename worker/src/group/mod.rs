//! The pods of a worker that spans nodes: a leader, which routers know, and its followers.
//!
//! ```text
//! follower ──Join──▶ leader     once both have the model
//!          ◀─Start──            when all have joined, each starts its part of the engine
//!          ──Ready─▶
//!          ◀Serving─            when all are ready
//! ```
//!
//! A group lives and dies as one. Every member exits when a link breaks, and they form a new group
//! when they have been restarted. A worker on one node is a leader without followers.

mod calls;
mod follower;
mod leader;
mod link;
mod messages;

use std::sync::Arc;

use anyhow::Result;

pub use self::calls::{Call, Hold, IncomingCall};
pub use self::follower::{Follower, Following};
pub use self::leader::{FollowerLink, Leader, Leading};
use self::link::Lifecycle;
pub use self::messages::{Joining, Readiness, Rendezvous, Topic};
use crate::process_tree::ProcessTree;

/// This pod's place in its group.
#[derive(Clone)]
pub enum Group {
    Leader(Arc<Leader>),
    Follower(Arc<Follower>),
}

impl Group {
    /// The leader is member 0.
    pub fn member(&self) -> usize {
        match self {
            Self::Leader(_) => 0,
            Self::Follower(follower) => follower.member,
        }
    }

    /// `None` for a worker on one node.
    pub fn rendezvous(&self) -> Option<&Rendezvous> {
        match self {
            Self::Leader(leader) => leader.rendezvous.as_ref(),
            Self::Follower(follower) => Some(&follower.rendezvous),
        }
    }

    /// In the order of their numbers. A follower has none.
    pub fn followers(&self) -> &[Arc<FollowerLink>] {
        match self {
            Self::Leader(leader) => &leader.followers,
            Self::Follower(_) => &[],
        }
    }

    fn lifecycle(&self) -> &Lifecycle {
        match self {
            Self::Leader(leader) => &leader.lifecycle,
            Self::Follower(follower) => &follower.lifecycle,
        }
    }

    /// From now on the other members hear what this process and its descendants do.
    pub fn share_activity_of(&self, engine_pid: u32) {
        self.lifecycle().engine_pid.get_or_init(|| engine_pid);
    }

    /// The engine's processes on the other nodes.
    pub fn other_processes(&self) -> ProcessTree {
        self.lifecycle().processes_except(self.member())
    }

    /// Says that this member can serve, and returns when all can. The leader gets what each
    /// follower has said.
    pub async fn await_all_ready(&self, own: Readiness) -> Result<Vec<Readiness>> {
        match self {
            Self::Leader(leader) => leader.await_all_ready(&own).await,
            Self::Follower(follower) => {
                follower.await_all_ready(own).await;
                Ok(Vec::new())
            }
        }
    }

    /// Returns when a member has been lost.
    pub async fn broken(&self) -> anyhow::Error {
        self.lifecycle().broken().await
    }

    /// Tells every member to drain.
    pub fn leave(&self) {
        self.lifecycle().leaving.cancel();
    }

    /// Returns when any member has been told to stop.
    pub async fn leaving(&self) {
        self.lifecycle().leaving.cancelled().await;
    }

    /// Says that this member's requests have finished, and returns when all members' have.
    pub async fn await_all_drained(&self) {
        match self {
            Self::Leader(leader) => leader.await_all_drained().await,
            Self::Follower(follower) => follower.await_all_drained().await,
        }
    }
}
