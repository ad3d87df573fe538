//! A worker on the virtual clock: the real scheduler and block pool, driven as the live step loop drives them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_blocks::{BlockCache, Change};
use baton_protocol::wire::{Output, Role, Tier};
use baton_protocol::{BlockSize, Ticket};
use baton_router::index::{Index, Slot};
use baton_router::placement::Ledger;
use baton_worker::Timing;
use baton_worker::fetch::Fetch;
use baton_worker::request::Request;
use baton_worker::scheduler::{Scheduler, Settings};
use parking_lot::Mutex;

use super::Setup;

pub enum Command {
    Submit(Request),
    Cancel(Ticket),
    PrefillStarted(Ticket),
    Fetched(Ticket, Fetch),
}

pub struct Worker {
    pub role: Role,
    pub pool: BlockCache,
    /// What a router would know of its load.
    pub ledger: Ledger,
    /// Commands wait here for the end of the step under way.
    pub inbox: Vec<Command>,
    scheduler: Scheduler,
    /// Where the virtual clock starts. Only differences from it matter.
    epoch: Instant,
    timing: Timing,
    block_size: usize,
    is_stepping: bool,
    /// When the transfers that it has started will have ended.
    link_free_at: Duration,
}

impl Worker {
    pub fn new(slot: Slot, setup: &Setup, index: Arc<Mutex<Index>>) -> Result<Self> {
        let listener = move |change| match change {
            Change::Stored(hash) => index.lock().insert(slot, Tier::Device, hash),
            Change::Removed(hash) => index.lock().remove(slot, Tier::Device, hash),
        };
        let pool = BlockCache::new(setup.cache_blocks(), 0, listener)
            .context("cannot allocate the caches")?;
        let (timing, block_size) = (Timing::new(setup.engine_speedup), setup.block_size as usize);
        let settings = Settings {
            block_size: BlockSize::new(block_size).context("the block size must not be 0")?,
            chunk_tokens: Timing::CHUNK_TOKENS,
            step_time: timing.step_time,
        };
        let mut worker = Self {
            role: if slot < setup.prefill_workers {
                Role::Prefill
            } else {
                Role::Both
            },
            scheduler: Scheduler::new(pool.clone(), Default::default(), settings),
            pool,
            ledger: Ledger::default(),
            inbox: Vec::new(),
            epoch: Instant::now(),
            timing,
            block_size,
            is_stepping: false,
            link_free_at: Duration::ZERO,
        };
        worker.report(&[]);
        Ok(worker)
    }

    /// Unless a step is under way, takes its commands and plans. Gives the end of the step that it began, and
    /// the fetches that it asks for.
    pub fn begin_step(&mut self, now: Duration) -> (Option<Duration>, Vec<(Ticket, Fetch)>) {
        if self.is_stepping {
            return (None, Vec::new());
        }
        let mut accepted = Vec::new();
        for command in self.inbox.drain(..) {
            match command {
                Command::Submit(request) => {
                    accepted.push(request.ticket.0);
                    self.scheduler.submit(request);
                }
                Command::PrefillStarted(ticket) => self.scheduler.settle_prefill(ticket, true),
                Command::Cancel(ticket) => self.scheduler.cancel(ticket),
                Command::Fetched(ticket, fetch) => self.scheduler.fetched(ticket, fetch),
            }
        }
        let shape = self.scheduler.plan(self.epoch + now);
        self.is_stepping = shape.is_some();
        self.report(&accepted);
        let end =
            shape.map(|shape| now + Duration::from_secs_f64(self.timing.step_time.seconds(shape)));
        (end, self.scheduler.take_fetches())
    }

    /// The prefills of the step under way.
    pub fn running_prefills(&mut self) -> Vec<Ticket> {
        let prefills = self
            .scheduler
            .batch()
            .filter(|sequence| !sequence.generates());
        prefills.map(|sequence| sequence.ticket()).collect()
    }

    pub fn end_step(&mut self, now: Duration, token_of: impl Fn(Ticket) -> u32) -> Vec<Output> {
        self.is_stepping = false;
        let sampling = self
            .scheduler
            .batch()
            .filter(|sequence| sequence.sampling().is_some());
        let sampled: Vec<_> = sampling
            .map(|sequence| token_of(sequence.ticket()))
            .collect();
        self.scheduler.complete(&sampled, self.epoch + now)
    }

    /// When `blocks` will have arrived. A worker receives one transfer at a time.
    pub fn receive(&mut self, now: Duration, blocks: usize) -> Duration {
        let seconds = (blocks * self.block_size) as f64 * self.timing.transfer_token_seconds;
        self.link_free_at = self.link_free_at.max(now) + Duration::from_secs_f64(seconds);
        self.link_free_at
    }

    fn report(&mut self, accepted: &[u64]) {
        let mut load = self.scheduler.load();
        load.rates.get_or_insert_default().transfer_token_seconds =
            self.timing.transfer_token_seconds;
        self.ledger.report(&load, self.block_size, accepted);
    }
}
