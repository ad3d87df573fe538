//! Works out a resource's status from its Deployment and what has been found wrong.

use baton_crds::Status;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::autoscale::Sizing;
use crate::children::{Owner, image_of};
use crate::problem::{Problem, Reason};
use crate::report::{PoolReport, RouterReport};

const MAX_MESSAGE_CHARS: usize = 1000;

/// A condition's type, with what it says while it is true.
struct ConditionKind {
    name: &'static str,
    reason: &'static str,
    message: &'static str,
}

const READY: ConditionKind = ConditionKind {
    name: "Ready",
    reason: "RolledOut",
    message: "every pod runs the current spec",
};
const CACHE_AWARE_ROUTING: ConditionKind = ConditionKind {
    name: "CacheAwareRouting",
    reason: "Working",
    message: "routers know what every worker has cached",
};
const BLOCKS_MANAGED: ConditionKind = ConditionKind {
    name: "BlocksManaged",
    reason: "Working",
    message: "every worker's tiers and transfers are in use",
};
const CACHES_FIT: ConditionKind = ConditionKind {
    name: "CachesFit",
    reason: "Working",
    message: "no worker has shrunk its caches to stay within its memory limit",
};
const REPLY_FORMAT_KNOWN: ConditionKind = ConditionKind {
    name: "ReplyFormatKnown",
    reason: "Working",
    message: "the model's reasoning and tool calls, if it writes any, can be read",
};
const PAIRED: ConditionKind = ConditionKind {
    name: "Paired",
    reason: "Paired",
    message: "a decode worker can take the blocks that it computes",
};
const ENGINE_VERSION_TESTED: ConditionKind = ConditionKind {
    name: "EngineVersionTested",
    reason: "Tested",
    message: "Baton has been run with this version of the engine",
};
const ADAPTERS_LOADED: ConditionKind = ConditionKind {
    name: "AdaptersLoaded",
    reason: "Working",
    message: "every worker's engine has accepted its adapters",
};
const CANARY_IN_FORCE: ConditionKind = ConditionKind {
    name: "CanaryInForce",
    reason: "Working",
    message: "routers send it the share that spec.canary asks for",
};
const KEYS_VALID: ConditionKind = ConditionKind {
    name: "KeysValid",
    reason: "Working",
    message: "the keys' Secret and the tenants are in force",
};
const IMAGE_CURRENT: ConditionKind = ConditionKind {
    name: "ImageCurrent",
    reason: "Current",
    message: "its pods get the operator's image",
};
const AUTOSCALED: ConditionKind = ConditionKind {
    name: "Autoscaled",
    reason: "Working",
    message: "its size follows its load",
};
/// Flux and Helm read these two, as the kstatus convention has it. They wait for the first, and give
/// up on the second.
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";

/// What a reconcile has learnt about a resource.
pub struct Findings<'a> {
    pub deployment: Option<&'a Deployment>,
    pub commit: Option<String>,
    /// What its pods would run if they were made now, and it pinned none.
    pub operator_image: String,
    pub why_not_ready: Option<Problem>,
    /// For a pool with `autoscaling`.
    pub sizing: Option<Sizing>,
    /// For a pool: whether no pod of its Router answers.
    pub lacks_router: bool,
    pub report: Option<PoolReport>,
    pub router_report: Option<RouterReport>,
}

pub fn build<K: Owner>(resource: &K, findings: Findings, now: jiff::Timestamp) -> Status {
    let deployment = findings.deployment;
    let counts = deployment
        .and_then(|deployment| deployment.status.clone())
        .unwrap_or_default();
    let replicas = counts.replicas.unwrap_or(0);
    let generation = resource.meta().generation.unwrap_or(0);
    let earlier = conditions_of(resource);
    let condition = |kind: ConditionKind, problem: Option<Problem>| {
        let mut condition = Condition {
            type_: kind.name.into(),
            status: "True".into(),
            reason: kind.reason.into(),
            message: kind.message.into(),
            observed_generation: Some(generation),
            last_transition_time: Time(now),
        };
        if let Some(problem) = problem {
            condition.status = "False".into();
            condition.reason = problem.reason.to_string();
            condition.message = problem.message.chars().take(MAX_MESSAGE_CHARS).collect();
        }
        let is_same = |old: &&Condition| old.type_ == kind.name && old.status == condition.status;
        if let Some(unchanged) = earlier.iter().find(is_same) {
            condition.last_transition_time = unchanged.last_transition_time.clone();
        }
        condition
    };

    let is_stalled = findings
        .why_not_ready
        .as_ref()
        .is_some_and(|problem| problem.is_lasting);
    let router_is_missing = findings
        .why_not_ready
        .as_ref()
        .is_some_and(|problem| problem.reason == Reason::RouterNotFound);
    let ready = condition(READY, findings.why_not_ready);
    let mut status = Status {
        observed_generation: generation,
        desired_replicas: Some(resource.scaling().replicas),
        replicas,
        ready_replicas: counts.ready_replicas.unwrap_or(0),
        selector: resource.selector(),
        image: deployment.and_then(image_of).unwrap_or_default(),
        commit: findings.commit,
        conditions: vec![ready.clone()],
        ..Status::default()
    };
    if let Some(report) = findings.report {
        let conditions = &mut status.conditions;
        if let Some(percent) = resource.canary_percent() {
            conditions.push(condition(CANARY_IN_FORCE, report.canary_problem(percent)));
        }
        conditions.push(condition(CACHE_AWARE_ROUTING, report.routing));
        conditions.push(condition(BLOCKS_MANAGED, report.blocks));
        if let Some(pairing) = report.pairing {
            conditions.push(condition(PAIRED, pairing.problem));
        }
        if let Some(version) = report.engine_version {
            conditions.push(condition(ENGINE_VERSION_TESTED, version.problem));
        }
        if let Some(adapters) = report.adapters {
            conditions.push(condition(ADAPTERS_LOADED, adapters.problem));
        }
        if let Some(front_end) = report.front_end {
            // A router that names no front end is too old to pass this on.
            conditions.push(condition(CACHES_FIT, report.memory));
            conditions.push(condition(REPLY_FORMAT_KNOWN, front_end.problem));
            status.front_end = Some(front_end.name);
            status.front_end_reason = front_end.reason;
            status.reply_format = front_end.reply_format;
        }
    } else if let Some(report) = findings.router_report {
        if let Some(keys) = report.keys {
            status.conditions.push(condition(KEYS_VALID, keys.problem));
        } else if resource.uses_tenants() {
            let problem = Problem::new(Reason::RouterTooOld, "this image ignores spec.tenants");
            status.conditions.push(condition(KEYS_VALID, Some(problem)));
        }
    } else if replicas > 0
        && let Some(earlier) = resource.status()
    {
        // No router has been asked yet, or none answers.
        keep_what_routers_said(earlier, &mut status);
    }
    if resource.is_pool()
        && let Some(problem) = why_unrouted(
            findings.lacks_router || router_is_missing,
            status.ready_replicas,
        )
    {
        let unrouted = condition(CACHE_AWARE_ROUTING, Some(problem));
        match status
            .conditions
            .iter_mut()
            .find(|known| known.type_ == unrouted.type_)
        {
            Some(known) => *known = unrouted,
            None => status.conditions.push(unrouted),
        }
    }
    if !status.image.is_empty() {
        let skew = image_skew(resource, &status.image, &findings.operator_image);
        status.conditions.push(condition(IMAGE_CURRENT, skew));
    }
    if let Some(sizing) = findings.sizing {
        status
            .conditions
            .push(condition(AUTOSCALED, sizing.problem));
    }
    if ready.status == "False" {
        status.conditions.push(Condition {
            type_: if is_stalled { STALLED } else { RECONCILING }.into(),
            status: "True".into(),
            ..ready
        });
    }
    status
}

/// Whatever routers have said before.
fn why_unrouted(lacks_router: bool, ready_workers: i32) -> Option<Problem> {
    if ready_workers == 0 {
        Some(Problem::new(Reason::NoWorkers, "it has no ready worker"))
    } else {
        lacks_router.then(|| Problem::new(Reason::NoRouter, "no pod of its Router answers"))
    }
}

fn image_skew<K: Owner>(resource: &K, image: &str, operator_image: &str) -> Option<Problem> {
    let (reason, remedy) = match resource.pinned_image() {
        _ if image == operator_image => return None,
        Some(_) => (Reason::ImagePinned, "remove spec.image"),
        None => (Reason::NotUpgraded, "set the chart's upgradePods"),
    };
    let message =
        format!("it runs {image}, and the operator's is {operator_image}; to upgrade, {remedy}");
    Some(Problem::new(reason, message))
}

fn keep_what_routers_said(earlier: &Status, status: &mut Status) {
    for condition in &earlier.conditions {
        let own = [
            READY.name,
            IMAGE_CURRENT.name,
            AUTOSCALED.name,
            RECONCILING,
            STALLED,
        ];
        if !own.contains(&condition.type_.as_str()) {
            status.conditions.push(condition.clone());
        }
    }
    status.front_end = earlier.front_end.clone();
    status.front_end_reason = earlier.front_end_reason.clone();
    status.reply_format = earlier.reply_format.clone();
}

/// The commit that the resource's status shows now.
pub fn commit_of<K: Owner>(resource: &K) -> Option<String> {
    resource.status()?.commit.clone()
}

/// The conditions of a new `status` that deserve an Event: those whose reason has changed, unless
/// the change is routine.
pub fn notable_changes<'a, K: Owner>(resource: &K, status: &'a Status) -> Vec<&'a Condition> {
    let earlier = conditions_of(resource);
    let is_notable = |new: &&Condition| {
        let is_known = earlier
            .iter()
            .any(|old| old.type_ == new.type_ && old.reason == new.reason);
        // `Ready` tells of whatever is wrong in these cases.
        let routine = [Reason::Progressing, Reason::NoWorkers, Reason::NoRouter];
        let is_routine = routine
            .iter()
            .any(|reason| new.reason == reason.to_string())
            || (new.status == "True" && new.type_ != READY.name);
        !is_known && !is_routine
    };
    status.conditions.iter().filter(is_notable).collect()
}

fn conditions_of<K: Owner>(resource: &K) -> &[Condition] {
    match resource.status() {
        Some(status) => &status.conditions,
        None => &[],
    }
}

#[cfg(test)]
mod tests {
    use baton_crds::WorkerPool;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::report::reports_by_pool;

    /// Of the pool `p`, which has a pod. `topology` is null if no router answers.
    fn status(earlier: Option<Status>, topology: Value) -> Status {
        let spec = json!({"router": "r", "model": {"name": "m"}});
        let pool = json!({"metadata": {"name": "p"}, "spec": spec, "status": earlier});
        let pool: WorkerPool = from_value(pool).unwrap();
        let deployment =
            from_value(json!({"status": {"replicas": 1, "readyReplicas": 1}})).unwrap();
        let topology: Option<_> = from_value(topology).unwrap();
        let findings = Findings {
            deployment: Some(&deployment),
            commit: None,
            operator_image: String::new(),
            why_not_ready: None,
            lacks_router: false,
            sizing: None,
            router_report: None,
            report: topology.and_then(|topology| reports_by_pool(&topology).remove("p")),
        };
        build(&pool, findings, jiff::Timestamp::UNIX_EPOCH)
    }

    fn describe(status: &Status, kind: &str) -> Option<String> {
        let found = status.conditions.iter().find(|found| found.type_ == kind)?;
        let Condition {
            status,
            reason,
            message,
            ..
        } = found;
        Some(format!("{status} {reason}: {message}"))
    }

    #[test]
    fn a_pool_shows_its_front_end_and_keeps_it_while_no_router_answers() {
        let topology = json!({"workers": [
            {"pool": "p", "state": "Draining", "front_end": "Baton", "reply_format": "hermes"},
            {
                "pool": "p", "state": "Ready", "front_end": "Engine",
                "front_end_reason": "ids differ", "reply_format": "unknown",
                "reply_format_problem": "name a parser",
            },
        ]});
        let shown = status(None, topology);
        assert_eq!(shown.front_end.as_deref(), Some("Engine"));
        assert_eq!(shown.front_end_reason.as_deref(), Some("ids differ"));
        assert_eq!(shown.reply_format.as_deref(), Some("unknown"));
        assert_eq!(
            describe(&shown, "ReplyFormatKnown").unwrap(),
            "False ReplyFormatUnknown: name a parser"
        );
        assert_eq!(status(Some(shown.clone()), Value::Null), shown);
    }

    #[test]
    fn a_prefill_pool_says_why_nothing_pairs_with_it() {
        let paired = |role: &str, problem: Option<&str>| {
            let topology = json!({
                "pools": [{"name": "p", "role": role, "pairing_problem": problem}],
                "workers": [{"pool": "p", "state": "Ready", "front_end": "Baton"}],
            });
            describe(&status(None, topology), "Paired")
        };
        let unpaired = paired("Prefill", Some("other block size")).unwrap();
        assert_eq!(unpaired, "False NoDecodePool: other block size");
        assert!(paired("Prefill", None).unwrap().starts_with("True Paired"));
        assert_eq!(paired("Decode", None), None);
    }

    #[test]
    fn an_engine_version_that_has_not_been_run_is_named_and_leaves_the_pool_ready() {
        let with_engine = |engine: Option<&str>, problem: Option<&str>| {
            let worker =
                json!({"id": "w", "pool": "p", "engine": engine, "engine_problem": problem});
            status(None, json!({"workers": [worker]}))
        };
        let tested = |status: &Status| describe(status, "EngineVersionTested");
        let untested = with_engine(Some("vLLM 0.9"), Some("it runs vLLM 0.9"));
        assert_eq!(
            tested(&untested).unwrap(),
            "False UntestedVersion: pod w: it runs vLLM 0.9"
        );
        assert!(describe(&untested, "Ready").unwrap().starts_with("True"));
        let usual = with_engine(Some("vLLM 0.35.0"), None);
        assert!(tested(&usual).unwrap().starts_with("True"));
        assert_eq!(tested(&with_engine(None, None)), None);
    }

    #[test]
    fn a_router_of_the_first_release_adds_nothing_to_a_status() {
        let topology = json!({
            "pools": [{"name": "p", "role": "Prefill"}],
            "workers": [{"pool": "p", "role": "Prefill", "state": "Ready"}],
        });
        let shown = status(None, topology);
        let kinds: Vec<_> = shown.conditions.iter().map(|found| &found.type_).collect();
        assert_eq!(kinds, ["Ready", "CacheAwareRouting", "BlocksManaged"]);
        let written = json!(shown);
        for field in ["commit", "frontEnd", "frontEndReason", "replyFormat"] {
            assert!(written.get(field).is_none(), "{field}");
        }
    }

    #[test]
    fn a_lasting_problem_stalls_and_nothing_is_routed_without_a_worker_or_a_router() {
        let working = status(None, json!({"workers": [{"pool": "p"}]}));
        let spec = json!({"router": "r", "model": {"name": "m"}});
        let pool: WorkerPool =
            from_value(json!({"metadata": {"name": "p"}, "spec": spec, "status": working}))
                .unwrap();
        for (ready, is_lasting, reason) in
            [(0, true, "False NoWorkers"), (1, false, "False NoRouter")]
        {
            let deployment =
                from_value(json!({"status": {"replicas": 1, "readyReplicas": ready}})).unwrap();
            let findings = Findings {
                deployment: Some(&deployment),
                commit: None,
                operator_image: String::new(),
                why_not_ready: Some(Problem::new(Reason::Crashed, "").lasting_if(is_lasting)),
                sizing: None,
                lacks_router: true,
                report: None,
                router_report: None,
            };
            let shown = build(&pool, findings, jiff::Timestamp::UNIX_EPOCH);
            assert!(
                describe(&shown, "CacheAwareRouting")
                    .unwrap()
                    .starts_with(reason)
            );
            assert_eq!(describe(&shown, "Stalled").is_some(), is_lasting);
            assert_eq!(describe(&shown, "Reconciling").is_some(), !is_lasting);
        }
    }
}
