//! `baton simulate`: replays a trace on a virtual clock, through the worker's scheduler and the router's placement.

mod chart;
mod policy;
mod replay;
mod summary;
mod trace;
mod worker;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use baton_crds::Disaggregation;
use clap::{ValueEnum, value_parser};

use self::policy::Policy;
use self::summary::Summary;
use self::trace::Trace;

#[derive(clap::Args)]
pub struct Arguments {
    /// JSON lines with timestamp (ms), input_length, output_length and hash_ids, or - for standard input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// The tokens that each of the trace's hash_ids stands for
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    trace_block_size: u32,
    #[command(flatten)]
    setup: Setup,
    /// One or more, separated by commas [default: cost, or all with --chart]
    #[arg(long, value_delimiter = ',')]
    policy: Vec<Policy>,
    /// Print one line of JSON for each policy
    #[arg(long)]
    json: bool,
    /// Write a comparison of the policies as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Setup {
    /// Workers in all
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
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
    /// Tokens a block
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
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

impl Setup {
    fn cache_blocks(&self) -> usize {
        (self.cache_tokens / self.block_size) as usize
    }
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
    let Arguments {
        trace,
        trace_block_size,
        setup,
        policy,
        json,
        chart,
    } = arguments;
    ensure!(
        setup.prefill_workers < setup.workers,
        "--prefill-workers must leave at least one of --workers to decode"
    );
    ensure!(
        setup.cache_blocks() > 0,
        "--cache-tokens must hold at least one block of --block-size tokens"
    );
    let mut trace = Trace::read(&trace, trace_block_size as usize)?;
    let rejected = trace.drop_longer_than(setup.cache_blocks() * setup.block_size as usize);
    ensure!(
        !trace.requests.is_empty(),
        "no request of the trace fits in --cache-tokens {}",
        setup.cache_tokens
    );
    if rejected > 0 {
        eprintln!(
            "warning: leaving out {rejected} request(s) longer than --cache-tokens, which workers would refuse"
        );
    }

    let policies = match (policy.is_empty(), chart.is_some()) {
        (false, _) => policy,
        (true, false) => vec![Policy::Cost],
        (true, true) => Policy::value_variants().to_vec(),
    };
    let (pooled_hit_rate, outcomes) = std::thread::scope(|scope| {
        let (trace, setup) = (&trace, &setup);
        let replays: Vec<_> = policies
            .iter()
            .map(|policy| scope.spawn(move || replay::run(trace, setup, *policy)))
            .collect();
        let pooled_hit_rate = summary::pooled_hit_rate(trace, setup);
        let outcomes = replays
            .into_iter()
            .map(|replay| replay.join().expect("a replay does not panic"));
        (pooled_hit_rate, outcomes.collect::<Result<Vec<_>>>())
    });
    let pooled_hit_rate = pooled_hit_rate?;
    let summarise = |(policy, outcomes): (Policy, Vec<_>)| {
        Summary::new(policy, &outcomes, rejected, pooled_hit_rate)
    };
    let summaries: Vec<_> = policies.into_iter().zip(outcomes?).map(summarise).collect();

    if json {
        summaries
            .iter()
            .for_each(|summary| println!("{}", serde_json::json!(summary)));
    } else {
        print!("{}", summary::table(&summaries));
    }
    chart.map_or(Ok(()), |path| {
        std::fs::write(&path, chart::draw(&summaries, &setup))
            .with_context(|| format!("cannot write {}", path.display()))
    })
}
