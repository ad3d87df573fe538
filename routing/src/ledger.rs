//! A worker's load as a router sees it: what the worker last reported, plus what is on its way.

use baton_protocol::wire::{Load, Rates};
use baton_protocol::{BlockSize, Ticket};
use hashbrown::HashMap;

use crate::index::PerTier;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pressure {
    pub queued_prefill_tokens: u64,
    pub decodes: u32,
    pub decode_tokens: u64,
    /// Device memory in use.
    pub held_tokens: u64,
    /// The parts of `queued_prefill_tokens` and `held_tokens` that yield to other requests.
    pub batch_prefill_tokens: u64,
    pub batch_tokens: u64,
}

impl Pressure {
    fn plus(self, other: Self) -> Self {
        Self {
            queued_prefill_tokens: self.queued_prefill_tokens + other.queued_prefill_tokens,
            decodes: self.decodes + other.decodes,
            decode_tokens: self.decode_tokens + other.decode_tokens,
            held_tokens: self.held_tokens + other.held_tokens,
            batch_prefill_tokens: self.batch_prefill_tokens + other.batch_prefill_tokens,
            batch_tokens: self.batch_tokens + other.batch_tokens,
        }
    }

    /// What is left of it for a request that batch work yields to. Its decodes still share steps.
    pub fn without_batch_work(self) -> Self {
        Self {
            queued_prefill_tokens: self
                .queued_prefill_tokens
                .saturating_sub(self.batch_prefill_tokens),
            held_tokens: self.held_tokens.saturating_sub(self.batch_tokens),
            batch_prefill_tokens: 0,
            batch_tokens: 0,
            ..self
        }
    }

    /// The same load, all of which yields.
    pub fn into_batch_work(self) -> Self {
        Self {
            batch_prefill_tokens: self.queued_prefill_tokens,
            batch_tokens: self.held_tokens,
            ..self
        }
    }
}

/// A booking counts until the worker's own report includes the request. So nothing counts twice,
/// and other routers' requests count too.
#[derive(Default)]
pub struct Ledger {
    reported: Pressure,
    bookings: HashMap<Ticket, Pressure>,
    total: Pressure,
    capacity_tokens: Option<u64>,
    host_tokens: u64,
    disk_tokens: u64,
    rates: Rates,
    prefilled_tokens: u64,
}

impl Ledger {
    /// `accepted` has the tickets that `load` counts for the first time.
    pub fn report(&mut self, load: &Load, block_size: Option<BlockSize>, accepted: &[u64]) {
        let tokens_in = |blocks: u64| Some(blocks * block_size?.get() as u64);
        let mut held_tokens = tokens_in(load.held_blocks).unwrap_or(0);
        if load.waiting > 0 {
            // Requests that wait hold nothing yet, but are ahead in the queue for blocks.
            held_tokens = held_tokens.max(load.decode_tokens);
        }
        self.reported = Pressure {
            queued_prefill_tokens: load.queued_prefill_tokens,
            decodes: load.decodes,
            decode_tokens: load.decode_tokens,
            held_tokens,
            batch_prefill_tokens: load.batch_prefill_tokens,
            batch_tokens: load.batch_tokens,
        };
        self.capacity_tokens = tokens_in(load.capacity_blocks).filter(|tokens| *tokens > 0);
        let tokens_of_tier = |name: &str| {
            let tier = load.tiers.iter().find(|tier| tier.name == name)?;
            tokens_in(tier.capacity_blocks)
        };
        self.host_tokens = tokens_of_tier("host").unwrap_or(0);
        self.disk_tokens = tokens_of_tier("disk").unwrap_or(0);
        self.rates = load.rates.unwrap_or_default();
        self.prefilled_tokens = load.totals.unwrap_or_default().prefilled_tokens;
        for ticket in accepted {
            self.bookings.remove(&Ticket(*ticket));
        }
        self.add_up();
    }

    pub fn book(&mut self, ticket: Ticket, booking: Pressure) {
        self.bookings.insert(ticket, booking);
        self.total = self.total.plus(booking);
    }

    pub fn release(&mut self, ticket: Ticket) {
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

    /// All of its device memory, once that is known.
    pub fn capacity_tokens(&self) -> Option<u64> {
        self.capacity_tokens
    }

    /// The tokens that each tier can hold, as far as that is known.
    pub fn tier_sizes(&self) -> PerTier<u64> {
        PerTier {
            device: self.capacity_tokens.unwrap_or(0),
            host: self.host_tokens,
            disk: self.disk_tokens,
        }
    }

    pub fn rates(&self) -> &Rates {
        &self.rates
    }

    pub fn prefilled_tokens(&self) -> u64 {
        self.prefilled_tokens
    }

    fn add_up(&mut self) {
        self.total = self.reported;
        for booking in self.bookings.values() {
            self.total = self.total.plus(*booking);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queued(queued_prefill_tokens: u64) -> Pressure {
        Pressure {
            queued_prefill_tokens,
            ..Pressure::default()
        }
    }

    fn load(queued_prefill_tokens: u64) -> Load {
        Load {
            queued_prefill_tokens,
            ..Load::default()
        }
    }

    #[test]
    fn a_booking_counts_until_the_worker_reports_it_or_it_is_released() {
        let mut ledger = Ledger::default();
        ledger.book(Ticket(1), queued(100));
        ledger.book(Ticket(2), queued(20));
        ledger.report(&load(3), BlockSize::new(16), &[]);
        assert_eq!(ledger.pressure(), queued(123));

        ledger.report(&load(103), BlockSize::new(16), &[1]);
        ledger.release(Ticket(1));
        assert_eq!(ledger.pressure(), queued(123));

        ledger.release(Ticket(2));
        assert_eq!(ledger.pressure(), queued(103));
        assert_eq!(ledger.bookings(), 0);
    }
}
