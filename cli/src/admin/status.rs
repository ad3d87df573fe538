//! `baton status`: a router's pools and workers.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::connection::NamedTarget;
use crate::table;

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

pub async fn run(
    Arguments {
        target,
        watch,
        json,
    }: Arguments,
) -> Result<()> {
    let (router, mut shown) = (target.connect().await?, String::new());
    let opening = if watch && std::io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        ""
    };
    loop {
        let topology = router.get("/topology").await?;
        let text = if json {
            format!("{topology:#}")
        } else {
            describe(&topology)
        };
        if text != shown {
            println!("{opening}{text}");
            shown = text;
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) if text.is_empty() => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn describe(topology: &Value) -> String {
    let (workers, unreachable) = (&topology["workers"], &topology["unreachable"]);
    let pool = |pool: &Value| {
        let members = || {
            list(workers)
                .chain(list(unreachable))
                .filter(|worker| worker["pool"] == pool["name"])
        };
        let ready = members()
            .filter(|worker| worker["state"] == "Ready")
            .count();
        [
            cell(&pool["name"]),
            cell(&pool["role"]),
            cell(&pool["model"]),
            format!("{ready}/{}", members().count()),
        ]
    };
    let header = [
        "WORKER", "STATE", "NODE", "ZONE", "RUNNING", "WAITING", "DEVICE", "HOST", "DISK", "SHARED",
    ];
    let mut sections = vec![
        table::render(
            ["POOL", "ROLE", "MODEL", "READY"],
            list(&topology["pools"]).map(pool),
        ),
        table::render(header, list(workers).map(worker_row)),
    ];
    let gpus: Vec<_> = list(workers)
        .flat_map(|worker| list(&worker["devices"]).map(|gpu| gpu_row(worker, gpu)))
        .collect();
    if !gpus.is_empty() {
        sections.push(table::render(
            [
                "WORKER",
                "GPU",
                "MEMORY",
                "PCI ADDRESS",
                "NUMA NODE",
                "PEERS",
                "UUID",
            ],
            gpus,
        ));
    }
    let limits = list(workers).flat_map(|worker| {
        let routing = worker["routed_by"]
            .as_str()
            .filter(|basis| basis.starts_with("load alone"))
            .map(|basis| format!("routed by {basis}"));
        routing
            .into_iter()
            .chain(worker["block_problem"].as_str().map(str::to_owned))
            .map(|limit| format!("{}: {limit}\n", cell(&worker["id"])))
    });
    let tier_problems = list(workers).flat_map(|worker| {
        let tiers = worker["tiers"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, tier)| tier["state"] == "Degraded");
        tiers.map(|(name, tier)| {
            format!(
                "{}: its {name} tier is degraded: {}\n",
                cell(&worker["id"]),
                cell(&tier["problem"])
            )
        })
    });
    let absences = list(unreachable).map(|worker| {
        format!(
            "{} is out of reach: {}\n",
            cell(&worker["id"]),
            cell(&worker["problem"])
        )
    });
    sections.push(limits.chain(tier_problems).chain(absences).collect());
    sections.join("\n").trim_end().to_owned()
}

fn worker_row(worker: &Value) -> [String; 10] {
    let fill = |tier: &str, capacity: &Value| match capacity
        .as_f64()
        .zip(worker["cached_blocks"][tier].as_f64())
    {
        Some((capacity, cached)) if capacity > 0.0 => {
            format!("{cached}/{capacity} {:.0}%", 100.0 * cached / capacity)
        }
        _ => "-".into(),
    };
    let [id, state, node, zone, running, waiting] =
        ["id", "state", "node", "zone", "running", "waiting"].map(|field| cell(&worker[field]));
    let [host, disk] =
        ["host", "disk"].map(|tier| fill(tier, &worker["tiers"][tier]["capacity_blocks"]));
    let (device, shared) = (
        fill("device", &worker["capacity_blocks"]),
        cell(&worker["tiers"]["pool"]["state"]),
    );
    [
        id, state, node, zone, running, waiting, device, host, disk, shared,
    ]
}

fn gpu_row(worker: &Value, gpu: &Value) -> [String; 7] {
    let [name, pci_address, numa_node, uuid] =
        ["name", "pci_address", "numa_node", "uuid"].map(|field| cell(&gpu[field]));
    let memory = format!("{} MiB", gpu["memory_bytes"].as_u64().unwrap_or(0) >> 20);
    [
        cell(&worker["id"]),
        name,
        memory,
        pci_address,
        numa_node,
        list(&gpu["peer_uuids"]).count().to_string(),
        uuid,
    ]
}
