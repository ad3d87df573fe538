//! The router's queue. Baton places a request only when workers have room for it, and so with
//! fresh news of their caches. The peers' queues are off by default, and they place it at once.

use std::collections::VecDeque;

use baton_protocol::{Standing, Ticket, Tokens};
use baton_routing::lane::{Arrival, Lane, Work};

use crate::setup::Policy;

/// All requests are one tenant's.
const TENANT: &str = "";

pub enum Admission {
    AtOnce(VecDeque<Ticket>),
    Limited(Lane),
}

impl Admission {
    pub fn new(policy: Policy) -> Self {
        match policy {
            Policy::Cost => Self::Limited(Lane::default()),
            Policy::Peer(_) => Self::AtOnce(VecDeque::new()),
        }
    }

    pub fn enqueue(&mut self, ticket: Ticket, prompt: Tokens) {
        match self {
            Self::AtOnce(queue) => queue.push_back(ticket),
            Self::Limited(lane) => lane.enqueue(
                TENANT,
                Standing::USUAL,
                Arrival(ticket.0),
                Work::to_compute(prompt),
            ),
        }
    }

    pub fn admit_next(&mut self, workers: usize) -> Option<Ticket> {
        match self {
            Self::AtOnce(queue) => queue.pop_front(),
            Self::Limited(lane) => {
                lane.set_workers(workers);
                lane.admit_next().map(|arrival| Ticket(arrival.0))
            }
        }
    }

    pub fn note_placed(&mut self, prompt: Tokens, uncached: Tokens) {
        if let Self::Limited(lane) = self {
            lane.reduce(TENANT, Work::to_compute(prompt), Work::to_compute(uncached));
        }
    }

    pub fn note_first_token(&mut self, uncached: Tokens) {
        if let Self::Limited(lane) = self {
            lane.release(TENANT, Work::to_compute(uncached));
        }
    }
}
