//! The policies that can be replayed. The peers' are written from their published formulas, and exist only here.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use baton_protocol::BlockHash;

/// llm-d stays with the workers that hold this share of the prompt, unless they are this many seconds behind.
const LLM_D_AFFINITY: f64 = 0.8;
const LLM_D_PATIENCE_SECONDS: f64 = 18.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Baton's placement
    Cost,
    RoundRobin,
    Dynamo,
    LlmD,
    Lmetric,
}

impl std::fmt::Display for Policy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(
            clap::ValueEnum::to_possible_value(self)
                .expect("none is hidden")
                .get_name(),
        )
    }
}

/// The peers' routers count a worker's load themselves, from the requests that they have sent it.
#[derive(Default)]
pub struct InFlight {
    pub requests: u64,
    /// Uncached tokens of the requests that have no first token yet.
    pub prefill_tokens: u64,
    /// The requests' prompt blocks, each with how many share it.
    blocks: HashMap<u64, u32>,
}

impl InFlight {
    pub fn add(&mut self, hashes: &[BlockHash]) {
        self.requests += 1;
        hashes
            .iter()
            .for_each(|hash| *self.blocks.entry(hash.short()).or_default() += 1);
    }

    pub fn remove(&mut self, hashes: &[BlockHash]) {
        self.requests -= 1;
        for hash in hashes {
            if let Entry::Occupied(mut sharers) = self.blocks.entry(hash.short()) {
                *sharers.get_mut() -= 1;
                if *sharers.get() == 0 {
                    sharers.remove();
                }
            }
        }
    }

    fn blocks_with(&self, hashes: &[BlockHash]) -> usize {
        let shared = hashes
            .iter()
            .take_while(|hash| self.blocks.contains_key(&hash.short()))
            .count();
        self.blocks.len() + hashes.len() - shared
    }
}

/// What a peer's router knows of one request and one worker.
pub struct Offer<'a> {
    pub in_flight: &'a InFlight,
    /// Prompt tokens that this worker would compute.
    pub uncached_tokens: u64,
}

pub struct Prompt<'a> {
    pub tokens: u64,
    pub hashes: &'a [BlockHash],
    pub block_size: usize,
    pub token_seconds: f64,
}

/// A peer's choice among `offers`. Ties go to the first, which is all that round robin needs.
pub fn choose(policy: Policy, prompt: &Prompt, offers: &[Offer]) -> usize {
    let backlog = |offer: &Offer| offer.in_flight.prefill_tokens + offer.uncached_tokens;
    let is_warm = |offer: &Offer| {
        offer.uncached_tokens as f64 <= prompt.tokens as f64 * (1.0 - LLM_D_AFFINITY)
    };
    let wait = |warm: bool| {
        let group = offers.iter().filter(|offer| is_warm(offer) == warm);
        group
            .map(|offer| offer.in_flight.prefill_tokens)
            .min()
            .map(|tokens| tokens as f64 * prompt.token_seconds)
    };
    let stays_warm = wait(true)
        .is_some_and(|warm| wait(false).is_none_or(|cold| warm - cold <= LLM_D_PATIENCE_SECONDS));
    let score = |offer: &Offer| match policy {
        Policy::Cost | Policy::RoundRobin => 0,
        Policy::Dynamo => {
            backlog(offer) + (offer.in_flight.blocks_with(prompt.hashes) * prompt.block_size) as u64
        }
        Policy::LlmD if stays_warm && !is_warm(offer) => u64::MAX,
        Policy::LlmD => backlog(offer),
        Policy::Lmetric => backlog(offer).max(1) * offer.in_flight.requests.max(1),
    };
    (0..offers.len())
        .min_by_key(|index| score(&offers[*index]))
        .expect("there is a worker")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice between a worker that holds 90% of the prompt, with the given load, and an idle cold one.
    fn takes_the_warm_one(
        policy: Policy,
        requests: u64,
        prefill_tokens: u64,
        blocks: usize,
    ) -> bool {
        let mut warm = InFlight::default();
        warm.add(&BlockHash([1; 16]).chain(&vec![0; blocks], 1));
        (warm.requests, warm.prefill_tokens) = (requests, prefill_tokens);
        let cold = InFlight::default();
        let offers = [(&cold, 1000), (&warm, 100)].map(|(in_flight, uncached_tokens)| Offer {
            in_flight,
            uncached_tokens,
        });
        choose(
            policy,
            &Prompt {
                tokens: 1000,
                hashes: &[],
                block_size: 10,
                token_seconds: 1e-3,
            },
            &offers,
        ) == 1
    }

    #[test]
    fn each_peer_leaves_the_warm_worker_where_its_formula_says() {
        assert_eq!(
            [49, 51].map(|blocks| takes_the_warm_one(Policy::Dynamo, 1, 400, blocks)),
            [true, false]
        );
        assert_eq!(
            [17_900, 18_100].map(|queued| takes_the_warm_one(Policy::LlmD, 1, queued, 0)),
            [true, false]
        );
        assert_eq!(
            [4, 6].map(|requests| takes_the_warm_one(Policy::Lmetric, requests, 100, 0)),
            [true, false]
        );
    }
}
