//! The simulated fleet, and the policies that can place requests on it.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use baton_crds::{Autoscaling, Disaggregation, Targets};
use baton_protocol::{BlockSize, Blocks, Tokens};
use baton_routing::PerTier;

use crate::peers::PeerPolicy;
use crate::timing::TimingModel;

#[derive(Clone)]
pub struct Setup {
    /// In all, at the start. At least one of them must decode.
    pub workers: u16,
    /// How many of them have the role `Prefill`.
    pub prefill_workers: u16,
    /// For [`Policy::Cost`]. The other policies always use a prefill worker if there is one.
    pub disaggregation: Disaggregation,
    /// Per worker. It has no lower tier of size 0.
    pub cache_sizes: PerTier<Tokens>,
    pub block_size: BlockSize,
    pub timing: TimingModel,
    /// How many times faster than recorded the requests arrive.
    pub arrival_speedup: f64,
    /// Whether [`Policy::Cost`] may pull a prefix from a peer.
    pub may_pull: bool,
    /// Whether it gives eviction hints.
    pub gives_hints: bool,
    pub targets: Targets,
    pub changes: FleetChanges,
    /// The figures are those of the requests that arrive in this time.
    pub measured: Range<Duration>,
}

/// What happens to the fleet during a replay.
#[derive(Clone, Default)]
pub struct FleetChanges {
    /// How long a new worker takes until it serves.
    pub startup: Duration,
    /// For each pool.
    pub autoscaling: Option<Autoscaling>,
    /// From then on each worker is replaced, one in each pool at a time.
    pub rollout_at: Option<Duration>,
    pub resize: Option<ScheduledResize>,
    /// Whether prefixes move from workers that leave, and to workers that join.
    pub migrates_prefixes: bool,
}

#[derive(Clone, Copy)]
pub struct ScheduledResize {
    pub at: Duration,
    pub decode_workers: u16,
}

impl Setup {
    /// Per worker.
    pub fn cache_blocks(&self) -> PerTier<Blocks> {
        self.cache_sizes
            .map(|size| self.block_size.complete_blocks(*size))
    }

    /// Tiers hold copies of each other's blocks, so this is all that a worker can keep.
    pub(crate) fn largest_tier(&self) -> Blocks {
        let PerTier { device, host, disk } = self.cache_blocks();
        device.max(host).max(disk)
    }

    pub(crate) fn arrival_of(&self, request: &crate::trace::Request) -> Duration {
        Duration::from_secs_f64(request.arrival_seconds / self.arrival_speedup)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// Baton's placement.
    Cost,
    Peer(PeerPolicy),
}

impl Policy {
    pub const ALL: [Self; 6] = [
        Self::Cost,
        Self::Peer(PeerPolicy::RoundRobin),
        Self::Peer(PeerPolicy::Dynamo),
        Self::Peer(PeerPolicy::LlmD),
        Self::Peer(PeerPolicy::Lmetric),
        Self::Peer(PeerPolicy::DynamoTwoTier),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cost => "cost",
            Self::Peer(PeerPolicy::RoundRobin) => "round-robin",
            Self::Peer(PeerPolicy::Dynamo) => "dynamo",
            Self::Peer(PeerPolicy::LlmD) => "llm-d",
            Self::Peer(PeerPolicy::Lmetric) => "lmetric",
            Self::Peer(PeerPolicy::DynamoTwoTier) => "dynamo-1.8",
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
