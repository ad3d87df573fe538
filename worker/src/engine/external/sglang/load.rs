//! Reads SGLang's load. The gauges on its Prometheus page lag, so only counters come from there.

use anyhow::{Context, Result};
use baton_protocol::BlockSize;
use serde::Deserialize;

use crate::engine::external::metrics::{Metrics, Sample, Timings};

/// What the scheduler last published, from `/v1/loads`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    timestamp: f64,
    num_running_reqs: f64,
    num_waiting_reqs: f64,
    num_waiting_prefetch_tokens: f64,
    num_used_tokens: f64,
    max_total_num_tokens: f64,
    total_prefill_uncached_tokens: f64,
    total_prefill_busy_us: f64,
    total_prefill_steps: f64,
    /// Sums over decode steps. The first counts them, and the third is their microseconds.
    decode_moments: Option<Vec<f64>>,
}

/// What the scheduler has done between two snapshots.
#[derive(Debug, PartialEq)]
pub struct Round {
    /// Requests have waited all that time, and not for a load.
    pub admits_none: bool,
    /// Nothing runs either.
    pub is_blocked: bool,
}

impl Snapshot {
    pub fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Answer {
            loads: Vec<Snapshot>,
        }
        let mut answer: Answer = serde_json::from_str(json)?;
        answer.loads.pop().context("SGLang named no load")
    }

    /// `None` if the scheduler has published nothing new.
    pub fn round_since(&self, before: &Self) -> Option<Round> {
        if self.timestamp <= before.timestamp {
            return None;
        }
        let is_waiting = |snapshot: &Self| {
            snapshot.num_waiting_reqs > 0.0 && snapshot.num_waiting_prefetch_tokens == 0.0
        };
        let has_admitted = self.total_prefill_steps > before.total_prefill_steps;
        let admits_none = is_waiting(before) && is_waiting(self) && !has_admitted;
        Some(Round {
            admits_none,
            is_blocked: admits_none && self.num_running_reqs == 0.0,
        })
    }

    /// All but `generated_tokens`, which SGLang does not count by data-parallel `rank`.
    pub fn metrics(
        &self,
        prometheus_page: &str,
        rank: Option<usize>,
        page_size: BlockSize,
    ) -> Metrics {
        let token_gaps = match self.decode_moments.as_deref() {
            Some(&[count, _, micros, ..]) => timings(count, micros),
            _ => Timings::default(),
        };
        Metrics {
            waiting_requests: self.num_waiting_reqs,
            capacity_blocks: (self.max_total_num_tokens / page_size.get() as f64).floor(),
            held_share: self.num_used_tokens / self.max_total_num_tokens.max(1.0),
            preemptions: sum_of("sglang:num_retracted_requests_total", rank, prometheus_page),
            prefilled_tokens: self.total_prefill_uncached_tokens,
            generated_tokens: 0.0,
            token_gaps,
            prefills: timings(self.total_prefill_steps, self.total_prefill_busy_us),
            timed_prefill_tokens: self.total_prefill_uncached_tokens,
        }
    }
}

fn timings(count: f64, micros: f64) -> Timings {
    Timings {
        count,
        total_seconds: micros / 1e6,
    }
}

fn sum_of(name: &str, rank: Option<usize>, page: &str) -> f64 {
    let lines = page.lines().filter(|line| line.starts_with(name));
    lines
        .filter_map(Sample::parse)
        .filter(|sample| sample.is_of_rank("dp_rank", rank))
        .map(|sample| sample.value)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_wait_for_room_only_if_none_has_been_admitted_or_is_loading() {
        let before = Snapshot {
            num_waiting_reqs: 1.0,
            ..Snapshot::default()
        };
        let after = |change: fn(&mut Snapshot)| {
            let mut snapshot = before.clone();
            snapshot.timestamp = 1.0;
            change(&mut snapshot);
            let round = snapshot.round_since(&before)?;
            Some([round.admits_none, round.is_blocked])
        };
        assert_eq!(after(|_| {}), Some([true, true]));
        assert_eq!(after(|now| now.num_running_reqs = 1.0), Some([true, false]));
        assert_eq!(after(|now| now.total_prefill_steps = 1.0), Some([false; 2]));
        assert_eq!(
            after(|now| now.num_waiting_prefetch_tokens = 16.0),
            Some([false; 2])
        );
        assert_eq!(after(|now| now.timestamp = 0.0), None);
    }
}
