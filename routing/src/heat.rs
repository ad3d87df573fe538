//! How much a worker's cache has been reused lately. The operator removes the coldest worker first.

use std::time::{Duration, Instant};

const HALF_LIFE: Duration = Duration::from_secs(300);

/// Reused tokens, each counting for less as it ages.
#[derive(Clone, Copy)]
pub struct Heat {
    tokens: f64,
    as_of: Instant,
}

impl Heat {
    pub fn cold(now: Instant) -> Self {
        Self {
            tokens: 0.0,
            as_of: now,
        }
    }

    pub fn add(&mut self, tokens: u32, now: Instant) {
        self.tokens = self.at(now) + f64::from(tokens);
        self.as_of = now;
    }

    pub fn at(&self, now: Instant) -> f64 {
        let half_lives = (now - self.as_of).div_duration_f64(HALF_LIFE);
        self.tokens * 0.5f64.powf(half_lives)
    }
}
