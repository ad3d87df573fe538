//! Whether a tier is worth loading from, judged by its last few loads. It has no clock of its own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A tier is slow only if this many loads in a row were, so that one hiccup costs no hits.
const SAMPLES: usize = 4;
/// A slow tier gets another try after this long.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A shorter load is mostly latency. It shows how fast a tier can be, but not how slow it is.
const MIN_MEASURED_LOAD: Duration = Duration::from_millis(10);

pub(super) struct Health {
    /// Seconds per block, oldest first. It starts with a guess.
    samples: VecDeque<f64>,
    /// Until when the samples are recent enough to call the tier slow.
    recent_until: Option<Instant>,
    /// The time to compute a block, as last told.
    recompute: Duration,
    /// Reads and writes that have passed their deadline and not returned.
    pub overdue: usize,
    pub read_error: Option<String>,
    pub write_error: Option<String>,
}

impl Health {
    pub fn new(guessed_block_seconds: f64) -> Self {
        Self {
            samples: [guessed_block_seconds].into(),
            recent_until: None,
            recompute: Duration::ZERO,
            overdue: 0,
            read_error: None,
            write_error: None,
        }
    }

    pub fn record(&mut self, blocks: usize, took: Duration, recompute: Duration, now: Instant) {
        self.advance_to(now);
        self.recompute = recompute;
        let seconds = took.as_secs_f64() / blocks.max(1) as f64;
        if took >= MIN_MEASURED_LOAD || (blocks > 0 && seconds < self.fastest()) {
            if self.samples.len() == SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(seconds);
            self.recent_until = Some(now + RETRY_AFTER);
        }
    }

    /// When a slow tier is due another try. Its owner must then call [`Self::advance_to`].
    pub fn retry_at(&self) -> Option<Instant> {
        if self.is_slow() {
            self.recent_until
        } else {
            None
        }
    }

    pub fn advance_to(&mut self, now: Instant) {
        if self.recent_until.is_some_and(|end| now >= end) {
            self.recent_until = None;
        }
    }

    /// The time to load one block. `None` while loads should skip the tier.
    pub fn block_seconds(&self) -> Option<f64> {
        if self.overdue > 0 || self.is_slow() {
            return None;
        }
        Some(self.fastest())
    }

    pub fn problem(&self) -> Option<String> {
        if self.overdue > 0 {
            Some("it has stalled".into())
        } else if self.is_slow() {
            Some("loading from it is slower than computing".into())
        } else {
            self.read_error.clone().or(self.write_error.clone())
        }
    }

    fn is_slow(&self) -> bool {
        self.recent_until.is_some() && self.fastest() > self.recompute.as_secs_f64()
    }

    fn fastest(&self) -> f64 {
        self.samples.iter().copied().fold(f64::INFINITY, f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tier_is_skipped_while_it_keeps_losing_to_a_recompute() {
        let millis = Duration::from_millis;
        let now = Instant::now();
        let mut health = Health::new(1e-4);
        for _ in 0..SAMPLES {
            assert_eq!(health.problem(), None);
            assert_eq!(health.block_seconds(), Some(1e-4));
            health.record(1, millis(9), millis(1), now);
            health.record(10, millis(20), millis(1), now);
        }
        let later = now + RETRY_AFTER;
        assert_eq!(health.retry_at(), Some(later));
        health.advance_to(later - millis(1));
        assert!(health.problem().unwrap().contains("slower"));
        assert_eq!(health.block_seconds(), None);

        health.advance_to(later);
        assert_eq!(health.block_seconds(), Some(2e-3));
        health.record(10, millis(5), millis(1), later);
        assert_eq!(health.problem(), None);
        assert_eq!(health.block_seconds(), Some(5e-4));
    }
}
