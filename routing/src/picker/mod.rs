//! The workers, their blocks and their booked load. Choosing and booking are one step.

mod query;
#[cfg(test)]
mod tests;
mod worker;

use baton_crds::Disaggregation;
use baton_protocol::wire::Tier;
use baton_protocol::{BlockSize, Blocks, Ticket, Tokens};

pub use self::query::{Basis, Booking, HashedPrompt, Peer, Query, Tickets, Unpicked};
pub use self::worker::{Fit, Profile, Report, RevisionId};
use self::worker::{RoutingSummary, Worker};
use crate::index::{Index, PerTier, Slot};
use crate::ledger::Pressure;
use crate::placement::{self, Candidate, Plan, Shortlist, WorkerKind};

#[derive(Default)]
pub struct Picker {
    /// The caller keeps it equal to what the workers hold.
    pub index: Index,
    /// These two are by slot.
    seats: Vec<Seat>,
    summaries: Vec<RoutingSummary>,
}

enum Seat {
    Vacant,
    Taken(Box<Worker>),
    /// Its worker has left, but still has blocks in the index.
    Clearing,
}

/// The workers that a request fits.
pub struct Eligible {
    pub class: WorkerClass,
    pub workers: usize,
}

/// Equal for requests that fit the same workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct WorkerClass {
    revision: Option<RevisionId>,
    shortest_decode_context: Option<u32>,
    shortest_prefill_context: Option<u32>,
}

pub struct ServedRevision {
    pub id: RevisionId,
    pub longest_context: u32,
}

/// The result of a lookup for one block size.
struct Lookup {
    block_size: BlockSize,
    /// By slot.
    blocks_held: Vec<PerTier<u32>>,
}

impl Picker {
    /// The worker takes requests once a [`Report`] says so. `None` if there is no slot left.
    pub fn join(&mut self, profile: Profile) -> Option<Slot> {
        let vacant = self
            .seats
            .iter()
            .position(|seat| matches!(seat, Seat::Vacant));
        let slot = Slot(vacant.unwrap_or(self.seats.len()).try_into().ok()?);
        if vacant.is_none() {
            self.seats.push(Seat::Vacant);
            self.summaries.push(RoutingSummary::default());
        }
        self.seats[slot.index()] = Seat::Taken(Box::new(Worker::new(profile)));
        Some(slot)
    }

    /// The worker is never picked again. Its slot is free once [`Self::forget_some_blocks`] has
    /// removed all of its blocks.
    pub fn leave(&mut self, slot: Slot) {
        self.seats[slot.index()] = Seat::Clearing;
        self.summaries[slot.index()] = RoutingSummary::default();
    }

    /// Removes up to `limit` of a worker's blocks, and returns whether it has none left.
    #[must_use]
    pub fn forget_some_blocks(&mut self, slot: Slot, limit: Blocks) -> bool {
        let is_done = self.index.forget_some(slot, limit);
        let seat = &mut self.seats[slot.index()];
        if is_done && matches!(seat, Seat::Clearing) {
            *seat = Seat::Vacant;
        }
        is_done
    }

    pub fn report(&mut self, slot: Slot, report: &Report) {
        self.edit(slot, |worker| worker.report(report));
    }

    /// Does nothing if the worker has reported the ticket, or has left.
    pub fn release(&mut self, slot: Slot, ticket: Ticket) {
        self.edit(slot, |worker| worker.ledger.release(ticket));
    }

    /// The one way to change a worker that has joined, since its summary must follow.
    fn edit(&mut self, slot: Slot, edit: impl FnOnce(&mut Worker)) {
        if let Seat::Taken(worker) = &mut self.seats[slot.index()] {
            edit(worker);
            self.summaries[slot.index()] = worker.summary(slot);
        }
    }

    fn worker(&self, slot: Slot) -> &Worker {
        match &self.seats[slot.index()] {
            Seat::Taken(worker) => worker,
            Seat::Vacant | Seat::Clearing => panic!("no worker has {slot:?}"),
        }
    }

    /// The requests that are booked on a worker, and that it has not reported yet.
    pub fn bookings(&self, slot: Slot) -> usize {
        self.worker(slot).ledger.bookings()
    }

    /// The revisions that have a decode worker which takes requests.
    pub fn served_revisions(&self) -> Vec<ServedRevision> {
        let mut served: Vec<ServedRevision> = Vec::new();
        for summary in self
            .summaries
            .iter()
            .filter(|summary| !summary.is_prefill())
        {
            let Some(id) = summary.revision else {
                continue;
            };
            match served.iter_mut().find(|revision| revision.id == id) {
                Some(revision) => {
                    revision.longest_context = revision.longest_context.max(summary.context);
                }
                None => served.push(ServedRevision {
                    id,

                    longest_context: summary.context,
                }),
            }
        }
        served
    }

    /// The tokens that a revision's workers can hold together.
    pub fn capacity_tokens(&self, revision: RevisionId) -> PerTier<u64> {
        let mut total = PerTier::default();
        for (seat, summary) in self.seats.iter().zip(&self.summaries) {
            if let Seat::Taken(worker) = seat
                && summary.revision == Some(revision)
            {
                let sizes = worker.ledger.tier_sizes();
                for tier in Tier::ALL {
                    total[tier] += sizes[tier];
                }
            }
        }
        total
    }

    pub fn eligible(&self, prompt: Tokens, fit: Fit, disaggregation: Disaggregation) -> Eligible {
        let mut class = WorkerClass {
            revision: Some(fit.revision),
            ..WorkerClass::default()
        };
        let mut workers = 0;
        for summary in &self.summaries {
            let is_unused = summary.is_prefill() && disaggregation == Disaggregation::Never;
            if is_unused || !summary.can_take(prompt.0 as u32, fit) {
                continue;
            }
            let shortest = if summary.is_prefill() {
                &mut class.shortest_prefill_context
            } else {
                &mut class.shortest_decode_context
            };
            if shortest.is_none_or(|shortest| summary.context < shortest) {
                *shortest = Some(summary.context);
            }
            workers += 1;
        }
        Eligible { class, workers }
    }

    /// Chooses the cheapest plan, and books its load.
    pub fn pick(&mut self, query: &Query) -> Result<Booking, Unpicked> {
        let lookups = self.look_up(query);
        let shortlist = self.shortlist(query, &lookups)?;
        let answers_per_worker = shortlist.answers_per_worker();
        let candidates = self.candidates(query, &lookups, shortlist.into_slots());
        let mut plans = placement::place(
            &query.job,
            &candidates,
            answers_per_worker,
            1 + query.runners_up,
        );
        if plans.is_empty() {
            return Err(Unpicked::NoWorker);
        }
        let plan = plans.remove(0);
        let basis = if !query.hashed.is_empty() {
            Basis::CacheAndLoad
        } else if plans.is_empty() {
            Basis::OnlyPlan
        } else {
            Basis::LoadAlone
        };
        let held_tokens = candidates.iter().map(Candidate::held_tokens);
        let booking = Booking {
            plan,
            peer: self.peer_of(&plan, &candidates),
            runners_up: plans,
            basis,
            longest_held: held_tokens.max().unwrap_or(0),
        };
        self.book(&plan, query);
        Ok(booking)
    }

    fn look_up(&self, query: &Query) -> Vec<Lookup> {
        let look_up = |prompt: &HashedPrompt| Lookup {
            block_size: prompt.block_size,
            blocks_held: self.index.lookup(&prompt.hashes),
        };
        query.hashed.iter().map(look_up).collect()
    }

    /// The workers that could win, with how much of the prompt each holds.
    fn candidates(
        &self,
        query: &Query,
        lookups: &[Lookup],
        slots: Vec<Slot>,
    ) -> Vec<Candidate<'_>> {
        let candidates = slots.into_iter().map(|slot| {
            let block_size = self.summaries[slot.index()].indexed_block_size;
            let lookup = Lookup::find(lookups, block_size);
            let cached = lookup.map(|lookup| lookup.tokens_held(slot));
            let mut candidate = self
                .worker(slot)
                .candidate(slot, cached.unwrap_or_default());
            candidate.adapter_seconds = query.adapter_seconds(slot).unwrap_or(0.0);
            if !query.job.is_batch {
                candidate.pressure = candidate.pressure.without_batch_work();
            }
            candidate
        });
        candidates.collect()
    }

    /// The one pass over the whole fleet, and so most of the time that a pick takes.
    fn shortlist(&self, query: &Query, lookups: &[Lookup]) -> Result<Shortlist, Unpicked> {
        let has_choice = self.has_choice(query);
        let mut shortlist = Shortlist::new(query.job.prompt_tokens);
        let count = self.summaries.len();
        let first = query.rotation % count.max(1);
        for slots in [first..count, 0..first] {
            for index in slots {
                let slot = Slot(index as u16);
                let summary = &self.summaries[index];
                if !query.allows(slot, summary) {
                    continue;
                }
                let block_size = summary.indexed_block_size;
                let held_tokens = match (Lookup::find(lookups, block_size), block_size) {
                    (Some(lookup), _) => lookup.tokens_held(slot).disk,
                    (None, Some(size)) if has_choice => return Err(Unpicked::NeedsHashes(size)),
                    (None, _) => 0,
                };
                let sketch = summary
                    .sketch
                    .seen_by(&query.job)
                    .delayed_by(query.adapter_seconds(slot).unwrap_or(0.0));
                shortlist.offer(slot, &sketch, held_tokens);
            }
        }
        Ok(shortlist)
    }

    fn has_choice(&self, query: &Query) -> bool {
        let kinds = self
            .summaries
            .iter()
            .enumerate()
            .filter(|(index, summary)| query.allows(Slot(*index as u16), summary))
            .map(|(_, summary)| WorkerKind {
                role: summary.sketch.role,
                identity: summary.short_identity.into(),
                family: summary.short_family.map(u64::from),
            });
        placement::has_choice(query.job.disaggregation, kinds)
    }

    fn peer_of(&self, plan: &Plan, candidates: &[Candidate]) -> Option<Peer> {
        let slot = plan.peer?;
        let peer = candidates.iter().find(|worker| worker.slot == slot)?;
        let block_size = self.summaries[slot.index()].indexed_block_size?;
        let blocks = block_size.complete_blocks(Tokens(peer.held_tokens() as usize));
        Some(Peer { slot, blocks })
    }

    fn book(&mut self, plan: &Plan, query: &Query) {
        let mut book_on = |slot, ticket, mut load: Pressure| {
            if query.job.is_batch {
                load = load.into_batch_work();
            }
            self.edit(slot, |worker| worker.ledger.book(ticket, load));
        };
        let prompt_tokens = u64::from(query.job.prompt_tokens);
        let mut on_decode = Pressure {
            decodes: 1,
            decode_tokens: prompt_tokens,
            held_tokens: prompt_tokens,
            ..Pressure::default()
        };
        match plan.prefill {
            Some(prefill) => {
                let on_prefill = Pressure {
                    queued_prefill_tokens: plan.uncached_tokens.into(),
                    held_tokens: prompt_tokens,
                    ..Pressure::default()
                };
                book_on(prefill, query.tickets.prefill, on_prefill);
            }
            None => on_decode.queued_prefill_tokens = plan.uncached_tokens.into(),
        }
        book_on(plan.decode, query.tickets.decode, on_decode);
    }
}

impl Lookup {
    fn find(lookups: &[Self], block_size: Option<BlockSize>) -> Option<&Self> {
        lookups
            .iter()
            .find(|lookup| Some(lookup.block_size) == block_size)
    }

    fn tokens_held(&self, slot: Slot) -> PerTier<u32> {
        let block_size = self.block_size.get() as u32;
        match self.blocks_held.get(slot.index()) {
            Some(held) => held.map(|blocks| blocks * block_size),
            None => PerTier::default(),
        }
    }
}
