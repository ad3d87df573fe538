//! The LoRA adapters that pools list and that workers offer.

use baton_protocol::wire;
use hashbrown::HashMap;

use crate::discovery::Pool;

/// What one worker has said of its adapters.
#[derive(Default)]
pub(super) struct OfferedAdapters {
    pub by_name: HashMap<String, wire::Adapter>,
    /// How full its engine is of them, from 0 to 1.
    pub occupancy: f64,
}

/// The weights that a request asks for.
#[derive(Clone)]
pub struct PinnedAdapter {
    pub name: String,
    pub digest: String,
}

impl From<wire::Adapters> for OfferedAdapters {
    fn from(wire::Adapters { adapters, capacity }: wire::Adapters) -> Self {
        let loaded = adapters.iter().filter(|adapter| adapter.is_loaded).count();
        let by_name = adapters
            .into_iter()
            .map(|adapter| (adapter.name.clone(), adapter));
        Self {
            by_name: by_name.collect(),
            occupancy: (loaded as f64 / f64::from(capacity.max(1))).min(1.0),
        }
    }
}

impl OfferedAdapters {
    /// `None` unless the worker can serve it.
    pub fn usable(&self, name: &str) -> Option<&wire::Adapter> {
        self.by_name
            .get(name)
            .filter(|adapter| adapter.problem.is_empty())
    }

    /// `None` unless it has the very weights.
    pub fn find(&self, pinned: &PinnedAdapter) -> Option<&wire::Adapter> {
        self.usable(&pinned.name)
            .filter(|adapter| adapter.digest == pinned.digest)
    }
}

/// The model that an adapter of this name is for. A model's own name is never an adapter's, and of
/// several models the first pool's has it.
pub(super) fn parent_of<'a>(pools: &'a [Pool], name: &str) -> Option<&'a str> {
    if pools.iter().any(|pool| pool.model == name) {
        return None;
    }
    let lists_it = |pool: &&Pool| pool.adapters.iter().any(|adapter| adapter == name);
    Some(&pools.iter().find(lists_it)?.model)
}

/// Why one of the pool's adapters cannot be asked for by its name.
pub(super) fn name_clash(pools: &[Pool], pool: &Pool) -> Option<String> {
    pool.adapters
        .iter()
        .find_map(|name| match parent_of(pools, name) {
            Some(parent) if parent == pool.model => None,
            Some(parent) => Some(format!(
                "the adapter {name} has the name of one for {parent}"
            )),
            None => Some(format!("the adapter {name} has the name of a model")),
        })
}
