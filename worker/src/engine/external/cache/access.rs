//! Decides how far the worker reaches into the engine's cache, and whom it exchanges blocks with.

use std::sync::Arc;

use anyhow::Result;
use baton_protocol::wire::CacheIdentity;

use super::copies::EngineCache;
use super::probe::Probe;
use super::tensors;
use crate::engine::external::connector::Introduction;

const UNASKED: &str = "the engine does not share its cache, since its pool has no lower tier, \
    no Prefill or Decode role, and no `engine.transfer: Baton`";

pub struct BlockAccess {
    /// `None` if the engine's blocks cannot be copied.
    pub cache: Option<Arc<EngineCache>>,
    /// Why there is no `cache`, unless the pool asks for none.
    pub problem: Option<String>,
    pub identity: CacheIdentity,
}

struct CheckedCache {
    cache: Arc<EngineCache>,
    fingerprint: String,
    family: Option<String>,
}

impl BlockAccess {
    /// The engine must be ready, and have no other requests.
    pub async fn open(introduction: &Introduction, probe: &Probe<'_>) -> Self {
        let adapter = probe.adapter;
        let scheduler = introduction.scheduler.as_ref();
        let mut cache = None;
        let mut problem = None;
        let mut fingerprint = None;
        let mut family = None;
        if introduction.is_unasked {
            tracing::info!("{UNASKED}");
        } else {
            match map_and_check(introduction, probe).await {
                Ok(checked) => {
                    cache = Some(checked.cache);
                    fingerprint = Some(checked.fingerprint);
                    family = checked.family;
                }
                Err(error) => problem = Some(report(&error)),
            }
        }

        if adapter.hands_over_itself() {
            // The engine regroups heads itself, and needs nothing of the worker's.
            family = scheduler.map(tensors::scheduler_family);
            fingerprint = fingerprint.or(family.clone());
        }
        let mut identity = match fingerprint {
            Some(fingerprint) => adapter.cache_identity(&fingerprint),
            None => CacheIdentity {
                pairing_problem: problem.clone().unwrap_or(UNASKED.into()),
                // No other worker has this one, so routers pair this worker with none.
                ..adapter.cache_identity(&fastrand::u128(..).to_string())
            },
        };
        if let Some(family) = family {
            identity.family = adapter.cache_identity(&family).layout;
        }
        identity.tensor_ranks = scheduler.map_or(0, |facts| facts.tensor_ranks as u32);
        Self {
            cache,
            problem,
            identity,
        }
    }
}

async fn map_and_check(introduction: &Introduction, probe: &Probe<'_>) -> Result<CheckedCache> {
    let mapped = tensors::map(introduction, 1 + probe.followers.len())?;
    let mut checked = CheckedCache {
        cache: Arc::new(mapped.cache),
        fingerprint: mapped.fingerprint,
        family: mapped.family,
    };
    // Members exchange parts with their likes, so two workers must agree on every part.
    for part in probe.followers.map_tensors(introduction).await? {
        checked.fingerprint += &format!(" | {}", part.fingerprint);
        let families = checked.family.zip(part.family);
        checked.family = families.map(|(so_far, next)| format!("{so_far} | {next}"));
    }
    probe.check(&checked.cache).await?;
    Ok(checked)
}

fn report(error: &anyhow::Error) -> String {
    let problem = format!("Baton cannot move this engine's blocks, since {error:#}");
    tracing::warn!(
        problem,
        "serving without lower tiers, peer pulls or Baton's hand-over"
    );
    problem
}
