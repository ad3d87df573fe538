//! Describes the fleet, for `GET /topology` and the metrics.

use std::time::Instant;

use baton_protocol::topology::{
    self, CachedBlocks, RoutedBy, Topology, UnreachableWorker, WorkerState,
};
use baton_protocol::wire::{EngineVersion, Tier};
use baton_routing::PerTier;
use hashbrown::HashSet;

use super::adapters::name_clash;
use super::pairing::{Partner, pairing_problem};
use super::registry::{LinkStatus, Registry};
use super::shared::Fleet;
use super::worker::ConnectedWorker;
use crate::discovery::Pool;

/// What is copied of a worker while placement waits. None of it allocates.
struct WorkerSnapshot {
    worker: ConnectedWorker,
    bookings: usize,
    cached_blocks: PerTier<usize>,
    index_digests: PerTier<u64>,
}

impl Fleet {
    pub fn topology(&self, replica: &str) -> Topology {
        let registry = self.registry.lock();
        let totals = registry.totals.clone();
        let listed_pools = registry.pools.clone();
        let mut unreachable = unreachable_workers(&registry);
        let snapshots: Vec<_> = registry
            .workers()
            .map(|(slot, worker)| WorkerSnapshot {
                worker: worker.clone(),
                bookings: registry.picker.bookings(slot),
                cached_blocks: registry.picker.index.counts(slot),
                index_digests: registry.picker.index.digests(slot),
            })
            .collect();
        drop(registry);

        let mut pools: Vec<_> = listed_pools.iter().map(describe_pool).collect();
        let partners: Vec<Partner> = snapshots
            .iter()
            .filter_map(|snapshot| Partner::of(&snapshot.worker))
            .collect();
        for (pool, listed) in pools.iter_mut().zip(&listed_pools) {
            pool.adapter_problem = name_clash(&listed_pools, listed);
            pool.pairing_problem = pairing_problem(&pool.name, &partners);
        }
        let mut workers: Vec<_> = snapshots.iter().map(describe_worker).collect();
        workers.sort_by(|a, b| a.id.cmp(&b.id));
        unreachable.sort_by(|a, b| a.id.cmp(&b.id));
        Topology {
            router: topology::Router {
                id: replica.to_owned(),
                pid: std::process::id(),
                serving_port: 0,
                totals,
            },
            tenants: self.tenants.describe(),
            pools,
            workers,
            unreachable,
        }
    }
}

fn describe_pool(pool: &Pool) -> topology::Pool {
    topology::Pool {
        name: pool.name.clone(),
        model: pool.model.clone(),
        role: match pool.role {
            baton_crds::Role::Prefill => topology::Role::Prefill,
            baton_crds::Role::Decode => topology::Role::Decode,
            baton_crds::Role::Both => topology::Role::Both,
        },
        canary_percent: pool.canary_percent,
        pairing_problem: None,
        adapter_problem: None,
        traffic: None,
    }
}

fn unreachable_workers(registry: &Registry) -> Vec<UnreachableWorker> {
    let connected: HashSet<_> = registry
        .workers()
        .map(|(_, worker)| &*worker.endpoint)
        .collect();
    registry
        .endpoints
        .iter()
        .filter(|(endpoint, _)| !connected.contains(endpoint))
        .map(|(endpoint, status)| UnreachableWorker {
            id: endpoint.id.clone(),
            pool: endpoint.pool.clone(),
            address: endpoint.address.to_string(),
            problem: match status {
                LinkStatus::Failed(problem) => Some(problem.clone()),
                LinkStatus::Untried | LinkStatus::Synced => None,
            },
        })
        .collect()
}

fn describe_worker(snapshot: &WorkerSnapshot) -> topology::Worker {
    let worker = &snapshot.worker;
    let load = &worker.load;
    let front_end = &worker.front_end;
    let place = worker.hello.topology.clone().unwrap_or_default();
    let state = if load.draining {
        WorkerState::Draining
    } else if worker.mirrored.is_some() {
        WorkerState::Ready
    } else {
        WorkerState::Syncing
    };
    let routed_by = match worker.routing_problem() {
        // For such a model that is no problem, and so is not reported as one.
        _ if worker.revision.embeds => RoutedBy::Other("load, as embeddings are".into()),
        Some(cause) => RoutedBy::LoadAlone {
            cause: cause.to_owned(),
        },
        None => RoutedBy::CacheAndLoad,
    };
    let commit = worker
        .hello
        .model
        .as_ref()
        .map(|model| model.commit.clone());
    let engine = worker.hello.engine_version.as_ref();
    let hex_digest = |tier| format!("{:016x}", snapshot.index_digests[tier]);
    let mut adapters: Vec<_> = worker.adapters.by_name.values().cloned().collect();
    adapters.sort_by(|a, b| a.name.cmp(&b.name));
    topology::Worker {
        id: worker.endpoint.id.clone(),
        pool: worker.endpoint.pool.clone(),
        role: worker.profile.role.into(),
        state,
        pid: worker.hello.pid,
        address: worker.endpoint.address.to_string(),
        model: worker.revision.model.clone(),
        revision: worker.revision.name.clone(),
        max_tokens: worker.profile.context,
        commit: commit.filter(|commit| !commit.is_empty()),
        engine: engine.map(describe_engine),
        engine_problem: engine.and_then(engine_problem),
        front_end: Some(match front_end.for_text() {
            Some(_) => topology::FrontEnd::Engine,
            None => topology::FrontEnd::Baton,
        }),
        front_end_reason: front_end.engine_because.clone(),
        reply_format: front_end.reply_format(&worker.revision.text),
        reply_format_problem: front_end
            .reply_format_problem(&worker.revision.text)
            .filter(|_| !worker.revision.embeds),
        adapters,
        node: place.node,
        zone: place.zone,
        devices: place.devices,
        followers: worker.hello.followers.iter().map(Into::into).collect(),
        data_parallel_rank: worker.hello.data_parallel_rank,
        cache_groups: worker.cache_groups().iter().map(Into::into).collect(),
        routed_by,
        block_problem: (!load.block_problem.is_empty()).then(|| load.block_problem.clone()),
        memory_problem: Some(worker.hello.memory_problem.clone())
            .filter(|problem| !problem.is_empty()),
        running: load.running,
        waiting: load.waiting,
        queued_prefill_tokens: load.queued_prefill_tokens,
        decodes: load.decodes,
        decode_tokens: load.decode_tokens,
        chunk_tokens: Some(load.chunk_tokens).filter(|tokens| *tokens > 0),
        booked: snapshot.bookings,
        heat: worker.heat.at(Instant::now()).round(),
        held_blocks: load.held_blocks,
        capacity_blocks: load.capacity_blocks,
        cached_blocks: CachedBlocks {
            device: snapshot.cached_blocks.device,
            host: snapshot.cached_blocks.host,
            disk: snapshot.cached_blocks.disk,
        },
        tiers: load.tiers.iter().map(Into::into).collect(),
        index_digests: Tier::ALL.map(hex_digest).into(),
        rates: load.rates.unwrap_or_default(),
        totals: load.totals.unwrap_or_default(),
    }
}

fn describe_engine(engine: &EngineVersion) -> String {
    match engine.running.as_str() {
        "" => format!("{} of an unknown version", engine.name),
        running => format!("{} {running}", engine.name),
    }
}

fn engine_problem(engine: &EngineVersion) -> Option<String> {
    // What follows a `+` names a build of the same release, as in `0.35.0+cu130`.
    if engine.running.split('+').next() == Some(&engine.tested) {
        return None;
    }
    Some(format!(
        "it runs {}, and Baton has been run only with {}",
        describe_engine(engine),
        engine.tested
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_release_of_an_engine_is_named_but_another_build_is_not() {
        let problem = |running: &str| {
            engine_problem(&EngineVersion {
                name: "vLLM".into(),
                running: running.into(),
                tested: "0.35.0".into(),
            })
        };
        assert_eq!(problem("0.35.0"), None);
        assert_eq!(problem("0.35.0+cu130"), None);
        assert!(problem("0.35.0rc1").unwrap().contains("vLLM 0.35.0rc1"));
        assert!(problem("").unwrap().contains("an unknown version"));
    }
}
