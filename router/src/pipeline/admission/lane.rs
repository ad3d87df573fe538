//! Decides which choice goes next, among those that fit the same workers.
//!
//! Workers may have only so much work that still lacks a first token. While they keep up, that
//! holds nobody back. Once they do not, the tenant with the least such work goes first. A tenant
//! that is below an equal share of the limit never waits, since workers are fair between tenants
//! too.

use std::collections::BTreeMap;

use baton_protocol::Tokens;
use hashbrown::HashMap;

/// In prompt tokens. It is four full steps of a GPU engine.
const WORK_PER_WORKER: usize = 32_768;
/// A short prompt takes a place in a batch too. This lets a worker start 16 at a time.
const MIN_WORK: usize = WORK_PER_WORKER / 16;
/// However long the prompts, each worker has one to compute and the next one at hand.
const MAX_WORK: usize = WORK_PER_WORKER / 2;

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
    starting_work: usize,
    /// Only those that have a choice starting or waiting.
    tenants: HashMap<String, Tenant>,
}

#[derive(Default)]
struct Tenant {
    starting_work: usize,
    waiting: BTreeMap<Arrival, Work>,
}

impl Lane {
    pub fn set_workers(&mut self, workers: usize) {
        // With no worker, choices must still get through to be told so.
        self.work_limit = workers.max(1) * WORK_PER_WORKER;
    }

    pub fn enqueue(&mut self, tenant: &str, arrival: Arrival, work: Work) {
        let tenant = self.tenants.entry_ref(tenant).or_default();
        tenant.waiting.insert(arrival, work);
    }

    /// Starts the choice whose turn it is, if there is room for it.
    pub fn admit_next(&mut self) -> Option<Arrival> {
        let equal_share = self.work_limit.div_ceil(self.tenants.len().max(1));
        let tenant = self
            .tenants
            .values_mut()
            .filter(|tenant| !tenant.waiting.is_empty())
            .min_by_key(|tenant| (tenant.starting_work, tenant.waiting.keys().next().copied()))?;
        if self.starting_work >= self.work_limit && tenant.starting_work >= equal_share {
            return None;
        }
        let (arrival, work) = tenant.waiting.pop_first()?;
        tenant.starting_work += work.0;
        self.starting_work += work.0;
        Some(arrival)
    }

    /// For a choice that has not been admitted.
    pub fn withdraw(&mut self, tenant: &str, arrival: Arrival) {
        self.tenant(tenant).waiting.remove(&arrival);
        self.forget_if_idle(tenant);
    }

    /// For an admitted choice that turns out to be less work.
    pub fn reduce(&mut self, tenant: &str, from: Work, to: Work) {
        self.tenant(tenant).starting_work -= from.0 - to.0;
        self.starting_work -= from.0 - to.0;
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
        for arrival in arrivals {
            lane.enqueue(tenant, Arrival(arrival), Work::to_compute(prompt));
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
}
