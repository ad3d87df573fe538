//! The simulated fleet, and the policies that can place requests on it.

use std::fmt;

use baton_crds::Disaggregation;
use baton_protocol::wire::Role;
use baton_protocol::{BlockSize, Blocks, Tokens};
use baton_routing::Slot;
use baton_worker::Timing;

use crate::peers::PeerPolicy;

pub struct Setup {
    /// In all. At least one of them must decode.
    pub workers: u16,
    /// How many of them have the role `Prefill`.
    pub prefill_workers: u16,
    /// For [`Policy::Cost`]. The other policies always use a prefill worker if there is one.
    pub disaggregation: Disaggregation,
    /// Per worker.
    pub cache_size: Tokens,
    pub block_size: BlockSize,
    /// How many times faster than recorded the requests arrive.
    pub arrival_speedup: f64,
    /// How many times faster than the timing model the workers are.
    pub engine_speedup: f64,
    /// Whether [`Policy::Cost`] may pull a prefix from a peer.
    pub may_pull: bool,
}

impl Setup {
    /// Per worker.
    pub fn cache_blocks(&self) -> Blocks {
        self.block_size.complete_blocks(self.cache_size)
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> {
        (0..self.workers).map(Slot)
    }

    pub(crate) fn role(&self, slot: Slot) -> Role {
        if slot.0 < self.prefill_workers {
            Role::Prefill
        } else {
            Role::Both
        }
    }

    pub(crate) fn timing(&self) -> Timing {
        Timing::new(self.engine_speedup)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// Baton's placement.
    Cost,
    Peer(PeerPolicy),
}

impl Policy {
    pub const ALL: [Self; 5] = [
        Self::Cost,
        Self::Peer(PeerPolicy::RoundRobin),
        Self::Peer(PeerPolicy::Dynamo),
        Self::Peer(PeerPolicy::LlmD),
        Self::Peer(PeerPolicy::Lmetric),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cost => "cost",
            Self::Peer(PeerPolicy::RoundRobin) => "round-robin",
            Self::Peer(PeerPolicy::Dynamo) => "dynamo",
            Self::Peer(PeerPolicy::LlmD) => "llm-d",
            Self::Peer(PeerPolicy::Lmetric) => "lmetric",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl serde::Serialize for Policy {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
