//! Works out a resource's status from its Deployment and pods.

use baton_crds::Status;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::ResourceExt;

use crate::build::{IMAGE_ANNOTATION, Workload};
use crate::observe::Findings;

const MAX_MESSAGE_CHARS: usize = 1000;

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
    let counts = deployment.and_then(|deployment| deployment.status.clone()).unwrap_or_default();
    let generation = resource.meta().generation.unwrap_or(0);
    let earlier = resource.status().map_or(&[][..], |status| &status.conditions);
    let condition = |kind: &str, problem: Option<Problem>, reason, message: &str| {
        let holds = if problem.is_none() { "True" } else { "False" };
        let Problem { reason, message } = problem.unwrap_or(Problem { reason, message: message.into() });
        let unchanged = earlier.iter().find(|old| old.type_ == kind && old.status == holds);
        Condition {
            type_: kind.into(),
            status: holds.into(),
            reason: reason.into(),
            message: message.chars().take(MAX_MESSAGE_CHARS).collect(),
            observed_generation: Some(generation),
            last_transition_time: unchanged.map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    };
    let mut conditions = vec![condition("Ready", problem, "RolledOut", "every pod runs the current spec")];
    match findings {
        Some(Findings { routing, blocks }) => conditions.extend([
            condition("CacheAwareRouting", routing, "Working", "routers know what every worker has cached"),
            condition("BlocksManaged", blocks, "Working", "every worker's tiers and transfers are in use"),
        ]),
        // No router has been asked yet, or none answers. What was last known stands.
        None if counts.replicas > Some(0) => {
            conditions.extend(earlier.iter().filter(|old| old.type_ != "Ready").cloned())
        }
        None => {}
    }
    Status {
        observed_generation: generation,
        replicas: counts.replicas.unwrap_or(0),
        ready_replicas: counts.ready_replicas.unwrap_or(0),
        selector: resource.selector(),
        image: deployment
            .and_then(|deployment| deployment.annotations().get(IMAGE_ANNOTATION))
            .cloned()
            .unwrap_or_default(),
        conditions,
    }
}

fn desired(deployment: &Deployment) -> i32 {
    deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
}

pub fn has_rolled_out(deployment: &Deployment) -> bool {
    deployment.status.as_ref().is_some_and(|status| {
        let counts = [status.replicas, status.updated_replicas, status.available_replicas];
        status.observed_generation >= deployment.metadata.generation
            && counts.iter().all(|count| count.unwrap_or(0) == desired(deployment))
    })
}

pub fn why_not_rolled_out(deployment: &Deployment, pods: &[Pod]) -> Problem {
    let status = deployment.status.clone().unwrap_or_default();
    let refused = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True");
    let refused = refused
        .map(|condition| Problem { reason: "PodsRefused", message: condition.message.clone().unwrap_or_default() });
    let stuck = || pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).find_map(why_stuck);
    refused.or_else(stuck).unwrap_or_else(|| {
        let [updated, available] = [status.updated_replicas, status.available_replicas].map(Option::unwrap_or_default);
        let message = format!("{} pods wanted, {updated} up to date, {available} available", desired(deployment));
        Problem { reason: "Progressing", message }
    })
}

fn why_stuck(pod: &Pod) -> Option<Problem> {
    let status = pod.status.as_ref()?;
    let problem = |reason, detail: Option<&str>| {
        Some(Problem { reason, message: format!("pod {}: {}", pod.name_any(), detail?) })
    };
    if let Some(condition) =
        status.conditions.iter().flatten().find(|condition| condition.reason.as_deref() == Some("Unschedulable"))
    {
        return problem("Unschedulable", condition.message.as_deref());
    }
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    containers.filter(|container| !container.ready).find_map(|container| {
        let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
        let crash =
            [&container.state, &container.last_state].into_iter().find_map(|state| state.as_ref()?.terminated.as_ref());
        match waiting.and_then(|waiting| waiting.reason.as_deref()) {
            Some(reason) if reason.contains("Image") => problem("ImagePullFailed", waiting?.message.as_deref()),
            Some("CreateContainerConfigError") => problem("ContainerConfigInvalid", waiting?.message.as_deref()),
            _ => {
                // The message is the end of the log, where a failing `baton` prints its cause.
                let crash = crash.filter(|crash| crash.exit_code != 0)?;
                let cause = crash.message.iter().flat_map(|log| log.lines()).rfind(|line| line.starts_with("error: "));
                problem("Crashed", cause.or(crash.reason.as_deref()))
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn deployment(observed: i64, [replicas, updated, available]: [i32; 3]) -> Deployment {
        let status = json!({"observedGeneration": observed, "replicas": replicas, "updatedReplicas": updated, "availableReplicas": available});
        from_value(json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": status})).unwrap()
    }

    #[test]
    fn a_rollout_is_over_only_when_all_pods_are_new_and_available() {
        assert!(has_rolled_out(&deployment(2, [2, 2, 2])));
        for unfinished in
            [deployment(1, [2, 2, 2]), deployment(2, [3, 2, 2]), deployment(2, [2, 1, 2]), deployment(2, [2, 2, 1])]
        {
            assert!(!has_rolled_out(&unfinished));
        }
    }

    #[test]
    fn the_cause_comes_from_the_pod() {
        let cause = |status: Value| {
            let pod = from_value(json!({"metadata": {"name": "p"}, "status": status})).unwrap();
            let Problem { reason, message } = why_not_rolled_out(&deployment(2, [2, 2, 1]), &[pod]);
            format!("{reason}: {message}")
        };
        let unschedulable =
            json!({"conditions": [{"reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu"}]});
        assert_eq!(cause(unschedulable), "Unschedulable: pod p: Insufficient nvidia.com/gpu");
        let pull = json!({"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}}]});
        assert_eq!(cause(pull), "ImagePullFailed: pod p: not found");
        let crash = json!({"containerStatuses": [{"lastState": {"terminated": {"exitCode": 1, "message": "INFO hi\nerror: no model\n"}}}]});
        assert_eq!(cause(crash), "Crashed: pod p: error: no model");
        assert_eq!(cause(json!({})), "Progressing: 2 pods wanted, 2 up to date, 1 available");
    }
}
