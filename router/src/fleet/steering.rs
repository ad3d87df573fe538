//! Chooses a request's pools and revision, when its model has more than one to choose from.

use std::sync::Arc;

use baton_crds::Role;

use super::adapters::PinnedAdapter;
use super::canary;
use super::conversation::Conversation;
use super::revision::Revision;
use crate::discovery::Pool;

/// Workers of one pool that would give the same answer.
#[derive(Clone)]
pub(super) struct Offer {
    pub pool: String,
    pub is_prefill: bool,
    pub revision: Arc<Revision>,
    pub adapter: Option<PinnedAdapter>,
    pub workers: u32,
    /// The longest that any of them takes.
    pub context: u32,
}

/// How a request has been kept from some of its model's workers.
#[derive(Clone, Default)]
pub struct Steering {
    /// For `explain`. Each ends a sentence that starts with "because".
    pub reasons: Vec<String>,
    /// The sets of pools to try in turn, each of which includes the one before. With none, any
    /// pool will do.
    pub(super) pool_sets: Vec<Vec<String>>,
}

impl Offer {
    pub fn is_alike(&self, other: &Self) -> bool {
        self.revision.id == other.revision.id && self.digest() == other.digest()
    }

    pub fn absorb(&mut self, other: &Self) {
        self.workers += other.workers;
        self.context = self.context.max(other.context);
    }

    fn digest(&self) -> &str {
        self.adapter.as_ref().map_or("", |adapter| &adapter.digest)
    }
}

impl Steering {
    pub(super) fn prefers(&self, pool: &str) -> bool {
        self.pool_sets
            .first()
            .is_none_or(|set| set.iter().any(|name| name == pool))
    }

    pub(super) fn allows(&self, pool: &str) -> bool {
        self.pool_sets
            .last()
            .is_none_or(|set| set.iter().any(|name| name == pool))
    }
}

/// `pools` and `offers` are one model's. `None` if no pool that may serve the request has a worker.
pub(super) fn choose_pools(
    pools: &[Pool],
    offers: &[Offer],
    asked: Option<&Pool>,
    conversation: Conversation,
) -> Option<Steering> {
    if asked.is_none() && pools.iter().all(|pool| pool.canary_percent.is_none()) {
        return Some(Steering::default());
    }
    let (prefill, decode): (Vec<&Pool>, Vec<&Pool>) =
        pools.iter().partition(|pool| pool.role == Role::Prefill);
    let has_worker = |pool: &&Pool| offers.iter().any(|offer| offer.pool == pool.name);
    let first_with_worker =
        |order: &[Vec<&Pool>]| order.iter().position(|set| set.iter().any(has_worker));
    let names = |sets: &[&[&Pool]]| sets.concat().iter().map(|pool| pool.name.clone()).collect();

    let prefill_order = canary::in_order(&prefill, conversation.percentile());
    let mut prefill = match first_with_worker(&prefill_order) {
        Some(first) => prefill_order[first].clone(),
        None => Vec::new(),
    };
    if let Some(asked) = asked {
        if asked.canary_percent.is_some() {
            prefill = pools
                .iter()
                .filter(|pool| pool.role == Role::Prefill)
                .collect();
        }
        return has_worker(&asked).then(|| Steering {
            reasons: vec!["its x-baton-pool header asked for that pool".into()],
            pool_sets: vec![names(&[&[asked], &prefill])],
        });
    }
    let order = canary::in_order(&decode, conversation.percentile());
    let first = first_with_worker(&order)?;
    let reason = match (first, order[0].first()) {
        (0, _) => "its conversation is in that canary's share".into(),
        (_, Some(own)) => format!(
            "its conversation's canary, {}, has no worker for it",
            own.name
        ),
        (1, None) => "its conversation is in no canary's share".into(),
        (_, None) => "only canaries have a worker for it".into(),
    };
    Some(Steering {
        reasons: vec![reason],
        pool_sets: vec![
            names(&[&order[first], &prefill]),
            names(&[&order.concat(), &prefill]),
        ],
    })
}

/// One offer for each revision of the preferred pools, and for each version of an adapter. The
/// conversation's own comes first.
pub(super) fn rank_revisions(
    offers: &[Offer],
    steering: &Steering,
    conversation: Conversation,
) -> Vec<Offer> {
    let mut ranked: Vec<Offer> = Vec::new();
    for offer in offers {
        if offer.is_prefill || !steering.prefers(&offer.pool) {
            continue;
        }
        match ranked.iter_mut().find(|known| known.is_alike(offer)) {
            Some(known) => known.absorb(offer),
            None => ranked.push(offer.clone()),
        }
    }
    let score = |offer: &Offer| {
        let name = [&offer.revision.name, offer.digest()].concat();
        conversation.score(name.as_bytes(), offer.workers)
    };
    ranked.sort_by(|a, b| score(b).total_cmp(&score(a)));
    ranked
}
