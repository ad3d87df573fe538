//! `GET /metrics`: what the router has counted, and the present state of its queues and workers.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use baton_protocol::open_metrics;
use baton_protocol::topology::{Pool, Role, TierState, Topology, Worker, WorkerState};
use baton_protocol::wire::Totals;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::metrics::{Labels, labels, register};
use crate::pipeline::Services;

/// One of the totals that each worker reports.
struct WorkerTotal {
    name: &'static str,
    help: &'static str,
    read: fn(&Totals) -> u64,
}

const WORKER_TOTALS: [WorkerTotal; 5] = [
    WorkerTotal {
        name: "worker_received_blocks",
        help: "Blocks that came from another worker",
        read: |totals| totals.received_blocks,
    },
    WorkerTotal {
        name: "worker_offloaded_blocks",
        help: "Blocks copied to a lower tier",
        read: |totals| totals.offloaded_blocks,
    },
    WorkerTotal {
        name: "worker_rejected_blocks",
        help: "Blocks that failed verification",
        read: |totals| totals.rejected_blocks,
    },
    WorkerTotal {
        name: "worker_preemptions",
        help: "Requests that gave up their blocks to others",
        read: |totals| totals.preemptions,
    },
    WorkerTotal {
        name: "worker_abandoned_leases",
        help: "Leases that a worker gave up because nothing made progress",
        read: |totals| totals.abandoned_leases,
    },
];

pub async fn metrics(State(services): State<Arc<Services>>) -> impl IntoResponse {
    let mut present = Registry::with_prefix("baton");
    add_demand(&mut present, &services);
    // Every replica of a Router gives the same figures for these.
    let topology = services.topology();
    let Topology { pools, workers, .. } = &topology;
    for pool in pools.iter().filter(|pool| pool.role != Role::Prefill) {
        services.metrics.declare(&pool.model, &pool.name);
    }
    add_target_misses(&mut present, pools);
    add_worker_counts(&mut present, &topology);
    add_worker_totals(&mut present, workers);
    add_worker_gauges(&mut present, workers);

    let mut text = String::new();
    encode_registry(&mut text, services.metrics.registry())
        .and_then(|()| encode_registry(&mut text, &present))
        .and_then(|()| encode_eof(&mut text))
        .expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, open_metrics::CONTENT_TYPE)], text)
}

fn gauges(registry: &mut Registry, name: &str, help: &str) -> Family<Labels, Gauge> {
    register(registry, name, help, Family::default())
}

fn add_demand(registry: &mut Registry, services: &Services) {
    let queued = gauges(
        registry,
        "queued_requests",
        "Requests that wait in the router",
    );
    let demand = gauges(
        registry,
        "demand_requests",
        "Requests that need a role now, those that wait included",
    );
    // An adapter's requests count as its model's.
    let mut models = services.fleet.models();
    models.retain(|_, model| model.parent.is_none());
    for model in models.keys() {
        let found = services.admission.queue(model).demand();
        queued
            .get_or_create(&labels([("model", model)]))
            .set(found.queued as i64);
        for (role, requests) in [("prefill", found.prefill), ("decode", found.decode)] {
            demand
                .get_or_create(&labels([("model", model), ("role", role)]))
                .set(requests as i64);
        }
    }
}

fn add_target_misses(registry: &mut Registry, pools: &[Pool]) {
    let mut add = |name, help| register(registry, name, help, Family::<Labels, Counter>::default());
    let checked = add(
        "target_requests",
        "Requests that were held to the Router's targets",
    );
    let misses = add(
        "target_misses",
        "Requests that missed one of the Router's targets",
    );
    for pool in pools.iter().filter(|pool| pool.role != Role::Prefill) {
        let traffic = pool.traffic.unwrap_or_default();
        let with = |target| {
            labels([
                ("model", &pool.model),
                ("pool", &pool.name),
                ("target", target),
            ])
        };
        checked
            .get_or_create(&with(""))
            .inc_by(traffic.checked_requests);
        misses
            .get_or_create(&with("first_token"))
            .inc_by(traffic.late_first_tokens);
        misses
            .get_or_create(&with("token_gap"))
            .inc_by(traffic.slow_answers);
    }
}

fn add_worker_counts(registry: &mut Registry, topology: &Topology) {
    let family = gauges(
        registry,
        "workers",
        "Workers that the router knows of, by their state",
    );
    for pool in &topology.pools {
        let in_state = |state| {
            let workers = topology.workers.iter();
            workers
                .filter(|worker| worker.pool == pool.name && worker.state == state)
                .count()
        };
        let unreachable = topology
            .unreachable
            .iter()
            .filter(|worker| worker.pool == pool.name);
        let role = if pool.role == Role::Prefill {
            "prefill"
        } else {
            "decode"
        };
        for (state, count) in [
            ("ready", in_state(WorkerState::Ready)),
            ("syncing", in_state(WorkerState::Syncing)),
            ("draining", in_state(WorkerState::Draining)),
            ("unreachable", unreachable.count()),
        ] {
            let labels = labels([
                ("model", &pool.model),
                ("pool", &pool.name),
                ("role", role),
                ("state", state),
            ]);
            family.get_or_create(&labels).set(count as i64);
        }
    }
}

fn worker_labels(worker: &Worker) -> Labels {
    labels([("pool", &worker.pool), ("worker", &worker.id)])
}

fn add_worker_totals(registry: &mut Registry, workers: &[Worker]) {
    for total in WORKER_TOTALS {
        let family = Family::<Labels, Counter>::default();
        let family = register(registry, total.name, total.help, family);
        for worker in workers {
            let count = (total.read)(&worker.totals);
            family.get_or_create(&worker_labels(worker)).inc_by(count);
        }
    }
}

fn add_worker_gauges(registry: &mut Registry, workers: &[Worker]) {
    let mut add = |name, help| gauges(registry, name, help);
    let requests = add(
        "worker_requests",
        "Requests that a worker runs, and that wait in it",
    );
    let cached = add("worker_cached_blocks", "Blocks in a tier");
    let capacity = add("worker_capacity_blocks", "Blocks that a tier can hold");
    let degraded = add("worker_degraded_tiers", "Tiers that are being skipped");
    for worker in workers {
        let set = |family: &Family<Labels, Gauge>, label, figure: i64| {
            let all_labels = [worker_labels(worker), labels([label])].concat();
            family.get_or_create(&all_labels).set(figure);
        };
        set(&requests, ("state", "running"), worker.running.into());
        set(&requests, ("state", "waiting"), worker.waiting.into());

        let blocks = worker.cached_blocks;
        set(&cached, ("tier", "device"), blocks.device as i64);
        set(&cached, ("tier", "host"), blocks.host as i64);
        set(&cached, ("tier", "disk"), blocks.disk as i64);

        set(&capacity, ("tier", "device"), worker.capacity_blocks as i64);
        for name in ["host", "disk"] {
            if let Some(blocks) = worker.tier(name).and_then(|tier| tier.capacity_blocks) {
                set(&capacity, ("tier", name), blocks as i64);
            }
        }

        let tiers = worker.tiers.iter();
        let skipped = tiers
            .filter(|tier| tier.state == TierState::Degraded)
            .count();
        degraded
            .get_or_create(&worker_labels(worker))
            .set(skipped as i64);
    }
}
