//! Each tenant's share of the engine, and whom to preempt for a tenant that has too little. It has
//! no clock and does no I/O.
//!
//! An engine orders its queue by priority, but never preempts for a request that has yet to start.
//! So the worker does: it takes requests back from the engine, and sends them again at once, behind
//! the one that waited. That costs little while their blocks stay in the engine's cache.

use baton_protocol::{Claim, Standing, Ticket, Tokens};
use hashbrown::HashMap;

/// A request that the engine has reported as waiting this often has been passed over, not just
/// received.
const REPORTS_BEFORE_PREEMPTING: u32 = 2;

/// Added to the rank of batch work. No other request reaches it.
const BATCH_RANK: u64 = 1 << 52;

#[derive(Default)]
pub struct Shares {
    /// Those that the engine has.
    requests: HashMap<Ticket, SentRequest>,
    /// Of all requests that have ended. Priorities count from here, so every request ages.
    finished_tokens: u64,
    sent_count: u64,
}

struct SentRequest {
    tenant: String,
    standing: Standing,
    size: Tokens,
    /// The engine serves lower ones first.
    rank: u64,
    stage: Stage,
    is_preemptible: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It holds no blocks.
    Queued {
        waiting_reports: u32,
    },
    Admitted,
    /// It has been told to leave the engine, and has yet to.
    Leaving,
}

impl SentRequest {
    /// That of its tenant, if it held this many tokens.
    fn claim(&self, held: usize) -> Claim {
        self.standing.claim(held as f64)
    }
}

/// How the engine orders its queue.
#[derive(Clone, Copy, PartialEq)]
pub enum QueueOrder {
    Arrival,
    /// Lowest first.
    Priority,
}

impl Shares {
    /// Returns the request's rank, which is its priority for an engine that takes one. One tenant's
    /// requests keep their order, and a tenant with less in the engine goes ahead of one with more.
    pub fn add(
        &mut self,
        ticket: Ticket,
        tenant: &str,
        standing: Standing,
        size: Tokens,
        order: QueueOrder,
    ) -> u64 {
        self.sent_count += 1;
        let rank = match order {
            QueueOrder::Arrival => self.sent_count,
            QueueOrder::Priority => self.priority(tenant, standing),
        };
        let request = SentRequest {
            tenant: tenant.to_owned(),
            standing,
            size,
            rank,
            stage: Stage::Queued { waiting_reports: 0 },
            is_preemptible: false,
        };
        self.requests.insert(ticket, request);
        rank
    }

    /// What `finished_tokens` will be when the tenant's earlier requests have ended, if it gets
    /// exactly its share of the engine.
    fn priority(&self, tenant: &str, standing: Standing) -> u64 {
        let mut standings = HashMap::<&str, Standing>::from([(tenant, standing)]);
        let mut own_tokens = 0;
        let mut last_rank = 0;
        for request in self.requests.values() {
            standings.entry(&request.tenant).or_insert(request.standing);
            if request.tenant == tenant && request.standing == standing {
                own_tokens += request.size.0;
                last_rank = last_rank.max(request.rank);
            }
        }
        let wait = own_tokens as f64 / standing.fraction(standings.into_values());
        let start = if standing.is_batch { BATCH_RANK } else { 0 };
        last_rank.max(start + self.finished_tokens + wait as u64)
    }

    pub fn note_waiting(&mut self, ticket: Ticket) {
        let request = self.request(ticket);
        request.stage = match request.stage {
            Stage::Queued { waiting_reports } => Stage::Queued {
                waiting_reports: waiting_reports + 1,
            },
            Stage::Admitted => Stage::Queued { waiting_reports: 1 },
            Stage::Leaving => Stage::Leaving,
        };
    }

    pub fn note_admitted(&mut self, ticket: Ticket) {
        let request = self.request(ticket);
        if request.stage != Stage::Leaving {
            request.stage = Stage::Admitted;
        }
    }

    /// A request that stops being preemptible stays, even if it has been told to leave.
    pub fn set_preemptible(&mut self, ticket: Ticket, is_preemptible: bool) {
        let request = self.request(ticket);
        request.is_preemptible = is_preemptible;
        if !is_preemptible && request.stage == Stage::Leaving {
            request.stage = Stage::Admitted;
        }
    }

    pub fn is_leaving(&mut self, ticket: Ticket) -> bool {
        self.request(ticket).stage == Stage::Leaving
    }

    pub fn remove(&mut self, ticket: Ticket) {
        let Some(removed) = self.requests.remove(&ticket) else {
            return;
        };
        if removed.stage != Stage::Leaving {
            self.finished_tokens += removed.size.0 as u64;
            return;
        }
        // The engine must be seen to pass a request over again before more are preempted for it.
        for request in self.requests.values_mut() {
            if let Stage::Queued { waiting_reports } = &mut request.stage {
                *waiting_reports = 0;
            }
        }
    }

    /// The requests that must now leave the engine.
    pub fn preempt(&mut self) -> Vec<Ticket> {
        if self
            .requests
            .values()
            .any(|request| request.stage == Stage::Leaving)
        {
            return Vec::new();
        }
        let victims = self.choose_victims();
        for ticket in &victims {
            self.request(*ticket).stage = Stage::Leaving;
        }
        victims
    }

    fn choose_victims(&self) -> Vec<Ticket> {
        let mut held = self.held_by_tenant();
        let Some(waiter) = self.most_deserving(&held) else {
            return Vec::new();
        };
        // Only a tenant that has more than the waiter's will have must yield, so it never preempts
        // in return.
        let fair_share = waiter.claim(held[waiter.tenant.as_str()] + waiter.size.0);
        let mut candidates: Vec<(&Ticket, &SentRequest)> = self
            .requests
            .iter()
            .filter(|(_, request)| {
                request.is_preemptible && request.claim(held[request.tenant.as_str()]) > fair_share
            })
            .collect();
        candidates.sort_by_key(|(_, request)| {
            std::cmp::Reverse((request.standing.is_batch, request.rank))
        });

        // Those ahead of it in the queue lose no work, and may be all that is in its way.
        let ahead: Vec<Ticket> = candidates
            .iter()
            .filter(|(_, request)| request.stage != Stage::Admitted && request.rank <= waiter.rank)
            .map(|(ticket, _)| **ticket)
            .collect();
        if !ahead.is_empty() {
            return ahead;
        }

        let mut victims = Vec::new();
        let mut freed = 0;
        for (ticket, request) in candidates {
            let share = held.entry(&request.tenant).or_default();
            if request.stage == Stage::Admitted
                && request.claim(*share) > fair_share
                && freed < waiter.size.0
            {
                *share -= request.size.0;
                freed += request.size.0;
                victims.push(*ticket);
            }
        }
        victims
    }

    /// The tokens of each tenant's admitted requests.
    fn held_by_tenant(&self) -> HashMap<&str, usize> {
        let mut held = HashMap::new();
        for request in self.requests.values() {
            let share = held.entry(request.tenant.as_str()).or_default();
            if request.stage == Stage::Admitted {
                *share += request.size.0;
            }
        }
        held
    }

    /// Of each tenant's first request that has been passed over, the one whose tenant would then
    /// have the least.
    fn most_deserving(&self, held: &HashMap<&str, usize>) -> Option<&SentRequest> {
        let mut first_by_tenant: HashMap<&str, &SentRequest> = HashMap::new();
        for request in self.requests.values() {
            if let Stage::Queued { waiting_reports } = request.stage
                && waiting_reports >= REPORTS_BEFORE_PREEMPTING
            {
                let first = first_by_tenant.entry(&request.tenant).or_insert(request);
                if request.rank < first.rank {
                    *first = request;
                }
            }
        }
        let waiters = first_by_tenant.into_values();
        waiters.min_by_key(|request| request.claim(held[request.tenant.as_str()] + request.size.0))
    }

    fn request(&mut self, ticket: Ticket) -> &mut SentRequest {
        self.requests
            .get_mut(&ticket)
            .expect("a request is added before it is used")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Scene {
        shares: Shares,
        order: QueueOrder,
    }

    impl Scene {
        fn new(order: QueueOrder) -> Self {
            Self {
                shares: Shares::default(),
                order,
            }
        }

        fn send(&mut self, ticket: u64, tenant: &str, size: usize) -> u64 {
            let standing = Standing {
                weight: if tenant == "heavy" { 3 } else { 1 },
                is_batch: tenant == "batch",
            };
            let rank = self
                .shares
                .add(Ticket(ticket), tenant, standing, Tokens(size), self.order);
            self.shares.set_preemptible(Ticket(ticket), true);
            rank
        }

        fn run(&mut self, ticket: u64, tenant: &str, size: usize) {
            self.send(ticket, tenant, size);
            self.shares.note_admitted(Ticket(ticket));
        }

        fn pass_over(&mut self, ticket: u64) {
            for _ in 0..REPORTS_BEFORE_PREEMPTING {
                self.shares.note_waiting(Ticket(ticket));
            }
        }

        fn queue(&mut self, ticket: u64, tenant: &str, size: usize) {
            self.send(ticket, tenant, size);
            self.pass_over(ticket);
        }

        fn victims(&mut self) -> Vec<u64> {
            self.shares
                .preempt()
                .iter()
                .map(|ticket| ticket.0)
                .collect()
        }
    }

    #[test]
    fn a_tenant_keeps_its_order_and_a_lighter_one_goes_first_until_the_queue_has_aged() {
        let mut scene = Scene::new(QueueOrder::Priority);
        assert_eq!(
            [1, 2, 3].map(|ticket| scene.send(ticket, "a", 100)),
            [0, 100, 200]
        );
        scene.shares.remove(Ticket(1));
        assert_eq!(scene.send(4, "a", 100), 300);
        assert_eq!(scene.send(5, "b", 500), 100);
        scene.shares.remove(Ticket(5));
        assert_eq!(scene.send(6, "b", 500), 600);
    }

    #[test]
    fn the_newest_of_a_heavier_tenant_make_just_enough_room_once() {
        let mut scene = Scene::new(QueueOrder::Priority);
        for ticket in 1..=5 {
            scene.run(ticket, "a", 100);
        }
        scene.queue(6, "a", 100);
        assert!(scene.victims().is_empty(), "a tenant preempted itself");
        scene.send(7, "b", 150);
        assert!(
            scene.victims().is_empty(),
            "the engine has yet to pass it over"
        );
        scene.pass_over(7);
        assert_eq!(scene.victims(), [5, 4]);
        assert!(scene.victims().is_empty(), "they have yet to leave");
        scene.shares.remove(Ticket(5));
        scene.shares.remove(Ticket(4));
        assert!(
            scene.victims().is_empty(),
            "the engine has yet to use the room"
        );
    }

    #[test]
    fn a_preempted_tenant_does_not_preempt_in_return() {
        let mut scene = Scene::new(QueueOrder::Priority);
        scene.run(1, "a", 500);
        scene.queue(2, "b", 499);
        assert_eq!(scene.victims(), [1]);
        scene.shares.remove(Ticket(1));
        scene.shares.note_admitted(Ticket(2));
        scene.queue(1, "a", 500);
        assert!(scene.victims().is_empty());
    }

    #[test]
    fn without_priorities_the_queue_ahead_is_taken_back_first() {
        let mut scene = Scene::new(QueueOrder::Arrival);
        scene.run(1, "a", 500);
        scene.queue(2, "a", 500);
        scene.queue(3, "b", 50);
        scene.queue(4, "a", 500);
        assert_eq!(scene.victims(), [2]);
        scene.shares.remove(Ticket(2));
        scene.queue(2, "a", 500);
        scene.pass_over(3);
        assert_eq!(scene.victims(), [1]);
    }

    #[test]
    fn a_request_that_cannot_be_resumed_stays() {
        let mut scene = Scene::new(QueueOrder::Priority);
        scene.run(1, "a", 500);
        scene.run(2, "a", 500);
        scene.queue(3, "b", 50);
        assert_eq!(scene.victims(), [2]);
        scene.shares.set_preemptible(Ticket(2), false);
        assert!(!scene.shares.is_leaving(Ticket(2)));
        assert_eq!(scene.victims(), [1]);
    }

    #[test]
    fn an_engine_that_serves_by_rank_serves_by_weight() {
        let mut scene = Scene::new(QueueOrder::Priority);
        let mut queue = std::collections::BTreeSet::new();
        for ticket in 0..40 {
            let tenant = ["heavy", "b"][ticket as usize % 2];
            queue.insert((scene.send(ticket, tenant, 100), ticket, tenant));
        }
        let mut served_heavy = 0;
        for ticket in 40..1040 {
            let (_, done, tenant) = queue.pop_first().unwrap();
            served_heavy += usize::from(tenant == "heavy");
            scene.shares.remove(Ticket(done));
            queue.insert((scene.send(ticket, tenant, 100), ticket, tenant));
        }
        assert!((735..765).contains(&served_heavy), "{served_heavy}");
    }

    #[test]
    fn batch_work_yields_however_little_it_has_and_preempts_nothing_else() {
        let mut scene = Scene::new(QueueOrder::Priority);
        scene.run(1, "a", 5000);
        scene.run(2, "batch", 100);
        scene.queue(3, "batch", 100);
        assert!(scene.victims().is_empty());
        assert!(scene.send(4, "a", 100) < scene.send(5, "batch", 100));
        scene.pass_over(4);
        assert_eq!(scene.victims(), [2]);
    }
}
