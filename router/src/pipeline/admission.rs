//! Holds requests back while a model's workers are full, and admits them choice by choice.
//!
//! Each model has a queue. Within it, choices that fit the same workers share a [`Lane`], so a
//! choice never waits for workers that it could not use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{Standing, Tokens};
use baton_routing::lane::{Arrival, Lane, Work};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use crate::fleet::{Eligible, WorkerClass};

/// In requests.
const MAX_WAITING: usize = 1024;
/// For each of a request's choices.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// A request that was refused for want of a worker counts as demand for long enough that an
/// autoscaler sees it.
const UNSERVED_DEMAND: Duration = Duration::from_secs(60);
const FULL: &str = "The model's queue is full.";
const WAITED_TOO_LONG: &str = "The request waited too long in the model's queue.";

/// A queue for each model that a pool serves.
#[derive(Default)]
pub struct Admission(Mutex<HashMap<String, Queue>>);

#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<QueueState>>);

#[derive(Default)]
struct QueueState {
    lanes: HashMap<WorkerClass, Lane>,
    waiters: BTreeMap<Arrival, Waiter>,
    arrivals: u64,
    /// The choices of all requests, and of those whose answer has not begun.
    choices: usize,
    starting_choices: usize,
    awaiting_worker: usize,
    last_unserved: Option<Instant>,
}

/// A request whose next choice waits in a lane.
struct Waiter {
    tenant: Arc<str>,
    standing: Standing,
    class: WorkerClass,
    /// That choice, and those behind it.
    choices: usize,
    /// Dropped if the request is turned away.
    admit: oneshot::Sender<()>,
}

/// Each choice counts as a request.
#[derive(Debug, Default, PartialEq)]
pub struct Demand {
    pub queued: usize,
    /// Requests that lack a first token, and all requests. Both include those that wait.
    pub prefill: usize,
    pub decode: usize,
}

/// Counts a request as demand, and keeps its place in the order of arrival.
pub struct Pass {
    queue: Queue,
    arrival: Arrival,
    tenant: Arc<str>,
    standing: Standing,
    choices: usize,
    is_starting: bool,
}

/// The next choice that a request wants to start.
pub struct NextChoice {
    pub eligible: Eligible,
    pub tokens_to_compute: Tokens,
    /// How many of the request's choices have yet to be admitted, this one included.
    pub choices_left: usize,
}

/// A choice's claim on the workers. Drop it when the choice has its first token.
pub struct Permit {
    queue: Queue,
    arrival: Arrival,
    tenant: Arc<str>,
    class: WorkerClass,
    work: Work,
    /// Until the choice knows that it has been admitted.
    admission: Option<oneshot::Receiver<()>>,
}

/// Counts a request as queued while its model has no worker.
pub struct AwaitingWorker {
    queue: Queue,
}

impl Admission {
    pub fn queue(&self, model: &str) -> Queue {
        self.0.lock().entry_ref(model).or_default().clone()
    }
}

impl Queue {
    pub fn enter(&self, tenant: &str, standing: Standing, choices: usize) -> Pass {
        let mut state = self.0.lock();
        state.arrivals += 1;
        state.choices += choices;
        state.starting_choices += choices;
        Pass {
            queue: self.clone(),
            arrival: Arrival(state.arrivals),
            tenant: tenant.into(),
            standing,
            choices,
            is_starting: true,
        }
    }

    pub fn await_worker(&self) -> Result<AwaitingWorker, &'static str> {
        let mut state = self.0.lock();
        if state.awaiting_worker >= MAX_WAITING {
            return Err(FULL);
        }
        state.awaiting_worker += 1;
        Ok(AwaitingWorker {
            queue: self.clone(),
        })
    }

    pub fn note_unserved(&self) {
        self.0.lock().last_unserved = Some(Instant::now());
    }

    pub fn demand(&self) -> Demand {
        let state = self.0.lock();
        let waiting: usize = state.waiters.values().map(|waiter| waiter.choices).sum();
        let at_least = match state.last_unserved {
            Some(refused) if refused.elapsed() < UNSERVED_DEMAND => 1,
            _ => 0,
        };
        Demand {
            queued: waiting + state.awaiting_worker,
            prefill: (state.starting_choices + state.awaiting_worker).max(at_least),
            decode: (state.choices + state.awaiting_worker).max(at_least),
        }
    }
}

impl QueueState {
    /// Changes a lane, and then admits whatever it has room for.
    fn update_lane(&mut self, class: WorkerClass, update: impl FnOnce(&mut Lane)) {
        let lane = self.lanes.entry(class).or_default();
        update(lane);
        while let Some(arrival) = lane.admit_next() {
            let waiter = self.waiters.remove(&arrival).expect("it was waiting");
            // This cannot fail: a permit withdraws its waiter before its receiver goes.
            let _ = waiter.admit.send(());
        }
        if lane.is_idle() {
            self.lanes.remove(&class);
        }
    }

    fn withdraw(&mut self, arrival: Arrival) {
        if let Some(waiter) = self.waiters.remove(&arrival) {
            self.update_lane(waiter.class, |lane| lane.withdraw(&waiter.tenant, arrival));
        }
    }

    /// The newest request of the tenant that has the most waiting for its weight. Batch work goes
    /// first.
    fn request_to_shed(&self) -> Option<Arrival> {
        let mut counts = HashMap::<&str, usize>::new();
        for waiter in self.waiters.values() {
            *counts.entry(&waiter.tenant).or_default() += 1;
        }
        // Of several that are equal, `max_by_key` gives the last.
        self.waiters
            .iter()
            .max_by_key(|(_, waiter)| waiter.standing.claim(counts[&*waiter.tenant] as f64))
            .map(|(arrival, _)| *arrival)
    }
}

impl Pass {
    /// Waits for one choice's turn. A request must wait for one choice at a time.
    ///
    /// Fails if the wait is too long, or if the queue is full and this tenant has the most in it.
    pub async fn admit(&self, choice: NextChoice) -> Result<Permit, &'static str> {
        let mut permit = self.enqueue(choice);
        if let Some(admission) = &mut permit.admission {
            match timeout(LONGEST_WAIT, admission).await {
                Ok(Ok(())) => permit.admission = None,
                Ok(Err(_)) => return Err(FULL),
                Err(_) => return Err(WAITED_TOO_LONG),
            }
        }
        Ok(permit)
    }

    fn enqueue(&self, choice: NextChoice) -> Permit {
        let class = choice.eligible.class;
        let work = Work::to_compute(choice.tokens_to_compute);
        let (admit, admission) = oneshot::channel();
        let waiter = Waiter {
            tenant: self.tenant.clone(),
            standing: self.standing,
            class,
            choices: choice.choices_left,
            admit,
        };
        let mut state = self.queue.0.lock();
        state.waiters.insert(self.arrival, waiter);
        state.update_lane(class, |lane| {
            lane.set_workers(choice.eligible.workers);
            lane.enqueue(&self.tenant, self.standing, self.arrival, work);
        });
        if state.waiters.len() > MAX_WAITING
            && let Some(arrival) = state.request_to_shed()
        {
            state.withdraw(arrival);
        }
        Permit {
            queue: self.queue.clone(),
            arrival: self.arrival,
            tenant: self.tenant.clone(),
            class,
            work,
            admission: Some(admission),
        }
    }

    /// Every choice has its first token.
    pub fn note_started(&mut self) {
        if self.is_starting {
            self.is_starting = false;
            self.queue.0.lock().starting_choices -= self.choices;
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.note_started();
        self.queue.0.lock().choices -= self.choices;
    }
}

impl Permit {
    /// Gives back the part of the claim that placement has found cached.
    pub fn reduce_to(&mut self, tokens_to_compute: Tokens) {
        let work = Work::to_compute(tokens_to_compute);
        if work < self.work {
            let mut state = self.queue.0.lock();
            state.update_lane(self.class, |lane| {
                lane.reduce(&self.tenant, self.work, work);
            });
            self.work = work;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.queue.0.lock();
        let was_admitted = match &mut self.admission {
            Some(admission) => admission.try_recv().is_ok(),
            None => true,
        };
        if was_admitted {
            state.update_lane(self.class, |lane| lane.release(&self.tenant, self.work));
        } else {
            state.withdraw(self.arrival);
        }
    }
}

impl Drop for AwaitingWorker {
    fn drop(&mut self) {
        self.queue.0.lock().awaiting_worker -= 1;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::LocalBoxFuture;

    use super::*;

    type Outcome = Result<Permit, &'static str>;

    fn short_choice(choices_left: usize) -> NextChoice {
        NextChoice {
            eligible: Eligible {
                class: WorkerClass::default(),
                workers: 1,
            },
            tokens_to_compute: Tokens(1),
            choices_left,
        }
    }

    fn without_waiting(pass: &Pass, choice: NextChoice) -> Outcome {
        let admission = tokio::task::unconstrained(pass.admit(choice));
        admission.now_or_never().expect("it must not wait")
    }

    fn waiting(pass: &Pass, choice: NextChoice) -> LocalBoxFuture<'_, Outcome> {
        let mut admission = tokio::task::unconstrained(pass.admit(choice)).boxed_local();
        assert!((&mut admission).now_or_never().is_none(), "it must wait");
        admission
    }

    fn admit_all(passes: &[Pass]) -> Vec<Permit> {
        let admit = |pass| without_waiting(pass, short_choice(1)).unwrap();
        passes.iter().map(admit).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_costs_only_its_own_tenant() {
        let queue = Queue::default();
        let flood: Vec<_> = (0..1041)
            .map(|_| queue.enter("flood", Standing::USUAL, 1))
            .collect();
        let quiet: Vec<_> = (0..9)
            .map(|_| queue.enter("quiet", Standing::USUAL, 1))
            .collect();
        let flood_permits = admit_all(&flood[..16]);
        let mut flood_waiting: Vec<_> = flood[16..1040]
            .iter()
            .map(|pass| waiting(pass, short_choice(1)))
            .collect();
        assert_eq!(
            without_waiting(&flood[1040], short_choice(1)).err(),
            Some(FULL)
        );

        let quiet_permits = admit_all(&quiet[..8]);
        let beyond_its_share = waiting(&quiet[8], short_choice(1));
        assert_eq!(flood_waiting.pop().unwrap().await.err(), Some(FULL));
        assert_eq!(queue.demand().queued, 1024);
        drop(quiet_permits);
        assert!(beyond_its_share.now_or_never().unwrap().is_ok());
        assert_eq!(
            flood_waiting.pop().unwrap().await.err(),
            Some(WAITED_TOO_LONG)
        );

        drop(flood_permits);
        drop(flood_waiting);
        drop(flood);
        drop(quiet);
        assert_eq!(queue.demand(), Demand::default());
        assert!(queue.0.lock().lanes.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn demand_counts_every_choice_and_a_cached_prompt_makes_room() {
        let queue = Queue::default();
        let mut pass = queue.enter("a", Standing::USUAL, 200);
        let long_choice = |choices_left| NextChoice {
            tokens_to_compute: Tokens(100_000),
            ..short_choice(choices_left)
        };
        let mut first = without_waiting(&pass, long_choice(200)).unwrap();
        let _second = without_waiting(&pass, long_choice(199)).unwrap();
        let third = waiting(&pass, long_choice(198));
        let expected = Demand {
            queued: 198,
            prefill: 200,
            decode: 200,
        };
        assert_eq!(queue.demand(), expected);

        first.reduce_to(Tokens(16));
        assert!(third.now_or_never().unwrap().is_ok());
        pass.note_started();
        let expected = Demand {
            queued: 0,
            prefill: 0,
            decode: 200,
        };
        assert_eq!(queue.demand(), expected);
    }
}
