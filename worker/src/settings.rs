//! Refuses, by name, a setting that this worker cannot honour.

use anyhow::Result;
use baton_blocks::tiers::Server;
use baton_crds::WorkerPoolSpec;

pub fn check_settings(spec: &WorkerPoolSpec) -> Result<()> {
    spec.validate()?;
    crate::engine::check(spec)?;
    if let Some(shared_pool) = &spec.kv_cache.pool {
        Server::new(&shared_pool.url, None)?;
    }
    Ok(())
}

/// How many caches, each routed to on its own, one worker of the pool has.
pub fn data_parallel_ranks(spec: &WorkerPoolSpec) -> Result<usize> {
    Ok(crate::engine::split(spec)?.data)
}
