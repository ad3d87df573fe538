//! A worker on the virtual clock: the real scheduler and block cache, driven as the live step loop
//! drives them. Its lower tiers are the real caches too, and take the time of the timing model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_blocks::{BlockCache, Chain, Change};
use baton_protocol::wire::{Load, Output, Role, Tier, TierStatus};
use baton_protocol::{BlockHash, BlockSize, Blocks, EvictionHint, Ticket, Tokens};
use baton_routing::{Location, PerTier, Picker, Profile, Report, RevisionId, Slot};
use baton_worker::HotPrefixes;
use baton_worker::fetch::Fetch;
use baton_worker::request::Request;
use baton_worker::scheduler::{Scheduler, Settings};
use parking_lot::Mutex;

use crate::setup::Setup;
use crate::timing::{StepWork, TimingModel};

const LOWER_TIERS: [Tier; 2] = [Tier::Host, Tier::Disk];

pub enum Command {
    Submit(Request),
    Cancel(Ticket),
    PrefillStarted(Ticket),
    Fetched(Ticket, Fetch),
}

/// What a worker does when it is woken.
#[derive(Default)]
pub struct Planned {
    /// When the step that it has begun will end.
    pub step_end: Option<Duration>,
    pub fetches: Vec<(Ticket, Fetch)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    Starting,
    Serving,
    Draining,
    Stopped,
}

pub struct Worker {
    pub slot: Slot,
    pub role: Role,
    /// A tier that it lacks has no room.
    pub caches: PerTier<BlockCache>,
    /// Commands wait here for the end of the step under way.
    pub inbox: Vec<Command>,
    pub hot_prefixes: HotPrefixes,
    state: State,
    picker: Arc<Mutex<Picker>>,
    scheduler: Scheduler,
    /// Where the virtual clock starts. Only differences from it matter.
    epoch: Instant,
    timing: TimingModel,
    block_size: BlockSize,
    is_stepping: bool,
    /// When the transfers that it has started will have ended.
    link_free_at: Duration,
}

impl Worker {
    /// It takes no requests until it is [`State::Serving`].
    pub fn start(role: Role, node: u64, setup: &Setup, picker: Arc<Mutex<Picker>>) -> Result<Self> {
        let profile = Profile {
            revision: RevisionId::FIRST,
            role,
            context: u32::MAX,
            identity: 0,
            family: None,
            pool: role as u64,
            serves_pulls: true,
            location: Location {
                node,
                ..Location::default()
            },
        };
        let slot = picker.lock().join(profile);
        let slot = slot.context("a replay cannot start more than 65,536 workers")?;
        let cache = |tier: Tier| {
            let picker = picker.clone();
            let listener = move |change| {
                let index = &mut picker.lock().index;
                match change {
                    Change::Stored(hash) => index.insert(slot, tier, hash),
                    Change::Removed(hash) => index.remove(slot, tier, hash),
                }
            };
            BlockCache::new(setup.cache_blocks()[tier].0, 0, listener)
                .context("cannot allocate the caches")
        };
        let caches = PerTier {
            device: cache(Tier::Device)?,
            host: cache(Tier::Host)?,
            disk: cache(Tier::Disk)?,
        };
        let settings = Settings {
            block_size: setup.block_size,
            chunk_tokens: Tokens(setup.timing.chunk_tokens as usize),
            step_time: setup.timing.first_estimate(),
        };
        Ok(Self {
            scheduler: Scheduler::new(caches.device.clone(), Default::default(), settings),
            slot,
            role,
            caches,
            inbox: Vec::new(),
            hot_prefixes: HotPrefixes::default(),
            state: State::Starting,
            picker,
            epoch: Instant::now(),
            timing: setup.timing,
            block_size: setup.block_size,
            is_stepping: false,
            link_free_at: Duration::ZERO,
        })
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn set_state(&mut self, state: State) {
        self.state = state;
        if state == State::Stopped {
            for tier in Tier::ALL {
                self.caches[tier].clear();
            }
        }
        self.report(&[]);
    }

    pub fn is_idle(&self) -> bool {
        let load = self.scheduler.load();
        self.scheduler.is_idle() && self.inbox.is_empty() && load.running == 0
    }

    /// Unless a step is under way, takes its commands and begins the next.
    pub fn wake(&mut self, now: Duration) -> Planned {
        if self.is_stepping {
            return Planned::default();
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
        let mut step_end = None;
        if let Some(shape) = shape {
            let work = self.planned_work();
            let took = Duration::from_secs_f64(self.timing.seconds(work));
            if !self.timing.is_estimated_exactly() {
                self.scheduler.learn(shape, took);
            }
            step_end = Some(now + took);
        }
        Planned {
            step_end,
            fetches: self.scheduler.take_fetches(),
        }
    }

    fn planned_work(&mut self) -> StepWork {
        let mut work = StepWork::default();
        for sequence in self.scheduler.batch() {
            if sequence.has_prompt_to_compute() {
                work.add_chunk(sequence.computed, sequence.scheduled);
            } else {
                work.decodes += 1;
                work.context_tokens += sequence.computed;
            }
        }
        work
    }

    /// The prefills of the step under way.
    pub fn running_prefills(&mut self) -> Vec<Ticket> {
        self.scheduler
            .batch()
            .filter(|sequence| !sequence.generates())
            .map(|sequence| sequence.ticket())
            .collect()
    }

    pub fn end_step(&mut self, now: Duration, token_of: impl Fn(Ticket) -> u32) -> Vec<Output> {
        self.is_stepping = false;
        let sampled: Vec<_> = self
            .scheduler
            .batch()
            .filter(|sequence| sequence.sampling().is_some())
            .map(|sequence| token_of(sequence.ticket()))
            .collect();
        self.scheduler.complete(&sampled, self.epoch + now)
    }

    /// When `blocks` that are sent at `sent` will have arrived. It receives one transfer at a time.
    pub fn receive(&mut self, sent: Duration, blocks: Blocks) -> Duration {
        let took = self.time_for(blocks, self.timing.transfer_token_seconds);
        self.link_free_at = self.link_free_at.max(sent) + took;
        self.link_free_at
    }

    fn time_for(&self, blocks: Blocks, token_seconds: f64) -> Duration {
        Duration::from_secs_f64(self.block_size.tokens_in(blocks).0 as f64 * token_seconds)
    }

    /// `None` for a tier that is skipped, since computing is faster.
    fn load_token_seconds(&self, tier: Tier) -> Option<f64> {
        let seconds = match tier {
            Tier::Device => 0.0,
            Tier::Host => self.timing.host_token_seconds,
            Tier::Disk => self.timing.disk_token_seconds,
        };
        (seconds < self.timing.prompt_token_seconds).then_some(seconds)
    }

    /// How long a prefix the lower tiers can make of the `present` blocks, and how long that takes.
    pub fn reach(&self, hashes: &[BlockHash], mut present: Blocks) -> (Blocks, Duration) {
        let mut took = Duration::ZERO;
        for tier in LOWER_TIERS {
            if let Some(token_seconds) = self.load_token_seconds(tier) {
                let rest = hashes.get(present.0..).unwrap_or_default();
                let found = Blocks(self.caches[tier].count_prefix(rest));
                took += self.time_for(found, token_seconds);
                present.0 += found.0;
            }
        }
        (present, took)
    }

    /// The leading blocks that it has in any tier.
    pub fn held(&self, hashes: &[BlockHash]) -> Blocks {
        self.reach(hashes, Blocks(self.caches.device.count_prefix(hashes)))
            .0
    }

    /// Copies a prompt to the lower tiers, which takes the engine no time.
    pub fn offload(&self, hashes: &[BlockHash], hint: &EvictionHint, now: Duration) {
        for tier in LOWER_TIERS {
            self.store(tier, hashes, hint, now);
        }
    }

    pub fn store(
        &self,
        tier: Tier,
        hashes: &[BlockHash],
        hint: &EvictionHint,
        now: Duration,
    ) -> Chain {
        let chain = self.caches[tier].store(hashes);
        chain.raise(hint.ranks(tier, self.epoch + now));
        chain
    }

    pub fn has_lower_tiers(&self) -> bool {
        LOWER_TIERS
            .iter()
            .any(|tier| self.caches[*tier].capacity() > 0)
    }

    pub fn load(&self) -> Load {
        let mut load = self.scheduler.load();
        let rates = load.rates.get_or_insert_default();
        rates.transfer_token_seconds = self.timing.transfer_token_seconds;
        rates.host_token_seconds = self.timing.host_token_seconds;
        rates.disk_token_seconds = self.timing.disk_token_seconds;
        for (name, cache) in [("host", &self.caches.host), ("disk", &self.caches.disk)] {
            if cache.capacity() > 0 {
                load.tiers.push(TierStatus {
                    name: name.into(),
                    capacity_blocks: cache.capacity() as u64,
                    ..TierStatus::default()
                });
            }
        }
        load
    }

    fn report(&self, accepted: &[u64]) {
        let report = Report {
            load: &self.load(),
            accepted,
            block_size: Some(self.block_size),
            takes_requests: self.state == State::Serving,
            is_index_reliable: true,
        };
        self.picker.lock().report(self.slot, &report);
    }
}
