//! The virtual clock, and the network that connects the router and the workers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_blocks::Chain;
use baton_crds::Disaggregation;
use baton_protocol::wire::{Finish, Output, Reuse, Role, Source};
use baton_protocol::{BlockHash, Blocks, EvictionHint, Ticket, Tokens};
use baton_routing::{LEASE, Peer, Picker, Slot};
use baton_worker::fetch::Fetch;
use baton_worker::request::{Decode, Request, Work};
use parking_lot::Mutex;

use crate::admission::Admission;
use crate::fleet::{Fleet, TICK};
use crate::router::{Route, Router};
use crate::setup::{Policy, Setup};
use crate::summary::{Outcome, Replayed};
use crate::trace::{ROOT_HASH, Trace};
use crate::worker::{Command, State};

/// Such a replay takes time for each of its seconds, even with no request.
const LONGEST_WITH_CHANGES: Duration = Duration::from_secs(30 * 86_400);

enum Event {
    Arrival(Ticket),
    StepEnd(Slot),
    PrefillStarted(Ticket),
    LoadEnd {
        slot: Slot,
        ticket: Ticket,
        fetch: Box<Fetch>,
    },
    /// The sender holds `sent` until it has arrived.
    PullEnd {
        pull: Box<Pull>,
        sent: Chain,
    },
    LeaseEnd(Slot),
    Tick,
}

/// Events sort by their time, and then in the order in which they were scheduled.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Due {
    time: Duration,
    order: u64,
}

struct Pull {
    ticket: Ticket,
    fetch: Fetch,
    receiver: Slot,
    sender: Slot,
}

/// What a pull asks of its sender.
struct Wanted {
    /// The leading blocks to move, as far as the sender has them.
    blocks: Blocks,
    /// How many of them were cached before this request, and so count as reuse.
    cached: Blocks,
    /// All but the last chunk may have been on its way since then, as a hand-over follows its
    /// prefill.
    since: Duration,
}

/// A request under way.
struct Flight {
    route: Route,
    /// Of its prompt, until it has a first token.
    hashes: Vec<BlockHash>,
    eviction_hint: EvictionHint,
    prefill: PrefillStage,
    /// The decode worker's fetch, while it waits for the prefill.
    waiting_fetch: Option<WaitingFetch>,
}

impl Flight {
    /// Whichever worker computes the prompt pulls from the peer.
    fn peer_of(&self, slot: Slot) -> Option<Peer> {
        self.route
            .peer
            .filter(|_| slot == self.route.prompt_worker())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum PrefillStage {
    NotStarted,
    Started,
    Done { reused: Tokens },
}

struct WaitingFetch {
    fetch: Fetch,
    since: Duration,
}

struct Replay<'a> {
    trace: &'a Trace,
    setup: &'a Setup,
    now: Duration,
    events: BTreeMap<Due, Event>,
    events_scheduled: u64,
    router: Router<'a>,
    fleet: Fleet<'a>,
    admission: Admission,
    /// By [`number`], as the outcomes are.
    flights: Vec<Flight>,
    replayed: Replayed,
    finished: usize,
}

/// A request's ticket is its number in the trace.
fn number(ticket: Ticket) -> usize {
    ticket.0 as usize
}

/// It ends early once more than `most_misses` requests have missed a target.
pub fn run(trace: &Trace, setup: &Setup, policy: Policy, most_misses: usize) -> Result<Replayed> {
    let picker = Arc::<Mutex<Picker>>::default();
    let mut replay = Replay {
        trace,
        setup,
        now: Duration::ZERO,
        events: BTreeMap::new(),
        events_scheduled: 0,
        fleet: Fleet::new(setup, picker.clone())?,
        router: Router::new(setup, policy, picker),
        admission: Admission::new(policy),
        flights: Vec::new(),
        replayed: Replayed::default(),
        finished: 0,
    };
    replay.schedule(Duration::ZERO, Event::Arrival(Ticket(0)));
    if !replay.fleet.is_fixed() {
        let last = trace.requests.last().map(|last| setup.arrival_of(last));
        ensure!(
            last <= Some(LONGEST_WITH_CHANGES),
            "a fleet that changes can be replayed for at most 30 days"
        );
        replay.schedule(TICK, Event::Tick);
    }
    while replay.finished < trace.requests.len() && replay.replayed.misses <= most_misses {
        let next = replay.events.pop_first();
        let (due, event) =
            next.with_context(|| format!("the replay of {policy} left requests unanswered"))?;
        replay.now = due.time;
        replay.handle(event)?;
    }
    Ok(Replayed {
        worker_time: replay.fleet.worker_time(replay.now),
        peak_workers: replay.fleet.peak,

        ..replay.replayed
    })
}

impl Replay<'_> {
    fn schedule(&mut self, time: Duration, event: Event) {
        self.events_scheduled += 1;
        let order = self.events_scheduled;
        self.events.insert(Due { time, order }, event);
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Arrival(ticket) => {
                let traced = &self.trace.requests[number(ticket)];
                self.replayed.outcomes.push(Outcome {
                    arrival: self.now,
                    prompt_tokens: traced.prompt_tokens as u32,
                    ..Outcome::default()
                });
                self.fleet.tally.has_demand = true;
                self.admission.enqueue(ticket, Tokens(traced.prompt_tokens));
                self.place_all();
                let next = Ticket(ticket.0 + 1);
                if let Some(request) = self.trace.requests.get(number(next)) {
                    self.schedule(self.setup.arrival_of(request), Event::Arrival(next));
                }
            }
            Event::Tick => {
                self.fleet.tally.has_demand |= self.finished < self.replayed.outcomes.len();
                self.fleet.tick(self.now)?;
                self.place_all();
                self.schedule(self.now + TICK, Event::Tick);
            }
            Event::LoadEnd {
                slot,
                ticket,
                fetch,
            } => self.continue_fetch(slot, ticket, *fetch),
            Event::StepEnd(slot) => {
                let first_tokens = self.fleet.tally.first_tokens;
                let token_of = |ticket| self.trace.requests[number(ticket)].own_token;
                for output in self.fleet.workers[slot.index()].end_step(self.now, token_of) {
                    self.take_output(slot, &output);
                }
                self.wake(slot);
                if self.fleet.tally.first_tokens > first_tokens {
                    self.place_all();
                }
            }
            Event::PrefillStarted(ticket) => {
                let decode = self.flights[number(ticket)].route.decode;
                self.send(decode, Command::PrefillStarted(ticket));
            }
            Event::PullEnd { pull, sent } => {
                drop(sent);
                // A prefill's lease ends when it has been pulled.
                if self.flights[number(pull.ticket)].route.prefill == Some(pull.sender) {
                    let sender = &mut self.fleet.workers[pull.sender.index()];
                    sender.inbox.push(Command::Cancel(pull.ticket));
                }
                self.wake(pull.sender);
                self.continue_fetch(pull.receiver, pull.ticket, pull.fetch);
            }
            Event::LeaseEnd(slot) => self.wake(slot),
        }
        Ok(())
    }

    fn send(&mut self, slot: Slot, command: Command) {
        self.fleet.workers[slot.index()].inbox.push(command);
        self.wake(slot);
    }

    fn wake(&mut self, slot: Slot) {
        let planned = self.fleet.workers[slot.index()].wake(self.now);
        if let Some(step_end) = planned.step_end {
            self.schedule(step_end, Event::StepEnd(slot));
        }
        for (ticket, fetch) in planned.fetches {
            self.load_from_tiers(slot, ticket, fetch);
        }
        if self.fleet.workers[slot.index()].role != Role::Prefill {
            return;
        }
        for ticket in self.fleet.workers[slot.index()].running_prefills() {
            let flight = &mut self.flights[number(ticket)];
            if flight.prefill == PrefillStage::NotStarted {
                flight.prefill = PrefillStage::Started;
                self.schedule(self.now, Event::PrefillStarted(ticket));
            }
        }
    }

    fn place_all(&mut self) {
        let serving = |role| self.fleet.slots(role, State::Serving).len();
        let mut workers = serving(Role::Both);
        if workers == 0 {
            return;
        }
        if self.setup.disaggregation != Disaggregation::Never {
            workers += serving(Role::Prefill);
        }
        while let Some(ticket) = self.admission.admit_next(workers) {
            self.place(ticket);
        }
    }

    fn place(&mut self, ticket: Ticket) {
        let traced = &self.trace.requests[number(ticket)];
        let length = Tokens(traced.prompt_tokens);
        let hashes = self.trace.hashes(traced, self.setup.block_size);
        self.flights.push(Flight {
            route: self.router.place(ticket, length, &hashes, &self.fleet),
            eviction_hint: self.router.eviction_hint(length, &hashes, self.now),
            hashes,
            prefill: PrefillStage::NotStarted,
            waiting_fetch: None,
        });
        let route = self.flights[number(ticket)].route;
        self.admission.note_placed(length, route.uncached);
        if let Some(prefill) = route.prefill {
            self.submit(
                prefill,
                ticket,
                Work::Prefill {
                    lease_duration: LEASE,
                },
            );
        }
        let decode = Decode {
            max_tokens: traced.output_tokens,
            prefill: route.prefill.map(|_| Source::default()),
            ..Decode::default()
        };
        self.submit(route.decode, ticket, Work::Decode(decode));
    }

    fn submit(&mut self, slot: Slot, ticket: Ticket, work: Work) {
        let flight = &self.flights[number(ticket)];
        let is_fixed = self.fleet.is_fixed();
        let worker = &mut self.fleet.workers[slot.index()];
        if !is_fixed {
            worker.hot_prefixes.record(&flight.hashes);
        }
        // The scheduler knows of no simulated tier, so it is told of their blocks as of a peer's.
        // The route says where sources are, so they need no address.
        let in_tiers = worker
            .has_lower_tiers()
            .then(|| worker.held(&flight.hashes));
        let to_fetch = in_tiers.max(flight.peer_of(slot).map(|peer| peer.blocks));
        let request = Request {
            ticket,
            tenant: String::new(),
            standing: baton_protocol::Standing::USUAL,
            prompt: self.trace.prompt(&self.trace.requests[number(ticket)]),
            images: None,
            root: ROOT_HASH,
            hashes: flight.hashes.clone(),
            eviction_hint: flight.eviction_hint.clone(),
            work,
            peer: to_fetch
                .filter(|blocks| blocks.0 > worker.caches.device.count_prefix(&flight.hashes))
                .map(|blocks| Source {
                    blocks: blocks.0 as u32,
                    ..Source::default()
                }),
            lease: None,
            lora: None,
            constraint: None,
        };
        self.send(slot, Command::Submit(request));
    }

    fn load_from_tiers(&mut self, slot: Slot, ticket: Ticket, mut fetch: Fetch) {
        let present = fetch.present();
        let worker = &self.fleet.workers[slot.index()];
        let (reach, took) = worker.reach(&fetch.hashes[..fetch.reusable.0], present);
        if reach == present {
            return self.continue_fetch(slot, ticket, fetch);
        }
        for _ in present.0..reach.0 {
            fetch.mark_filled();
            // No figure tells the two lower tiers apart.
            fetch.reuse.host += self.setup.block_size.get() as u32;
        }
        let fetch = Box::new(fetch);
        self.schedule(
            self.now + took,
            Event::LoadEnd {
                slot,
                ticket,
                fetch,
            },
        );
    }

    /// Starts a fetch's next pull, or gives it back to its worker.
    fn continue_fetch(&mut self, receiver: Slot, ticket: Ticket, mut fetch: Fetch) {
        let flight = &mut self.flights[number(ticket)];
        if fetch.peer.take().is_some()
            && let Some(peer) = flight.peer_of(receiver)
        {
            let blocks = fetch.reusable.min(peer.blocks);
            let wanted = Wanted {
                blocks,
                cached: blocks,
                since: self.now,
            };
            let pull = Pull {
                ticket,
                fetch,
                receiver,
                sender: peer.slot,
            };
            self.start_pull(pull, wanted);
        } else if fetch.prefill.take().is_some() {
            flight.waiting_fetch = Some(WaitingFetch {
                fetch,
                since: self.now,
            });
            self.hand_over_if_ready(ticket);
        } else {
            self.send(receiver, Command::Fetched(ticket, fetch));
        }
    }

    /// Goes ahead once the prefill is complete and its decode worker has room.
    fn hand_over_if_ready(&mut self, ticket: Ticket) {
        let flight = &mut self.flights[number(ticket)];
        if let PrefillStage::Done { reused } = flight.prefill
            && let Some(prefill) = flight.route.prefill
            && let Some(WaitingFetch { fetch, since }) = flight.waiting_fetch.take()
        {
            let wanted = Wanted {
                blocks: Blocks(fetch.hashes.len()),
                cached: self.setup.block_size.complete_blocks(reused),
                since,
            };
            let pull = Pull {
                ticket,
                fetch,
                receiver: flight.route.decode,
                sender: prefill,
            };
            self.start_pull(pull, wanted);
        }
    }

    fn start_pull(&mut self, mut pull: Pull, wanted: Wanted) {
        let block_size = self.setup.block_size;
        let fetch = &mut pull.fetch;
        let sender = &self.fleet.workers[pull.sender.index()];
        let hashes = &fetch.hashes[..wanted.blocks.0];
        let sent = sender.caches.device.lookup(hashes);
        let present = fetch.present();
        let (reach, loading) = sender.reach(hashes, present.max(Blocks(sent.len())));
        let beyond_present = |blocks: Blocks| Blocks(blocks.0.saturating_sub(present.0));
        let moved = beyond_present(reach);
        let reused = beyond_present(reach.min(wanted.cached).min(fetch.reusable));
        fetch.reuse.peer += block_size.tokens_in(reused).0 as u32;
        for _ in 0..moved.0 {
            fetch.mark_filled();
        }

        let last_chunk =
            moved.min(block_size.blocks_to_hold(Tokens(self.setup.timing.chunk_tokens as usize)));
        let receiver = &mut self.fleet.workers[pull.receiver.index()];
        receiver.receive(wanted.since, Blocks(moved.0 - last_chunk.0));
        let arrival = receiver.receive(self.now, last_chunk) + loading;
        let pull = Box::new(pull);
        self.schedule(arrival, Event::PullEnd { pull, sent });
    }

    fn take_output(&mut self, slot: Slot, output: &Output) {
        let ticket = Ticket(output.ticket);
        // Only a request's first output on each worker says what was reused.
        if let Some(reuse) = output.reuse {
            let flight = &self.flights[number(ticket)];
            self.fleet.workers[slot.index()].offload(
                &flight.hashes,
                &flight.eviction_hint,
                self.now,
            );
            self.fleet.note_reuse(slot, reuse.total(), self.now);
        }
        if output.finish() == Finish::Prefilled {
            let reused = Tokens(output.reuse.unwrap_or_default().total() as usize);
            self.flights[number(ticket)].prefill = PrefillStage::Done { reused };
            self.schedule(self.now + LEASE, Event::LeaseEnd(slot));
            self.hand_over_if_ready(ticket);
            return;
        }
        match output.reuse {
            Some(reuse) => self.take_first_token(ticket, reuse),
            None => self
                .replayed
                .note_token(number(ticket), self.now, &self.setup.measured),
        }
        if output.finish() != Finish::None {
            let outcome = &self.replayed.outcomes[number(ticket)];
            if outcome.is_slow(&self.setup.targets) {
                self.fleet.tally.slow_answers += 1;
                if !outcome.is_late(&self.setup.targets) {
                    self.replayed.misses += 1;
                }
            }
            self.finished += 1;
            self.router.note_finish(ticket);
        }
    }

    fn take_first_token(&mut self, ticket: Ticket, reuse: Reuse) {
        let outcome = &mut self.replayed.outcomes[number(ticket)];
        outcome.first_token = self.now;
        outcome.last_token = self.now;
        outcome.output_tokens = 1;
        outcome.reuse = reuse;
        self.fleet.tally.first_tokens += 1;
        if outcome.is_late(&self.setup.targets) {
            self.fleet.tally.late_first_tokens += 1;
            self.replayed.misses += 1;
        }
        self.router.note_first_token(ticket);
        let flight = &mut self.flights[number(ticket)];
        flight.hashes = Vec::new();
        self.admission.note_first_token(flight.route.uncached);

        if let Some(prefill) = flight.route.prefill {
            self.send(prefill, Command::Cancel(ticket));
        }
    }
}
