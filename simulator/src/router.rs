//! Places each request by one policy. It hears of the workers' blocks and load at once.

use std::collections::HashMap;
use std::sync::Arc;

use baton_protocol::wire::Role;
use baton_protocol::{BlockHash, Blocks, Ticket, Tokens};
use baton_routing::{Fit, HashedPrompt, Job, Peer, Picker, Query, RevisionId, Slot, Tickets};
use parking_lot::Mutex;

use crate::peers::{InFlight, Offer, PeerPolicy, Prompt};
use crate::setup::{Policy, Setup};

#[derive(Clone, Copy)]
pub struct Route {
    pub decode: Slot,
    pub prefill: Option<Slot>,
    pub peer: Option<Peer>,
}

pub struct Router<'a> {
    setup: &'a Setup,
    policy: Policy,
    /// The peers' policies use only its index.
    picker: Arc<Mutex<Picker>>,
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
        Self {
            setup,
            policy,
            picker,
            in_flight: setup.slots().map(|_| InFlight::default()).collect(),
            counted: HashMap::new(),
        }
    }

    /// `hashes` are those of all of the prompt's complete blocks. Tickets count up, and ties go to
    /// each worker in turn.
    pub fn place(&mut self, ticket: Ticket, prompt: Tokens, hashes: &[BlockHash]) -> Route {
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
                    token_seconds: self.setup.timing().step_time.token,
                };
                self.place_as_peer(policy, ticket, &prompt, &hashed.hashes)
            }
        }
    }

    fn pick(&self, ticket: Ticket, prompt: Tokens, hashed: HashedPrompt) -> Route {
        let query = Query {
            job: Job {
                prompt_tokens: prompt.0 as u32,
                // A router does not know how long an answer will be.
                output_tokens: u32::MAX,
                disaggregation: self.setup.disaggregation,
                may_pull: self.setup.may_pull,
            },
            fit: Fit {
                revision: RevisionId::FIRST,
                room: 1,
            },
            avoided: &[],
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
        }
    }

    fn place_as_peer(
        &mut self,
        policy: PeerPolicy,
        ticket: Ticket,
        prompt: &Prompt,
        reusable: &[BlockHash],
    ) -> Route {
        let depths = self.picker.lock().index.lookup(reusable);
        let uncached_tokens = |slot: Slot| {
            let held = depths.get(slot.index()).map_or(0, |held| held.device);
            prompt.tokens - prompt.block_size.tokens_in(Blocks(held as usize)).0 as u64
        };
        let choose = |role: Role, tokens_to_compute: &dyn Fn(Slot) -> u64| {
            let mut offers: Vec<_> = self
                .setup
                .slots()
                .filter(|slot| self.setup.role(*slot) == role)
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
        let route = if self.setup.prefill_workers > 0 {
            Route {
                decode: choose(Role::Both, &|_| 0),
                prefill: Some(choose(Role::Prefill, &uncached_tokens)),
                peer: None,
            }
        } else {
            Route {
                decode: choose(Role::Both, &uncached_tokens),
                prefill: None,
                peer: None,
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
    fn prompt_worker(&self) -> Slot {
        self.prefill.unwrap_or(self.decode)
    }
}
