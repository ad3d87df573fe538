//! Keeps one link running for each endpoint that discovery names.

use std::sync::Arc;

use baton_crds::{Disaggregation, Targets};
use baton_protocol::FleetToken;
use hashbrown::{HashMap, HashSet};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::shared::{FIRST_SYNC_LIMIT, Fleet};
use super::{link, spending};
use crate::discovery::{Endpoint, Membership};
use crate::tenants::Tenants;

impl Fleet {
    pub fn start(
        membership: watch::Receiver<Option<Membership>>,
        token: FleetToken,
        disaggregation: Disaggregation,
        tenants: Tenants,
        targets: Targets,
    ) -> Arc<Self> {
        let fleet = Arc::new(Self::new(token, disaggregation, tenants, targets));
        tokio::spawn(follow(fleet.clone(), membership.clone()));
        tokio::spawn(spending::keep_telling(fleet.clone()));
        tokio::spawn(limit_first_sync(fleet.clone(), membership));
        fleet
    }
}

/// Without discovery it would know no model, so only the wait for workers has a limit.
async fn limit_first_sync(fleet: Arc<Fleet>, mut membership: watch::Receiver<Option<Membership>>) {
    if membership.wait_for(Option::is_some).await.is_err() {
        return;
    }
    tokio::time::sleep(FIRST_SYNC_LIMIT).await;
    fleet.end_first_sync();
}

async fn follow(fleet: Arc<Fleet>, mut updates: watch::Receiver<Option<Membership>>) {
    let mut links: HashMap<Endpoint, AbortOnDropHandle<()>> = HashMap::new();
    updates.mark_changed();
    while updates.changed().await.is_ok() {
        let Some(membership) = updates.borrow_and_update().clone() else {
            continue;
        };
        if let Some(tenants) = &membership.tenants {
            fleet.tenants.set(tenants);
        }
        if let Some(targets) = membership.targets {
            *fleet.targets.lock() = targets;
        }
        let mut pools = membership.pools;
        pools.sort_by(|a, b| a.name.cmp(&b.name));
        let endpoints = one_per_worker(membership.endpoints);
        {
            let mut registry = fleet.registry.lock();
            registry.pools = pools;
            registry
                .endpoints
                .retain(|known, _| endpoints.contains(known) || !known.is_from_discovery());
            for endpoint in endpoints.iter().filter(|new| !links.contains_key(*new)) {
                registry.endpoints.entry(endpoint.clone()).or_default();
            }
        }
        links.retain(|known, _| endpoints.contains(known));
        for endpoint in endpoints {
            links.entry(endpoint).or_insert_with_key(|endpoint| {
                let link = link::maintain(fleet.clone(), endpoint.clone());
                AbortOnDropHandle::new(tokio::spawn(link))
            });
        }
        fleet.check_first_sync();
    }
    // Discovery has ended, but the workers that it named can still serve.
    std::future::pending().await
}

/// A dual-stack pod is listed once for each address family.
fn one_per_worker(mut endpoints: Vec<Endpoint>) -> HashSet<Endpoint> {
    endpoints.sort_by(|a, b| a.id.cmp(&b.id).then(a.address.cmp(&b.address)));
    endpoints.dedup_by(|a, b| a.id == b.id);
    endpoints.into_iter().collect()
}
