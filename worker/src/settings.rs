//! Refuses, by name, a setting that this worker cannot honour.

use anyhow::{Result, ensure};
use baton_blocks::tiers::Server;
use baton_crds::{EngineKind, WorkerPoolSpec};

pub fn check_settings(spec: &WorkerPoolSpec) -> Result<()> {
    let WorkerPoolSpec { engine, kv_cache, .. } = spec;
    match engine.kind {
        EngineKind::Native => {
            ensure!(spec.gpus <= 1, "gpus is {}, but the native engine uses one; VLLM can use more", spec.gpus)
        }
        EngineKind::Simulated => ensure!(spec.gpus == 0, "gpus is {}, but the Simulated engine uses none", spec.gpus),
        EngineKind::Vllm => {}
    }
    ensure!(spec.gpus == 0 || engine.threads.is_none(), "engine.threads is for a CPU, but gpus is {}", spec.gpus);
    for (field, is_set, owner) in [
        ("threads", engine.threads.is_some(), EngineKind::Native),
        ("image", engine.image.as_ref().is_some_and(|image| !image.is_empty()), EngineKind::Vllm),
        ("args", !engine.args.is_empty(), EngineKind::Vllm),
        ("transfer", engine.transfer == Some(baton_crds::Transfer::Nixl), EngineKind::Vllm),
        ("speedup", engine.speedup.is_some_and(|speedup| speedup != 1.0), EngineKind::Simulated),
    ] {
        let [owner_name, kind_name] = [owner, engine.kind].map(|kind| serde_json::json!(kind));
        ensure!(
            !is_set || engine.kind == owner,
            "engine.{field} is a setting of the {owner_name} engine, but engine.kind is {kind_name}"
        );
    }
    crate::engine::vllm::check(spec)?;
    kv_cache.pool.iter().try_for_each(|pool| Server::new(&pool.url, None).map(drop))
}
