//! The workers of a replay as they come and go: start-up, draining, rollouts and autoscaling.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_protocol::Blocks;
use baton_protocol::wire::{Role, Totals};
use baton_routing::{Autoscaler, Heat, Picker, PoolFigures, SCALING_INTERVAL, Slot};
use parking_lot::Mutex;

use crate::migration::{self, Peer};
use crate::setup::Setup;
use crate::worker::{State, Worker};

/// How often the fleet is looked after.
pub const TICK: Duration = Duration::from_secs(1);

pub struct Fleet<'a> {
    setup: &'a Setup,
    picker: Arc<Mutex<Picker>>,
    epoch: Instant,
    /// These two are by slot, and a slot is never used again.
    pub workers: Vec<Worker>,
    records: Vec<Record>,
    pools: Vec<Pool>,
    /// Since the last decision.
    pub tally: Tally,
    /// The most workers that it has had at once.
    pub peak: usize,
}

struct Record {
    started: Duration,
    stopped: Option<Duration>,
    heat: Heat,
    /// At the last decision.
    totals: Totals,
}

struct Pool {
    role: Role,
    size: u32,
    autoscaler: Autoscaler,
}

/// What the router has counted.
#[derive(Default)]
pub struct Tally {
    pub has_demand: bool,
    pub first_tokens: u64,
    pub late_first_tokens: u64,
    pub slow_answers: u64,
}

impl<'a> Fleet<'a> {
    /// Its first workers serve from the start.
    pub fn new(setup: &'a Setup, picker: Arc<Mutex<Picker>>) -> Result<Self> {
        let mut fleet = Self {
            setup,
            picker,
            epoch: Instant::now(),
            workers: Vec::new(),
            records: Vec::new(),
            pools: Vec::new(),
            tally: Tally::default(),
            peak: setup.workers.into(),
        };
        let decode_workers = setup.workers - setup.prefill_workers;
        for (role, size) in [
            (Role::Prefill, setup.prefill_workers),
            (Role::Both, decode_workers),
        ] {
            if size > 0 {
                fleet.pools.push(Pool {
                    role,
                    size: size.into(),
                    autoscaler: Autoscaler::default(),
                });
            }
            for _ in 0..size {
                fleet
                    .start_worker(role, Duration::ZERO)?
                    .set_state(State::Serving);
            }
        }
        Ok(fleet)
    }

    pub fn is_fixed(&self) -> bool {
        let changes = &self.setup.changes;
        changes.autoscaling.is_none() && changes.rollout_at.is_none() && changes.resize.is_none()
    }

    pub fn slots(&self, role: Role, state: State) -> Vec<Slot> {
        let workers = self.workers.iter();
        let chosen = workers.filter(|worker| worker.role == role && worker.state() == state);
        chosen.map(|worker| worker.slot).collect()
    }

    pub fn note_reuse(&mut self, slot: Slot, tokens: u32, now: Duration) {
        self.records[slot.index()]
            .heat
            .add(tokens, self.epoch + now);
    }

    fn heat(&self, slot: Slot, now: Duration) -> f64 {
        self.records[slot.index()].heat.at(self.epoch + now)
    }

    /// From each worker's start to its end, or else until `now`.
    pub fn worker_time(&self, now: Duration) -> Duration {
        let time_of =
            |record: &Record| record.stopped.unwrap_or(now).saturating_sub(record.started);
        self.records.iter().map(time_of).sum()
    }

    fn start_worker(&mut self, role: Role, now: Duration) -> Result<&mut Worker> {
        // Each has its own node, in one zone.
        let node = self.workers.len() as u64;
        let worker = Worker::start(role, node, self.setup, self.picker.clone())?;
        self.records.push(Record {
            started: now,
            stopped: None,
            heat: Heat::cold(self.epoch + now),
            totals: Totals::default(),
        });
        Ok(self.workers.push_mut(worker))
    }

    /// To be called every [`TICK`].
    pub fn tick(&mut self, now: Duration) -> Result<()> {
        if now.as_secs().is_multiple_of(SCALING_INTERVAL.as_secs()) {
            self.autoscale();
        }
        for index in 0..self.pools.len() {
            let pool = &mut self.pools[index];
            if let Some(resize) = self.setup.changes.resize
                && now >= resize.at
                && pool.role == Role::Both
            {
                pool.size = resize.decode_workers.into();
            }
            let Pool { role, size, .. } = *pool;
            self.advance_workers(role, now);
            self.reconcile(role, size as usize, now)?;
        }
        let running = self
            .records
            .iter()
            .filter(|record| record.stopped.is_none());
        self.peak = self.peak.max(running.count());
        Ok(())
    }

    fn autoscale(&mut self) {
        let Some(limits) = self.setup.changes.autoscaling else {
            return;
        };
        let tally = std::mem::take(&mut self.tally);
        let has_prefill_workers = !self.slots(Role::Prefill, State::Serving).is_empty();
        for pool in &mut self.pools {
            let mut figures = PoolFigures {
                has_demand: tally.has_demand,
                ..PoolFigures::default()
            };
            if self.setup.targets != Default::default() {
                figures.requests = tally.first_tokens;
            }
            figures.count_misses(
                pool.role,
                has_prefill_workers,
                tally.late_first_tokens,
                tally.slow_answers,
            );
            for (worker, record) in self.workers.iter().zip(&mut self.records) {
                if worker.role == pool.role && worker.state() == State::Serving {
                    let load = worker.load();
                    figures.add_worker(&load, &record.totals, 1.0);
                    record.totals = load.totals.unwrap_or_default();
                }
            }
            let decided =
                pool.autoscaler
                    .decide(limits, pool.size, Some(&figures), SCALING_INTERVAL);
            if let Some(resize) = decided {
                pool.size = resize.size;
            }
        }
    }

    fn advance_workers(&mut self, role: Role, now: Duration) {
        for slot in self.slots(role, State::Starting) {
            if now >= self.records[slot.index()].started + self.setup.changes.startup {
                if self.setup.changes.migrates_prefixes {
                    let capacity = self.setup.largest_tier();
                    let (joined, peers) = self.with_peers(slot, now);
                    migration::warm_up(joined, peers, capacity, now);
                }
                self.workers[slot.index()].set_state(State::Serving);
            }
        }
        for slot in self.slots(role, State::Draining) {
            if self.workers[slot.index()].is_idle() {
                self.stop(slot, now);
            }
        }
    }

    /// As a Deployment does, with a surge of one. Old workers go first, and of those the coldest.
    fn reconcile(&mut self, role: Role, size: usize, now: Duration) -> Result<()> {
        let rollout_at = self.setup.changes.rollout_at.filter(|at| now >= *at);
        let is_old =
            |slot: &Slot| rollout_at.is_some_and(|at| self.records[slot.index()].started < at);
        let mut starting = self.slots(role, State::Starting);
        let mut serving = self.slots(role, State::Serving);
        serving.sort_by(|a, b| {
            let by_heat = self.heat(*b, now).total_cmp(&self.heat(*a, now));
            is_old(a).cmp(&is_old(b)).then(by_heat)
        });
        let surplus = serving.split_off(size.min(serving.len()));
        let wanted = size + usize::from(serving.iter().any(is_old));

        for &slot in &surplus {
            self.workers[slot.index()].set_state(State::Draining);
        }
        if self.setup.changes.migrates_prefixes {
            for slot in surplus {
                let capacity = self.setup.largest_tier();
                let (leaving, peers) = self.with_peers(slot, now);
                migration::pass_on(leaving, peers, capacity, now);
            }
        }
        for slot in starting.split_off(starting.len().min(wanted - serving.len())) {
            self.stop(slot, now);
        }
        for _ in serving.len() + starting.len()..wanted {
            self.start_worker(role, now)?;
        }
        Ok(())
    }

    fn stop(&mut self, slot: Slot, now: Duration) {
        self.workers[slot.index()].set_state(State::Stopped);
        self.records[slot.index()].stopped = Some(now);
    }

    /// A worker that does not serve, and those of its role that do.
    fn with_peers(&mut self, slot: Slot, now: Duration) -> (&mut Worker, Vec<Peer<'_>>) {
        let (before, rest) = self.workers.split_at_mut(slot.index());
        let (this, after) = rest.split_first_mut().expect("the slot has a worker");
        let mut peers = Vec::new();
        for worker in before.iter_mut().chain(after) {
            if worker.role == this.role && worker.state() == State::Serving {
                let counts = self.picker.lock().index.counts(worker.slot);
                peers.push(Peer {
                    cached: Blocks(counts.device.max(counts.host).max(counts.disk)),
                    heat: self.records[worker.slot.index()].heat.at(self.epoch + now),
                    worker,
                });
            }
        }
        (this, peers)
    }
}
