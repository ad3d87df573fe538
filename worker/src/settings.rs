//! Refuses, by name, a setting that this worker cannot honour.

use anyhow::{Result, ensure};
use baton_blocks::tiers::Server;
use baton_crds::{EngineKind, WorkerPoolSpec};

pub fn check_settings(spec: &WorkerPoolSpec) -> Result<()> {
    let WorkerPoolSpec { engine, kv_cache, .. } = spec;
    for (field, is_set) in [("engine.kind: VLLM", engine.kind == EngineKind::Vllm), ("gpus", spec.gpus > 0)] {
        ensure!(!is_set, "{field} is not supported by this version of Baton");
    }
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
    kv_cache.pool.iter().try_for_each(|pool| Server::new(&pool.url, None).map(drop))
}
