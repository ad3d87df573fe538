//! Refuses, by name, a setting that this worker cannot honour.

use anyhow::Result;
use baton_blocks::tiers::Server;
use baton_crds::WorkerPoolSpec;

pub fn check_settings(spec: &WorkerPoolSpec) -> Result<()> {
    spec.validate()?;
    crate::engine::vllm::check(spec)?;
    spec.kv_cache
        .pool
        .iter()
        .try_for_each(|pool| Server::new(&pool.url, None).map(drop))
}
