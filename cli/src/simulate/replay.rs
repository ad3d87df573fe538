//! The virtual clock, and the parts of a router and a network that connect the workers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_blocks::Chain;
use baton_protocol::BlockHash;
use baton_protocol::Ticket;
use baton_protocol::wire::{Finish, Output, Role, Source};
use baton_router::index::Index;
use baton_router::placement::{self, Candidate, Job, LEASE, Sketch};
use baton_worker::Timing;
use baton_worker::fetch::Fetch;
use baton_worker::request::{Decode, Request, Work};
use parking_lot::Mutex;

use super::Setup;
use super::policy::{self, InFlight, Offer, Policy, Prompt};
use super::summary::Outcome;
use super::trace::Trace;
use super::worker::{Command, Worker};

pub const ROOT: BlockHash = BlockHash([0; 16]);

enum Event {
    /// A request's number in the trace is also its ticket.
    Arrival(usize),
    StepEnd(usize),
    /// The sender holds `sent` until it has arrived.
    Pulled {
        receiver: usize,
        sender: usize,
        ticket: Ticket,
        fetch: Box<Fetch>,
        sent: Chain,
    },
    Wake(usize),
    PrefillStarted(Ticket),
}

#[derive(Default)]
struct Route {
    decode: usize,
    prefill: Option<usize>,
    /// A worker and how many blocks it holds.
    peer: Option<(usize, u32)>,
    uncached_tokens: u64,
}

/// A request under way.
#[derive(Default)]
struct Flight {
    route: Route,
    /// For the peers' bookkeeping.
    hashes: Vec<BlockHash>,
    prefill_has_started: bool,
    /// What the prefill worker reused, once it has finished.
    prefilled: Option<u32>,
    /// A decode worker's fetch that waits for the prefill, and since when.
    awaiting: Option<(Fetch, Duration)>,
}

struct Replay<'a> {
    trace: &'a Trace,
    setup: &'a Setup,
    policy: Policy,
    now: Duration,
    /// By time, and then in the order in which they were planned.
    events: BTreeMap<(Duration, u64), Event>,
    planned: u64,
    index: Arc<Mutex<Index>>,
    workers: Vec<Worker>,
    in_flight: Vec<InFlight>,
    flights: Vec<Flight>,
    outcomes: Vec<Outcome>,
}

pub fn run(trace: &Trace, setup: &Setup, policy: Policy) -> Result<Vec<Outcome>> {
    let index = Arc::<Mutex<Index>>::default();
    let mut replay = Replay {
        trace,
        setup,
        policy,
        now: Duration::ZERO,
        events: BTreeMap::new(),
        planned: 0,
        workers: (0..setup.workers)
            .map(|slot| Worker::new(slot, setup, index.clone()))
            .collect::<Result<_>>()?,
        index,
        in_flight: (0..setup.workers).map(|_| InFlight::default()).collect(),
        flights: Vec::new(),
        outcomes: Vec::new(),
    };
    replay.at(Duration::ZERO, Event::Arrival(0));
    while let Some(((time, _), event)) = replay.events.pop_first() {
        replay.now = time;
        replay.handle(event);
    }
    let answered = |(outcome, request): (&Outcome, &super::trace::Request)| {
        outcome.output_tokens == request.output_tokens
    };
    ensure!(
        replay.outcomes.iter().zip(&trace.requests).all(answered),
        "the replay of {policy} left requests unanswered"
    );
    Ok(replay.outcomes)
}

impl Replay<'_> {
    fn at(&mut self, time: Duration, event: Event) {
        self.planned += 1;
        self.events.insert((time, self.planned), event);
    }

    fn send(&mut self, worker: usize, command: Command) {
        self.workers[worker].inbox.push(command);
        self.wake(worker);
    }

    fn wake(&mut self, worker: usize) {
        let (end, fetches) = self.workers[worker].begin_step(self.now);
        end.into_iter()
            .for_each(|end| self.at(end, Event::StepEnd(worker)));
        fetches
            .into_iter()
            .for_each(|(ticket, fetch)| self.go_on_fetching(worker, ticket, fetch));
        for ticket in self.workers[worker].running_prefills() {
            if !self.flights[ticket.0 as usize].prefill_has_started {
                self.flights[ticket.0 as usize].prefill_has_started = true;
                self.at(self.now, Event::PrefillStarted(ticket));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrival(number) => {
                self.arrive(number);
                if let Some(next) = self.trace.requests.get(number + 1) {
                    let time =
                        Duration::from_secs_f64(next.arrival_seconds / self.setup.arrival_speedup);
                    self.at(time, Event::Arrival(number + 1));
                }
            }
            Event::StepEnd(worker) => {
                let token_of = |ticket: Ticket| self.trace.requests[ticket.0 as usize].own_token;
                for output in self.workers[worker].end_step(self.now, token_of) {
                    self.hear(worker, &output);
                }
                self.wake(worker);
            }
            Event::Pulled {
                receiver,
                sender,
                ticket,
                fetch,
                sent,
            } => {
                drop(sent);
                if self.flights[ticket.0 as usize].route.prefill == Some(sender) {
                    self.workers[sender].inbox.push(Command::Cancel(ticket));
                }
                self.wake(sender);
                self.go_on_fetching(receiver, ticket, *fetch);
            }
            Event::PrefillStarted(ticket) => {
                let decode = self.flights[ticket.0 as usize].route.decode;
                self.send(decode, Command::PrefillStarted(ticket));
            }
            Event::Wake(worker) => self.wake(worker),
        }
    }

    fn arrive(&mut self, number: usize) {
        let (request, block_size) = (&self.trace.requests[number], self.setup.block_size as usize);
        let (ticket, prompt) = (Ticket(number as u64), self.trace.prompt(request));
        let hashes = ROOT.chain(&prompt, block_size);
        let depths = self
            .index
            .lock()
            .lookup(&hashes[..(prompt.len() - 1) / block_size]);
        let cached = |worker: usize| {
            depths
                .get(worker)
                .map_or(0, |depths| depths[0] * self.setup.block_size)
        };
        let cached: Vec<u32> = (0..self.workers.len()).map(cached).collect();
        let mut flight = Flight::default();
        if self.policy == Policy::Cost {
            flight.route = self.place(number, &cached);
        } else {
            flight.route = self.place_as_peer(number, &cached, &hashes);
            flight.hashes.clone_from(&hashes);
        }
        let Route {
            decode,
            prefill,
            peer,
            uncached_tokens,
        } = flight.route;
        prefill
            .into_iter()
            .chain([decode])
            .for_each(|worker| self.in_flight[worker].add(&flight.hashes));
        self.in_flight[prefill.unwrap_or(decode)].prefill_tokens += uncached_tokens;
        self.flights.push(flight);
        self.outcomes.push(Outcome {
            arrival: self.now,
            prompt_tokens: prompt.len() as u32,
            ..Outcome::default()
        });

        let mut peer = peer.map(|(_, blocks)| Source {
            blocks,
            ..Source::default()
        });
        if let Some(prefill) = prefill {
            let work = Work::Prefill {
                lease_duration: LEASE,
            };
            let (prompt, hashes, peer) = (prompt.clone(), hashes.clone(), peer.take());
            self.send(
                prefill,
                Command::Submit(Request {
                    ticket,
                    prompt,
                    root: ROOT,
                    hashes,
                    work,
                    peer,
                    lease: None,
                    constraint: None,
                    tenant: String::new(),
                }),
            );
        }
        let (max_tokens, prefill) = (request.output_tokens, prefill.map(|_| Source::default()));
        let work = Work::Decode(Decode {
            max_tokens,
            prefill,
            ..Decode::default()
        });
        self.send(
            decode,
            Command::Submit(Request {
                ticket,
                prompt,
                root: ROOT,
                hashes,
                work,
                peer,
                lease: None,
                constraint: None,
                tenant: String::new(),
            }),
        );
    }

    fn place(&mut self, number: usize, cached: &[u32]) -> Route {
        // A router does not know how long an answer will be.
        let job = Job {
            prompt_tokens: self.trace.requests[number].prompt_tokens as u32,
            output_tokens: u32::MAX,
            disaggregation: self.setup.disaggregation,
            pulls: !self.setup.no_pulls,
        };
        let candidate = |index: &usize| {
            let Worker { role, ledger, .. } = &self.workers[*index];
            let (rates, pressure, cached) =
                (ledger.rates(), ledger.pressure(), [cached[*index]; 3]);
            Candidate {
                role: *role,
                rates,
                pressure,
                cached,
                identity: 0,
                lends: true,
                gpu_island: 0,
                node: *index as u64,
                zone: 0,
            }
        };
        let sketch = |index: usize| (index, Sketch::of(&candidate(&index)), cached[index]);
        let order = placement::shortlist(
            job.prompt_tokens,
            self.in_turn(number, |_| true).into_iter().map(sketch),
        );
        let plan = placement::place(&job, &order.iter().map(candidate).collect::<Vec<_>>(), 1)[0];
        let route = Route {
            decode: order[plan.decode],
            prefill: plan.prefill.map(|place| order[place]),
            peer: plan
                .peer
                .map(|place| (order[place], cached[order[place]] / self.setup.block_size)),
            uncached_tokens: plan.uncached_tokens.into(),
        };
        self.workers[route.decode]
            .ledger
            .book(number as u64, plan.decode_booking(&job));
        if let Some(prefill) = route.prefill {
            self.workers[prefill]
                .ledger
                .book(number as u64, plan.prefill_booking(&job));
        }
        route
    }

    fn place_as_peer(&self, number: usize, cached: &[u32], hashes: &[BlockHash]) -> Route {
        let prompt = Prompt {
            tokens: self.trace.requests[number].prompt_tokens as u64,
            hashes,
            block_size: self.setup.block_size as usize,
            token_seconds: Timing::new(self.setup.engine_speedup).step_time.token,
        };
        let uncached = |worker: usize| prompt.tokens - u64::from(cached[worker]);
        let choose = |role: Role, computes_the_prompt: bool| {
            let order = self.in_turn(number, |worker| worker.role == role);
            let offer = |worker: &usize| Offer {
                in_flight: &self.in_flight[*worker],
                uncached_tokens: if computes_the_prompt {
                    uncached(*worker)
                } else {
                    0
                },
            };
            order[policy::choose(
                self.policy,
                &prompt,
                &order.iter().map(offer).collect::<Vec<_>>(),
            )]
        };
        let prefill = (self.setup.prefill_workers > 0).then(|| choose(Role::Prefill, true));
        let decode = choose(Role::Both, prefill.is_none());
        Route {
            decode,
            prefill,
            peer: None,
            uncached_tokens: uncached(prefill.unwrap_or(decode)),
        }
    }

    /// The workers that `fit`, starting one further for each request, so that ties go to each in turn.
    fn in_turn(&self, number: usize, fit: impl Fn(&Worker) -> bool) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.workers.len())
            .filter(|index| fit(&self.workers[*index]))
            .collect();
        let first = number % order.len();
        order.rotate_left(first);
        order
    }

    /// Starts a fetch's next pull, or gives it back to its worker.
    fn go_on_fetching(&mut self, receiver: usize, ticket: Ticket, mut fetch: Fetch) {
        let number = ticket.0 as usize;
        let flight = &mut self.flights[number];
        if let Some((source, (peer, _))) = fetch.peer.take().zip(flight.route.peer) {
            let until = fetch.reusable.0.min(source.blocks as usize);
            self.pull(receiver, peer, ticket, fetch, until, usize::MAX, self.now);
        } else if fetch.prefill.take().is_some() {
            flight.awaiting = Some((fetch, self.now));
            self.hand_over(number);
        } else {
            self.send(receiver, Command::Fetched(ticket, fetch));
        }
    }

    /// Goes ahead once the prefill is complete and its decode worker has room.
    fn hand_over(&mut self, number: usize) {
        let flight = &mut self.flights[number];
        if let Some((reused, prefill)) = flight.prefilled.zip(flight.route.prefill)
            && let Some((fetch, since)) = flight.awaiting.take()
        {
            let (decode, until) = (flight.route.decode, fetch.hashes.len());
            self.pull(
                decode,
                prefill,
                Ticket(number as u64),
                fetch,
                until,
                (reused / self.setup.block_size) as usize,
                since,
            );
        }
    }

    /// Moves what `sender` has of the first `until` blocks. Those before `fresh_from` count as reuse. All but the
    /// last chunk may have been on its way from `since`, as a hand-over follows its prefill.
    #[allow(clippy::too_many_arguments)]
    fn pull(
        &mut self,
        receiver: usize,
        sender: usize,
        ticket: Ticket,
        mut fetch: Fetch,
        until: usize,
        fresh_from: usize,
        since: Duration,
    ) {
        let block_size = self.setup.block_size as usize;
        let sent = self.workers[sender].pool.lookup(&fetch.hashes[..until]);
        let blocks = sent.len().saturating_sub(fetch.present().0);
        let reused = sent
            .len()
            .min(fresh_from)
            .min(fetch.reusable.0)
            .saturating_sub(fetch.present().0);
        fetch.reuse.peer += (reused * block_size) as u32;
        (0..blocks).for_each(|_| _ = fetch.mark_filled());
        let last_chunk = blocks.min(Timing::CHUNK_TOKENS.0.div_ceil(block_size));
        self.workers[receiver].receive(since, blocks - last_chunk);
        let arrival = self.workers[receiver].receive(self.now, last_chunk);
        self.at(
            arrival,
            Event::Pulled {
                receiver,
                sender,
                ticket,
                fetch: Box::new(fetch),
                sent,
            },
        );
    }

    fn hear(&mut self, worker: usize, output: &Output) {
        let number = output.ticket as usize;
        let (flight, outcome) = (&mut self.flights[number], &mut self.outcomes[number]);
        if output.finish() == Finish::Prefilled {
            flight.prefilled = Some(output.reuse.unwrap_or_default().total());
            self.at(self.now + LEASE, Event::Wake(worker));
            return self.hand_over(number);
        }
        (outcome.last_token, outcome.output_tokens) = (self.now, outcome.output_tokens + 1);
        let Route {
            prefill,
            uncached_tokens,
            ..
        } = flight.route;
        if let Some(reuse) = output.reuse {
            (
                outcome.first_token,
                outcome.reused_tokens,
                outcome.pulled_tokens,
            ) = (self.now, reuse.total(), reuse.peer);
            self.in_flight[prefill.unwrap_or(worker)].prefill_tokens -= uncached_tokens;
            prefill.inspect(|prefill| self.in_flight[*prefill].remove(&flight.hashes));
        }
        if output.finish() != Finish::None {
            self.in_flight[worker].remove(&std::mem::take(&mut flight.hashes));
        }
        if let Some(prefill) = prefill.filter(|_| output.reuse.is_some()) {
            self.send(prefill, Command::Cancel(Ticket(output.ticket)));
        }
    }
}
