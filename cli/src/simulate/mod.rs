//! `baton simulate`: the simulator's flags, and its figures as a table, JSON or a chart.

mod chart;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_crds::Disaggregation;
use baton_protocol::{BlockSize, Blocks, Tokens};
use baton_simulator::{Policy, Setup, Summary, Trace};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::value_parser;

#[derive(clap::Args)]
pub struct Arguments {
    /// JSON lines with timestamp (ms), input_length, output_length and hash_ids, or - for standard
    /// input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// The tokens that each of the trace's hash_ids stands for
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    trace_block_size: u32,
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
    /// Each worker's cache
    #[arg(long, value_name = "N", default_value_t = 1 << 20)]
    cache_tokens: u32,
    /// Tokens per block
    #[arg(long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    block_size: u32,
    /// How many times faster than recorded the requests arrive
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = factor)]
    arrival_speedup: f64,
    /// How many times faster than the timing model the workers are
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = factor)]
    engine_speedup: f64,
    /// Under `cost`, never pull a prefix from a peer
    #[arg(long)]
    no_pulls: bool,
}

impl FleetFlags {
    fn into_setup(self) -> Result<Setup> {
        ensure!(
            self.prefill_workers < self.workers,
            "--prefill-workers must leave at least one of --workers to decode"
        );
        let setup = Setup {
            workers: self.workers,
            prefill_workers: self.prefill_workers,
            disaggregation: self.disaggregation,
            cache_size: Tokens(self.cache_tokens as usize),
            block_size: BlockSize::new(self.block_size as usize).expect("clap has refused 0"),
            arrival_speedup: self.arrival_speedup,
            engine_speedup: self.engine_speedup,
            may_pull: !self.no_pulls,
        };
        ensure!(
            setup.cache_blocks() > Blocks(0),
            "--cache-tokens must hold at least one block of --block-size tokens"
        );
        Ok(setup)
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

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (1e-3..=1e9).contains(factor))
        .ok_or("it must be a number from 0.001 to 1e9")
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
    let setup = arguments.fleet.into_setup()?;
    let trace = read_trace(&arguments.trace, arguments.trace_block_size, &setup)?;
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
        print_table(&summaries);
    }
    if let Some(path) = arguments.chart {
        std::fs::write(&path, chart::draw(&summaries, &setup))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Without the requests that do not fit a worker.
fn read_trace(path: &Path, tokens_per_id: u32, setup: &Setup) -> Result<Trace> {
    let mut trace = crate::input::read_text(path)
        .and_then(|text| Trace::parse(&text, tokens_per_id as usize))
        .with_context(|| format!("cannot use the trace {}", path.display()))?;
    trace.drop_longer_than(setup.block_size.tokens_in(setup.cache_blocks()));
    ensure!(
        !trace.is_empty(),
        "no request of the trace fits in --cache-tokens {}",
        setup.cache_size.0
    );
    let dropped = trace.dropped_requests();
    if dropped > 0 {
        eprintln!(
            "warning: leaving out {dropped} request(s) longer than --cache-tokens, which workers \
             would refuse"
        );
    }
    Ok(trace)
}

fn print_table(summaries: &[Summary]) {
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
        ]
    });
    println!("{}", crate::table::render(header, rows));
    let pooled = percent(summaries[0].pooled_hit_rate);
    println!("One pooled cache of the same size would reuse {pooled}.");
}
