//! How a tenant's requests rank beside those of others, in routers and in workers.

use crate::wire::Start;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Standing {
    /// Tenants of one priority share what is scarce in proportion to this. At least 1.
    pub weight: u32,
    /// It yields to every tenant that is not.
    pub is_batch: bool,
}

impl Standing {
    pub const USUAL: Self = Self {
        weight: 1,
        is_batch: false,
    };

    pub fn of(start: &Start) -> Self {
        Self {
            weight: start.weight.max(1),
            is_batch: start.is_batch,
        }
    }

    /// The claim of a tenant that has this much of something.
    pub fn claim(self, amount: f64) -> Claim {
        Claim {
            is_batch: self.is_batch,
            // Floats that are not negative have the order of their bits.
            weighted_amount: (amount / f64::from(self.weight)).to_bits(),
        }
    }

    /// Its part of the whole, beside those of its priority among `all`, which include it.
    pub fn fraction(self, all: impl Iterator<Item = Self>) -> f64 {
        let equals = all.filter(|other| other.is_batch == self.is_batch);
        let total: u64 = equals.map(|other| u64::from(other.weight)).sum();
        f64::from(self.weight) / total as f64
    }
}

impl Default for Standing {
    fn default() -> Self {
        Self::USUAL
    }
}

/// Orders tenants. The one with the lowest is served first, and the one with the highest yields.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    is_batch: bool,
    weighted_amount: u64,
}
