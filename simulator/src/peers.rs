//! The policies of Baton's peers. They are written from published formulas, and exist only here.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use baton_protocol::{BlockHash, BlockSize, Blocks};
use baton_routing::Slot;

/// llm-d stays with the workers that hold this share of the prompt,
const LLM_D_AFFINITY: f64 = 0.8;
/// unless they are this far behind the others.
const LLM_D_PATIENCE_SECONDS: f64 = 18.0;
/// Dynamo 1.8 ignores caches once workers' requests differ by more than both of these.
const DYNAMO_IMBALANCE_REQUESTS: u64 = 32;
const DYNAMO_IMBALANCE_RATIO: f64 = 1.1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PeerPolicy {
    RoundRobin,
    Dynamo,
    LlmD,
    Lmetric,
    /// The default that Dynamo has announced for 1.8.
    DynamoTwoTier,
}

/// The peers' routers count a worker's load themselves, from the requests that they have sent it.
#[derive(Default)]
pub struct InFlight {
    requests: u64,
    /// Uncached tokens of the requests that have no first token yet.
    pub prefill_tokens: u64,
    /// The requests' prompt blocks, each with how many share it.
    blocks: HashMap<u64, u32>,
}

impl InFlight {
    pub fn add(&mut self, hashes: &[BlockHash]) {
        self.requests += 1;
        for hash in hashes {
            *self.blocks.entry(hash.short()).or_default() += 1;
        }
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

    /// The blocks that it would have with one more prompt.
    fn blocks_with(&self, hashes: &[BlockHash]) -> Blocks {
        let shared = hashes
            .iter()
            .take_while(|hash| self.blocks.contains_key(&hash.short()))
            .count();
        Blocks(self.blocks.len() + hashes.len() - shared)
    }
}

/// What a peer's router knows of one worker, for one request.
pub struct Offer<'a> {
    pub slot: Slot,
    pub in_flight: &'a InFlight,
    /// Prompt tokens that this worker would compute.
    pub uncached_tokens: u64,
}

pub struct Prompt<'a> {
    pub tokens: u64,
    pub hashes: &'a [BlockHash],
    pub block_size: BlockSize,
    /// To compute one token.
    pub token_seconds: f64,
}

impl Offer<'_> {
    /// The prompt tokens that would be computed up to this request's first token.
    fn backlog(&self) -> u64 {
        self.in_flight.prefill_tokens + self.uncached_tokens
    }
}

impl PeerPolicy {
    /// Ties go to the first offer, which is all that round robin needs.
    pub(crate) fn choose(self, prompt: &Prompt, offers: &[Offer]) -> Slot {
        let chosen = match self {
            Self::RoundRobin => offers.first(),
            Self::Dynamo => offers.iter().min_by_key(|offer| {
                let blocks = offer.in_flight.blocks_with(prompt.hashes);
                offer.backlog() + prompt.block_size.tokens_in(blocks).0 as u64
            }),
            Self::LlmD => llm_d_candidates(prompt, offers)
                .into_iter()
                .min_by_key(|offer| offer.backlog()),
            Self::DynamoTwoTier => {
                two_tier_candidates(prompt, offers).min_by_key(|offer| offer.in_flight.requests)
            }
            Self::Lmetric => offers
                .iter()
                .min_by_key(|offer| offer.backlog().max(1) * offer.in_flight.requests.max(1)),
        };
        chosen.expect("there is a worker").slot
    }
}

/// Those with the best overlap, if that is more than half of the prompt and the load is balanced.
fn two_tier_candidates<'a>(
    prompt: &Prompt,
    offers: &'a [Offer<'a>],
) -> impl Iterator<Item = &'a Offer<'a>> {
    let loads = offers.iter().map(|offer| offer.in_flight.requests);
    let least = loads.clone().min().unwrap_or(0);
    let most = loads.max().unwrap_or(0);
    let is_imbalanced = most - least > DYNAMO_IMBALANCE_REQUESTS
        && most as f64 > DYNAMO_IMBALANCE_RATIO * least as f64;
    let fewest_uncached = offers.iter().map(|offer| offer.uncached_tokens).min();
    let best = fewest_uncached.filter(|uncached| !is_imbalanced && 2 * uncached < prompt.tokens);
    offers
        .iter()
        .filter(move |offer| best.is_none_or(|best| offer.uncached_tokens == best))
}

fn llm_d_candidates<'a>(prompt: &Prompt, offers: &'a [Offer<'a>]) -> Vec<&'a Offer<'a>> {
    let most_uncached = prompt.tokens as f64 * (1.0 - LLM_D_AFFINITY);
    let (warm, cold): (Vec<_>, Vec<_>) = offers
        .iter()
        .partition(|offer| offer.uncached_tokens as f64 <= most_uncached);
    let shortest_wait = |group: &[&Offer]| {
        let queues = group.iter().map(|offer| offer.in_flight.prefill_tokens);
        Some(queues.min()? as f64 * prompt.token_seconds)
    };
    match (shortest_wait(&warm), shortest_wait(&cold)) {
        (Some(warm_wait), Some(cold_wait)) if warm_wait - cold_wait <= LLM_D_PATIENCE_SECONDS => {
            warm
        }
        _ => offers.iter().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(requests: u64, prefill_tokens: u64, blocks: Blocks) -> InFlight {
        let mut load = InFlight::default();
        load.add(&BlockHash([1; 16]).chain(&vec![0; blocks.0], 1));
        load.requests = requests;
        load.prefill_tokens = prefill_tokens;
        load
    }

    /// The choice between a worker with this load that holds 90% of the prompt, and an idle one
    /// that holds nothing.
    fn takes_the_warm_one(policy: PeerPolicy, load: InFlight) -> bool {
        let cold = Offer {
            slot: Slot(0),
            in_flight: &InFlight::default(),
            uncached_tokens: 1000,
        };
        let warm = Offer {
            slot: Slot(1),
            in_flight: &load,
            uncached_tokens: 100,
        };
        let prompt = Prompt {
            tokens: 1000,
            hashes: &[],
            block_size: BlockSize::new(10).unwrap(),
            token_seconds: 1e-3,
        };
        policy.choose(&prompt, &[cold, warm]) == Slot(1)
    }

    #[test]
    fn each_peer_leaves_the_warm_worker_where_its_formula_says() {
        use PeerPolicy::{Dynamo, DynamoTwoTier, LlmD, Lmetric};

        assert!(takes_the_warm_one(Dynamo, load(1, 400, Blocks(49))));
        assert!(!takes_the_warm_one(Dynamo, load(1, 400, Blocks(51))));
        assert!(takes_the_warm_one(DynamoTwoTier, load(32, 0, Blocks(0))));
        assert!(!takes_the_warm_one(DynamoTwoTier, load(33, 0, Blocks(0))));
        assert!(takes_the_warm_one(LlmD, load(1, 17_900, Blocks(0))));
        assert!(!takes_the_warm_one(LlmD, load(1, 18_100, Blocks(0))));
        assert!(takes_the_warm_one(Lmetric, load(4, 100, Blocks(0))));
        assert!(!takes_the_warm_one(Lmetric, load(6, 100, Blocks(0))));
    }
}
