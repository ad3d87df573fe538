//! The body of `GET /topology`.

use baton_protocol::wire::Tier;
use serde_json::{Value, json};

use super::{Fleet, State, Worker};
use crate::index::Slot;

impl Fleet {
    pub fn topology(&self, replica: &str) -> Value {
        let state = self.state.lock();
        let mut workers: Vec<Value> = state
            .workers()
            .map(|(slot, worker)| describe(&state, slot, worker))
            .collect();
        let connected: hashbrown::HashSet<_> = state
            .workers()
            .map(|(_, worker)| &worker.endpoint)
            .collect();
        let unreachable = state.endpoints.iter().filter(|(endpoint, _)| !connected.contains(endpoint)).map(|(endpoint, problem)| {
            json!({"id": endpoint.id, "pool": endpoint.pool, "address": endpoint.address, "problem": problem})
        });
        let mut unreachable: Vec<Value> = unreachable.collect();
        for list in [&mut workers, &mut unreachable] {
            list.sort_by(|a, b| a["id"].as_str().cmp(&b["id"].as_str()));
        }
        json!({
            "router": {
                "id": replica,
                "pid": std::process::id(),
                "totals": {"requests": state.requests, "index_lookups": state.index_lookups},
            },
            "pools": state.pools.iter().map(|pool| json!({"name": pool.name, "model": pool.model, "role": pool.role})).collect::<Value>(),
            "workers": workers,
            "unreachable": unreachable,
        })
    }
}

fn describe(state: &State, slot: Slot, worker: &Worker) -> Value {
    let Worker {
        endpoint,
        hello,
        load,
        ..
    } = worker;
    let topology = hello.topology.clone().unwrap_or_default();
    let groups = worker.cache_groups().iter().map(|group| {
        let mut described =
            json!({"kind": group.kind, "block_size": (group.block_size > 0).then_some(group.block_size)});
        if let Some(window) = group.window {
            described["window"] = window.into();
        }
        described
    });
    let tiers = load.tiers.iter().map(|tier| {
        let problem = Some(&tier.problem).filter(|problem| !problem.is_empty());
        let state = if problem.is_some() {
            "Degraded"
        } else {
            "Ready"
        };
        let capacity = Some(tier.capacity_blocks).filter(|blocks| *blocks > 0);
        (
            &tier.name,
            json!({"state": state, "problem": problem, "capacity_blocks": capacity}),
        )
    });
    let cached = |tier| state.index.count(slot, tier);
    json!({
        "id": endpoint.id,
        "pool": endpoint.pool,
        "role": format!("{:?}", worker.role),
        "state": if load.draining { "Draining" } else if worker.mirrored.is_some() { "Ready" } else { "Syncing" },
        "pid": hello.pid,
        "address": endpoint.address,
        "model": worker.revision.model,
        "max_tokens": worker.max_tokens,
        "node": topology.node,
        "zone": topology.zone,
        "devices": topology.devices,
        "cache_groups": groups.collect::<Value>(),
        "routed_by": worker.routing_problem().map_or("cache and load".into(), |problem| format!("load alone: {problem}")),
        "block_problem": Some(&load.block_problem).filter(|problem| !problem.is_empty()),
        "running": load.running,
        "waiting": load.waiting,
        "booked": worker.ledger.bookings(),
        "heat": worker.heat.at(std::time::Instant::now()).round(),
        "held_blocks": load.held_blocks,
        "capacity_blocks": load.capacity_blocks,
        "cached_blocks": {"device": cached(Tier::Device), "host": cached(Tier::Host), "disk": cached(Tier::Disk)},
        "tiers": tiers.collect::<Value>(),
        "index_digests": state.index.digests(slot).map(|digest| format!("{digest:016x}")),
        "rates": worker.ledger.rates(),
        "totals": load.totals.unwrap_or_default(),
    })
}
