//! The requests that wait for blocks: a queue per tenant, and the order in which tenants take
//! turns.

use std::collections::VecDeque;
use std::time::Instant;

use super::sequence::Sequence;
use super::shares::TenantId;

/// The tenant whose turn is first is at the front.
#[derive(Default)]
pub struct TenantQueues(VecDeque<TenantQueue>);

pub struct TenantQueue {
    tenant: TenantId,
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
            waiting: VecDeque::new(),
            starved_since: None,
        });
        &mut self.0[0]
    }

    fn position(&self, tenant: TenantId) -> Option<usize> {
        self.0.iter().position(|queue| queue.tenant == tenant)
    }

    pub fn tenant_count(&self) -> usize {
        self.0.len()
    }

    pub fn turn_order(&self) -> Vec<TenantId> {
        self.0.iter().map(|queue| queue.tenant).collect()
    }

    pub fn move_to_back(&mut self, tenant: TenantId) {
        if let Some(index) = self.position(tenant)
            && let Some(queue) = self.0.remove(index)
        {
            self.0.push_back(queue);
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
