//! Why a request went where it did, and what became of each prompt token. No prompt text is kept.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::wire::Output;
use baton_routing::Cost;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const REQUESTS_KEPT: usize = 4096;

/// What placement knew.
pub(crate) struct Decision {
    pub basis: &'static str,
    /// Cheapest first. The first was chosen.
    pub considered: Vec<Considered>,
    /// The longest prefix that any candidate held, in tokens.
    pub longest_held: u32,
    /// The longest prefix that the router has seen evicted, in tokens.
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
    // A router of the first release gives none of these.
    #[serde(default)]
    pub tenant: String,
    /// Of the worker that gave the first token.
    #[serde(default)]
    pub pool: String,
    #[serde(default)]
    pub revision: String,
    /// Why it went to that pool and revision. Empty if there was no choice.
    #[serde(default)]
    pub reasons: Vec<String>,
    /// Of all of the request's choices, so far.
    pub usage: Option<TokenUsage>,
}

/// What a tenant is charged for. A prompt counts once, however many choices it has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenUsage {
    /// These two add up to the prompts.
    pub computed: u64,
    pub cached: u64,
    pub output: u64,
}

/// That of a request which may still be under way.
#[derive(Clone, Default)]
pub(crate) struct LiveUsage(Arc<Mutex<TokenUsage>>);

impl LiveUsage {
    pub fn add(&self, more: TokenUsage) {
        let mut usage = self.0.lock();
        usage.computed += more.computed;
        usage.cached += more.cached;
        usage.output += more.output;
    }

    pub fn so_far(&self) -> TokenUsage {
        *self.0.lock()
    }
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
    /// Reuse is what the worker reports. Each other outcome explains the stretch that follows.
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
pub(crate) struct Archive(Mutex<VecDeque<(Explanation, LiveUsage)>>);

impl Archive {
    pub fn keep(&self, explanation: Explanation, usage: LiveUsage) {
        let mut kept = self.0.lock();
        if kept.len() == REQUESTS_KEPT {
            kept.pop_front();
        }
        kept.push_back((explanation, usage));
    }

    pub fn find(&self, request_id: &str) -> Result<Explanation, String> {
        let found = self
            .0
            .lock()
            .iter()
            .rev()
            .find(|(kept, _)| kept.request_id == request_id)
            .map(|(kept, usage)| Explanation {
                usage: Some(usage.so_far()),
                ..kept.clone()
            });
        found.ok_or_else(|| {
            format!(
                "This router knows no request {request_id}. It keeps its last {REQUESTS_KEPT}, \
                 each from its first token on."
            )
        })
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
    let is_a_suffix = suffix.len() == 16 && u64::from_str_radix(suffix, 16).is_ok();
    (is_a_name && is_a_suffix).then_some(replica)
}

#[cfg(test)]
mod tests {
    use baton_protocol::wire::Reuse;

    use super::*;

    /// Prefixes of a prompt of 100 tokens.
    struct Prefixes {
        reused: u32,
        expected: u32,
        held_anywhere: u32,
        evicted: u32,
    }

    fn outcomes(prefixes: Prefixes) -> Outcomes {
        let chosen = Considered {
            decode: String::new(),
            prefill: None,
            peer: None,
            expected_reuse: prefixes.expected,
            seconds: 0.0,
            cost: Cost::default(),
        };
        let decision = Decision {
            basis: "",
            considered: vec![chosen],
            longest_held: prefixes.held_anywhere,
            evicted_prefix: prefixes.evicted,
            took: Duration::ZERO,
        };
        let first = Output {
            reuse: Some(Reuse {
                device: prefixes.reused,
                ..Reuse::default()
            }),
            ..Output::default()
        };
        Outcomes::of(100, &decision, &first)
    }

    #[test]
    fn each_stretch_of_the_prompt_gets_its_outcome() {
        let found = outcomes(Prefixes {
            reused: 16,
            expected: 16,
            held_anywhere: 48,
            evicted: 80,
        });
        let expected = Outcomes {
            reused_device: 16,
            passed_over: 32,
            evicted: 32,
            new: 20,
            ..Outcomes::default()
        };
        assert_eq!(found, expected);
    }

    #[test]
    fn what_was_expected_and_not_found_was_evicted_on_the_way() {
        let found = outcomes(Prefixes {
            reused: 16,
            expected: 48,
            held_anywhere: 48,
            evicted: 0,
        });
        let expected = Outcomes {
            reused_device: 16,
            evicted: 32,
            new: 52,
            ..Outcomes::default()
        };
        assert_eq!(found, expected);
    }

    #[test]
    fn a_worker_may_have_more_than_the_index_knew() {
        let found = outcomes(Prefixes {
            reused: 64,
            expected: 16,
            held_anywhere: 48,
            evicted: 32,
        });
        let expected = Outcomes {
            reused_device: 64,
            new: 36,
            ..Outcomes::default()
        };
        assert_eq!(found, expected);
    }

    #[test]
    fn outcomes_add_up_to_the_prompt() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let found = outcomes(Prefixes {
                reused: random.u32(..100),
                expected: random.u32(..120),
                held_anywhere: random.u32(..120),
                evicted: random.u32(..120),
            });
            let total: u32 = found.by_name().iter().map(|(_, tokens)| tokens).sum();
            assert_eq!(total, 100);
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
