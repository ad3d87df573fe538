//! How much a worker's cache has been reused lately. The operator removes the coldest worker first.

use std::time::{Duration, Instant};

const HALF_LIFE: Duration = Duration::from_secs(300);

/// Reused tokens, each counting for less as it ages.
#[derive(Default)]
pub struct Heat(Option<(f64, Instant)>);

impl Heat {
    pub fn add(&mut self, tokens: u32, now: Instant) {
        self.0 = Some((self.at(now) + f64::from(tokens), now));
    }

    pub fn at(&self, now: Instant) -> f64 {
        self.0.map_or(0.0, |(heat, then)| {
            heat * 0.5f64.powf((now - then).div_duration_f64(HALF_LIFE))
        })
    }
}
