//! `baton simulate`: the simulator's flags, and its figures as a table, JSON or a chart.

mod chart;
pub mod flags;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_crds::{Autoscaling, Disaggregation, Targets, TimeSpan};
use baton_simulator::{FleetChanges, Policy, ScheduledResize, Setup, Summary};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::value_parser;

use self::flags::{Inputs, ReplayFlags};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replay: ReplayFlags,
    #[command(flatten)]
    fleet: FleetFlags,
    /// One or more, separated by commas [default: cost, or all with --chart]
    #[arg(long, value_delimiter = ',', value_parser = policy_parser())]
    policy: Vec<Policy>,
    /// Print one line of JSON for each policy
    #[arg(long)]
    json: bool,
    /// Write a comparison of the policies as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    changes: ChangeFlags,
}

#[derive(clap::Args)]
struct FleetFlags {
    /// Workers in all
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    workers: u16,
    /// How many of them have the role Prefill
    #[arg(long, value_name = "N", default_value_t = 0)]
    prefill_workers: u16,
    /// When `cost` uses a Prefill worker: Auto, Always or Never. The other policies always do
    #[arg(long, value_name = "WHEN", default_value = "Auto", value_parser = disaggregation)]
    disaggregation: Disaggregation,
    /// Under `cost`, never pull a prefix from a peer
    #[arg(long)]
    no_pulls: bool,
    /// Under `cost`, evict the least recently used, as the other policies do
    #[arg(long)]
    no_hints: bool,
    /// The target for the time to a first token, such as 2s
    #[arg(long, value_name = "TIME")]
    first_token: Option<TimeSpan>,
    /// The target for an answer's mean gap between tokens, such as 50ms
    #[arg(long, value_name = "TIME")]
    token_gap: Option<TimeSpan>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "A fleet that changes")]
struct ChangeFlags {
    /// Autoscale each pool, up to this many workers
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    max_workers: Option<u16>,
    /// With --max-workers: the fewest in each pool [default: 1]
    #[arg(long, value_name = "N", requires = "max_workers")]
    min_workers: Option<u16>,
    /// How long a new worker takes until it serves
    #[arg(long, value_name = "TIME", default_value = "1m")]
    startup: TimeSpan,
    /// Begin to replace every worker at this time of the replay
    #[arg(long, value_name = "TIME")]
    rollout_at: Option<TimeSpan>,
    /// Change the number of decode workers to this, at --scale-at
    #[arg(
        long,
        value_name = "N",
        requires = "scale_at",
        conflicts_with = "max_workers"
    )]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    scale_to: Option<u16>,
    /// When to do so
    #[arg(long, value_name = "TIME", requires = "scale_to")]
    scale_at: Option<TimeSpan>,
    /// Move no prefixes when workers leave or join
    #[arg(long)]
    no_migration: bool,
    /// Count only requests that arrive from this time on
    #[arg(long, value_name = "TIME")]
    measure_from: Option<TimeSpan>,
    /// Count only requests that arrive before this time
    #[arg(long, value_name = "TIME")]
    measure_until: Option<TimeSpan>,
}

impl FleetFlags {
    fn apply_to(self, setup: &mut Setup) -> Result<()> {
        ensure!(
            self.prefill_workers < self.workers,
            "--prefill-workers must leave at least one of --workers to decode"
        );
        setup.workers = self.workers;
        setup.prefill_workers = self.prefill_workers;
        setup.disaggregation = self.disaggregation;
        setup.may_pull = !self.no_pulls;
        setup.gives_hints = !self.no_hints;
        setup.targets = Targets {
            first_token: self.first_token,
            token_gap: self.token_gap,
        };
        Ok(())
    }
}

impl ChangeFlags {
    fn apply_to(self, setup: &mut Setup) -> Result<()> {
        ensure!(
            self.min_workers <= self.max_workers,
            "--min-workers must not be above --max-workers"
        );
        let resize = self.scale_at.zip(self.scale_to);
        setup.changes = FleetChanges {
            startup: self.startup.0,
            autoscaling: self.max_workers.map(|max_replicas| Autoscaling {
                min_replicas: self.min_workers,
                max_replicas,
            }),
            rollout_at: self.rollout_at.map(|at| at.0),
            resize: resize.map(|(at, decode_workers)| ScheduledResize {
                at: at.0,
                decode_workers,
            }),
            migrates_prefixes: !self.no_migration,
        };
        let from = self.measure_from.map_or(Duration::ZERO, |time| time.0);
        setup.measured = from..self.measure_until.map_or(Duration::MAX, |time| time.0);
        Ok(())
    }
}

fn policy_parser() -> impl TypedValueParser<Value = Policy> {
    let values = Policy::ALL.map(|policy| match policy {
        Policy::Cost => PossibleValue::new(policy.name()).help("Baton's placement"),
        Policy::Peer(_) => PossibleValue::new(policy.name()),
    });
    PossibleValuesParser::new(values).map(|name| {
        let named = Policy::ALL.into_iter().find(|policy| policy.name() == name);
        named.expect("clap has checked the name")
    })
}

fn disaggregation(text: &str) -> Result<Disaggregation, &'static str> {
    let choices = [
        Disaggregation::Auto,
        Disaggregation::Always,
        Disaggregation::Never,
    ];
    let named = choices
        .into_iter()
        .find(|choice| format!("{choice:?}").eq_ignore_ascii_case(text));
    named.ok_or("it must be Auto, Always or Never")
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Inputs {
        trace, mut setup, ..
    } = arguments.replay.read()?;
    arguments.fleet.apply_to(&mut setup)?;
    arguments.changes.apply_to(&mut setup)?;
    let policies = if !arguments.policy.is_empty() {
        arguments.policy
    } else if arguments.chart.is_some() {
        Policy::ALL.to_vec()
    } else {
        vec![Policy::Cost]
    };
    let summaries = baton_simulator::compare(&trace, &setup, &policies)?;

    if arguments.json {
        for summary in &summaries {
            println!("{}", serde_json::json!(summary));
        }
    } else {
        print_table(&summaries, &setup);
    }
    if let Some(path) = arguments.chart {
        std::fs::write(&path, chart::draw(&summaries, &setup))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn print_table(summaries: &[Summary], setup: &Setup) {
    let percent = |share: f64| format!("{:.1}%", share * 100.0);
    let millis = |time: f64| format!("{time:.1} ms");
    let header = [
        "POLICY",
        "REQUESTS",
        "HIT RATE",
        "PULLED",
        "MEAN TTFT",
        "P99 TTFT",
        "MEAN ITL",
        "P99 ITL",
        "WITHIN TARGETS",
        "WORKER-HOURS",
    ];
    let rows = summaries.iter().map(|summary| {
        [
            summary.policy.to_string(),
            summary.requests.to_string(),
            percent(summary.hit_rate),
            percent(summary.pulled_rate),
            millis(summary.ttft_mean_ms),
            millis(summary.ttft_p99_ms),
            millis(summary.itl_mean_ms),
            millis(summary.itl_p99_ms),
            if setup.targets == Targets::default() {
                "-".into()
            } else {
                percent(summary.attainment)
            },
            format!("{:.2}", summary.worker_hours),
        ]
    });
    println!("{}", crate::table::render(header, rows));
    let pooled = percent(summaries[0].pooled_hit_rate);
    println!("One pooled cache of the same size would reuse {pooled}.");
}
