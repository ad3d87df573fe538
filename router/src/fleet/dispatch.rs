//! Places a request, books its load and starts it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::BlockHash;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::{CacheScope, Decode, Prefill, Role, Source, Start};

use super::session::{Call, Session};
use super::{Brief, Fleet, Revision, State, Worker};
use crate::explain::{Considered, Decision};
use crate::index::Slot;
use crate::placement::{self, Candidate, Job, LEASE, Plan, Pressure};

const PLANS_EXPLAINED: usize = 8;

/// A request, or what is left of one.
pub struct Order {
    pub request_id: String,
    pub trace_parent: String,
    pub revision: Arc<Revision>,
    pub prompt: Vec<u32>,
    pub scope: CacheScope,
    pub decode: Decode,
    /// Workers that have failed it.
    pub excluded: Vec<Arc<Session>>,
}

/// A started call. Dropping it releases its booked load too.
pub struct Assignment {
    pub call: Call,
    fleet: Arc<Fleet>,
    slot: Slot,
}

impl Drop for Assignment {
    fn drop(&mut self) {
        // If another worker has the slot by now, it does not have this ticket.
        self.fleet
            .state
            .lock()
            .edit(self.slot, |worker| worker.ledger.release(self.call.ticket));
    }
}

pub struct Dispatch {
    pub decode: Assignment,
    pub prefill: Option<Assignment>,
    pub decision: Decision,
}

pub enum Unplaced {
    NoWorker,
    /// The chosen worker takes no more. The order may be tried without it.
    Full(Arc<Session>),
}

/// The prompt's hashes for each block size that has been needed.
type Chains = Vec<(usize, Vec<BlockHash>)>;

enum Step {
    /// Hashing takes too long to do under the lock.
    Hash(usize),
    Booked(Box<Booked>),
}

struct Booked {
    decode: (Slot, Call),
    prefill: Option<((Slot, Call), Source)>,
    peer: Option<Source>,
    decision: Decision,
}

impl Fleet {
    pub fn dispatch(self: &Arc<Self>, order: &Order) -> Result<Dispatch, Unplaced> {
        let (mut chains, mut took) = (Chains::new(), Duration::ZERO);
        let Booked {
            decode,
            prefill,
            mut peer,
            mut decision,
        } = loop {
            let started = Instant::now();
            let step = self.choose_and_book(&mut self.state.lock(), order, &chains)?;
            took += started.elapsed();
            match step {
                Step::Booked(booked) => break *booked,
                Step::Hash(block_size) => {
                    // The last token is always computed, so its block cannot be a hit.
                    let reusable = &order.prompt[..order.prompt.len() - 1];
                    chains.push((
                        block_size,
                        BlockHash::root(&order.revision.weights_digest, &order.scope)
                            .chain(reusable, block_size),
                    ));
                }
            }
        };
        let evicted = chains
            .iter()
            .map(|(block_size, hashes)| self.evictions.known_prefix(hashes) * block_size);
        (decision.evicted_prefix, decision.took) = (evicted.max().unwrap_or(0) as u32, took);

        let start = |(slot, mut call): (Slot, Call), work, peer| {
            let (request_id, prompt, scope) = (
                order.request_id.clone(),
                order.prompt.clone(),
                Some(order.scope.clone()),
            );
            call.start(Start {
                request_id,
                prompt,
                scope,
                work: Some(work),
                peer,
                trace_parent: order.trace_parent.clone(),
            });
            Assignment {
                call,
                fleet: self.clone(),
                slot,
            }
        };
        let (prefill, source) = prefill.unzip();
        let prefill = prefill.map(|call| {
            start(
                call,
                Work::Prefill(Prefill {
                    lease_millis: LEASE.as_millis() as u32,
                }),
                peer.take(),
            )
        });
        let decode = start(
            decode,
            Work::Decode(Decode {
                prefill: source,
                ..order.decode.clone()
            }),
            peer,
        );
        Ok(Dispatch {
            decode,
            prefill,
            decision,
        })
    }

    fn choose_and_book(
        &self,
        state: &mut State,
        order: &Order,
        chains: &Chains,
    ) -> Result<Step, Unplaced> {
        let job = Job {
            prompt_tokens: order.prompt.len() as u32,
            output_tokens: order.decode.max_tokens,
            disaggregation: self.disaggregation,
            pulls: true,
        };
        let is_excluded = |slot: usize| {
            let has_failed = |failed| {
                state.workers[slot]
                    .as_ref()
                    .is_some_and(|worker| Arc::ptr_eq(failed, &worker.session))
            };
            order.excluded.iter().any(has_failed)
        };
        // Ties go to the first candidate. Routers that agreed on that one would all send to it at once.
        let first = fastrand::usize(..state.briefs.len().max(1));
        let briefs = (first..)
            .zip(&state.briefs[first..])
            .chain((0..).zip(&state.briefs[..first]));
        let able = briefs.filter(|(slot, brief)| {
            brief.can_take(order) && (order.excluded.is_empty() || !is_excluded(*slot))
        });
        let has_choice = placement::has_choice(
            job.disaggregation,
            able.clone()
                .map(|(_, brief)| (brief.sketch.role, brief.identity.into())),
        );
        let first_size = able
            .clone()
            .map(|(_, brief)| brief.block_size)
            .find(|size| *size > 0 || !has_choice);
        if let Some(size) = first_size.filter(|_| has_choice && chains.is_empty()) {
            return Ok(Step::Hash(size as usize));
        }
        let chains = if has_choice { &chains[..] } else { &[] };
        let depths: Vec<_> = chains
            .iter()
            .map(|(block_size, hashes)| (*block_size as u32, state.index.lookup(hashes)))
            .collect();
        let lookups = depths.len() as u64;
        // `None` if the prompt has yet to be hashed for that worker.
        let cached =
            |slot: usize, size: u32| match depths.iter().find(|(hashed, _)| *hashed == size) {
                Some((_, depths)) => Some(
                    depths
                        .get(slot)
                        .map_or([0; 3], |held| held.map(|blocks| blocks * size)),
                ),
                None => (size == 0 || !has_choice).then_some([0; 3]),
            };
        let mut unhashed = None;
        let sketches = able.map(|(slot, brief)| {
            let held = cached(slot, brief.block_size).unwrap_or_else(|| {
                unhashed = Some(brief.block_size);
                [0; 3]
            });
            (slot, brief.sketch, held[2])
        });
        let slots = placement::shortlist(job.prompt_tokens, sketches);
        if let Some(size) = unhashed {
            return Ok(Step::Hash(size as usize));
        }
        let with_candidate = |slot: usize| {
            let worker = state.workers[slot].as_ref().expect("it has a brief");
            let cached = cached(slot, state.briefs[slot].block_size).unwrap_or_default();
            (
                (slot as Slot, worker),
                Candidate {
                    cached,
                    ..worker.candidate()
                },
            )
        };
        let (workers, candidates): (Vec<_>, Vec<_>) = slots.into_iter().map(with_candidate).unzip();
        let plans = placement::place(&job, &candidates, PLANS_EXPLAINED);
        let plan = *plans.first().ok_or(Unplaced::NoWorker)?;
        let reserve = |index: usize| {
            let (slot, worker) = workers[index];
            worker
                .session
                .reserve(fastrand::u64(1..))
                .map(|call| (slot, call))
                .ok_or_else(|| Unplaced::Full(worker.session.clone()))
        };
        let booked = Booked {
            decode: reserve(plan.decode)?,
            prefill: match plan.prefill {
                Some(index) => {
                    let (slot, call) = reserve(index)?;
                    let source = workers[index].1.source(call.ticket, 0);
                    Some(((slot, call), source))
                }
                None => None,
            },
            peer: plan
                .peer
                .map(|index| workers[index].1.source(0, candidates[index].cached[2])),
            decision: decision(&job, &plans, &workers, &candidates, lookups > 0),
        };
        state.index_lookups += lookups;
        state.requests += u64::from(order.excluded.is_empty());
        let reused = job.prompt_tokens - plan.uncached_tokens;
        state.book(
            &booked.decode,
            plan.decode_booking(&job),
            if booked.prefill.is_some() { 0 } else { reused },
        );
        if let Some((prefill, _)) = &booked.prefill {
            state.book(prefill, plan.prefill_booking(&job), reused);
        }
        Ok(Step::Booked(Box::new(booked)))
    }
}

impl State {
    fn book(&mut self, (slot, call): &(Slot, Call), booking: Pressure, reused_tokens: u32) {
        self.edit(*slot, |worker| {
            worker.ledger.book(call.ticket, booking);
            worker.heat.add(reused_tokens, Instant::now());
        });
    }
}

impl Brief {
    fn can_take(&self, order: &Order) -> bool {
        let output_tokens = if self.sketch.role == Role::Prefill {
            1
        } else {
            order.decode.max_tokens
        };
        self.revision == order.revision.number
            && order.prompt.len() as u32 + output_tokens <= self.max_tokens
    }
}

impl Worker {
    pub(super) fn candidate(&self) -> Candidate<'_> {
        let Self {
            role,
            identity,
            gpu_island,
            node,
            zone,
            ..
        } = *self;
        Candidate {
            role,
            rates: self.ledger.rates(),
            pressure: self.ledger.pressure(),
            cached: [0; 3],
            identity,
            lends: !self.hello.keeps_its_blocks,
            gpu_island,
            node,
            zone,
        }
    }

    /// The host comes from discovery, so a worker can only ever be sent to one that discovery named.
    pub(super) fn source(&self, lease: u64, tokens: u32) -> Source {
        let address = SocketAddr::new(self.endpoint.address.ip(), self.hello.transfer_port as u16)
            .to_string();
        Source {
            address,
            lease,
            blocks: self.block_size().map_or(0, |size| tokens / size),
        }
    }
}

fn decision(
    job: &Job,
    plans: &[Plan],
    workers: &[(Slot, &Worker)],
    candidates: &[Candidate],
    looked_up: bool,
) -> Decision {
    let id = |index: usize| workers[index].1.endpoint.id.clone();
    let considered = plans.iter().map(|plan| Considered {
        decode: id(plan.decode),
        prefill: plan.prefill.map(id),
        peer: plan.peer.map(id),
        expected_reuse: job.prompt_tokens - plan.uncached_tokens,
        seconds: plan.cost.total(),
        cost: plan.cost,
    });
    Decision {
        basis: match (looked_up, plans.len()) {
            (true, _) => "cache and load",
            (false, 1) => "the only possible plan",
            (false, _) => "load alone: no worker's cache is known",
        },
        considered: considered.collect(),
        longest_held: candidates
            .iter()
            .map(|worker| worker.cached[2])
            .max()
            .unwrap_or(0),
        evicted_prefix: 0,
        took: Duration::ZERO,
    }
}
