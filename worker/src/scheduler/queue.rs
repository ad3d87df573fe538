//! The requests that wait for blocks: a queue per tenant, and the order in which tenants take
//! turns.

use std::collections::VecDeque;
use std::time::Instant;

use baton_protocol::{Standing, Tokens};

use super::sequence::Sequence;
use super::shares::TenantId;

/// A tenant that has had more than others waits for them for at most this many of its own turns.
const MAX_LEAD_IN_CHUNKS: usize = 4;

/// Of tenants that have had the same, the one at the front goes first.
#[derive(Default)]
pub struct TenantQueues(VecDeque<TenantQueue>);

pub struct TenantQueue {
    tenant: TenantId,
    /// That of its latest request.
    pub standing: Standing,
    /// The tokens that it has had beyond its share, beside the waiting tenant that has had least.
    lead: f64,
    /// Preempted requests first, and then by arrival.
    pub waiting: VecDeque<Sequence>,
    /// Since when its next request has not fitted although the tenant holds nothing.
    pub starved_since: Option<Instant>,
}

impl TenantQueues {
    /// A tenant that had no requests has its turn first.
    pub fn of(&mut self, tenant: TenantId) -> &mut TenantQueue {
        if let Some(index) = self.position(tenant) {
            return &mut self.0[index];
        }
        self.0.push_front(TenantQueue {
            tenant,
            standing: Standing::USUAL,
            lead: 0.0,
            waiting: VecDeque::new(),
            starved_since: None,
        });
        &mut self.0[0]
    }

    fn position(&self, tenant: TenantId) -> Option<usize> {
        self.0.iter().position(|queue| queue.tenant == tenant)
    }

    /// For a tenant that has a request here.
    pub fn standing(&self, tenant: TenantId) -> Standing {
        let index = self
            .position(tenant)
            .expect("a tenant stays while it has requests");
        self.0[index].standing
    }

    pub fn standings(&self) -> impl Iterator<Item = Standing> {
        self.0.iter().map(|queue| queue.standing)
    }

    /// Batch tenants come last.
    pub fn turn_order(&self) -> Vec<TenantId> {
        let mut queues = Vec::from_iter(&self.0);
        queues.sort_by_key(|queue| queue.standing.claim(queue.lead));
        queues.iter().map(|queue| queue.tenant).collect()
    }

    /// Counts the step that has been planned towards each tenant's lead. A tenant that wants no
    /// more than it gets is no measure for the others, and saves nothing up.
    pub fn count_step(&mut self, running: &[Sequence], chunk: Tokens) {
        // By whether they are batch tenants: the least lead for its weight of one that wants more.
        let mut least = [f64::INFINITY; 2];
        for queue in &mut self.0 {
            let mut wants_more = !queue.waiting.is_empty();
            for sequence in running.iter().filter(|one| one.tenant == queue.tenant) {
                queue.lead += sequence.newly_scheduled().0 as f64;
                wants_more |= sequence.has_prompt_to_compute();
            }
            if wants_more {
                let least = &mut least[usize::from(queue.standing.is_batch)];
                *least = least.min(queue.lead / f64::from(queue.standing.weight));
            }
        }
        for queue in &mut self.0 {
            let due =
                least[usize::from(queue.standing.is_batch)] * f64::from(queue.standing.weight);
            queue.lead = (queue.lead - due).clamp(0.0, (MAX_LEAD_IN_CHUNKS * chunk.0) as f64);
        }
    }

    pub fn tenants_with_none_waiting(&self) -> Vec<TenantId> {
        let empty = self.0.iter().filter(|queue| queue.waiting.is_empty());
        empty.map(|queue| queue.tenant).collect()
    }

    pub fn remove(&mut self, tenant: TenantId) {
        self.0.retain(|queue| queue.tenant != tenant);
    }

    pub fn retain(&mut self, keep: impl Fn(&Sequence) -> bool) {
        for queue in &mut self.0 {
            queue.waiting.retain(&keep);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sequence> {
        self.0.iter().flat_map(|queue| &queue.waiting)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.0.iter_mut().flat_map(|queue| &mut queue.waiting)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|queue| queue.waiting.len()).sum()
    }
}
