//! Works out what a pool has done between two looks at its Router's replicas.

use baton_protocol::topology::{self, Topology, Traffic, Worker, WorkerState};
use baton_protocol::wire::{Load, Role};
use baton_routing::PoolFigures;

/// Each look has a topology from every replica. The error says why there are no figures.
pub fn between(
    earlier: &[Topology],
    latest: &[Topology],
    pool: &str,
) -> Result<PoolFigures, &'static str> {
    let view = latest.first().ok_or("no replica of its Router answers")?;
    let listed = find_pool(view, pool).ok_or("its Router does not list it yet")?;
    listed
        .traffic
        .ok_or("its Router's image is too old to count traffic")?;
    let earlier_view = earlier
        .first()
        .ok_or("its Router has answered only once so far")?;

    let mut figures = PoolFigures::default();
    let mut late = 0;
    let mut slow = 0;
    for replica in latest {
        let before = earlier
            .iter()
            .find(|known| known.router.id == replica.router.id);
        for sibling in replica
            .pools
            .iter()
            .filter(|other| other.model == listed.model)
        {
            let now = sibling.traffic.unwrap_or_default();
            // All that a new replica has counted is new.
            let then = before.and_then(|before| find_pool(before, &sibling.name)?.traffic);
            let since = |count: fn(&Traffic) -> u64| {
                count(&now).saturating_sub(count(&then.unwrap_or_default()))
            };
            figures.has_demand |= now.demand > 0 || since(|traffic| traffic.requests) > 0;
            // A Prefill pool has no requests of its own, and serves all of its model's.
            if sibling.name == pool || listed.role == topology::Role::Prefill {
                figures.requests += since(|traffic| traffic.checked_requests);
                late += since(|traffic| traffic.late_first_tokens);
                slow += since(|traffic| traffic.slow_answers);
            }
        }
    }

    let ready = || {
        view.workers
            .iter()
            .filter(|worker| worker.state == WorkerState::Ready)
    };
    let is_prefill = |role: &topology::Role| *role == topology::Role::Prefill;
    let has_prefill_workers =
        ready().any(|worker| worker.model == listed.model && is_prefill(&worker.role));
    let role = if is_prefill(&listed.role) {
        Role::Prefill
    } else {
        Role::Both
    };
    figures.count_misses(role, has_prefill_workers, late, slow);

    let own = Vec::from_iter(ready().filter(|worker| worker.pool == pool));
    let ranks = own
        .iter()
        .filter_map(|worker| worker.data_parallel_rank)
        .max();
    let share = 1.0 / f64::from(ranks.unwrap_or(0) + 1);
    for worker in own {
        let before = earlier_view
            .workers
            .iter()
            .find(|known| known.id == worker.id);
        figures.add_worker(&load_of(worker), &before.unwrap_or(worker).totals, share);
    }
    Ok(figures)
}

fn find_pool<'a>(topology: &'a Topology, name: &str) -> Option<&'a topology::Pool> {
    topology.pools.iter().find(|pool| pool.name == name)
}

fn load_of(worker: &Worker) -> Load {
    Load {
        running: worker.running,
        waiting: worker.waiting,
        queued_prefill_tokens: worker.queued_prefill_tokens,
        decodes: worker.decodes,
        decode_tokens: worker.decode_tokens,
        held_blocks: worker.held_blocks,
        capacity_blocks: worker.capacity_blocks,
        rates: Some(worker.rates),
        totals: Some(worker.totals),
        ..Load::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// Every count is a multiple of `count`.
    fn replica(id: &str, count: u64) -> Topology {
        let traffic = json!({
            "requests": 10 * count, "checked_requests": 10 * count,
            "late_first_tokens": count, "slow_answers": 2 * count,
        });
        let worker = |id: &str, pool: &str, role: &str, rank: Option<u32>| {
            json!({
                "id": id, "pool": pool, "role": role, "model": "m", "state": "Ready",
                "data_parallel_rank": rank, "rates": {"token_seconds": 0.5},
                "totals": {"prefilled_tokens": count},
            })
        };
        let topology = json!({
            "router": {"id": id},
            "pools": [
                {"name": "d", "model": "m", "role": "Decode", "traffic": traffic},
                {"name": "p", "model": "m", "role": "Prefill", "traffic": {}},
                {"name": "other", "model": "n", "traffic": {}},
            ],
            "workers": [
                worker("d-0", "d", "Decode", Some(0)),
                worker("d-0/1", "d", "Decode", Some(1)),
                worker("p-0", "p", "Prefill", None),
            ],
        });
        from_value(topology).unwrap()
    }

    #[test]
    fn replicas_add_up_and_each_role_gets_its_own_misses() {
        let earlier = [replica("a", 1), replica("b", 5)];
        let latest = [replica("a", 3), replica("b", 6)];
        let of = |pool| between(&earlier, &latest, pool).unwrap();
        assert_eq!((of("p").requests, of("p").misses), (30, 3));
        assert_eq!((of("d").requests, of("d").misses), (30, 6));
        assert_eq!((of("d").ready_workers, of("d").busy_seconds), (1.0, 1.0));
        assert!(of("p").has_demand && !of("other").has_demand);
        assert!(!between(&latest, &latest, "d").unwrap().has_demand);
    }

    #[test]
    fn an_absent_or_old_router_gives_no_figures() {
        let mut old = replica("a", 1);
        old.pools[0].traffic = None;
        let old = [old];
        assert!(between(&old, &old, "d").unwrap_err().contains("too old"));
        assert!(between(&old, &[], "d").is_err());
        assert!(between(&[], &[replica("a", 1)], "d").is_err());
    }
}
