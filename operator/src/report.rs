//! Sums up what a router says about itself, and about each pool's workers.

use std::collections::BTreeMap;

use baton_protocol::topology::{Role, RoutedBy, Tenants, Topology, Worker, WorkerState};

use crate::problem::{Problem, Reason};

/// Each problem is the first of its kind among the pool's workers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PoolReport {
    pub routing: Option<Problem>,
    pub blocks: Option<Problem>,
    pub memory: Option<Problem>,
    /// `None` from a router of the first release.
    pub front_end: Option<FrontEndReport>,
    /// Only for a Prefill pool.
    pub pairing: Option<Check>,
    /// Only for a pool with an external engine.
    pub engine_version: Option<Check>,
    /// Only for a pool whose workers have adapters.
    pub adapters: Option<Check>,
    /// The share that the router gives it.
    pub canary_percent: Option<u8>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RouterReport {
    /// `None` without API keys, and from a router of the first release.
    pub keys: Option<Check>,
}

/// The outcome of a check that applies to only some pools.
#[derive(Debug, Clone, PartialEq)]
pub struct Check {
    pub problem: Option<Problem>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FrontEndReport {
    pub name: String,
    pub reason: Option<String>,
    pub reply_format: Option<String>,
    pub problem: Option<Problem>,
}

pub fn report_of_router(topology: &Topology) -> RouterReport {
    RouterReport {
        keys: topology.tenants.as_ref().map(|tenants| Check {
            problem: keys_problem(tenants),
        }),
    }
}

impl PoolReport {
    pub fn canary_problem(&self, wanted_percent: u8) -> Option<Problem> {
        if self.canary_percent == Some(wanted_percent) {
            None
        } else if self.front_end.is_none() {
            let message = "its Router's image ignores spec.canary, and uses it as any other pool";
            Some(Problem::new(Reason::RouterTooOld, message))
        } else {
            Some(Problem::new(
                Reason::Progressing,
                "routers have yet to confirm its share",
            ))
        }
    }
}

fn keys_problem(tenants: &Tenants) -> Option<Problem> {
    if let Some(cause) = &tenants.secret_problem {
        let message = format!("the keys' Secret is not in force, since {cause}");
        return Some(Problem::new(Reason::SecretInvalid, message));
    }
    // It may be a misspelt name, and the real tenant then has no limits.
    let name = &tenants.all.iter().find(|tenant| tenant.keys == 0)?.name;
    let message = format!("spec.tenants lists {name}, which has no key in the Secret");
    Some(Problem::new(Reason::TenantWithoutKey, message))
}

pub fn reports_by_pool(topology: &Topology) -> BTreeMap<String, PoolReport> {
    let mut pools = BTreeMap::<String, Vec<&Worker>>::new();
    for worker in &topology.workers {
        pools.entry(worker.pool.clone()).or_default().push(worker);
    }
    let mut reports = BTreeMap::new();
    for (name, workers) in pools {
        let pool = topology.pools.iter().find(|pool| pool.name == name);
        let report = PoolReport {
            canary_percent: pool.and_then(|pool| pool.canary_percent),
            routing: workers.iter().copied().find_map(routing_problem),
            blocks: workers.iter().copied().find_map(block_problem),
            memory: workers.iter().find_map(|worker| {
                Some(Problem::of_pod(
                    &worker.id,
                    Reason::MemoryLimit,
                    worker.memory_problem.as_ref()?,
                ))
            }),
            front_end: front_end(&workers),
            pairing: pairing(topology, &name, &workers),
            engine_version: engine_version(&workers),
            adapters: adapters(topology, &name, &workers),
        };
        reports.insert(name, report);
    }
    reports
}

/// Workers differ only in a rollout. One that stays then speaks for the pool.
fn front_end(workers: &[&Worker]) -> Option<FrontEndReport> {
    let staying = workers
        .iter()
        .find(|worker| worker.state != WorkerState::Draining);
    let worker = staying.or(workers.first())?;
    let cause = worker.reply_format_problem.as_ref();
    Some(FrontEndReport {
        name: worker.front_end.as_ref()?.to_string(),
        reason: worker.front_end_reason.clone(),
        reply_format: Some(worker.reply_format.clone()).filter(|name| !name.is_empty()),
        problem: cause.map(|cause| Problem::new(Reason::ReplyFormatUnknown, cause)),
    })
}

fn pairing(topology: &Topology, name: &str, workers: &[&Worker]) -> Option<Check> {
    let pool = topology.pools.iter().find(|pool| pool.name == name)?;
    // A router that names no front end is too old to look for a pairing problem.
    let has_looked = workers.iter().any(|worker| worker.front_end.is_some());
    if pool.role != Role::Prefill || !has_looked {
        return None;
    }
    let cause = pool.pairing_problem.as_ref();
    Some(Check {
        problem: cause.map(|cause| Problem::new(Reason::NoDecodePool, cause)),
    })
}

fn engine_version(workers: &[&Worker]) -> Option<Check> {
    if workers.iter().all(|worker| worker.engine.is_none()) {
        return None;
    }
    let problem = workers.iter().find_map(|worker| {
        let cause = worker.engine_problem.as_ref()?;
        Some(Problem::of_pod(&worker.id, Reason::UntestedVersion, cause))
    });
    Some(Check { problem })
}

/// It names every adapter that fails, with one worker's cause for each.
fn adapters(topology: &Topology, name: &str, workers: &[&Worker]) -> Option<Check> {
    let mut adapters = workers
        .iter()
        .flat_map(|worker| &worker.adapters)
        .peekable();
    adapters.peek()?;
    let failed = adapters.filter(|adapter| !adapter.problem.is_empty());
    let causes: BTreeMap<&str, &str> = failed
        .map(|adapter| (&*adapter.name, &*adapter.problem))
        .collect();
    let pool = topology.pools.iter().find(|pool| pool.name == name);
    let clash = pool.and_then(|pool| pool.adapter_problem.as_ref());
    let mut problem = clash.map(|clash| Problem::new(Reason::AdapterNameTaken, clash));
    if !causes.is_empty() {
        // The names come first, since a long message is cut.
        let names = Vec::from_iter(causes.keys().copied()).join(", ");
        let each = Vec::from_iter(
            causes
                .iter()
                .map(|(name, cause)| format!("{name}: {cause}")),
        );
        let message = format!("cannot load {names} ({})", each.join("; "));
        problem = Some(Problem::new(Reason::AdapterFailed, message));
    }
    Some(Check { problem })
}

fn routing_problem(worker: &Worker) -> Option<Problem> {
    match &worker.routed_by {
        RoutedBy::LoadAlone { cause } => {
            Some(Problem::of_pod(&worker.id, Reason::RoutedByLoad, cause))
        }
        RoutedBy::CacheAndLoad | RoutedBy::Other(_) => None,
    }
}

fn block_problem(worker: &Worker) -> Option<Problem> {
    if let Some(cause) = &worker.block_problem {
        return Some(Problem::of_pod(
            &worker.id,
            Reason::LayoutUnsupported,
            cause,
        ));
    }
    for tier in &worker.tiers {
        if let Some(problem) = &tier.problem {
            let cause = format!("the {} tier is degraded: {problem}", tier.name);
            return Some(Problem::of_pod(&worker.id, Reason::TierDegraded, &cause));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn one_workers_problem_is_its_pools() {
        let topology = json!({"workers": [
            {
                "id": "a-0", "pool": "a", "routed_by": "cache and load",
                "tiers": {"host": {"problem": null}},
            },
            {
                "id": "b-0", "pool": "b", "routed_by": "load alone: no events",
                "block_problem": "two groups",
            },
            {"id": "b-1", "pool": "b", "routed_by": "cache and load"},
        ]});
        let found = reports_by_pool(&from_value(topology).unwrap());
        assert_eq!(found["a"], PoolReport::default());
        let expected = PoolReport {
            routing: Some(Problem::new(Reason::RoutedByLoad, "pod b-0: no events")),
            blocks: Some(Problem::new(
                Reason::LayoutUnsupported,
                "pod b-0: two groups",
            )),
            ..PoolReport::default()
        };
        assert_eq!(found["b"], expected);
    }
}
