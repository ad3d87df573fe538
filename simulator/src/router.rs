//! Places each request by one policy. It hears of the workers' blocks and load at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::wire::Role;
use baton_protocol::{BlockHash, Blocks, EvictionHint, Ticket, Tokens};
use baton_routing::{
    Fit, HashedPrompt, Job, Peer, Picker, Query, ReuseLearner, RevisionId, Slot, Tickets,
};
use parking_lot::Mutex;

use crate::fleet::Fleet;
use crate::peers::{InFlight, Offer, PeerPolicy, Prompt};
use crate::setup::{Policy, Setup};
use crate::worker::State;

#[derive(Clone, Copy)]
pub struct Route {
    pub decode: Slot,
    pub prefill: Option<Slot>,
    pub peer: Option<Peer>,
    /// What Baton's picker expects to be computed. For a peer's policy, the whole prompt.
    pub uncached: Tokens,
}

pub struct Router<'a> {
    setup: &'a Setup,
    policy: Policy,
    /// The peers' policies use only its index.
    picker: Arc<Mutex<Picker>>,
    learner: ReuseLearner,
    epoch: Instant,
    /// These two are the peers' bookkeeping. This one is by slot.
    in_flight: Vec<InFlight>,
    counted: HashMap<Ticket, CountedRequest>,
}

/// What a request has added to `in_flight`.
struct CountedRequest {
    route: Route,
    hashes: Vec<BlockHash>,
    uncached_tokens: u64,
}

impl<'a> Router<'a> {
    pub fn new(setup: &'a Setup, policy: Policy, picker: Arc<Mutex<Picker>>) -> Self {
        let epoch = Instant::now();
        Self {
            learner: ReuseLearner::new(epoch),
            epoch,
            setup,
            policy,
            picker,
            in_flight: Vec::new(),
            counted: HashMap::new(),
        }
    }

    /// `hashes` are those of all of the prompt's complete blocks. Tickets count up, and ties go to
    /// each worker in turn.
    pub fn place(
        &mut self,
        ticket: Ticket,
        prompt: Tokens,
        hashes: &[BlockHash],
        fleet: &Fleet,
    ) -> Route {
        let block_size = self.setup.block_size;
        // The last token is always computed, so its block cannot be a hit.
        let reusable = block_size.complete_blocks(Tokens(prompt.0 - 1));
        let hashed = HashedPrompt {
            block_size,
            hashes: hashes[..reusable.0].to_vec(),
        };
        match self.policy {
            Policy::Cost => self.pick(ticket, prompt, hashed),
            Policy::Peer(policy) => {
                let prompt = Prompt {
                    tokens: prompt.0 as u64,
                    hashes,
                    block_size,
                    token_seconds: self.setup.timing.prompt_token_seconds,
                };
                self.place_as_peer(policy, ticket, &prompt, &hashed.hashes, fleet)
            }
        }
    }

    /// Peers keep LRU.
    pub fn eviction_hint(
        &mut self,
        prompt: Tokens,
        hashes: &[BlockHash],
        now: Duration,
    ) -> EvictionHint {
        if self.policy != Policy::Cost || !self.setup.gives_hints {
            return EvictionHint::default();
        }
        let now = self.epoch + now;
        if self.learner.is_due(now) {
            let capacity = self.picker.lock().capacity_tokens(RevisionId::FIRST);
            self.learner.update(capacity, now);
        }
        let block_size = self.setup.block_size;
        let reusable = &hashes[..block_size.complete_blocks(Tokens(prompt.0 - 1)).0];
        EvictionHint::new(
            &self.learner.observe(reusable, block_size, prompt, now),
            block_size,
        )
    }

    fn pick(&self, ticket: Ticket, prompt: Tokens, hashed: HashedPrompt) -> Route {
        let query = Query {
            job: Job {
                prompt_tokens: prompt.0 as u32,
                // A router does not know how long an answer will be.
                output_tokens: u32::MAX,
                disaggregation: self.setup.disaggregation,
                may_pull: self.setup.may_pull,
                is_batch: false,
            },
            fit: Fit {
                revision: RevisionId::FIRST,
                room: 1,
            },
            avoided: &[],
            adapter_costs: None,
            hashed: &[hashed],
            rotation: ticket.0 as usize,
            tickets: Tickets {
                decode: ticket,
                prefill: ticket,
            },
            runners_up: 0,
        };
        let booking = self.picker.lock().pick(&query);
        let booking = booking.expect("every request fits every worker");
        Route {
            decode: booking.plan.decode,
            prefill: booking.plan.prefill,
            peer: booking.peer,
            uncached: Tokens(booking.plan.uncached_tokens as usize),
        }
    }

    fn place_as_peer(
        &mut self,
        policy: PeerPolicy,
        ticket: Ticket,
        prompt: &Prompt,
        reusable: &[BlockHash],
        fleet: &Fleet,
    ) -> Route {
        self.in_flight
            .resize_with(fleet.workers.len(), InFlight::default);
        let depths = self.picker.lock().index.lookup(reusable);
        let uncached_tokens = |slot: Slot| {
            let held = depths.get(slot.index()).map_or(0, |held| held.disk);
            prompt.tokens - prompt.block_size.tokens_in(Blocks(held as usize)).0 as u64
        };
        let choose = |role: Role, tokens_to_compute: &dyn Fn(Slot) -> u64| {
            let mut offers: Vec<_> = fleet
                .slots(role, State::Serving)
                .into_iter()
                .map(|slot| Offer {
                    slot,
                    in_flight: &self.in_flight[slot.index()],
                    uncached_tokens: tokens_to_compute(slot),
                })
                .collect();
            let first = ticket.0 as usize % offers.len();
            offers.rotate_left(first);
            policy.choose(prompt, &offers)
        };
        let route = if !fleet.slots(Role::Prefill, State::Serving).is_empty() {
            Route {
                decode: choose(Role::Both, &|_| 0),
                prefill: Some(choose(Role::Prefill, &uncached_tokens)),
                peer: None,
                uncached: Tokens(prompt.tokens as usize),
            }
        } else {
            Route {
                decode: choose(Role::Both, &uncached_tokens),
                prefill: None,
                peer: None,
                uncached: Tokens(prompt.tokens as usize),
            }
        };

        let request = CountedRequest {
            route,
            hashes: prompt.hashes.to_vec(),
            uncached_tokens: uncached_tokens(route.prompt_worker()),
        };
        self.in_flight[route.decode.index()].add(&request.hashes);
        if let Some(prefill) = route.prefill {
            self.in_flight[prefill.index()].add(&request.hashes);
        }
        self.in_flight[route.prompt_worker().index()].prefill_tokens += request.uncached_tokens;
        self.counted.insert(ticket, request);
        route
    }

    pub fn note_first_token(&mut self, ticket: Ticket) {
        let Some(request) = self.counted.get(&ticket) else {
            return;
        };
        let prompt_worker = &mut self.in_flight[request.route.prompt_worker().index()];
        prompt_worker.prefill_tokens -= request.uncached_tokens;
        if request.route.prefill.is_some() {
            prompt_worker.remove(&request.hashes);
        }
    }

    pub fn note_finish(&mut self, ticket: Ticket) {
        if let Some(request) = self.counted.remove(&ticket) {
            self.in_flight[request.route.decode.index()].remove(&request.hashes);
        }
    }
}

impl Route {
    /// The worker that computes the prompt.
    pub fn prompt_worker(&self) -> Slot {
        self.prefill.unwrap_or(self.decode)
    }
}
