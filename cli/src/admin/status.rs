//! `baton status`: a router's pools and workers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_protocol::topology::{Pool, RoutedBy, Tenant, TierState, Topology, Worker, WorkerState};
use baton_protocol::wire::{Adapter, Device};

use super::connection::NamedTarget;
use crate::table;

const EMPTY_CELL: &str = "-";
const SHORT_COMMIT_LENGTH: usize = 7;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: NamedTarget,
    /// Show it again whenever it changes
    #[arg(short, long)]
    watch: bool,
    /// Print the router's /topology
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let router = arguments.target.connect().await?;
    let mut shown = String::new();
    loop {
        let body = router.get("/topology").await?;
        let text = if arguments.json {
            format!("{body:#}")
        } else {
            describe(&serde_json::from_value(body).context("cannot read the router's topology")?)
        };
        if text != shown {
            if arguments.watch && std::io::stdout().is_terminal() {
                print!("{CLEAR_SCREEN}");
            }
            println!("{text}");
            shown = text;
        }
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn describe(topology: &Topology) -> String {
    let pools = topology.pools.iter().map(|pool| pool_row(pool, topology));
    let workers = topology.workers.iter().map(worker_row);
    let mut sections = vec![
        table::render(POOL_HEADER, pools),
        table::render(WORKER_HEADER, workers),
    ];
    let traffic = Vec::from_iter(topology.pools.iter().filter_map(traffic_row));
    if !traffic.is_empty() {
        sections.push(table::render(TRAFFIC_HEADER, traffic));
    }
    let mut followers = Vec::new();
    let mut gpus = Vec::new();
    for worker in &topology.workers {
        gpus.extend(worker.devices.iter().map(|gpu| gpu_row(&worker.id, gpu)));
        for follower in &worker.followers {
            followers.push([cell(&follower.id), cell(&worker.id), cell(&follower.node)]);
            // Data-parallel ranks list their own GPUs.
            if worker.data_parallel_rank.is_none() {
                gpus.extend(
                    follower
                        .devices
                        .iter()
                        .map(|gpu| gpu_row(&follower.id, gpu)),
                );
            }
        }
    }
    if !followers.is_empty() {
        sections.push(table::render(["FOLLOWER", "LEADER", "NODE"], followers));
    }
    if let Some(tenants) = &topology.tenants {
        sections.push(table::render(
            TENANT_HEADER,
            tenants.all.iter().map(tenant_row),
        ));
    }
    let adapters = adapter_rows(topology);
    if !adapters.is_empty() {
        sections.push(table::render(ADAPTER_HEADER, adapters));
    }
    if !gpus.is_empty() {
        sections.push(table::render(GPU_HEADER, gpus));
    }
    sections.push(problems(topology).join("\n"));
    sections.join("\n").trim_end().to_owned()
}

const POOL_HEADER: [&str; 9] = [
    "POOL",
    "ROLE",
    "MODEL",
    "READY",
    "COMMIT",
    "FRONT END",
    "REPLY FORMAT",
    "REVISION",
    "CANARY",
];

fn pool_row(pool: &Pool, topology: &Topology) -> [String; 9] {
    let mut workers: Vec<_> = topology.workers.iter().collect();
    workers.retain(|worker| worker.pool == pool.name);
    let is_ready = |worker: &&&Worker| worker.state == WorkerState::Ready;
    let ready = workers.iter().filter(is_ready).count();
    let unreachable = topology.unreachable.iter();
    let unreachable = unreachable.filter(|worker| worker.pool == pool.name);
    let all = workers.len() + unreachable.count();
    [
        cell(&pool.name),
        pool.role.to_string(),
        cell(&pool.model),
        format!("{ready}/{all}"),
        distinct(&workers, short_commit),
        distinct(&workers, |worker| optional_cell(worker.front_end.as_ref())),
        distinct(&workers, |worker| cell(&worker.reply_format)),
        distinct(&workers, |worker| cell(&worker.revision)),
        optional_cell(pool.canary_percent.map(|percent| format!("{percent}%"))),
    ]
}

const TRAFFIC_HEADER: [&str; 5] = ["POOL", "REQUESTS", "HIT RATE", "FIRST TOKEN", "TOKEN GAP"];

/// `None` for a pool that has answered nothing through this router replica.
fn traffic_row(pool: &Pool) -> Option<[String; 5]> {
    let traffic = pool.traffic.filter(|traffic| traffic.requests > 0)?;
    let time = |seconds: Option<f64>| {
        optional_cell(seconds.map(|seconds| format!("{:.1} ms", seconds * 1e3)))
    };
    let recent = traffic.recent;
    Some([
        cell(&pool.name),
        traffic.requests.to_string(),
        optional_cell(recent.hit_rate.map(|rate| format!("{:.0}%", rate * 100.0))),
        time(recent.first_token_seconds),
        time(recent.token_gap_seconds),
    ])
}

fn short_commit(worker: &Worker) -> String {
    let commit = worker.commit.as_deref().unwrap_or_default();
    cell(commit.get(..SHORT_COMMIT_LENGTH).unwrap_or(commit))
}

/// A pool's workers differ only in a rollout.
fn distinct(workers: &[&Worker], value: impl Fn(&Worker) -> String) -> String {
    let values: BTreeSet<_> = workers.iter().map(|worker| value(worker)).collect();
    cell(&Vec::from_iter(values).join(", "))
}

const WORKER_HEADER: [&str; 10] = [
    "WORKER", "STATE", "NODE", "ZONE", "RUNNING", "WAITING", "DEVICE", "HOST", "DISK", "SHARED",
];

fn worker_row(worker: &Worker) -> [String; 10] {
    let capacity_of = |tier| worker.tier(tier)?.capacity_blocks;
    [
        cell(&worker.id),
        worker.state.to_string(),
        cell(&worker.node),
        cell(&worker.zone),
        worker.running.to_string(),
        worker.waiting.to_string(),
        how_full(worker.cached_blocks.device, Some(worker.capacity_blocks)),
        how_full(worker.cached_blocks.host, capacity_of("host")),
        how_full(worker.cached_blocks.disk, capacity_of("disk")),
        optional_cell(worker.tier("pool").map(|shared_pool| &shared_pool.state)),
    ]
}

fn how_full(cached_blocks: usize, capacity_blocks: Option<u64>) -> String {
    match capacity_blocks {
        Some(capacity) if capacity > 0 => {
            let percent = 100.0 * cached_blocks as f64 / capacity as f64;
            format!("{cached_blocks}/{capacity} {percent:.0}%")
        }
        _ => EMPTY_CELL.into(),
    }
}

const TENANT_HEADER: [&str; 5] = ["TENANT", "KEYS", "PRIORITY", "WEIGHT", "TOKENS A MINUTE"];

fn tenant_row(tenant: &Tenant) -> [String; 5] {
    let priority = if tenant.is_batch {
        "Batch"
    } else {
        "Interactive"
    };
    [
        cell(&tenant.name),
        tenant.keys.to_string(),
        priority.into(),
        tenant.weight.to_string(),
        optional_cell(tenant.tokens_per_minute),
    ]
}

const ADAPTER_HEADER: [&str; 5] = ["ADAPTER", "MODEL", "DIGEST", "OFFERED BY", "LOADED ON"];

/// An adapter has several rows while its weights are being changed.
fn adapter_rows(topology: &Topology) -> Vec<[String; 5]> {
    let mut is_loaded_on = BTreeMap::<_, Vec<bool>>::new();
    for worker in &topology.workers {
        for adapter in worker
            .adapters
            .iter()
            .filter(|adapter| adapter.problem.is_empty())
        {
            let key = (&adapter.name, &worker.model, &adapter.digest);
            is_loaded_on.entry(key).or_default().push(adapter.is_loaded);
        }
    }
    let rows = is_loaded_on
        .into_iter()
        .map(|((name, model, digest), workers)| {
            [
                cell(name),
                cell(model),
                cell(digest.get(..SHORT_COMMIT_LENGTH).unwrap_or(digest)),
                workers.len().to_string(),
                workers
                    .iter()
                    .filter(|is_loaded| **is_loaded)
                    .count()
                    .to_string(),
            ]
        });
    rows.collect()
}

const GPU_HEADER: [&str; 7] = [
    "WORKER",
    "GPU",
    "MEMORY",
    "PCI ADDRESS",
    "NUMA NODE",
    "PEERS",
    "UUID",
];

fn gpu_row(owner: &str, gpu: &Device) -> [String; 7] {
    [
        cell(owner),
        cell(&gpu.name),
        format!("{} MiB", gpu.memory_bytes >> 20),
        cell(&gpu.pci_address),
        optional_cell(gpu.numa_node),
        gpu.peer_uuids.len().to_string(),
        cell(&gpu.uuid),
    ]
}

/// One line for each.
fn problems(topology: &Topology) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(tenants) = &topology.tenants
        && let Some(problem) = &tenants.secret_problem
    {
        lines.push(format!("The keys' Secret is not in force: {problem}"));
    }
    for pool in &topology.pools {
        if let Some(problem) = &pool.adapter_problem {
            lines.push(format!("{}: {problem}", pool.name));
        }
        if let Some(problem) = &pool.pairing_problem {
            lines.push(format!(
                "{} pairs with no decode pool: {problem}",
                pool.name
            ));
        }
    }
    for worker in &topology.workers {
        if let RoutedBy::LoadAlone { .. } = worker.routed_by {
            lines.push(format!("{}: routed by {}", worker.id, worker.routed_by));
        }
        for adapter in worker
            .adapters
            .iter()
            .filter(|adapter| !adapter.problem.is_empty())
        {
            let Adapter { name, problem, .. } = adapter;
            lines.push(format!(
                "{} cannot load the adapter {name}: {problem}",
                worker.id
            ));
        }
        for problem in [
            &worker.block_problem,
            &worker.memory_problem,
            &worker.engine_problem,
        ]
        .into_iter()
        .flatten()
        {
            lines.push(format!("{}: {problem}", worker.id));
        }
        if let Some(reason) = &worker.front_end_reason {
            lines.push(format!(
                "{} has its engine's front end: {reason}",
                worker.id
            ));
        }
        if let Some(problem) = &worker.reply_format_problem {
            lines.push(format!("{}: {problem}", worker.id));
        }
    }
    for worker in &topology.workers {
        for tier in &worker.tiers {
            if tier.state == TierState::Degraded {
                let problem = optional_cell(tier.problem.as_ref());
                let name = &tier.name;
                lines.push(format!(
                    "{}: its {name} tier is degraded: {problem}",
                    worker.id
                ));
            }
        }
    }
    for worker in &topology.unreachable {
        let problem = optional_cell(worker.problem.as_ref());
        lines.push(format!("{} is out of reach: {problem}", worker.id));
    }
    lines
}

fn cell(text: &str) -> String {
    if text.is_empty() { EMPTY_CELL } else { text }.to_owned()
}

fn optional_cell(value: Option<impl ToString>) -> String {
    match value {
        Some(value) => cell(&value.to_string()),
        None => EMPTY_CELL.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pool_shows_what_its_workers_serve_and_why_nothing_pairs_with_it() {
        let worker = |commit: &str| {
            json!({
                "pool": "p", "state": "Ready", "commit": commit.repeat(40),
                "front_end": "Baton", "reply_format": "hermes",
            })
        };
        let topology = json!({
            "pools": [{"name": "p", "model": "m", "role": "Prefill", "pairing_problem": "why"}],
            "workers": [worker("a"), worker("b")],
        });
        let printed = describe(&from_value(topology).unwrap());
        let words = Vec::from_iter(printed.split_whitespace()).join(" ");
        let row = "p Prefill m 2/2 aaaaaaa, bbbbbbb Baton hermes";
        assert!(words.contains(row), "{printed}");
        assert!(
            words.contains("p pairs with no decode pool: why"),
            "{printed}"
        );
    }
}
