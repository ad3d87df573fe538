//! Why a request went where it did, and what became of each prompt token. No prompt text is kept.

use std::collections::VecDeque;
use std::time::Duration;

use baton_protocol::wire::Output;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::placement::Cost;

const REQUESTS_KEPT: usize = 4096;

/// What placement knew.
pub(crate) struct Decision {
    pub basis: &'static str,
    pub considered: Vec<Considered>,
    /// The longest prefix that any candidate held, and the longest that the router has seen evicted, in tokens.
    pub longest_held: u32,
    pub evicted_prefix: u32,
    /// Choosing and booking, with the wait for the lock and without hashing.
    pub took: Duration,
}

impl Decision {
    /// Prompt tokens that the chosen plan does not expect to compute.
    pub fn expected_reuse(&self) -> u32 {
        self.considered[0].expected_reuse
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Considered {
    pub decode: String,
    pub prefill: Option<String>,
    pub peer: Option<String>,
    pub expected_reuse: u32,
    pub seconds: f64,
    pub cost: Cost,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Explanation {
    pub request_id: String,
    pub model: String,
    pub prompt_tokens: u32,
    pub basis: String,
    pub placement_microseconds: f64,
    /// Cheapest first. The first was chosen.
    pub candidates: Vec<Considered>,
    pub tokens: Outcomes,
}

/// Every prompt token has exactly one of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcomes {
    pub reused_device: u32,
    pub reused_host: u32,
    pub reused_disk: u32,
    pub reused_pool: u32,
    pub reused_peer: u32,
    /// Another worker held them, but was passed over for its load.
    pub passed_over: u32,
    pub evicted: u32,
    pub new: u32,
}

impl Outcomes {
    /// Reuse is what the worker reports. Each other outcome explains the next stretch of the prompt.
    pub(crate) fn of(prompt_tokens: u32, decision: &Decision, first: &Output) -> Self {
        let reuse = first.reuse.unwrap_or_default();
        let mut explained = reuse.total().min(prompt_tokens);
        let mut up_to = |reach: u32| {
            let stretch = reach.min(prompt_tokens).saturating_sub(explained);
            explained += stretch;
            stretch
        };
        let lost_on_the_way = up_to(decision.expected_reuse());
        let passed_over = up_to(decision.longest_held);
        let evicted = lost_on_the_way + up_to(decision.evicted_prefix.max(first.evicted_prefix));
        Self {
            reused_device: reuse.device,
            reused_host: reuse.host,
            reused_disk: reuse.disk,
            reused_pool: reuse.pool,
            reused_peer: reuse.peer,
            passed_over,
            evicted,
            new: up_to(prompt_tokens),
        }
    }

    pub fn by_name(&self) -> [(&'static str, u32); 8] {
        [
            ("reused_device", self.reused_device),
            ("reused_host", self.reused_host),
            ("reused_disk", self.reused_disk),
            ("reused_pool", self.reused_pool),
            ("reused_peer", self.reused_peer),
            ("passed_over", self.passed_over),
            ("evicted", self.evicted),
            ("new", self.new),
        ]
    }
}

/// The latest explanations.
#[derive(Default)]
pub(crate) struct Archive(Mutex<VecDeque<Explanation>>);

impl Archive {
    pub fn keep(&self, explanation: Explanation) {
        let mut kept = self.0.lock();
        if kept.len() == REQUESTS_KEPT {
            kept.pop_front();
        }
        kept.push_back(explanation);
    }

    pub fn find(&self, request_id: &str) -> Result<Explanation, String> {
        let found = self
            .0
            .lock()
            .iter()
            .rev()
            .find(|kept| kept.request_id == request_id)
            .cloned();
        found.ok_or_else(|| format!("This router knows no request {request_id}. It keeps its last {REQUESTS_KEPT}, each from its first token on."))
    }
}

/// A request id is the name of the router replica that took it, and a random suffix.
pub(crate) fn new_request_id(replica: &str) -> String {
    format!("{replica}-{:016x}", fastrand::u64(..))
}

pub fn replica_of(request_id: &str) -> Option<&str> {
    let (replica, suffix) = request_id.rsplit_once('-')?;
    let is_a_name = replica
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_a_name && suffix.len() == 16 && u64::from_str_radix(suffix, 16).is_ok()).then_some(replica)
}

#[cfg(test)]
mod tests {
    use baton_protocol::wire::Reuse;

    use super::*;

    fn outcomes(
        reused: u32,
        expected_reuse: u32,
        longest_held: u32,
        evicted_prefix: u32,
    ) -> Outcomes {
        let chosen = Considered {
            decode: String::new(),
            prefill: None,
            peer: None,
            expected_reuse,
            seconds: 0.0,
            cost: Cost::default(),
        };
        let decision = Decision {
            basis: "",
            considered: vec![chosen],
            longest_held,
            evicted_prefix,
            took: Duration::ZERO,
        };
        Outcomes::of(
            100,
            &decision,
            &Output {
                reuse: Some(Reuse {
                    device: reused,
                    ..Reuse::default()
                }),
                ..Output::default()
            },
        )
    }

    #[test]
    fn each_stretch_of_the_prompt_gets_its_outcome() {
        let split = |found: Outcomes| {
            [
                found.reused_device,
                found.passed_over,
                found.evicted,
                found.new,
            ]
        };
        assert_eq!(split(outcomes(16, 16, 48, 80)), [16, 32, 32, 20]);
        assert_eq!(
            split(outcomes(16, 48, 48, 0)),
            [16, 0, 32, 52],
            "evicted between placement and admission"
        );
        assert_eq!(
            split(outcomes(64, 16, 48, 32)),
            [64, 0, 0, 36],
            "the worker had more than the index knew"
        );
    }

    #[test]
    fn outcomes_add_up_to_the_prompt() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let found = outcomes(
                random.u32(..100),
                random.u32(..120),
                random.u32(..120),
                random.u32(..120),
            );
            assert_eq!(
                found
                    .by_name()
                    .iter()
                    .map(|(_, tokens)| tokens)
                    .sum::<u32>(),
                100
            );
        }
    }

    #[test]
    fn a_request_id_names_its_replica() {
        assert_eq!(
            replica_of(&new_request_id("chat-router-5d-x7")),
            Some("chat-router-5d-x7")
        );
        assert_eq!(replica_of("chat-router"), None);
    }
}
