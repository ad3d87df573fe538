//! Prefix migration: a leaving worker's peers pull its hottest prefixes, and a new worker pulls its
//! peers'. A router arranges it, since workers know of each other only through routers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_protocol::wire::{Adoption, OfferRequest};
use baton_protocol::{BlockHash, Blocks};
use baton_routing::{Slot, share_out, warm_up_sources};
use futures::future::join_all;

use super::registry::Registry;
use super::shared::Fleet;
use super::worker::ConnectedWorker;

/// A bound on peers that hang. A leaving worker goes at its own deadline anyway.
const MIGRATION_LIMIT: Duration = Duration::from_secs(600);

/// A worker that has the same blocks as another.
struct Peer {
    worker: ConnectedWorker,
    cached: Blocks,
}

pub(super) async fn migrate_prefixes(fleet: Arc<Fleet>, leaving: ConnectedWorker) {
    if let Ok(Err(error)) = tokio::time::timeout(MIGRATION_LIMIT, migrate(&fleet, &leaving)).await {
        tracing::debug!(%error, "cannot pass a leaving worker's prefixes on");
    }
}

async fn migrate(fleet: &Fleet, leaving: &ConnectedWorker) -> Result<()> {
    // The worker stays for as long as this call is open.
    let mut client = leaving.session.client.clone();
    let mut offer = client.offer(OfferRequest::default()).await?.into_inner();
    let prefixes = offer.message().await?.unwrap_or_default().prefixes;

    let peers = peers_of(&fleet.registry.lock(), leaving);
    let free = |peer: &Peer| peer.worker.largest_tier().0 as i64 - peer.cached.0 as i64;
    let length_of = |prefix: &Vec<u8>| BlockHash::unpack(prefix).len();
    let shares = share_out(prefixes, length_of, peers.iter().map(free).collect());
    let adoptions = peers
        .iter()
        .zip(shares)
        .map(|(peer, share)| adopt(&peer.worker, leaving, share));
    join_all(adoptions).await.into_iter().collect()
}

/// Does nothing for a worker that is new only to this router. The worker serves meanwhile.
pub(super) async fn warm_up(fleet: Arc<Fleet>, slot: Slot, joined: ConnectedWorker) {
    let mut peers = {
        let registry = fleet.registry.lock();
        if joined.load.totals.is_some_and(|totals| totals.requests > 0)
            || cached_blocks(&registry, slot) > Blocks(0)
        {
            return;
        }
        peers_of(&registry, &joined)
    };
    peers.retain(|peer| peer.cached > Blocks(0) && peer.worker.profile.serves_pulls);
    let now = Instant::now();
    let heat_of = |peer: &Peer| peer.worker.heat.at(now);
    let (sources, from_each) = warm_up_sources(peers, heat_of, joined.largest_tier());
    for source in sources.iter().filter(|_| from_each > Blocks(0)) {
        let pulling = pull_sample(&joined, &source.worker, from_each);
        // A worker of the first release refuses.
        if let Ok(Err(error)) = tokio::time::timeout(MIGRATION_LIMIT, pulling).await {
            tracing::debug!(%error, "cannot give a new worker a peer's prefixes");
        }
    }
}

async fn pull_sample(
    joined: &ConnectedWorker,
    source: &ConnectedWorker,
    limit: Blocks,
) -> Result<()> {
    let request = OfferRequest {
        sample_blocks: limit.0 as u64,
    };
    let mut offer = source
        .session
        .client
        .clone()
        .offer(request)
        .await?
        .into_inner();
    let prefixes = offer.message().await?.unwrap_or_default().prefixes;
    adopt(joined, source, prefixes).await
}

async fn adopt(
    adopter: &ConnectedWorker,
    source: &ConnectedWorker,
    prefixes: Vec<Vec<u8>>,
) -> Result<()> {
    if !prefixes.is_empty() {
        let adoption = Adoption {
            source: Some(source.source()),
            prefixes,
        };
        adopter.session.client.clone().adopt(adoption).await?;
    }
    Ok(())
}

/// If some have its role, only those.
fn peers_of(registry: &Registry, of: &ConnectedWorker) -> Vec<Peer> {
    let mut peers = Vec::new();
    for (slot, worker) in registry.workers() {
        let is_another = !Arc::ptr_eq(&worker.session, &of.session);
        if is_another && worker.takes_requests() && worker.profile.identity == of.profile.identity {
            peers.push(Peer {
                worker: worker.clone(),
                cached: cached_blocks(registry, slot),
            });
        }
    }
    let has_same_role = |peer: &Peer| peer.worker.is_prefill() == of.is_prefill();
    if peers.iter().any(has_same_role) {
        peers.retain(has_same_role);
    }
    peers
}

fn cached_blocks(registry: &Registry, slot: Slot) -> Blocks {
    let counts = registry.picker.index.counts(slot);
    Blocks(counts.device.max(counts.host).max(counts.disk))
}
