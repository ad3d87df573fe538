//! How much of a worker each tenant uses, and how much it may count on.

use std::hash::{DefaultHasher, Hash, Hasher};

use baton_protocol::Blocks;

/// A hash of the tenant's name, which is cheaper to compare. Two tenants that collided would only
/// have to share their turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantId(u64);

impl TenantId {
    pub fn of(name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// The two things that a worker runs out of. A block that requests share counts for each of them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Usage {
    pub blocks: usize,
    pub requests: usize,
}

impl Usage {
    pub fn with_request(self, blocks: Blocks) -> Self {
        Self {
            blocks: self.blocks + blocks.0,
            requests: self.requests + 1,
        }
    }

    /// A part of this capacity, with room for at least one request.
    pub fn part(self, fraction: f64) -> Self {
        Self {
            blocks: (self.blocks as f64 * fraction) as usize,
            requests: ((self.requests as f64 * fraction) as usize).max(1),
        }
    }

    pub fn fits(self, share: Self) -> bool {
        self.blocks <= share.blocks && self.requests <= share.requests
    }

    /// The larger of its two fractions of `capacity`.
    pub fn dominant_fraction(self, capacity: Self) -> f64 {
        let of_blocks = self.blocks as f64 / capacity.blocks as f64;
        let of_requests = self.requests as f64 / capacity.requests as f64;
        of_blocks.max(of_requests)
    }
}
