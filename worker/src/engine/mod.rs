//! The engines. Each is described once, and then takes commands and answers through the outputs and
//! the reporter. Nothing else in the worker knows which one runs.

mod external;
mod gpus;
mod native;
mod setup;

use anyhow::{Result, ensure};
use baton_crds::{EngineKind, WorkerPoolSpec};

use self::external::Server;
use self::external::sglang::{self, Sglang};
use self::external::vllm::{self, Vllm};
pub use self::external::{FollowerBlocks, RunningRank, Split, Started};
pub use self::gpus::GpuShare;
pub use self::native::simulated::Timing;
use self::native::{cpu, gpu, simulated, step_loop};
pub use self::setup::{Description, RankSetup, Setup};
use crate::lora::SimulatedHost;

/// Refuses settings that the spec's engine cannot honour.
pub fn check(spec: &WorkerPoolSpec) -> Result<()> {
    let split = split(spec)?;
    ensure!(
        spec.model.adapters.is_none() || split.nodes == 1 || split.data == 1,
        "model.adapters are not supported with data-parallel ranks on several nodes"
    );
    match spec.engine.kind {
        EngineKind::Vllm => vllm::check_arguments(spec),
        EngineKind::Sglang => sglang::check_arguments(spec),
        EngineKind::Native | EngineKind::Simulated => Ok(()),
    }
}

pub fn split(spec: &WorkerPoolSpec) -> Result<Split> {
    match spec.engine.kind {
        EngineKind::Vllm => vllm::split(spec),
        EngineKind::Sglang => sglang::split(spec),
        EngineKind::Native | EngineKind::Simulated => Ok(Split::none(spec.pods_per_worker())),
    }
}

/// Returns when the `ranks` can serve.
pub async fn start(setup: &Setup<'_>, mut ranks: Vec<RankSetup>) -> Result<Started> {
    let split = split(setup.spec)?;
    let server = || Server::choose(split, setup.group.rendezvous());
    let load = match setup.spec.engine.kind {
        EngineKind::Vllm => {
            let adapter = Vllm::new(setup.spec, server()?)?;
            return external::start(setup, ranks, Box::new(adapter), split).await;
        }
        EngineKind::Sglang => {
            let adapter = Sglang::new(setup.spec, server()?)?;
            return external::start(setup, ranks, Box::new(adapter), split).await;
        }
        _ if setup.group.member() > 0 => return Ok(Started::idle()),
        EngineKind::Native if setup.spec.gpus > 0 => gpu::load,
        EngineKind::Native => cpu::load,
        EngineKind::Simulated => simulated::load,
    };
    let running = step_loop::start(setup, ranks.remove(0), load).await?;
    let mut started = Started::one_rank(running.description, running.store, running.handle);
    if setup.spec.engine.kind == EngineKind::Simulated {
        let speedup = setup.spec.engine.speedup.unwrap_or(1.0);
        started.lora_host = Some(Box::new(SimulatedHost { speedup }));
    }
    Ok(started)
}
