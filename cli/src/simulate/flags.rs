//! The flags that describe a trace and its workers, for `baton simulate` and `baton plan`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_crds::{Disaggregation, Targets};
use baton_protocol::{BlockSize, Blocks, Tokens};
use baton_routing::PerTier;
use baton_simulator::{FleetChanges, Setup, TimingModel, Trace};
use clap::builder::ArgPredicate;
use clap::value_parser;
use serde::{Deserialize, Serialize};

use crate::input::read_text;

/// These two are for a timing file that lacks them.
const DEFAULT_CACHE_TOKENS: u32 = 1 << 20;
const DEFAULT_BLOCK_SIZE: u32 = 64;

#[derive(clap::Args)]
pub struct ReplayFlags {
    /// JSON lines with timestamp (ms), input_length, output_length and hash_ids, or - for standard
    /// input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// The tokens that each of the trace's hash_ids stands for
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    trace_block_size: u32,
    /// How many times faster than recorded the requests arrive
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = factor)]
    arrival_speedup: f64,
    /// Make them arrive this many times as often in the middle of the trace as at its ends
    #[arg(long, value_name = "X", value_parser = factor)]
    swing: Option<f64>,
    /// What `baton calibrate` has written [default: the Simulated engine's timing]
    #[arg(long, value_name = "FILE")]
    timing: Option<PathBuf>,
    /// How many times faster than the timing model the workers are
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = factor)]
    engine_speedup: f64,
    /// Each worker's device cache. With --timing, its file has the default
    #[arg(long, value_name = "N", default_value = "1048576")]
    #[arg(default_value_if("timing", ArgPredicate::IsPresent, None))]
    cache_tokens: Option<u32>,
    /// Each worker's host tier [default: that of --timing, or none]
    #[arg(long, value_name = "N")]
    host_tokens: Option<u32>,
    /// Each worker's disk tier [default: that of --timing, or none]
    #[arg(long, value_name = "N")]
    disk_tokens: Option<u32>,
    /// Tokens per block. With --timing, its file has the default
    #[arg(long, value_name = "N", default_value = "64")]
    #[arg(default_value_if("timing", ArgPredicate::IsPresent, None))]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    block_size: Option<u32>,
}

/// What `baton calibrate` writes.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TimingFile {
    pub model: Option<String>,
    pub block_size: Option<u32>,
    pub cache_tokens: Option<u32>,
    pub host_tokens: Option<u32>,
    pub disk_tokens: Option<u32>,
    pub timing: TimingModel,
}

pub struct Inputs {
    /// Without the requests that do not fit a worker.
    pub trace: Trace,
    /// For one worker, with no targets and no changes.
    pub setup: Setup,
    /// The one that was calibrated.
    pub model: Option<String>,
}

impl ReplayFlags {
    pub fn read(self) -> Result<Inputs> {
        let file = match &self.timing {
            Some(path) => read_timing(path)
                .with_context(|| format!("cannot use the timing file {}", path.display()))?,
            None => TimingFile::default(),
        };
        let tokens = |flag: Option<u32>, in_file, default| {
            Tokens(flag.or(in_file).unwrap_or(default) as usize)
        };
        let block_size = tokens(self.block_size, file.block_size, DEFAULT_BLOCK_SIZE);
        let setup = Setup {
            workers: 1,
            prefill_workers: 0,
            disaggregation: Disaggregation::Auto,
            cache_sizes: PerTier {
                device: tokens(self.cache_tokens, file.cache_tokens, DEFAULT_CACHE_TOKENS),
                host: tokens(self.host_tokens, file.host_tokens, 0),
                disk: tokens(self.disk_tokens, file.disk_tokens, 0),
            },
            block_size: BlockSize::new(block_size.0)
                .context("the timing file's block_size must be at least 1")?,
            timing: file.timing.sped_up(self.engine_speedup),
            arrival_speedup: self.arrival_speedup,
            may_pull: true,
            gives_hints: true,
            targets: Targets::default(),
            changes: FleetChanges::default(),
            measured: Duration::ZERO..Duration::MAX,
        };
        ensure!(
            setup.cache_blocks().device > Blocks(0),
            "--cache-tokens must hold at least one block of --block-size tokens"
        );
        Ok(Inputs {
            trace: self.read_trace(&setup)?,
            setup,
            model: file.model,
        })
    }

    fn read_trace(&self, setup: &Setup) -> Result<Trace> {
        let mut trace = read_text(&self.trace)
            .and_then(|text| Trace::parse(&text, self.trace_block_size as usize))
            .with_context(|| format!("cannot use the trace {}", self.trace.display()))?;
        if let Some(factor) = self.swing {
            trace.swing(factor);
        }
        trace.drop_longer_than(setup.block_size.tokens_in(setup.cache_blocks().device));
        ensure!(
            !trace.is_empty(),
            "no request of the trace fits in --cache-tokens {}",
            setup.cache_sizes.device.0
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
}

fn read_timing(path: &Path) -> Result<TimingFile> {
    let mut file: TimingFile = serde_json::from_str(&read_text(path)?)?;
    file.timing = file.timing.validated()?;
    Ok(file)
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor| (1e-3..=1e9).contains(factor))
        .ok_or("it must be a number from 0.001 to 1e9")
}
