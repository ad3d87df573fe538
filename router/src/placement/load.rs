//! A worker's load as a router sees it: what the worker last reported, plus what is on its way there.

use baton_protocol::wire::{Load, Rates};
use hashbrown::HashMap;

use super::{Job, Plan};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pressure {
    pub queued_prefill_tokens: u64,
    pub decodes: u32,
    pub decode_tokens: u64,
    /// Device memory in use, and all of it. The capacity is 0 when it is not known.
    pub held_tokens: u64,
    pub capacity_tokens: u64,
}

impl Pressure {
    fn plus(self, other: Self) -> Self {
        Self {
            queued_prefill_tokens: self.queued_prefill_tokens + other.queued_prefill_tokens,
            decodes: self.decodes + other.decodes,
            decode_tokens: self.decode_tokens + other.decode_tokens,
            held_tokens: self.held_tokens + other.held_tokens,
            capacity_tokens: self.capacity_tokens + other.capacity_tokens,
        }
    }
}

impl Plan {
    /// What the plan adds to its decode worker.
    pub fn decode_booking(&self, job: &Job) -> Pressure {
        let queued_prefill_tokens = if self.prefill.is_some() {
            0
        } else {
            self.uncached_tokens.into()
        };
        Pressure {
            queued_prefill_tokens,
            decodes: 1,
            decode_tokens: job.prompt_tokens.into(),
            ..self.prefill_booking(job)
        }
    }

    /// What the plan adds to its prefill worker, if it has one.
    pub fn prefill_booking(&self, job: &Job) -> Pressure {
        Pressure {
            queued_prefill_tokens: self.uncached_tokens.into(),
            held_tokens: job.prompt_tokens.into(),
            ..Pressure::default()
        }
    }
}

/// A booking counts until the worker's own report includes the request, so nothing counts twice, and
/// other routers' requests count too.
#[derive(Default)]
pub struct Ledger {
    reported: Pressure,
    bookings: HashMap<u64, Pressure>,
    total: Pressure,
    rates: Rates,
}

impl Ledger {
    pub fn report(&mut self, load: &Load, block_size: usize, accepted: &[u64]) {
        self.rates = load.rates.unwrap_or_default();
        let held_tokens = load.held_blocks * block_size as u64;
        self.reported = Pressure {
            queued_prefill_tokens: load.queued_prefill_tokens,
            decodes: load.decodes,
            decode_tokens: load.decode_tokens,
            // Requests that wait hold nothing yet, but are ahead in the line for blocks.
            held_tokens: if load.waiting > 0 {
                held_tokens.max(load.decode_tokens)
            } else {
                held_tokens
            },
            capacity_tokens: load.capacity_blocks * block_size as u64,
        };
        accepted
            .iter()
            .for_each(|ticket| _ = self.bookings.remove(ticket));
        self.add_up();
    }

    pub fn book(&mut self, ticket: u64, booking: Pressure) {
        self.bookings.insert(ticket, booking);
        self.total = self.total.plus(booking);
    }

    pub fn release(&mut self, ticket: u64) {
        if self.bookings.remove(&ticket).is_some() {
            self.add_up();
        }
    }

    pub fn bookings(&self) -> usize {
        self.bookings.len()
    }

    pub fn pressure(&self) -> Pressure {
        self.total
    }

    pub fn rates(&self) -> &Rates {
        &self.rates
    }

    fn add_up(&mut self) {
        self.total = self
            .bookings
            .values()
            .fold(self.reported, |total, booking| total.plus(*booking));
    }
}
