//! Decides which choice goes next, among those that fit the same workers.
//!
//! Workers may have only so much work that still lacks a first token. While they keep up, that
//! holds nobody back. Once they do not, the tenant with the least such work for its weight goes
//! first. A tenant that is below its share of the limit never waits, since workers are fair between
//! tenants too. Batch work takes no room from other work, and waits while any other does.

use std::collections::BTreeMap;

use baton_protocol::{Standing, Tokens};
use hashbrown::HashMap;

/// In prompt tokens. It is four full steps of a GPU engine.
const WORK_PER_WORKER: usize = 32_768;
/// A short prompt takes a place in a batch too. This lets a worker start 16 at a time.
const MIN_WORK: usize = WORK_PER_WORKER / 16;
/// However long the prompts, each worker has one to compute and the next one at hand.
const MAX_WORK: usize = WORK_PER_WORKER / 2;

/// Workers share by weight only among the tenants that wait on them, and one with little work
/// starting is missing from some. So a tenant that is admitted faster than its weight says loses up
/// to this part of its share, and the others reach every worker.
const MAX_CORRECTION: f64 = 0.875;
/// In multiples of the limit: the lead from which that begins, and at which it is complete.
const TOLERATED_LEAD: f64 = 1.0;
const MAX_LEAD: f64 = 2.0;

/// What a choice counts for until its first token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work(usize);

impl Work {
    pub fn to_compute(prompt: Tokens) -> Self {
        Self(prompt.0.clamp(MIN_WORK, MAX_WORK))
    }
}

/// A request's number in the order of arrival. A request has at most one choice waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arrival(pub u64);

#[derive(Default)]
pub struct Lane {
    work_limit: usize,
    /// Only those that have a choice starting or waiting.
    tenants: HashMap<String, Tenant>,
}

#[derive(Default)]
struct Tenant {
    /// That of its latest request.
    standing: Standing,
    starting_work: usize,
    /// How much more has been admitted than its weight says, beside the waiting tenant that has had
    /// least. In multiples of the limit.
    lead: f64,
    waiting: BTreeMap<Arrival, Work>,
}

impl Tenant {
    /// What is left of its weight.
    fn correction(&self) -> f64 {
        let excess = (self.lead - TOLERATED_LEAD).max(0.0) / (MAX_LEAD - TOLERATED_LEAD);
        1.0 - MAX_CORRECTION * excess
    }

    fn weight(&self) -> f64 {
        f64::from(self.standing.weight) * self.correction()
    }

    /// The lowest goes first.
    fn turn(&self) -> impl Ord + use<> {
        let oldest = self.waiting.keys().next().copied();
        (
            self.standing
                .claim(self.starting_work as f64 / self.correction()),
            oldest,
        )
    }
}

impl Lane {
    pub fn set_workers(&mut self, workers: usize) {
        // With no worker, choices must still get through to be told so.
        self.work_limit = workers.max(1) * WORK_PER_WORKER;
    }

    pub fn enqueue(&mut self, tenant: &str, standing: Standing, arrival: Arrival, work: Work) {
        let tenant = self.tenants.entry_ref(tenant).or_default();
        tenant.standing = standing;
        tenant.waiting.insert(arrival, work);
    }

    /// Starts the choice whose turn it is, if there is room for it.
    pub fn admit_next(&mut self) -> Option<Arrival> {
        let waiting = self
            .tenants
            .values()
            .filter(|tenant| !tenant.waiting.is_empty());
        let next = waiting.min_by_key(|tenant| tenant.turn())?;
        if !self.has_room_for(next) {
            return None;
        }
        let arrival = *next.waiting.keys().next()?;
        let mut tenants = self.tenants.values_mut();
        let tenant = tenants.find(|tenant| tenant.waiting.contains_key(&arrival))?;
        let Work(work) = tenant.waiting.remove(&arrival)?;
        tenant.starting_work += work;
        tenant.lead += work as f64 / self.work_limit as f64;
        let is_batch = tenant.standing.is_batch;
        self.rebase_leads(is_batch);
        Some(arrival)
    }

    /// Where nobody waits, nobody has a lead.
    fn rebase_leads(&mut self, is_batch: bool) {
        let is_rival = |tenant: &Tenant| tenant.standing.is_batch == is_batch;
        let waiting = self
            .tenants
            .values()
            .filter(|tenant| is_rival(tenant) && !tenant.waiting.is_empty());
        let leads = waiting.map(|tenant| tenant.lead / f64::from(tenant.standing.weight));
        let least = leads.fold(f64::INFINITY, f64::min);
        for tenant in self.tenants.values_mut().filter(|tenant| is_rival(tenant)) {
            let due = least * f64::from(tenant.standing.weight);
            tenant.lead = (tenant.lead - due).clamp(0.0, MAX_LEAD);
        }
    }

    fn has_room_for(&self, tenant: &Tenant) -> bool {
        let all = self.tenants.values();
        let in_the_way = all
            .clone()
            .filter(|other| tenant.standing.is_batch || !other.standing.is_batch);
        let starting_work: usize = in_the_way.map(|other| other.starting_work).sum();
        let rivals = all.filter(|other| other.standing.is_batch == tenant.standing.is_batch);
        let share =
            self.work_limit as f64 * tenant.weight() / rivals.map(Tenant::weight).sum::<f64>();
        starting_work < self.work_limit || (tenant.starting_work as f64) < share
    }

    /// For a choice that has not been admitted.
    pub fn withdraw(&mut self, tenant: &str, arrival: Arrival) {
        self.tenant(tenant).waiting.remove(&arrival);
        self.forget_if_idle(tenant);
    }

    /// For an admitted choice that turns out to be less work.
    pub fn reduce(&mut self, tenant: &str, from: Work, to: Work) {
        self.tenant(tenant).starting_work -= from.0 - to.0;
    }

    /// For an admitted choice that has its first token, or will never have one.
    pub fn release(&mut self, tenant: &str, work: Work) {
        self.reduce(tenant, work, Work(0));
        self.forget_if_idle(tenant);
    }

    pub fn is_idle(&self) -> bool {
        self.tenants.is_empty()
    }

    fn tenant(&mut self, name: &str) -> &mut Tenant {
        self.tenants
            .get_mut(name)
            .expect("a tenant stays for as long as it has a choice here")
    }

    fn forget_if_idle(&mut self, name: &str) {
        let tenant = self.tenant(name);
        if tenant.starting_work == 0 && tenant.waiting.is_empty() {
            self.tenants.remove(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn lane_of(workers: usize) -> Lane {
        let mut lane = Lane::default();
        lane.set_workers(workers);
        lane
    }

    /// Returns how many choices were admitted.
    fn offer(lane: &mut Lane, tenant: &str, arrivals: Range<u64>, prompt: Tokens) -> usize {
        let standing = Standing {
            weight: if tenant == "heavy" { 3 } else { 1 },
            is_batch: tenant == "batch",
        };
        for arrival in arrivals {
            lane.enqueue(tenant, standing, Arrival(arrival), Work::to_compute(prompt));
        }
        std::iter::from_fn(|| lane.admit_next()).count()
    }

    #[test]
    fn the_longer_the_prompts_the_fewer_start_at_once() {
        assert_eq!(offer(&mut lane_of(1), "a", 0..200, Tokens(48)), 16);
        assert_eq!(offer(&mut lane_of(1), "a", 0..200, Tokens(4000)), 9);
        assert_eq!(offer(&mut lane_of(1), "a", 0..200, Tokens(500_000)), 2);
        assert_eq!(offer(&mut lane_of(33), "a", 0..200, Tokens(500_000)), 66);
    }

    #[test]
    fn a_tenant_gets_its_share_at_once_and_then_the_room_that_frees() {
        let mut lane = lane_of(1);
        assert_eq!(offer(&mut lane, "a", 0..100, Tokens(1)), 16);
        assert_eq!(offer(&mut lane, "b", 100..200, Tokens(1)), 8);
        for _ in 0..8 {
            lane.release("a", Work::to_compute(Tokens(1)));
            assert_eq!(lane.admit_next(), None);
        }
        lane.release("b", Work::to_compute(Tokens(1)));
        assert_eq!(lane.admit_next(), Some(Arrival(108)));
        lane.release("a", Work::to_compute(Tokens(1)));
        assert_eq!(lane.admit_next(), Some(Arrival(16)));
    }

    #[test]
    fn shares_follow_weights() {
        let mut lane = lane_of(1);
        assert_eq!(offer(&mut lane, "a", 0..100, Tokens(1)), 16);
        assert_eq!(offer(&mut lane, "heavy", 100..200, Tokens(1)), 12);
    }

    #[test]
    fn a_tenant_that_is_served_faster_than_its_weight_says_leaves_room_to_the_other() {
        let mut lane = lane_of(1);
        offer(&mut lane, "heavy", 0..1000, Tokens(1));
        assert_eq!(offer(&mut lane, "b", 1000..2000, Tokens(1)), 4);
        for _ in 0..100 {
            lane.release("heavy", Work::to_compute(Tokens(1)));
            while lane.admit_next().is_some() {}
        }
        assert_eq!(lane.tenant("b").starting_work / MIN_WORK, 12);
    }

    #[test]
    fn batch_work_takes_no_room_from_other_work_and_waits_behind_it() {
        let mut lane = lane_of(1);
        assert_eq!(offer(&mut lane, "batch", 0..100, Tokens(1)), 16);
        assert_eq!(offer(&mut lane, "a", 100..117, Tokens(1)), 16);
        lane.release("batch", Work::to_compute(Tokens(1)));
        assert_eq!(lane.admit_next(), None);
        lane.release("a", Work::to_compute(Tokens(1)));
        assert_eq!(lane.admit_next(), Some(Arrival(116)));
        assert_eq!(lane.admit_next(), Some(Arrival(16)));
    }
}
