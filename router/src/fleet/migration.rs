//! Prefix migration: a leaving worker's peers pull its hottest prefixes. A router arranges it,
//! since workers know of each other only through routers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_protocol::BlockHash;
use baton_protocol::wire::{Adoption, OfferRequest, Source};
use futures::future::join_all;

use super::registry::Registry;
use super::session::Client;
use super::shared::Fleet;
use super::worker::ConnectedWorker;

/// A bound on peers that hang. The worker leaves at its own deadline anyway.
const MIGRATION_LIMIT: Duration = Duration::from_secs(600);

/// A peer that can take prefixes.
struct Target {
    client: Client,
    /// Negative once it would have to evict.
    free_blocks: i64,
    prefixes: Vec<Vec<u8>>,
}

pub(super) async fn migrate_prefixes(fleet: Arc<Fleet>, leaving: ConnectedWorker) {
    if let Ok(Err(error)) = tokio::time::timeout(MIGRATION_LIMIT, migrate(&fleet, &leaving)).await {
        tracing::debug!(%error, "cannot pass a leaving worker's prefixes on");
    }
}

async fn migrate(fleet: &Fleet, leaving: &ConnectedWorker) -> Result<()> {
    // The worker stays for as long as this call is open.
    let mut client = leaving.session.client.clone();
    let mut offer = client.offer(OfferRequest {}).await?.into_inner();
    let prefixes = offer.message().await?.unwrap_or_default().prefixes;

    let mut targets = targets(&fleet.registry.lock(), leaving);
    for prefix in prefixes {
        let Some(roomiest) = targets.iter_mut().max_by_key(|target| target.free_blocks) else {
            break;
        };
        roomiest.free_blocks -= BlockHash::unpack(&prefix).len() as i64;
        roomiest.prefixes.push(prefix);
    }
    targets.retain(|target| !target.prefixes.is_empty());

    let adoptions = targets.into_iter().map(|mut target| async move {
        let source = Source {
            address: leaving.transfer_address(),
            ..Source::default()
        };
        let adoption = Adoption {
            source: Some(source),
            prefixes: target.prefixes,
        };
        target.client.adopt(adoption).await
    });
    for outcome in join_all(adoptions).await {
        outcome?;
    }
    Ok(())
}

/// The workers that can use the leaving one's blocks. If some have its role, only those.
fn targets(registry: &Registry, leaving: &ConnectedWorker) -> Vec<Target> {
    let mut able: Vec<_> = registry
        .workers()
        .filter(|(_, worker)| worker.takes_requests())
        .filter(|(_, worker)| worker.profile.identity == leaving.profile.identity)
        .collect();
    let has_same_role = |worker: &ConnectedWorker| worker.is_prefill() == leaving.is_prefill();
    if able.iter().any(|(_, worker)| has_same_role(worker)) {
        able.retain(|(_, worker)| has_same_role(worker));
    }

    let mut targets = Vec::new();
    for (slot, worker) in able {
        // Tiers hold copies of each other's blocks, so the largest one counts.
        let lower_capacities = worker.load.tiers.iter().map(|tier| tier.capacity_blocks);
        let capacity = lower_capacities.fold(worker.load.capacity_blocks, u64::max);
        let counts = registry.picker.index.counts(slot);
        let cached = counts.device.max(counts.host).max(counts.disk);
        targets.push(Target {
            client: worker.session.client.clone(),
            free_blocks: capacity as i64 - cached as i64,
            prefixes: Vec::new(),
        });
    }
    targets
}
