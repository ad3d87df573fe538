//! Counts each pool's requests, how many miss the Router's targets, and how the latest have fared.

use baton_protocol::topology::{self, Recent};
use hashbrown::HashMap;
use parking_lot::Mutex;

/// The weight that earlier requests keep when one is added.
const MEMORY: f64 = 0.99;

#[derive(Default)]
pub struct Traffic(Mutex<HashMap<String, PoolTraffic>>);

#[derive(Default)]
pub struct PoolTraffic {
    pub counts: topology::Traffic,
    pub hit_rate: RecentRatio,
    pub first_token_seconds: RecentRatio,
    pub token_gap_seconds: RecentRatio,
}

/// A ratio of two sums, in which later requests weigh more.
#[derive(Default)]
pub struct RecentRatio {
    numerator: f64,
    denominator: f64,
}

impl RecentRatio {
    pub fn add(&mut self, numerator: f64, denominator: f64) {
        self.numerator = self.numerator * MEMORY + numerator;
        self.denominator = self.denominator * MEMORY + denominator;
    }

    fn value(&self) -> Option<f64> {
        (self.denominator > 0.0).then(|| self.numerator / self.denominator)
    }
}

impl Traffic {
    pub fn count(&self, pool: &str, count: impl FnOnce(&mut PoolTraffic)) {
        count(self.0.lock().entry_ref(pool).or_default());
    }

    pub fn of(&self, pool: &str) -> topology::Traffic {
        let pools = self.0.lock();
        let Some(pool) = pools.get(pool) else {
            return topology::Traffic::default();
        };
        let recent = Recent {
            hit_rate: pool.hit_rate.value(),
            first_token_seconds: pool.first_token_seconds.value(),
            token_gap_seconds: pool.token_gap_seconds.value(),
        };
        topology::Traffic {
            recent,
            ..pool.counts
        }
    }
}
