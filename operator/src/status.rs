//! Works out a resource's status from its Deployment and what has been found wrong.

use baton_crds::Status;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::build::{Workload, image_of};
use crate::observe::Findings;

const MAX_MESSAGE_CHARS: usize = 1000;
/// The condition that Flux and Helm read, as the kstatus convention has it.
const RECONCILING: &str = "Reconciling";

/// Why a condition is false.
#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub reason: &'static str,
    pub message: String,
}

pub fn build<K: Workload>(
    resource: &K,
    deployment: Option<&Deployment>,
    problem: Option<Problem>,
    findings: Option<Findings>,
    now: jiff::Timestamp,
) -> Status {
    let counts = deployment
        .and_then(|deployment| deployment.status.clone())
        .unwrap_or_default();
    let generation = resource.meta().generation.unwrap_or(0);
    let earlier = resource
        .status()
        .map_or(&[][..], |status| &status.conditions);
    let condition = |kind: &str, problem: Option<Problem>, reason, message: &str| {
        let holds = if problem.is_none() { "True" } else { "False" };
        let Problem { reason, message } = problem.unwrap_or(Problem {
            reason,
            message: message.into(),
        });
        let unchanged = earlier
            .iter()
            .find(|old| old.type_ == kind && old.status == holds);
        Condition {
            type_: kind.into(),
            status: holds.into(),
            reason: reason.into(),
            message: message.chars().take(MAX_MESSAGE_CHARS).collect(),
            observed_generation: Some(generation),
            last_transition_time: unchanged
                .map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    };
    let mut conditions = vec![condition(
        "Ready",
        problem,
        "RolledOut",
        "every pod runs the current spec",
    )];
    match findings {
        Some(Findings { routing, blocks }) => conditions.extend([
            condition(
                "CacheAwareRouting",
                routing,
                "Working",
                "routers know what every worker has cached",
            ),
            condition(
                "BlocksManaged",
                blocks,
                "Working",
                "every worker's tiers and transfers are in use",
            ),
        ]),
        // No router has been asked yet, or none answers. What was last known stands.
        None if counts.replicas > Some(0) => conditions.extend(
            earlier
                .iter()
                .filter(|old| !["Ready", RECONCILING].contains(&old.type_.as_str()))
                .cloned(),
        ),
        None => {}
    }
    if conditions[0].status == "False" {
        conditions.push(Condition {
            type_: RECONCILING.into(),
            status: "True".into(),
            ..conditions[0].clone()
        });
    }
    Status {
        observed_generation: generation,
        replicas: counts.replicas.unwrap_or(0),
        ready_replicas: counts.ready_replicas.unwrap_or(0),
        selector: resource.selector(),
        image: deployment.and_then(image_of::<K>).unwrap_or_default(),
        conditions,
    }
}
