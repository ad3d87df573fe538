//! Has a leaving worker's peers pull its hottest prefixes. Workers know of each other only through routers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_protocol::BlockHash;
use baton_protocol::wire::{Adoption, OfferRequest, Role, Tier};
use futures::future::join_all;

use super::session::Client;
use super::{Fleet, State, Worker};
use crate::index::Slot;

/// A bound on peers that hang. The worker leaves at its own deadline anyway.
const LIMIT: Duration = Duration::from_secs(600);

struct Heir {
    client: Client,
    /// In blocks, and negative once it would have to evict.
    room: i64,
    adoption: Adoption,
}

impl Fleet {
    pub(super) async fn bequeath(self: Arc<Self>, slot: Slot, client: Client) {
        if let Ok(Err(error)) = tokio::time::timeout(LIMIT, self.try_bequeath(slot, client)).await {
            tracing::debug!(%error, "cannot pass a leaving worker's prefixes on");
        }
    }

    async fn try_bequeath(&self, slot: Slot, mut client: Client) -> Result<()> {
        // The worker stays for as long as this call is open.
        let mut offer = client.offer(OfferRequest {}).await?.into_inner();
        let prefixes = offer.message().await?.unwrap_or_default().prefixes;
        let mut heirs = self.state.lock().heirs(slot);
        for prefix in prefixes {
            let Some(heir) = heirs.iter_mut().max_by_key(|heir| heir.room) else {
                break;
            };
            heir.room -= (prefix.len() / size_of::<BlockHash>()) as i64;
            heir.adoption.prefixes.push(prefix);
        }
        heirs.retain(|heir| !heir.adoption.prefixes.is_empty());
        let adoptions = heirs
            .into_iter()
            .map(|mut heir| async move { heir.client.adopt(heir.adoption).await });
        Ok(join_all(adoptions)
            .await
            .into_iter()
            .try_for_each(|outcome| outcome.map(drop))?)
    }
}

impl State {
    /// The workers that can use its blocks, of its own kind if there are any.
    fn heirs(&self, slot: Slot) -> Vec<Heir> {
        let Some(leaving) = &self.workers[usize::from(slot)] else {
            return Vec::new();
        };
        let able = self
            .workers()
            .filter(|(_, worker)| worker.is_routable() && worker.identity == leaving.identity);
        let is_alike =
            |worker: &Worker| (worker.role == Role::Prefill) == (leaving.role == Role::Prefill);
        let any_alike = able.clone().any(|(_, worker)| is_alike(worker));
        let heir = |(slot, worker): (Slot, &Worker)| {
            let capacity = worker
                .load
                .tiers
                .iter()
                .map(|tier| tier.capacity_blocks)
                .fold(worker.load.capacity_blocks, u64::max);
            let cached = Tier::ALL
                .map(|tier| self.index.count(slot, tier) as i64)
                .into_iter()
                .fold(0, i64::max);
            let adoption = Adoption {
                source: Some(leaving.source(0, 0)),
                prefixes: Vec::new(),
            };
            Heir {
                client: worker.session.client.clone(),
                room: capacity as i64 - cached,
                adoption,
            }
        };
        able.filter(|(_, worker)| is_alike(worker) || !any_alike)
            .map(heir)
            .collect()
    }
}
