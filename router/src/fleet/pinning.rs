//! Which models are served, and which revision of its model a request gets.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_crds::Role;
use baton_protocol::wire::{CacheScope, EngineFrontEnd};
use baton_protocol::{BlockHash, Tokens};
use baton_routing::RevisionId;

use super::absence::{Absent, why_absent};
use super::adapters::{PinnedAdapter, parent_of};
use super::conversation::Conversation;
use super::order::SharedOrder;
use super::registry::Registry;
use super::revision::Revision;
use super::shared::Fleet;
use super::steering::{self, Offer, Steering};
use super::worker::ConnectedWorker;
use crate::discovery::Pool;

#[derive(Clone)]
pub struct PinnedRevision {
    pub revision: Arc<Revision>,
    pub adapter: Option<PinnedAdapter>,
    /// The longest that any of its workers takes.
    pub context: u32,
    /// Each is true if all of its decode workers can.
    pub follows_grammars: bool,
    pub reads_min_tokens: bool,
    pub scores_prompts: bool,
    /// What renders its chats, unless the router does.
    pub engine: Option<Arc<EngineFrontEnd>>,
    pub steering: Steering,
}

/// A name that clients can ask for.
#[derive(Clone, Default)]
pub struct ServedModel {
    /// The longest of any worker, while one is up.
    pub context: Option<u32>,
    /// For an adapter: its model.
    pub parent: Option<String>,
}

impl PinnedRevision {
    fn new(revision: Arc<Revision>, context: u32) -> Self {
        Self {
            revision,
            adapter: None,
            context,
            follows_grammars: true,
            reads_min_tokens: true,
            scores_prompts: true,
            engine: None,
            steering: Steering::default(),
        }
    }

    /// Looks at what its workers can do.
    fn with_abilities(mut self, registry: &Registry) -> Self {
        if !registry.has_unusual_workers() {
            return self;
        }
        let mut workers: Vec<_> = decode_workers(registry, self.revision.id).collect();
        workers.retain(|worker| self.steering.prefers(&worker.endpoint.pool));
        if let Some(adapter) = &self.adapter {
            workers.retain(|worker| worker.adapters.find(adapter).is_some());
        }
        // Its pools may differ in their front ends, as they do while one is being changed.
        let drawn = fastrand::choice(&workers);
        self.engine = drawn.and_then(|worker| worker.front_end.for_text().cloned());
        for worker in workers {
            self.follows_grammars &= worker.hello.follows_grammars;
            self.reads_min_tokens &= worker.hello.reads_min_tokens;
            self.scores_prompts &= worker.hello.scores_prompts;
        }
        self
    }
}

impl Fleet {
    /// Every model and adapter of the pools.
    pub fn models(&self) -> BTreeMap<String, ServedModel> {
        let registry = self.registry.lock();
        let mut models = BTreeMap::new();
        for pool in &registry.pools {
            models.insert(pool.model.clone(), ServedModel::default());
        }
        for (_, worker) in registry.workers() {
            if !worker.is_prefill() {
                let model = models.entry(worker.revision.model.clone()).or_default();
                model.context = Some(worker.profile.context).max(model.context);
            }
        }
        for pool in &registry.pools {
            let adapter = ServedModel {
                context: models[&pool.model].context,
                parent: Some(pool.model.clone()),
            };
            for name in &pool.adapters {
                models
                    .entry(name.clone())
                    .or_insert_with(|| adapter.clone());
            }
        }
        models
    }

    /// The revisions of a model or an adapter that may serve a request: at least one, and the
    /// conversation's own first.
    pub fn pin(
        &self,
        name: &str,
        asked_pool: Option<&str>,
        conversation: impl FnOnce() -> Conversation,
    ) -> Result<Vec<PinnedRevision>, Absent> {
        let registry = self.registry.lock();
        let (model, adapter) = match parent_of(&registry.pools, name) {
            Some(model) => (model.to_owned(), Some(name)),
            None if asked_pool.is_none()
                && let Some(only) = only_revision(&registry, name) =>
            {
                return Ok(vec![only.with_abilities(&registry)]);
            }
            None => (name.to_owned(), None),
        };
        let pools = registry.pools.iter().filter(|pool| pool.model == model);
        let pools: Vec<Pool> = pools.cloned().collect();
        let asked = asked_pool.map(|name| find_pool(&pools, name)).transpose()?;
        let offers = offers(&registry, &model, adapter);
        if offers.iter().all(|offer| offer.is_prefill) {
            return Err(why_absent(&registry, &model, adapter));
        }
        drop(registry);

        let conversation = conversation();
        let Some(mut steering) = steering::choose_pools(&pools, &offers, asked, conversation)
        else {
            let cause = match asked {
                Some(pool) => format!("the pool {} has none that is ready", pool.name),
                None => "only a canary with 0% has any".to_owned(),
            };
            let reason = format!("No worker can serve {name} now: {cause}.");
            return Err(Absent::NoWorker { model, reason });
        };
        let ranked = steering::rank_revisions(&offers, &steering, conversation);
        if ranked.len() > 1 {
            let reason = format!(
                "its conversation keeps to one of {} revisions",
                ranked.len()
            );
            steering.reasons.push(reason);
        }
        let registry = self.registry.lock();
        let pin = |offer: Offer| PinnedRevision {
            adapter: offer.adapter,
            steering: steering.clone(),
            ..PinnedRevision::new(offer.revision, offer.context)
        };
        Ok(ranked
            .into_iter()
            .map(|offer| pin(offer).with_abilities(&registry))
            .collect())
    }

    /// The longest prefix of the prompt that any worker of the revision holds.
    pub fn longest_held(&self, revision: &Revision, scope: &CacheScope, prompt: &[u32]) -> Tokens {
        let mut slots_by_block_size = BTreeMap::<usize, Vec<usize>>::new();
        for (slot, worker) in self.registry.lock().workers() {
            if let Some(size) = worker
                .block_size()
                .filter(|_| worker.revision.id == revision.id)
            {
                slots_by_block_size
                    .entry(size.get())
                    .or_default()
                    .push(slot.index());
            }
        }
        let root = BlockHash::root(&revision.weights_digest, scope);
        let mut longest = 0;
        for (block_size, slots) in slots_by_block_size {
            let hashes = root.chain(prompt, block_size);
            let blocks_held = self.registry.lock().picker.index.lookup(&hashes);
            for held in slots.into_iter().filter_map(|slot| blocks_held.get(slot)) {
                longest = longest.max(held.disk as usize * block_size);
            }
        }
        Tokens(longest)
    }

    /// The front end of one of the revision's engines, if any has one.
    pub fn any_engine_front_end(&self, revision: &Revision) -> Option<Arc<EngineFrontEnd>> {
        let registry = self.registry.lock();
        let workers = decode_workers(&registry, revision.id);
        let engines = workers.filter_map(|worker| worker.front_end.engine.as_ref());
        fastrand::choice(Vec::from_iter(engines)).cloned()
    }

    /// Whether a decode worker of the revision has a front end like `engine`.
    pub fn has_engine_front_end(&self, revision: &Revision, engine: &EngineFrontEnd) -> bool {
        let registry = self.registry.lock();
        let mut workers = decode_workers(&registry, revision.id);
        workers.any(|worker| worker.front_end.is_like(engine))
    }

    /// Whether any decode worker of the order's revision is up in the pools that it may use.
    pub fn has_worker_for(&self, order: &SharedOrder) -> bool {
        let registry = self.registry.lock();
        allowed_workers(&registry, order).next().is_some()
    }

    /// Whether the order's model is now served by other revisions alone, or its adapter has been
    /// changed or removed.
    pub fn has_replaced(&self, order: &SharedOrder) -> bool {
        let registry = self.registry.lock();
        let mut workers = allowed_workers(&registry, order).peekable();
        match (workers.peek(), &order.adapter) {
            (None, _) => served_revisions(&registry, &order.revision.model)
                .next()
                .is_some(),
            (Some(_), Some(adapter)) => {
                workers.all(|worker| worker.adapters.find(adapter).is_none())
            }
            (Some(_), None) => false,
        }
    }
}

fn served_revisions(registry: &Registry, model: &str) -> impl Iterator<Item = PinnedRevision> {
    let served = registry.picker.served_revisions().into_iter();
    served.filter_map(move |served| {
        let revision = registry.revisions.get(served.id)?;
        (revision.model == model).then(|| PinnedRevision::new(revision, served.longest_context))
    })
}

/// The usual case, which needs no look at each worker: one revision, and no canary.
fn only_revision(registry: &Registry, model: &str) -> Option<PinnedRevision> {
    let is_canary = |pool: &Pool| pool.model == model && pool.canary_percent.is_some();
    let mut revisions = served_revisions(registry, model);
    let first = revisions.next()?;
    (revisions.next().is_none() && !registry.pools.iter().any(is_canary)).then_some(first)
}

/// `pools` are one model's.
fn find_pool<'a>(pools: &'a [Pool], name: &str) -> Result<&'a Pool, Absent> {
    if pools.is_empty() {
        return Err(Absent::UnknownModel);
    }
    let decoding = pools.iter().filter(|pool| pool.role != Role::Prefill);
    let found = decoding.clone().find(|pool| pool.name == name);
    found.ok_or_else(|| Absent::UnknownPool(decoding.map(|pool| pool.name.clone()).collect()))
}

/// Workers differ in an adapter's weights while it is being changed.
fn offers(registry: &Registry, model: &str, adapter: Option<&str>) -> Vec<Offer> {
    let mut offers: Vec<Offer> = Vec::new();
    for (_, worker) in registry.workers() {
        let offered = adapter.map(|name| worker.adapters.usable(name));
        if !worker.takes_requests()
            || worker.revision.model != model
            || matches!(offered, Some(None))
        {
            continue;
        }
        let offer = Offer {
            pool: worker.endpoint.pool.clone(),
            is_prefill: worker.is_prefill(),
            revision: worker.revision.clone(),
            adapter: offered.flatten().map(|offered| PinnedAdapter {
                name: offered.name.clone(),
                digest: offered.digest.clone(),
            }),
            workers: 1,
            context: worker.profile.context,
        };
        let is_same = |known: &&mut Offer| {
            known.is_alike(&offer)
                && known.pool == offer.pool
                && known.is_prefill == offer.is_prefill
        };
        match offers.iter_mut().find(is_same) {
            Some(known) => known.absorb(&offer),
            None => offers.push(offer),
        }
    }
    offers
}

fn decode_workers(
    registry: &Registry,
    revision: RevisionId,
) -> impl Iterator<Item = &ConnectedWorker> {
    let workers = registry.workers().map(|(_, worker)| worker);
    workers.filter(move |worker| worker.revision.id == revision && worker.can_decode())
}

fn allowed_workers<'a>(
    registry: &'a Registry,
    order: &SharedOrder,
) -> impl Iterator<Item = &'a ConnectedWorker> {
    let workers = decode_workers(registry, order.revision.id);
    workers.filter(|worker| order.steering.allows(&worker.endpoint.pool))
}
