//! Explains why no decode worker can take the blocks of a Prefill pool.

use std::collections::BTreeMap;

use baton_protocol::wire::{CacheIdentity, Role};
use baton_routing::Profile;

use super::worker::ConnectedWorker;

/// What decides whether two workers pair.
pub(super) struct Partner<'a> {
    pool: &'a str,
    model: &'a str,
    profile: Profile,
    cache: &'a CacheIdentity,
    /// `None` until it is known.
    block_size: Option<usize>,
}

impl<'a> Partner<'a> {
    pub fn of(worker: &'a ConnectedWorker) -> Option<Self> {
        Some(Self {
            pool: &worker.endpoint.pool,
            model: &worker.revision.model,
            profile: worker.profile,
            cache: worker.hello.cache_identity.as_ref()?,
            block_size: worker.block_size().map(|size| size.get()),
        })
    }

    fn pairs_with(&self, other: &Self) -> bool {
        self.profile.revision == other.profile.revision
            && self.profile.kind().pairs_with(&other.profile.kind())
    }
}

/// `None` unless `pool` has prefill workers, and none of them pairs with any decode worker.
pub(super) fn pairing_problem(pool: &str, workers: &[Partner]) -> Option<String> {
    let is_prefill = |worker: &Partner| worker.profile.role == Role::Prefill;
    let prefills: Vec<&Partner> = workers
        .iter()
        .filter(|worker| worker.pool == pool && is_prefill(worker))
        .collect();
    let first = prefills.first()?;

    // One worker speaks for each decode pool.
    let mut decodes = BTreeMap::new();
    for decode in workers {
        if is_prefill(decode) || decode.model != first.model {
            continue;
        }
        if prefills.iter().any(|prefill| prefill.pairs_with(decode)) {
            return None;
        }
        decodes.entry(decode.pool).or_insert(decode);
    }
    if !first.cache.pairing_problem.is_empty() {
        return Some(first.cache.pairing_problem.clone());
    }
    if decodes.is_empty() {
        return Some(format!("no Decode or Both pool serves {}", first.model));
    }
    let reasons: Vec<String> = decodes
        .iter()
        .map(|(name, decode)| format!("pool {name} {}", difference(first, decode)))
        .collect();
    Some(reasons.join("; "))
}

/// What keeps a decode worker from pairing, as the end of a sentence about its pool.
fn difference(prefill: &Partner, decode: &Partner) -> String {
    let uses_nixl = |worker: &Partner| worker.cache.layout.contains("/nixl/");
    if prefill.profile.revision != decode.profile.revision {
        return "has another revision of the model, or another engine.kind".into();
    }
    if prefill.cache.dtype != decode.cache.dtype {
        return "has another engine.kind".into();
    }
    if !decode.cache.pairing_problem.is_empty() {
        return format!("takes no blocks: {}", decode.cache.pairing_problem);
    }
    if uses_nixl(prefill) != uses_nixl(decode) {
        return "has another engine.transfer".into();
    }
    if let Some(ours) = prefill.block_size
        && let Some(theirs) = decode.block_size
        && ours != theirs
    {
        return format!("has {theirs} tokens per block, and this pool has {ours}");
    }
    let ours = prefill.cache.tensor_ranks;
    let theirs = decode.cache.tensor_ranks;
    let can_regroup = !prefill.cache.family.is_empty() && !decode.cache.family.is_empty();
    if ours != theirs && ours > 0 && theirs > 0 && !can_regroup {
        return format!(
            "has {theirs} tensor-parallel ranks and this pool has {ours}, \
             but this model's blocks cannot be regrouped by KV head"
        );
    }
    "lays out its blocks differently: the engine's version, the device, the KV dtype, \
     the attention kernels or the pipeline stages differ"
        .into()
}

#[cfg(test)]
mod tests {
    use baton_routing::{Location, RevisionId};

    use super::*;

    fn worker<'a>(role: Role, identity: u64, cache: &'a CacheIdentity) -> Partner<'a> {
        Partner {
            pool: if role == Role::Prefill { "p" } else { "d" },
            model: "m",
            profile: Profile {
                revision: RevisionId::FIRST,
                role,
                context: 100,
                identity,
                family: None,
                pool: 0,
                serves_pulls: true,
                location: Location::default(),
            },
            cache,
            block_size: Some(16),
        }
    }

    fn cache(layout: &str, tensor_ranks: u32) -> CacheIdentity {
        CacheIdentity {
            layout: layout.into(),
            tensor_ranks,
            ..CacheIdentity::default()
        }
    }

    #[test]
    fn one_decode_worker_that_pairs_is_enough_and_only_prefill_pools_have_a_problem() {
        let cache = cache("", 1);
        let mut workers = vec![worker(Role::Prefill, 1, &cache)];
        let problem = pairing_problem("p", &workers);
        assert_eq!(problem.unwrap(), "no Decode or Both pool serves m");
        workers.push(worker(Role::Decode, 2, &cache));
        assert!(pairing_problem("p", &workers).is_some());
        assert_eq!(pairing_problem("d", &workers), None);
        workers.push(worker(Role::Both, 1, &cache));
        assert_eq!(pairing_problem("p", &workers), None);
    }

    #[test]
    fn the_problem_names_what_differs() {
        let usual = cache("vllm-v1/baton/a", 2);
        let problem = |decode: Partner| {
            pairing_problem("p", &[worker(Role::Prefill, 1, &usual), decode]).unwrap()
        };
        let with_cache = |cache: CacheIdentity| problem(worker(Role::Decode, 2, &cache));

        let mut revised = worker(Role::Decode, 1, &usual);
        revised.profile.revision = RevisionId::FIRST.next();
        assert!(problem(revised).starts_with("pool d has another revision"));
        let mut coarse = worker(Role::Decode, 2, &usual);
        coarse.block_size = Some(32);
        assert!(problem(coarse).contains("32 tokens per block, and this pool has 16"));
        assert!(with_cache(cache("vllm-v1/nixl/a", 2)).contains("engine.transfer"));
        assert!(with_cache(cache("vllm-v1/baton/b", 4)).contains("4 tensor-parallel ranks"));
        assert!(with_cache(cache("vllm-v1/baton/b", 2)).contains("the KV dtype"));
        let speculating = CacheIdentity {
            pairing_problem: "it speculates".into(),
            ..usual.clone()
        };
        assert!(with_cache(speculating).ends_with("takes no blocks: it speculates"));
    }
}
