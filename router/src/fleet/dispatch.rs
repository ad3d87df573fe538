//! Places a request, books its load and starts it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_crds::Disaggregation;
use baton_protocol::wire::{EvictionHint, Finish, Output, Source};
use baton_protocol::{BlockHash, BlockSize, Blocks, Tokens};
use baton_routing::{
    AdapterOffer, Basis, Booking, Eligible, Fit, HashedPrompt, Job, Query, Slot, Tickets, Unpicked,
    adapter_costs,
};

use super::abilities;
use super::adapters::PinnedAdapter;
use super::order::{Order, SharedOrder, Task};
use super::registry::Registry;
use super::session::{Call, QueuedStart, Session, random_ticket};
use super::shared::Fleet;
use crate::explain::{Considered, Decision};

const PLANS_EXPLAINED: usize = 8;

/// What limits one try at placing an order.
pub struct Attempt {
    pub avoided: Vec<Arc<Session>>,
    /// Whether a prefill worker may take part.
    pub may_split: bool,
    pub is_first: bool,
}

/// A worker's part in an order. Dropping it cancels the work, and releases its booked load.
pub struct Assignment {
    call: Call,
    fleet: Arc<Fleet>,
    slot: Slot,
}

impl Assignment {
    pub fn session(&self) -> &Arc<Session> {
        &self.call.session
    }

    /// Everything that has arrived since the last call.
    pub async fn next(&self) -> Output {
        self.call.next().await
    }

    /// Reads what a prefill worker has said since the last call.
    pub fn has_failed(&self) -> bool {
        self.call
            .try_next()
            .is_some_and(|output| output.finish() != Finish::Prefilled)
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        // If another worker has the slot by now, it does not have this ticket.
        let mut registry = self.fleet.registry.lock();
        registry.picker.release(self.slot, self.call.ticket);
    }
}

/// The workers that have been booked for an order.
pub struct Dispatch {
    pub decode: Assignment,
    pub prefill: Option<Assignment>,
    /// The decode worker's context length.
    pub context: u32,
    pub decision: Decision,
    prefill_source: Option<Source>,
    peer: Option<Source>,
    eviction_hint: Option<EvictionHint>,
}

impl Dispatch {
    pub fn start(&mut self, order: &Order) {
        // Whichever worker computes the prompt pulls from the peer.
        if let Some(prefill) = &mut self.prefill {
            prefill.call.start(QueuedStart {
                order: order.clone(),
                task: Task::Prefill,
                peer: self.peer.take(),
                eviction_hint: self.eviction_hint.clone(),
            });
        }
        let room = self.context - order.prompt.len() as u32;
        self.decode.call.start(QueuedStart {
            order: order.clone(),
            task: Task::Decode {
                max_tokens: order.max_tokens.min(room),
                prefill: self.prefill_source.take(),
            },
            peer: self.peer.take(),
            eviction_hint: self.eviction_hint.clone(),
        });
    }
}

pub enum Unplaced {
    NoWorker,
    /// The chosen worker takes no more. The order may be tried without it.
    Full(Arc<Session>),
}

/// A booking, with room for it in its workers' sessions.
struct Reservation {
    booking: Booking,
    decode: Call,
    prefill: Option<Call>,
}

impl Fleet {
    pub fn eligible(&self, request: &SharedOrder, prompt: Tokens, max_tokens: u32) -> Eligible {
        let fit = Fit {
            revision: request.revision.id,
            room: request.wanted_room(max_tokens),
        };
        let registry = self.registry.lock();
        registry.picker.eligible(prompt, fit, self.disaggregation)
    }

    /// Chooses the workers and books their load. [`Dispatch::start`] then sends them the order.
    pub fn book(self: &Arc<Self>, order: &Order, attempt: &Attempt) -> Result<Dispatch, Unplaced> {
        let job = Job {
            prompt_tokens: order.prompt.len() as u32,
            output_tokens: order.max_tokens,
            disaggregation: if attempt.may_split && !order.scores_prompt() {
                self.disaggregation
            } else {
                Disaggregation::Never
            },
            may_pull: true,
            is_batch: order.request.standing.is_batch,
        };
        let mut fit = Fit {
            revision: order.request.revision.id,
            room: order.request.wanted_room(order.max_tokens),
        };
        let least_room = order.request.least_room(order.max_tokens);
        let tickets = Tickets {
            decode: random_ticket(),
            prefill: random_ticket(),
        };
        let mut pool_sets = &order.request.steering.pool_sets[..];
        let mut hashed = Vec::new();
        let mut took = Duration::ZERO;
        loop {
            let started = Instant::now();
            let mut registry = self.registry.lock();
            let avoided = attempt.avoided.iter();
            let mut avoided: Vec<_> = avoided
                .filter_map(|session| registry.slot_of(session))
                .collect();
            avoided.extend(unable_workers(&registry, &order.request));
            if let Some(pools) = pool_sets.first() {
                let others = registry
                    .workers()
                    .filter(|(_, worker)| !pools.contains(&worker.endpoint.pool));
                avoided.extend(others.map(|(slot, _)| slot));
            }
            avoided.sort_unstable();
            let adapter = order.request.adapter.as_ref();
            let adapter_costs = adapter.map(|adapter| costs_of(&registry, adapter));
            let query = Query {
                job,
                fit,
                avoided: &avoided,
                adapter_costs: adapter_costs.as_deref(),
                hashed: &hashed,
                rotation: fastrand::usize(..),
                tickets,
                runners_up: PLANS_EXPLAINED - 1,
            };
            let unpicked = match registry.picker.pick(&query) {
                Ok(booking) => {
                    let reservation = reserve(&mut registry, booking, tickets)?;
                    count(&mut registry, &reservation.booking, &query, attempt);
                    let mut dispatch = self.assign(&registry, reservation, order);
                    drop(registry);
                    dispatch.decision.took = took + started.elapsed();
                    dispatch.decision.evicted_prefix = self.evicted_prefix(&hashed);
                    dispatch.eviction_hint = self.eviction_hint(order, &hashed, attempt.is_first);
                    return Ok(dispatch);
                }
                Err(unpicked) => unpicked,
            };
            drop(registry);
            took += started.elapsed();
            match unpicked {
                Unpicked::NeedsHashes(block_size) => hashed.push(hash(order, block_size)),
                Unpicked::NoWorker if least_room < fit.room => fit.room = least_room,
                Unpicked::NoWorker if pool_sets.len() > 1 => pool_sets = &pool_sets[1..],
                Unpicked::NoWorker => return Err(Unplaced::NoWorker),
            }
        }
    }

    /// The result takes the registry's lock when it is dropped, so it must outlive this hold of it.
    fn assign(
        self: &Arc<Self>,
        registry: &Registry,
        reservation: Reservation,
        order: &Order,
    ) -> Dispatch {
        let Reservation {
            booking,
            decode,
            prefill,
        } = reservation;
        let assignment = |slot, call| Assignment {
            call,
            fleet: self.clone(),
            slot,
        };
        let prefill = booking.plan.prefill.zip(prefill);
        let prefill = prefill.map(|(slot, call)| assignment(slot, call));
        Dispatch {
            decode: assignment(booking.plan.decode, decode),
            context: registry.worker(booking.plan.decode).profile.context,
            decision: decision(registry, &booking, order),
            prefill_source: prefill.as_ref().map(|prefill| {
                let decode = registry.worker(booking.plan.decode);
                let worker = registry.worker(prefill.slot);
                worker.prefill_source(prefill.call.ticket, decode)
            }),
            prefill,
            eviction_hint: None,
            peer: booking.peer.map(|peer| Source {
                blocks: peer.blocks.0 as u32,
                ..registry.worker(peer.slot).source()
            }),
        }
    }

    /// The longest prefix of the prompt that the router has seen evicted, in tokens.
    fn evicted_prefix(&self, hashed: &[HashedPrompt]) -> u32 {
        let prefixes = hashed.iter().map(|prompt| {
            let blocks = Blocks(self.evictions.known_prefix(&prompt.hashes));
            prompt.block_size.tokens_in(blocks)
        });
        prefixes.max().unwrap_or_default().0 as u32
    }
}

fn unable_workers(registry: &Registry, order: &SharedOrder) -> Vec<Slot> {
    if order.engine.is_none() && !registry.has_unusual_workers() {
        return Vec::new();
    }
    let mut unable = Vec::new();
    for (slot, worker) in registry.workers() {
        let is_able = if worker.is_prefill() {
            abilities::can_prefill(&worker.hello, order)
        } else {
            abilities::can_decode(&worker.hello, order)
        };
        if worker.revision.id == order.revision.id && !is_able {
            unable.push(slot);
        }
    }
    unable
}

/// By slot.
fn costs_of(registry: &Registry, adapter: &PinnedAdapter) -> Vec<Option<f64>> {
    let mut offers = Vec::new();
    for (slot, worker) in registry.workers() {
        offers.resize(slot.index(), None);
        offers.push(worker.adapters.find(adapter).map(|offered| AdapterOffer {
            is_loaded: offered.is_loaded,
            load_seconds: offered.load_seconds,
            occupancy: worker.adapters.occupancy,
        }));
    }
    adapter_costs(&offers)
}

fn hash(order: &Order, block_size: BlockSize) -> HashedPrompt {
    // The last token is always computed, so its block cannot be a hit.
    let mut reusable = &order.prompt[..order.prompt.len() - 1];
    if order.scores_prompt() {
        reusable = &[];
    }
    let root = BlockHash::root(&order.request.revision.weights_digest, &order.request.scope);
    HashedPrompt {
        block_size,
        hashes: root.chain_with_images(reusable, block_size.get(), &order.request.images),
    }
}

/// Releases the booking if one of its workers takes no more.
fn reserve(
    registry: &mut Registry,
    booking: Booking,
    tickets: Tickets,
) -> Result<Reservation, Unplaced> {
    let plan = booking.plan;
    let reserve_on = |slot, ticket| {
        let session = &registry.worker(slot).session;
        let call = session.reserve(ticket);
        call.ok_or_else(|| Unplaced::Full(session.clone()))
    };
    let reservation = reserve_on(plan.decode, tickets.decode).and_then(|decode| {
        let prefill = plan.prefill.map(|slot| reserve_on(slot, tickets.prefill));
        Ok(Reservation {
            booking,
            decode,
            prefill: prefill.transpose()?,
        })
    });
    if reservation.is_err() {
        registry.picker.release(plan.decode, tickets.decode);
        if let Some(prefill) = plan.prefill {
            registry.picker.release(prefill, tickets.prefill);
        }
    }
    reservation
}

fn count(registry: &mut Registry, booking: &Booking, query: &Query, attempt: &Attempt) {
    if attempt.is_first {
        registry.totals.requests += 1;
    }
    registry.totals.index_lookups += query.hashed.len() as u64;
    let reused_tokens = query.job.prompt_tokens - booking.plan.uncached_tokens;
    let worker = registry.worker_mut(booking.plan.prompt_worker());
    worker.heat.add(reused_tokens, Instant::now());
}

fn decision(registry: &Registry, booking: &Booking, order: &Order) -> Decision {
    let is_steered = !order.request.steering.reasons.is_empty();
    let id = |slot| registry.worker(slot).endpoint.id.clone();
    let plans = std::iter::once(&booking.plan).chain(&booking.runners_up);
    let considered = plans.map(|plan| Considered {
        decode: id(plan.decode),
        prefill: plan.prefill.map(id),
        peer: plan.peer.map(id),
        expected_reuse: order.prompt.len() as u32 - plan.uncached_tokens,
        seconds: plan.cost.total(),
        cost: plan.cost,
    });
    Decision {
        basis: match booking.basis {
            Basis::CacheAndLoad => "cache and load",
            Basis::OnlyPlan if is_steered => "the only plan on its revision and pool",
            Basis::OnlyPlan => "the only possible plan",
            Basis::LoadAlone => "load alone: no worker's cache is known",
        },
        considered: considered.collect(),
        longest_held: booking.longest_held,
        // These two are filled in once the lock has been released.
        evicted_prefix: 0,
        took: Duration::ZERO,
    }
}
