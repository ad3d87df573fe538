//! Places a request, books its load and starts it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_crds::Disaggregation;
use baton_protocol::wire::{Finish, Output, Role, Source};
use baton_protocol::{BlockHash, Tokens};

use super::order::{Order, SharedOrder, Task};
use super::session::{Call, QueuedStart, Session, random_ticket};
use super::{Brief, Fleet, State, Worker};
use crate::explain::{Considered, Decision};
use crate::index::Slot;
use crate::placement::{self, Candidate, Job, Plan, Pressure};

const PLANS_EXPLAINED: usize = 8;

/// What limits one try at placing an order.
pub struct Attempt {
    pub avoided: Vec<Arc<Session>>,
    /// Whether a prefill worker may take part.
    pub may_split: bool,
    pub is_first: bool,
}

/// The workers that a choice fits.
pub struct Eligible {
    pub class: WorkerClass,
    pub workers: usize,
}

/// Equal for choices that fit the same workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct WorkerClass {
    revision: u32,
    shortest_decode_context: Option<u32>,
    shortest_prefill_context: Option<u32>,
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
        self.fleet.state.lock().edit(self.slot, |worker| {
            worker.ledger.release(self.call.ticket.0)
        });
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
}

impl Dispatch {
    pub fn start(&mut self, order: &Order) {
        // Whichever worker computes the prompt pulls from the peer.
        if let Some(prefill) = &mut self.prefill {
            prefill.call.start(QueuedStart {
                order: order.clone(),
                task: Task::Prefill,
                peer: self.peer.take(),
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
        });
    }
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
    context: u32,
    decision: Decision,
}

impl Fleet {
    pub fn eligible(&self, request: &SharedOrder, prompt: Tokens, max_tokens: u32) -> Eligible {
        let revision = request.revision.number;
        let room = request.wanted_room(max_tokens);
        let mut class = WorkerClass {
            revision,
            ..WorkerClass::default()
        };
        let mut workers = 0;
        for brief in &self.state.lock().briefs {
            if !brief.can_take(revision, prompt.0 as u32, room) {
                continue;
            }
            let shortest = match brief.sketch.role {
                Role::Prefill if self.disaggregation == Disaggregation::Never => continue,
                Role::Prefill => &mut class.shortest_prefill_context,
                Role::Decode | Role::Both => &mut class.shortest_decode_context,
            };
            if shortest.is_none_or(|shortest| brief.max_tokens < shortest) {
                *shortest = Some(brief.max_tokens);
            }
            workers += 1;
        }
        Eligible { class, workers }
    }

    /// Chooses the workers and books their load. [`Dispatch::start`] then sends them the order.
    pub fn book(self: &Arc<Self>, order: &Order, attempt: &Attempt) -> Result<Dispatch, Unplaced> {
        let wanted = order.request.wanted_room(order.max_tokens);
        let least = order.request.least_room(order.max_tokens);
        match self.book_with_room(order, attempt, wanted) {
            Err(Unplaced::NoWorker) if least < wanted => self.book_with_room(order, attempt, least),
            outcome => outcome,
        }
    }

    fn book_with_room(
        self: &Arc<Self>,
        order: &Order,
        attempt: &Attempt,
        room: u32,
    ) -> Result<Dispatch, Unplaced> {
        let (mut chains, mut took) = (Chains::new(), Duration::ZERO);
        let Booked {
            decode,
            prefill,
            peer,
            context,
            mut decision,
        } = loop {
            let started = Instant::now();
            let step =
                self.choose_and_book(&mut self.state.lock(), order, attempt, room, &chains)?;
            took += started.elapsed();
            match step {
                Step::Booked(booked) => break *booked,
                Step::Hash(block_size) => {
                    // The last token is always computed, so its block cannot be a hit.
                    let reusable = &order.prompt[..order.prompt.len() - 1];
                    chains.push((
                        block_size,
                        BlockHash::root(
                            &order.request.revision.weights_digest,
                            &order.request.scope,
                        )
                        .chain(reusable, block_size),
                    ));
                }
            }
        };
        let evicted = chains
            .iter()
            .map(|(block_size, hashes)| self.evictions.known_prefix(hashes) * block_size);
        (decision.evicted_prefix, decision.took) = (evicted.max().unwrap_or(0) as u32, took);

        let assign = |(slot, call)| Assignment {
            call,
            fleet: self.clone(),
            slot,
        };
        let (prefill, prefill_source) = prefill.unzip();
        Ok(Dispatch {
            decode: assign(decode),
            prefill: prefill.map(assign),
            context,
            decision,
            prefill_source,
            peer,
        })
    }

    fn choose_and_book(
        &self,
        state: &mut State,
        order: &Order,
        attempt: &Attempt,
        room: u32,
        chains: &Chains,
    ) -> Result<Step, Unplaced> {
        let job = Job {
            prompt_tokens: order.prompt.len() as u32,
            output_tokens: order.max_tokens,
            disaggregation: if attempt.may_split {
                self.disaggregation
            } else {
                Disaggregation::Never
            },
            pulls: true,
        };
        let is_excluded = |slot: usize| {
            let has_failed = |failed| {
                state.workers[slot]
                    .as_ref()
                    .is_some_and(|worker| Arc::ptr_eq(failed, &worker.session))
            };
            attempt.avoided.iter().any(has_failed)
        };
        // Ties go to the first candidate. Routers that agreed on that one would all send to it at once.
        let first = fastrand::usize(..state.briefs.len().max(1));
        let briefs = (first..)
            .zip(&state.briefs[first..])
            .chain((0..).zip(&state.briefs[..first]));
        let able = briefs.filter(|(slot, brief)| {
            brief.can_take(order.request.revision.number, job.prompt_tokens, room)
                && (attempt.avoided.is_empty() || !is_excluded(*slot))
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
                .reserve(random_ticket())
                .map(|call| (slot, call))
                .ok_or_else(|| Unplaced::Full(worker.session.clone()))
        };
        let booked = Booked {
            decode: reserve(plan.decode)?,
            prefill: match plan.prefill {
                Some(index) => {
                    let (slot, call) = reserve(index)?;
                    let source = workers[index].1.source(call.ticket.0, 0);
                    Some(((slot, call), source))
                }
                None => None,
            },
            peer: plan
                .peer
                .map(|index| workers[index].1.source(0, candidates[index].cached[2])),
            context: workers[plan.decode].1.max_tokens,
            decision: decision(&job, &plans, &workers, &candidates, lookups > 0),
        };
        state.index_lookups += lookups;
        if attempt.is_first {
            state.requests += 1;
        }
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
            worker.ledger.book(call.ticket.0, booking);
            worker.heat.add(reused_tokens, Instant::now());
        });
    }
}

impl Brief {
    /// `room` is what a decode worker must have left for the answer.
    fn can_take(&self, revision: u32, prompt_tokens: u32, room: u32) -> bool {
        let output_tokens = if self.sketch.role == Role::Prefill {
            1
        } else {
            room
        };
        self.revision == revision && prompt_tokens + output_tokens <= self.max_tokens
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
