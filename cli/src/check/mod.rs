//! `baton check`: tests this machine's kernels and copies, with nothing downloaded.

mod copies;
mod model;

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_cuda::Gpu;
use clap::ValueEnum;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to test
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Test only for correctness, on small sizes, as suits compute-sanitizer
    #[arg(long)]
    quick: bool,
    /// Be the second process of the transfer, which pulls from this port
    #[arg(long, hide = true)]
    pull_from: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

pub async fn run(
    Arguments {
        device,
        quick,
        pull_from,
    }: Arguments,
) -> Result<()> {
    let gpu: Option<Arc<Gpu>> = (device == Device::Cuda)
        .then(|| Gpu::open(0))
        .transpose()
        .context("CUDA cannot be used")?;
    if let Some(port) = pull_from {
        return copies::pull(gpu.as_ref(), port).await;
    }
    match &gpu {
        Some(gpu) => {
            let facts = gpu.facts()?;
            println!(
                "{} ({}), {} MiB, compute capability {:.1}",
                facts.name,
                facts.uuid,
                facts.memory_bytes >> 20,
                f64::from(facts.compute_capability) / 10.0
            );
            model::compare_gpu(gpu).context("the GPU's forward pass is wrong")?;
        }
        None => model::compare_instruction_sets().context("the CPU kernels disagree")?,
    }
    copies::round_trips(gpu.as_ref())
        .await
        .context("blocks do not come back as they were")?;
    if !quick {
        copies::speeds(gpu.as_ref()).await?;
        model::decode_speed(gpu.as_ref())?;
    }
    println!("All checks passed.");
    Ok(())
}

/// Speeds are for the reader to judge, and never fail a check.
fn report_speed(what: &str, bytes_a_second: f64, limit: &str, limit_bytes_a_second: f64) {
    let [ours, theirs] = [bytes_a_second, limit_bytes_a_second].map(|speed| speed / 1e9);
    println!(
        "      {what}: {ours:.1} GB/s, {:.2}× {limit} ({theirs:.1} GB/s)",
        ours / theirs
    );
}
