//! Which models are served, and which revision of its model a request gets.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_crds::Role;
use baton_protocol::wire::EngineFrontEnd;
use baton_routing::RevisionId;

use super::registry::Registry;
use super::revision::Revision;
use super::shared::Fleet;
use super::worker::ConnectedWorker;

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

    /// Draws one of the model's revisions, each in proportion to its decode workers.
    pub fn pin(&self, model: &str) -> Result<PinnedRevision, Absent> {
        let registry = self.registry.lock();
        let mut drawn = None;
        let mut workers_seen = 0;
        for served in registry.picker.served_revisions() {
            let revision = registry.revisions.get(served.id);
            let Some(revision) = revision.filter(|revision| revision.model == model) else {
                continue;
            };
            // Reservoir sampling.
            workers_seen += served.decode_workers;
            if fastrand::u32(..workers_seen) < served.decode_workers {
                drawn = Some(PinnedRevision {
                    revision,
                    context: served.longest_context,
                    follows_grammars: true,
                    reads_min_tokens: true,
                    engine: None,
                });
            }
        }
        let mut pinned = drawn.ok_or_else(|| why_absent(&registry, model))?;
        if registry.has_unusual_workers() {
            let workers: Vec<_> = decode_workers(&registry, pinned.revision.id).collect();
            // Its pools may differ in their front ends, as they do while one is being changed.
            let drawn = fastrand::choice(&workers);
            pinned.engine = drawn.and_then(|worker| worker.front_end.for_text().cloned());
            for worker in workers {
                pinned.follows_grammars &= worker.hello.follows_grammars;
                pinned.reads_min_tokens &= worker.hello.reads_min_tokens;
            }
        }
        Ok(pinned)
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

    /// Whether the order's model is now served by other revisions alone, or its adapter has been
    /// changed or removed.
    pub fn has_replaced(&self, order: &SharedOrder) -> bool {
        let registry = self.registry.lock();
        let workers = decode_workers(&registry, order.revision.id);
        let mut workers = workers
            .filter(|worker| order.steering.allows(&worker.endpoint.pool))
            .peekable();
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

fn decode_workers(
    registry: &Registry,
    revision: RevisionId,
) -> impl Iterator<Item = &ConnectedWorker> {
    let workers = registry.workers().map(|(_, worker)| worker);
    workers.filter(move |worker| {
        worker.revision.id == revision && !worker.is_prefill() && worker.takes_requests()
    })
}

fn why_absent(registry: &Registry, model: &str) -> Absent {
    if !registry.pools.iter().any(|pool| pool.model == model) {
        return Absent::UnknownModel;
    }
    let decode_pools: Vec<_> = registry
        .pools
        .iter()
        .filter(|pool| pool.model == model && pool.role != Role::Prefill)
        .map(|pool| &pool.name)
        .collect();
    let decode_workers = registry
        .endpoints
        .keys()
        .filter(|endpoint| decode_pools.contains(&&endpoint.pool))
        .count();
    let reason = if decode_pools.is_empty() {
        "it has only Prefill pools, and needs one with the role Decode or Both".to_owned()
    } else if decode_workers == 0 {
        "its Decode and Both pools have no running worker".to_owned()
    } else {
        format!("its {decode_workers} decode worker(s) are starting, stopping or out of reach")
    };
    Absent::NoWorker(format!("No worker can serve {model} now: {reason}."))
}
