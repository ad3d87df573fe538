//! `baton plan`: the smallest fleet that meets the targets, as a chart and as manifests.

use std::collections::BTreeMap;

use anyhow::Result;
use baton_crds::{API_VERSION, Disaggregation, Targets, TimeSpan};
use baton_simulator::Setup;
use baton_simulator::plan::{Candidate, Plan, Trial};
use clap::value_parser;
use serde_json::{Value, json};

use crate::simulate::flags::{Inputs, ReplayFlags};
use crate::table;

const BAR_LENGTH: f64 = 30.0;
/// The model that the default timing could stand for.
const DEFAULT_MODEL: &str = "meta-llama/Llama-3.1-8B-Instruct";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replay: ReplayFlags,
    /// The target for the time to a first token, such as 2s
    #[arg(long, value_name = "TIME")]
    first_token: TimeSpan,
    /// The target for an answer's mean gap between tokens, such as 50ms
    #[arg(long, value_name = "TIME")]
    token_gap: TimeSpan,
    /// The largest fleet to try
    #[arg(long, value_name = "N", default_value_t = 256)]
    #[arg(value_parser = value_parser!(u16).range(1..=10_000))]
    max_workers: u16,
    /// Print the fleet and its figures as JSON, instead of manifests
    #[arg(long)]
    json: bool,
}

/// Only the manifests, or the JSON, go to standard output.
pub fn run(arguments: Arguments) -> Result<()> {
    let Inputs {
        trace,
        mut setup,
        model,
    } = arguments.replay.read()?;
    setup.targets = Targets {
        first_token: Some(arguments.first_token),
        token_gap: Some(arguments.token_gap),
    };
    let show = |trial: &Trial| eprintln!("{}: {}", describe(trial.candidate), verdict(trial));
    let plan = baton_simulator::plan::plan(&trace, &setup, arguments.max_workers, &show)?;
    let Trial {
        candidate, summary, ..
    } = &plan.chosen;
    let manifests = manifests(
        *candidate,
        &setup,
        model.as_deref().unwrap_or(DEFAULT_MODEL),
    );
    if arguments.json {
        let mut printed = json!(summary);
        printed
            .as_object_mut()
            .expect("it is a struct")
            .shift_remove("pooled_hit_rate");
        printed["workers"] = candidate.workers.into();
        printed["prefill_workers"] = candidate.prefill_workers.into();
        printed["disaggregation"] = json!(candidate.disaggregation);
        printed["manifests"] = manifests.into();
        println!("{printed}");
        return Ok(());
    }
    eprintln!("\n{}", chart(&plan, trace.len()));
    println!(
        "# {}: {}, in simulation.",
        describe(*candidate),
        verdict(&plan.chosen)
    );
    println!(
        "# Add the engine and its GPUs to each pool, and caches of {}.",
        describe_caches(&setup)
    );
    for manifest in manifests {
        print!("---\n{}", serde_yaml::to_string(&manifest)?);
    }
    Ok(())
}

fn describe(candidate: Candidate) -> String {
    let Candidate {
        workers,
        prefill_workers,
        disaggregation,
    } = candidate;
    match (workers, prefill_workers) {
        (1, _) => "1 worker".into(),
        (_, 0) => format!("{workers} workers"),
        _ => format!("{workers} workers, {prefill_workers} of them Prefill ({disaggregation:?})"),
    }
}

fn verdict(trial: &Trial) -> String {
    let summary = &trial.summary;
    if trial.meets_targets {
        return format!(
            "{:.1}% of requests are within the targets",
            summary.attainment * 100.0
        );
    }
    format!(
        "too many misses after {} requests: {:.1}% late first tokens, {:.1}% slow answers",
        summary.requests,
        summary.late_first_tokens * 100.0,
        summary.slow_answers * 100.0
    )
}

fn describe_caches(setup: &Setup) -> String {
    let sizes = &setup.cache_sizes;
    let tiers = [
        ("device", sizes.device),
        ("host", sizes.host),
        ("disk", sizes.disk),
    ];
    let present = tiers.into_iter().filter(|(_, size)| size.0 > 0);
    Vec::from_iter(present.map(|(name, size)| format!("{} tokens on the {name}", size.0)))
        .join(", ")
}

/// For each size, how much of the trace its best split had served when its misses were used up.
fn chart(plan: &Plan, requests: usize) -> String {
    let mut best = BTreeMap::<u16, &Trial>::new();
    for trial in &plan.trials {
        let known = best.entry(trial.candidate.workers).or_insert(trial);
        if !known.meets_targets && trial.summary.requests >= known.summary.requests {
            *known = trial;
        }
    }
    let rows = best.into_values().map(|trial| {
        let served = trial.summary.requests as f64 / requests as f64;
        let bar = "█".repeat((served * BAR_LENGTH).ceil() as usize);
        let mark = match trial.meets_targets {
            true if trial.candidate == plan.chosen.candidate => "meets the targets: chosen",
            true => "meets the targets",
            false => "",
        };
        [
            trial.candidate.workers.to_string(),
            trial.candidate.prefill_workers.to_string(),
            format!("{:.1}%", trial.summary.attainment * 100.0),
            format!("{bar} {mark}"),
        ]
    });
    table::render(
        [
            "WORKERS",
            "PREFILL",
            "WITHIN TARGETS",
            "REPLAYED UNTIL 1% OF THE TRACE HAD MISSED",
        ],
        rows,
    )
}

fn manifests(candidate: Candidate, setup: &Setup, model: &str) -> Vec<Value> {
    let manifest = |kind: &str, name: &str, spec: Value| json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec});
    let pool = |name: &str, role: &str, replicas: u16| {
        let spec = json!({
            "router": "chat", "role": role, "replicas": replicas,
            "model": {"name": model}, "kvCache": {"blockSize": setup.block_size.get()},
        });
        manifest("WorkerPool", name, spec)
    };
    let mut router = json!({"targets": setup.targets});
    if candidate.disaggregation != Disaggregation::Auto {
        router["placement"] = json!({"disaggregation": candidate.disaggregation});
    }
    let mut all = vec![manifest("Router", "chat", router)];
    if candidate.prefill_workers == 0 {
        all.push(pool("chat", "Both", candidate.workers));
    } else {
        all.push(pool("chat-prefill", "Prefill", candidate.prefill_workers));
        all.push(pool(
            "chat-decode",
            "Decode",
            candidate.workers - candidate.prefill_workers,
        ));
    }
    all
}
