//! Finds the peer that a worker would best pull a prefix from.

use super::estimate::{Candidate, Job, Prefix};
use crate::index::Slot;

/// The peers worth pulling from: for each identity and zone, the one with the longest prefix.
pub struct Peers<'a>(Vec<Holder<'a>>);

struct Holder<'a> {
    worker: &'a Candidate<'a>,
    prefix: Prefix,
}

pub struct Pull {
    pub peer: Slot,
    /// How long the worker's prefix would then be.
    pub tokens: u32,
    pub seconds: f64,
}

impl<'a> Peers<'a> {
    pub fn new(job: &Job, candidates: &'a [Candidate<'a>]) -> Self {
        let mut longest: Vec<Holder> = Vec::new();
        for worker in candidates {
            if !job.may_pull || !worker.serves_pulls || worker.held_tokens() == 0 {
                continue;
            }
            let holder = Holder {
                worker,
                prefix: worker.own_prefix(),
            };
            let rival = longest.iter_mut().find(|rival| {
                rival.worker.identity == worker.identity
                    && rival.worker.location.zone == worker.location.zone
            });
            match rival {
                Some(rival) if holder.is_better_than(rival) => *rival = holder,
                Some(_) => {}
                None => longest.push(holder),
            }
        }
        Self(longest)
    }

    /// The pull that saves `worker` the most, given that it has `own_tokens` already.
    pub fn best_pull(&self, worker: &Candidate, own_tokens: u32) -> Option<Pull> {
        let saving = |pull: &Pull| worker.compute_seconds(pull.tokens) - pull.seconds;
        self.0
            .iter()
            .filter(|holder| holder.worker.identity == worker.identity)
            .filter(|holder| holder.prefix.tokens > own_tokens)
            .map(|holder| holder.pull_to(worker, own_tokens))
            .max_by(|a, b| saving(a).total_cmp(&saving(b)))
    }
}

impl Holder<'_> {
    fn is_better_than(&self, other: &Self) -> bool {
        if self.prefix.tokens == other.prefix.tokens {
            self.prefix.load_seconds < other.prefix.load_seconds
        } else {
            self.prefix.tokens > other.prefix.tokens
        }
    }

    fn pull_to(&self, receiver: &Candidate, own_tokens: u32) -> Pull {
        let transfer_seconds = f64::from(self.prefix.tokens - own_tokens)
            * receiver.rates.transfer_token_seconds
            * self.worker.location.transfer_factor(&receiver.location);
        Pull {
            peer: self.worker.slot,
            tokens: self.prefix.tokens,
            // The request misses a step while it pulls.
            seconds: self.prefix.load_seconds + transfer_seconds + receiver.rates.step_seconds,
        }
    }
}
