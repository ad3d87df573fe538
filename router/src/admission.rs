//! Who goes next when a model's workers are full.
//!
//! Only so many requests may be with the workers and still lack a first token. While workers keep up, that holds nobody
//! back. Once they do not, the rest wait here, where the tenant with the fewest requests under way goes first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

const STARTING_A_WORKER: usize = 16;
const MAX_WAITING: usize = 1024;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// A request that was refused for want of a worker counts as demand for long enough that an autoscaler sees it.
const UNSERVED_DEMAND: Duration = Duration::from_secs(60);
const FULL: &str = "The model's queue is full.";

/// A line for each model that a pool serves.
#[derive(Default)]
pub struct Admission(Mutex<HashMap<String, Line>>);

#[derive(Clone, Default)]
pub struct Line(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    limit: usize,
    /// These two count choices.
    starting: usize,
    under_way: HashMap<String, usize>,
    /// By order of arrival.
    waiting: BTreeMap<u64, Waiter>,
    arrivals: u64,
    awaiting_worker: usize,
    last_unserved: Option<Instant>,
}

struct Waiter {
    tenant: String,
    choices: usize,
    admit: oneshot::Sender<()>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Demand {
    pub queued: usize,
    /// Requests that lack a first token, and all requests. Both include those that wait.
    pub prefill: usize,
    pub decode: usize,
}

/// A place in the line, and then among the requests under way.
pub struct Pass {
    line: Line,
    arrival: u64,
    tenant: String,
    choices: usize,
    /// `None` once it has been admitted.
    admitted: Option<oneshot::Receiver<()>>,
    is_starting: bool,
}

pub struct AwaitingWorker(Line);

impl Admission {
    pub fn line(&self, model: &str) -> Line {
        self.0.lock().entry_ref(model).or_default().clone()
    }
}

impl Line {
    /// Fails if the wait is too long, or if the line is full and this tenant has the most in it.
    pub async fn enter(
        &self,
        tenant: &str,
        choices: usize,
        workers: usize,
    ) -> Result<Pass, &'static str> {
        let (admit, admitted) = oneshot::channel();
        let arrival = self.0.lock().add(
            Waiter {
                tenant: tenant.to_owned(),
                choices,
                admit,
            },
            workers,
        );
        let (line, tenant) = (self.clone(), tenant.to_owned());
        let mut pass = Pass {
            line,
            arrival,
            tenant,
            choices,
            admitted: Some(admitted),
            is_starting: true,
        };
        let outcome = tokio::time::timeout(
            LONGEST_WAIT,
            pass.admitted.as_mut().expect("it was just set"),
        )
        .await;
        outcome
            .map_err(|_| "The request waited too long in the model's queue.")?
            .map_err(|_| FULL)?;
        pass.admitted = None;
        Ok(pass)
    }

    pub fn await_worker(&self) -> Result<AwaitingWorker, &'static str> {
        let mut state = self.0.lock();
        if state.awaiting_worker >= MAX_WAITING {
            return Err(FULL);
        }
        state.awaiting_worker += 1;
        Ok(AwaitingWorker(self.clone()))
    }

    pub fn note_unserved(&self) {
        self.0.lock().last_unserved = Some(Instant::now());
    }

    pub fn demand(&self) -> Demand {
        let state = self.0.lock();
        let queued = state
            .waiting
            .values()
            .map(|waiter| waiter.choices)
            .sum::<usize>()
            + state.awaiting_worker;
        let unserved = usize::from(
            state
                .last_unserved
                .is_some_and(|at| at.elapsed() < UNSERVED_DEMAND),
        );
        let [prefill, decode] = [state.starting, state.under_way.values().sum()]
            .map(|count| unserved.max(queued + count));
        Demand {
            queued,
            prefill,
            decode,
        }
    }
}

impl State {
    fn add(&mut self, waiter: Waiter, workers: usize) -> u64 {
        (self.arrivals, self.limit) = (self.arrivals + 1, workers * STARTING_A_WORKER);
        self.waiting.insert(self.arrivals, waiter);
        self.admit();
        if self.waiting.len() > MAX_WAITING {
            // For each tenant: how many it has waiting, and its newest.
            let mut tenants = HashMap::<&str, (usize, u64)>::new();
            for (arrival, waiter) in &self.waiting {
                let (count, newest) = tenants.entry(&waiter.tenant).or_default();
                (*count, *newest) = (*count + 1, *arrival);
            }
            let (_, newest) = tenants.into_values().max().expect("the line is not empty");
            self.waiting.remove(&newest);
        }
        self.arrivals
    }

    fn admit(&mut self) {
        while self.starting < self.limit
            && let Some((&next, _)) = self
                .waiting
                .iter()
                .min_by_key(|(_, waiter)| self.under_way.get(&waiter.tenant))
        {
            let Waiter {
                tenant,
                choices,
                admit,
            } = self.waiting.remove(&next).expect("it was just found");
            self.starting += choices;
            *self.under_way.entry(tenant).or_default() += choices;
            // A pass leaves the line before its receiver goes.
            let _ = admit.send(());
        }
    }
}

impl Pass {
    pub fn note_started(&mut self) {
        let mut state = self.line.0.lock();
        state.starting -= self.choices * usize::from(std::mem::take(&mut self.is_starting));
        state.admit();
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = self.line.0.lock();
        if self
            .admitted
            .as_mut()
            .is_some_and(|admitted| admitted.try_recv().is_err())
        {
            state.waiting.remove(&self.arrival);
            return;
        }
        state.starting -= self.choices * usize::from(self.is_starting);
        let under_way = state
            .under_way
            .get_mut(&self.tenant)
            .expect("it counts this pass");
        *under_way -= self.choices;
        if *under_way == 0 {
            state.under_way.remove(&self.tenant);
        }
        state.admit();
    }
}

impl Drop for AwaitingWorker {
    fn drop(&mut self) {
        self.0.0.lock().awaiting_worker -= 1;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_costs_only_its_own_tenant() {
        let line = Line::default();
        let enter = |tenant| {
            let mut entering = Box::pin(tokio::task::unconstrained(line.enter(tenant, 1, 1)));
            ((&mut entering).now_or_never(), entering)
        };
        let mut starting: Vec<_> = (0..STARTING_A_WORKER)
            .map(|_| enter("flood").0.unwrap().unwrap())
            .collect();
        let mut flood: Vec<_> = (0..MAX_WAITING).map(|_| enter("flood").1).collect();
        assert_eq!(enter("flood").0.unwrap().err(), Some(FULL));

        let (None, quiet) = enter("quiet") else {
            panic!("it must wait its turn")
        };
        assert_eq!(flood.pop().unwrap().await.err(), Some(FULL));
        assert_eq!(
            line.demand(),
            Demand {
                queued: 1024,
                prefill: 1040,
                decode: 1040
            }
        );
        starting[0].note_started();
        let quiet = quiet.now_or_never().unwrap().unwrap();
        assert_eq!(
            line.demand(),
            Demand {
                queued: 1023,
                prefill: 1039,
                decode: 1040
            }
        );
        assert!(
            flood
                .pop()
                .unwrap()
                .await
                .is_err_and(|cause| cause.contains("too long"))
        );

        drop((starting, quiet, flood));
        assert_eq!(line.demand(), Demand::default());
    }
}
