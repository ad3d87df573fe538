//! Which requests get blocks, and which lose them.
//!
//! Tenants take turns, and each one's requests go in order. A request that keeps its tenant within
//! its share of the worker may pass other tenants' requests that do not fit, and may preempt
//! tenants that are above their share. A tenant within its share is never preempted for another of
//! its priority, so two tenants cannot take the same blocks back and forth.
//!
//! Batch tenants get what the others leave, and are preempted for any of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_blocks::BlockCache;
use baton_blocks::tiers::Tiers;
use baton_protocol::{Blocks, Ticket, Tokens};

use super::queue::TenantQueues;
use super::sequence::Sequence;
use super::shares::{TenantId, Usage};
use crate::fetch::Fetch;

/// Requests that hold blocks at once, leases apart.
pub const MAX_RUNNING: usize = 256;
/// How long copies to the lower tiers may keep a waiting request from their blocks. They never hold
/// up a running one.
const MAX_OFFLOAD_DELAY: Duration = Duration::from_millis(100);
/// A request that is larger than its share could be passed for ever. After this long, if its tenant
/// holds nothing, the others wait for it.
const MAX_STARVATION: Duration = Duration::from_secs(10);

/// Which waiting requests may still start in this step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Admitting {
    Any,
    /// A request did not fit, and what is freed is kept for it.
    WithinShare,
    Nothing,
}

/// A worker's requests, by the stage that each is at, and the blocks that they compete for.
pub(super) struct Stages {
    pub cache: BlockCache,
    pub tiers: Tiers,
    pub queues: TenantQueues,
    pub fetching: Vec<Sequence>,
    /// Oldest first.
    pub running: Vec<Sequence>,
    pub leased: Vec<LeasedPrefill>,
    /// Asked for by planning, and not yet taken.
    pub new_fetches: Vec<(Ticket, Fetch)>,
    pub preemptions: u64,
}

/// A complete prefill, whose blocks wait to be pulled.
pub(super) struct LeasedPrefill {
    pub sequence: Sequence,
    pub expiry: Instant,
}

impl Stages {
    pub fn new(cache: BlockCache, tiers: Tiers) -> Self {
        Self {
            cache,
            tiers,
            queues: TenantQueues::default(),
            fetching: Vec::new(),
            running: Vec::new(),
            leased: Vec::new(),
            new_fetches: Vec::new(),
            preemptions: 0,
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&Sequence) -> bool) {
        self.queues.retain(&keep);
        self.fetching.retain(&keep);
        self.running.retain(&keep);
        self.leased.retain(|prefill| keep(&prefill.sequence));
    }

    /// Only tenants that have requests here have a share.
    pub fn forget_idle_tenants(&mut self) {
        let mut idle = self.queues.tenants_with_none_waiting();
        idle.retain(|tenant| self.block_holders().all(|holder| holder.tenant != *tenant));
        for tenant in idle {
            self.queues.remove(tenant);
        }
    }

    /// Gives each tenant in turn what is left of the step's prompt tokens.
    pub fn take_turns(&mut self, chunk: Tokens, now: Instant) -> Admitting {
        let mut budget = chunk;
        let mut admitting = Admitting::Any;
        let is_batch = |tenant: &TenantId| self.queues.standing(*tenant).is_batch;
        let (batch, interactive): (Vec<_>, Vec<_>) =
            self.queues.turn_order().into_iter().partition(is_batch);
        for tenant in interactive {
            admitting = self.take_turn(tenant, admitting, &mut budget, now);
        }
        // More prompt tokens would make the step longer, and so delay a first token.
        if budget < chunk {
            budget = Tokens(0);
        }
        if admitting != Admitting::Any {
            admitting = Admitting::Nothing;
        }
        for tenant in batch {
            admitting = self.take_turn(tenant, admitting, &mut budget, now);
        }
        self.queues.count_step(&self.running, chunk);
        admitting
    }

    fn take_turn(
        &mut self,
        tenant: TenantId,
        admitting: Admitting,
        budget: &mut Tokens,
        now: Instant,
    ) -> Admitting {
        for sequence in &mut self.running {
            if sequence.tenant == tenant {
                sequence.schedule(&self.cache, budget);
            }
        }
        self.admit(tenant, admitting, budget, now)
    }

    /// Starts a tenant's waiting requests in order. One that must compute waits for budget, so that
    /// it sees what those ahead of it leave in the cache. One that can fetch needs none, and may
    /// pass.
    fn admit(
        &mut self,
        tenant: TenantId,
        admitting: Admitting,
        budget: &mut Tokens,
        now: Instant,
    ) -> Admitting {
        let mut index = 0;
        while let Some(sequence) = self.queues.of(tenant).waiting.get(index) {
            let lacks_budget = *budget == Tokens(0) && !sequence.expects_to_fetch();
            if lacks_budget || sequence.awaits_prefill() {
                index += 1;
                continue;
            }
            let needed = sequence.needed_blocks();
            let is_within_share = self
                .usage(tenant)
                .with_request(needed)
                .fits(self.share(tenant));
            match admitting {
                Admitting::Any => {}
                Admitting::WithinShare if is_within_share => {}
                Admitting::WithinShare | Admitting::Nothing => return admitting,
            }

            if self.try_start(tenant, index, budget)
                || self.tiers.release_old_device_blocks(MAX_OFFLOAD_DELAY, now)
                || self.preempt_for(tenant, is_within_share)
            {
                continue;
            }
            if is_within_share || self.is_starving(tenant, now) {
                return Admitting::Nothing;
            }
            return Admitting::WithinShare;
        }
        admitting
    }

    /// Starts the request at `index` of the tenant's queue, if there is room for it.
    fn try_start(&mut self, tenant: TenantId, index: usize, budget: &mut Tokens) -> bool {
        let is_batch_full = self.is_batch_full();
        let queue = self.queues.of(tenant);
        if is_batch_full || !queue.waiting[index].reserve(&self.cache) {
            return false;
        }
        queue.starved_since = None;
        let mut sequence = queue.waiting.remove(index).expect("it has just reserved");
        if let Some(fetch) = sequence.start_fetch(&self.tiers) {
            self.new_fetches.push((sequence.ticket, fetch));
            self.fetching.push(sequence);
        } else {
            sequence.schedule(&self.cache, budget);
            self.start_running(sequence);
        }
        true
    }

    pub fn start_running(&mut self, mut sequence: Sequence) {
        sequence.forget_sources();
        let position = self
            .running
            .partition_point(|other| other.arrival < sequence.arrival);
        self.running.insert(position, sequence);
    }

    fn is_batch_full(&self) -> bool {
        self.running.len() + self.fetching.len() >= MAX_RUNNING
    }

    /// Called when the tenant's next request has not fitted.
    fn is_starving(&mut self, tenant: TenantId, now: Instant) -> bool {
        if self.usage(tenant).requests > 0 {
            return false;
        }
        let since = self.queues.of(tenant).starved_since.get_or_insert(now);
        now.duration_since(*since) >= MAX_STARVATION
    }

    /// Frees something that must yield to the next request of `waiter`, and says whether there was
    /// anything.
    fn preempt_for(&mut self, waiter: TenantId, is_within_share: bool) -> bool {
        let is_waiter_batch = self.queues.standing(waiter).is_batch;
        for (tenant, usage) in self.tenants_by_usage() {
            let is_batch = self.queues.standing(tenant).is_batch;
            let is_outranked = is_batch && !is_waiter_batch;
            let is_greedier =
                is_batch == is_waiter_batch && is_within_share && !usage.fits(self.share(tenant));
            if !is_outranked && !is_greedier {
                continue;
            }
            // Blocks that are being copied would stay held after their request was preempted.
            if self.tiers.release_device_blocks() {
                return true;
            }
            // A lease goes first, since its blocks stay cached and nearly all can still be pulled.
            let lease = self
                .leased
                .iter()
                .rposition(|lease| lease.sequence.tenant == tenant);
            if let Some(index) = lease
                && !self.is_batch_full()
            {
                self.leased.remove(index);
                self.preemptions += 1;
                return true;
            }
            let can_lose = |sequence: &Sequence| {
                sequence.tenant == tenant && (is_outranked || sequence.has_progressed())
            };
            if let Some(youngest) = self.running.iter().rposition(can_lose) {
                self.preempt(youngest);
                return true;
            }
        }
        false
    }

    /// Gives each decode the block that it needs next, preempting requests if there is none.
    pub fn make_room_to_grow(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let missing = sequence.missing_blocks();
            if missing == Blocks(0) {
                index += 1;
            } else if let Some(blocks) = self.cache.allocate(missing.0) {
                sequence.open.extend(blocks);
            } else if !self.tiers.release_device_blocks() {
                let victim = self.youngest_of_heaviest_tenant();
                self.preempt(victim);
                if victim < index {
                    index -= 1;
                }
            }
        }
    }

    /// An index into `running`, which must not be empty.
    fn youngest_of_heaviest_tenant(&self) -> usize {
        for (tenant, _) in self.tenants_by_usage() {
            if let Some(index) = self
                .running
                .iter()
                .rposition(|sequence| sequence.tenant == tenant)
            {
                return index;
            }
        }
        unreachable!("a running request has a tenant");
    }

    /// A decode goes back to its queue. A prefill is dropped and left to its decode worker, which
    /// holds blocks by now and so must not wait for a queue.
    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        self.preemptions += 1;
        if sequence.generates() {
            sequence.preempt();
            self.queues.of(sequence.tenant).waiting.push_front(sequence);
        }
    }

    fn capacity(&self) -> Usage {
        Usage {
            blocks: self.cache.capacity(),
            requests: MAX_RUNNING,
        }
    }

    fn share(&self, tenant: TenantId) -> Usage {
        let standing = self.queues.standing(tenant);
        self.capacity()
            .part(standing.fraction(self.queues.standings()))
    }

    fn usage(&self, tenant: TenantId) -> Usage {
        let mut usage = Usage::default();
        for sequence in self.block_holders() {
            if sequence.tenant == tenant {
                usage = usage.with_request(sequence.needed_blocks());
            }
        }
        usage
    }

    /// The tenants that hold blocks: batch tenants first, and then the heaviest for their weight.
    fn tenants_by_usage(&self) -> Vec<(TenantId, Usage)> {
        let mut usages = BTreeMap::<TenantId, Usage>::new();
        for sequence in self.block_holders() {
            let usage = usages.entry(sequence.tenant).or_default();
            *usage = usage.with_request(sequence.needed_blocks());
        }
        let mut tenants = Vec::from_iter(usages);
        tenants.sort_by_key(|(tenant, usage)| {
            let fraction = usage.dominant_fraction(self.capacity());
            Reverse(self.queues.standing(*tenant).claim(fraction))
        });
        tenants
    }

    fn block_holders(&self) -> impl Iterator<Item = &Sequence> {
        let leased = self.leased.iter().map(|lease| &lease.sequence);
        self.running.iter().chain(&self.fetching).chain(leased)
    }
}
