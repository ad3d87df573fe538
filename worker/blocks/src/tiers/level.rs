//! Which tier is which, and what the tiers tell their owner.

use std::sync::Arc;

use crate::slots::Change;

/// Nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Host,
    Disk,
    SharedPool,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Host, Self::Disk, Self::SharedPool];

    /// As in the spec, `/topology` and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Disk => "disk",
            Self::SharedPool => "pool",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// Only for the host and the disk.
    Changed(Level, Change),
    /// A block that no tier held has been copied to one.
    Offloaded,
    /// A block failed verification.
    Rejected,
    /// Offloads have let go of device blocks.
    Released,
}

pub(super) type Listener = Arc<dyn Fn(Event) + Send + Sync>;
