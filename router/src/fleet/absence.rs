//! Says why no worker can serve a request.

use baton_crds::Role;

use super::registry::Registry;

/// Why a model cannot be served.
pub enum Absent {
    UnknownModel,
    /// The pool that was asked for is not one of these, which generate the model's answers.
    UnknownPool(Vec<String>),
    /// For an adapter, `model` is its parent.
    NoWorker {
        model: String,
        reason: String,
    },
}

pub(super) fn why_absent(registry: &Registry, model: &str, adapter: Option<&str>) -> Absent {
    let workers = registry.workers().map(|(_, worker)| worker);
    let mut workers = workers
        .filter(|worker| worker.can_decode() && worker.revision.model == model)
        .peekable();
    let (Some(name), Some(_)) = (adapter, workers.peek()) else {
        return why_no_worker(registry, model);
    };
    // The cause may name paths and hosts, which are not for clients.
    let reason = if workers.any(|worker| worker.adapters.by_name.contains_key(name)) {
        "they cannot load it, and its pool's status says why"
    } else {
        "they are still fetching it"
    };
    Absent::NoWorker {
        model: model.to_owned(),
        reason: format!("No worker of {model} can serve the adapter {name} now: {reason}."),
    }
}

fn why_no_worker(registry: &Registry, model: &str) -> Absent {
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
    Absent::NoWorker {
        model: model.to_owned(),
        reason: format!("No worker can serve {model} now: {reason}."),
    }
}
