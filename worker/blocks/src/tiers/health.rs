//! Whether a tier is worth loading from, judged by its last few loads. It has no clock of its own.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A tier is slow only if this many loads in a row were, so that one hiccup costs no hits.
const SAMPLES: usize = 4;
/// A slow tier gets another try after this long.
const SECOND_CHANCE: Duration = Duration::from_secs(30);
/// A shorter load is mostly latency. It shows how fast a tier can be, but not how slow it is.
const TELLING_LOAD: Duration = Duration::from_millis(10);

pub(super) struct Health {
    /// Seconds a block, oldest first. It starts with a guess.
    samples: VecDeque<f64>,
    last_sample: Option<Instant>,
    /// Seconds to compute a block, as last told.
    recompute: f64,
    /// Reads and writes that have passed their deadline and not returned.
    pub overdue: usize,
    pub read_error: Option<String>,
    pub write_error: Option<String>,
}

impl Health {
    pub fn new(guess: f64) -> Self {
        let samples = [guess].into();
        Self {
            samples,
            last_sample: None,
            recompute: f64::INFINITY,
            overdue: 0,
            read_error: None,
            write_error: None,
        }
    }

    pub fn record(&mut self, blocks: usize, took: Duration, recompute: Duration, now: Instant) {
        let seconds = took.as_secs_f64() / blocks.max(1) as f64;
        self.recompute = recompute.as_secs_f64();
        if took >= TELLING_LOAD || (blocks > 0 && seconds < self.fastest()) {
            self.samples.push_back(seconds);
            self.samples
                .drain(..self.samples.len().saturating_sub(SAMPLES));
            self.last_sample = Some(now);
        }
    }

    /// Infinite while loads should skip the tier.
    pub fn block_seconds(&self, now: Instant) -> f64 {
        if self.overdue > 0 || self.is_slow(now) {
            f64::INFINITY
        } else {
            self.fastest()
        }
    }

    pub fn problem(&self, now: Instant) -> Option<String> {
        if self.overdue > 0 {
            Some("it has stalled".into())
        } else if self.is_slow(now) {
            Some("loading from it is slower than computing".into())
        } else {
            self.read_error.clone().or(self.write_error.clone())
        }
    }

    fn is_slow(&self, now: Instant) -> bool {
        self.fastest() > self.recompute
            && self
                .last_sample
                .is_some_and(|last| now < last + SECOND_CHANCE)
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
        let (mut health, now, millis) = (Health::new(1e-4), Instant::now(), Duration::from_millis);
        for _ in 0..SAMPLES {
            assert_eq!(
                (health.problem(now), health.block_seconds(now)),
                (None, 1e-4)
            );
            health.record(1, millis(9), millis(1), now);
            health.record(10, millis(20), millis(1), now);
        }
        assert!(
            health.problem(now).unwrap().contains("slower")
                && health.block_seconds(now).is_infinite()
        );

        let later = now + SECOND_CHANCE;
        assert_eq!(health.block_seconds(later), 2e-3);
        health.record(10, millis(5), millis(1), later);
        assert_eq!(
            (health.problem(later), health.block_seconds(later)),
            (None, 5e-4)
        );
    }
}
