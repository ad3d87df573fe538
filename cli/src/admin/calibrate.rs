//! `baton calibrate`: times a few requests on a pool, and writes the timing file that fits them.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use baton_protocol::Tokens;
use baton_protocol::topology::{Role, Topology, Worker, WorkerState};
use baton_simulator::TimingModel;
use baton_simulator::calibration::{Measurements, Timed};
use futures::future::try_join_all;
use serde_json::json;

use super::connection::{Connection, NamedTarget};
use crate::simulate::flags::TimingFile;

/// Each time is the median of so many.
const ROUNDS: usize = 3;
const ANSWER_GAPS: usize = 48;
const BATCH: usize = 8;
const SHORT_PROMPT: usize = 16;
/// The long prompt is one that takes about this long, within these lengths.
const LONG_PROMPT_SECONDS: f64 = 2.0;
const LEAST_LONG_PROMPT: usize = 256;
const MOST_LONG_PROMPT: usize = 32_768;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: NamedTarget,
    /// The WorkerPool. It may be left out if only one generates tokens
    #[arg(long)]
    pool: Option<String>,
    /// For a Router that has API keys
    #[arg(long, env = "BATON_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// With --url: the router's serving port [default: the one that it listens on]
    #[arg(long, value_name = "URL")]
    serving_url: Option<String>,
    /// Where to write the timing file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

struct Pool {
    serving: Connection,
    /// Any of them.
    worker: Worker,
    workers: usize,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let admin = arguments.target.connect().await?;
    let topology: Topology = serde_json::from_value(admin.get("/topology").await?)?;
    let workers = ready_workers(&topology, arguments.pool.as_deref())?;
    let worker = workers[0].clone();
    ensure!(
        topology.router.serving_port > 0,
        "the router's image is too old to keep requests to one pool"
    );
    if workers
        .iter()
        .any(|worker| worker.running + worker.waiting > 0)
    {
        eprintln!(
            "warning: {} is serving other requests, and will seem slower than it is",
            worker.pool
        );
    }
    if topology
        .workers
        .iter()
        .any(|other| other.model == worker.model && other.role == Role::Prefill)
    {
        eprintln!(
            "warning: Prefill workers may compute the prompts, and their times then include the hand-over"
        );
    }
    let mut serving =
        admin.into_serving_port(topology.router.serving_port, arguments.serving_url)?;
    serving.add_header("x-baton-pool", &worker.pool);
    if let Some(key) = &arguments.api_key {
        serving.add_header("x-api-key", key.trim());
    }

    let pool = Pool {
        serving,
        workers: workers.len(),
        worker,
    };
    let file = pool.timing_file(&pool.measure().await?);
    let text = serde_json::to_string_pretty(&file)? + "\n";
    match arguments.output {
        Some(path) => std::fs::write(&path, text)
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => print!("{text}"),
    }
    Ok(())
}

/// At least one.
fn ready_workers<'a>(topology: &'a Topology, asked: Option<&str>) -> Result<Vec<&'a Worker>> {
    let generating = topology
        .pools
        .iter()
        .filter(|pool| pool.role != Role::Prefill);
    let names = Vec::from_iter(generating.map(|pool| pool.name.as_str()));
    let name = match (asked, &names[..]) {
        (Some(name), _) if names.contains(&name) => name,
        (None, [only]) => only,
        _ => bail!("--pool must name one of the pools that generate tokens: {names:?}"),
    };
    let mut workers = Vec::from_iter(&topology.workers);
    workers.retain(|worker| worker.pool == name && worker.state == WorkerState::Ready);
    ensure!(!workers.is_empty(), "the pool {name} has no ready worker");
    Ok(workers)
}

impl Pool {
    async fn measure(&self) -> Result<Measurements> {
        let room = (self.worker.max_tokens as usize).saturating_sub(ANSWER_GAPS + 1);
        ensure!(
            room >= LEAST_LONG_PROMPT,
            "its workers take only {} tokens, which is too few to time",
            self.worker.max_tokens
        );
        let affordable = (LONG_PROMPT_SECONDS / self.worker.rates.token_seconds) as usize;
        let long = affordable.clamp(LEAST_LONG_PROMPT, MOST_LONG_PROMPT.min(room));
        eprintln!(
            "Timing prompts of {} and {long} tokens on {}",
            long / 4,
            self.worker.pool
        );
        let least_first_token = median(async || self.time(&[new_prompt(1)], 1).await).await?;
        let first_tokens = [
            self.first_token(long / 4).await?,
            self.first_token(long).await?,
        ];
        eprintln!("Timing answers, alone and {BATCH} to a worker");
        Ok(Measurements {
            least_first_token,
            first_tokens,
            lone_gaps: [self.gap(SHORT_PROMPT, 1).await?, self.gap(long, 1).await?],
            batch_gap: self.gap(SHORT_PROMPT, BATCH * self.workers).await?.seconds,
            batch: BATCH,
        })
    }

    async fn first_token(&self, length: usize) -> Result<Timed> {
        let seconds = median(async || self.time(&[new_prompt(length)], 1).await).await?;
        Ok(Timed {
            tokens: Tokens(length),
            seconds,
        })
    }

    async fn gap(&self, length: usize, answers: usize) -> Result<Timed> {
        let prompts = Vec::from_iter((0..answers).map(|_| new_prompt(length)));
        // From here on they are cached, and take the same time in each request.
        self.time(&prompts, 1).await?;
        let first = median(async || self.time(&prompts, 1).await).await?;
        let whole = median(async || self.time(&prompts, 1 + ANSWER_GAPS).await).await?;
        ensure!(
            whole > first,
            "longer answers took no longer; try again when the pool is idle"
        );
        Ok(Timed {
            tokens: Tokens(length + ANSWER_GAPS / 2),
            seconds: (whole - first) / ANSWER_GAPS as f64,
        })
    }

    /// Sends them all at once, and returns their mean time.
    async fn time(&self, prompts: &[Vec<u32>], max_tokens: usize) -> Result<f64> {
        let asking = prompts.iter().map(|prompt| async move {
            let request = json!({
                "model": self.worker.model, "prompt": prompt, "max_tokens": max_tokens,
                "ignore_eos": true, "temperature": 0,
            });
            let started = Instant::now();
            self.serving
                .post("/v1/completions", &request)
                .await?
                .success()?;
            anyhow::Ok(started.elapsed().as_secs_f64())
        });
        let times = try_join_all(asking).await.context("a request failed")?;
        Ok(times.iter().sum::<f64>() / times.len() as f64)
    }

    fn timing_file(&self, measured: &Measurements) -> TimingFile {
        let Worker {
            rates,
            cache_groups,
            ..
        } = &self.worker;
        let usual = TimingModel::default();
        // Workers measure these themselves. A rate is 0 or infinite for a tier that is not in use.
        let rate = |reported: f64, usual| {
            if reported.is_normal() {
                reported
            } else {
                usual
            }
        };
        let known = TimingModel {
            transfer_token_seconds: rate(
                rates.transfer_token_seconds,
                usual.transfer_token_seconds,
            ),
            host_token_seconds: rate(rates.host_token_seconds, usual.host_token_seconds),
            disk_token_seconds: rate(rates.disk_token_seconds, usual.disk_token_seconds),
            chunk_tokens: self.worker.chunk_tokens.unwrap_or(usual.chunk_tokens),
            ..usual
        };
        let mut full_groups = cache_groups
            .iter()
            .filter(|group| group.kind.ends_with("_attention"));
        let block_size = full_groups.find_map(|group| group.block_size);
        let tokens_in = |blocks: u64| u32::try_from(blocks * u64::from(block_size?)).ok();
        let tier_tokens = |name| tokens_in(self.worker.tier(name)?.capacity_blocks?);
        TimingFile {
            model: Some(self.worker.model.clone()),
            block_size,
            cache_tokens: tokens_in(self.worker.capacity_blocks).filter(|tokens| *tokens > 0),
            host_tokens: tier_tokens("host"),
            disk_tokens: tier_tokens("disk"),
            timing: measured.fit(known),
        }
    }
}

/// Every vocabulary has these ids.
fn new_prompt(length: usize) -> Vec<u32> {
    (0..length).map(|_| fastrand::u32(32..128)).collect()
}

async fn median(measure: impl AsyncFn() -> Result<f64>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push(measure().await?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2])
}
