//! Finds why a Deployment has not rolled out.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ContainerStatus, Event, Pod, PodStatus};
use kube::ResourceExt;

use crate::status::Problem;

pub const PROGRESSING: &str = "Progressing";
/// 128, plus the number of SIGKILL.
const KILLED_EXIT_CODE: i32 = 137;

fn desired(deployment: &Deployment) -> i32 {
    deployment
        .spec
        .as_ref()
        .and_then(|spec| spec.replicas)
        .unwrap_or(1)
}

pub fn has_rolled_out(deployment: &Deployment) -> bool {
    deployment.status.as_ref().is_some_and(|status| {
        let counts = [
            status.replicas,
            status.updated_replicas,
            status.available_replicas,
        ];
        status.observed_generation >= deployment.metadata.generation
            && counts
                .iter()
                .all(|count| count.unwrap_or(0) == desired(deployment))
    })
}

/// A volume that cannot be mounted shows only in Events.
pub fn is_being_created(pod: &Pod) -> bool {
    let statuses = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten());
    let mut reasons = statuses.filter_map(|container| {
        container
            .state
            .as_ref()?
            .waiting
            .as_ref()?
            .reason
            .as_deref()
    });
    reasons.any(|reason| matches!(reason, "ContainerCreating" | "PodInitializing"))
}

pub fn why_not_rolled_out(
    deployment: &Deployment,
    pods: &[Pod],
    failed_mounts: &[Event],
) -> Problem {
    let status = deployment.status.clone().unwrap_or_default();
    let refused = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True");
    let refused = refused.map(|condition| Problem {
        reason: "PodsRefused",
        message: condition.message.clone().unwrap_or_default(),
    });
    let stuck = || {
        pods.iter()
            .filter(|pod| pod.metadata.deletion_timestamp.is_none())
            .find_map(why_stuck)
    };
    let unmounted = || {
        let concerns = |event: &&Event| {
            pods.iter()
                .any(|pod| is_being_created(pod) && pod.uid() == event.involved_object.uid)
        };
        Some(Problem {
            reason: "VolumeMissing",
            message: failed_mounts.iter().find(concerns)?.message.clone()?,
        })
    };
    refused
        .or_else(|| stuck().map(|problem| blame_the_surge(problem, deployment)))
        .or_else(unmounted)
        .unwrap_or_else(|| {
            let [updated, available] =
                [status.updated_replicas, status.available_replicas].map(Option::unwrap_or_default);
            let message = format!(
                "{} pods wanted, {updated} up to date, {available} available",
                desired(deployment)
            );
            Problem {
                reason: PROGRESSING,
                message,
            }
        })
}

/// An old pod holds the GPU that its replacement waits for.
fn blame_the_surge(problem: Problem, deployment: &Deployment) -> Problem {
    let has_surged = deployment.status.as_ref().is_some_and(|status| {
        status.replicas > status.updated_replicas && status.ready_replicas > Some(0)
    });
    if !(has_surged
        && problem.reason == "Unschedulable"
        && problem.message.contains("Insufficient nvidia.com/gpu"))
    {
        return problem;
    }
    let advice = "there is no spare GPU for a new pod; set spec.rollout.maxUnavailable to 1 so that an old one goes first";
    Problem {
        reason: "NoSpareGpu",
        message: format!("{advice} ({})", problem.message),
    }
}

fn why_stuck(pod: &Pod) -> Option<Problem> {
    let status = pod.status.as_ref()?;
    let problem = |reason, detail: Option<&str>| {
        Some(Problem {
            reason,
            message: format!("pod {}: {}", pod.name_any(), detail?),
        })
    };
    if let Some(condition) = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.reason.as_deref() == Some("Unschedulable"))
    {
        return problem("Unschedulable", condition.message.as_deref());
    }
    let containers = status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses)
        .flatten();
    containers
        .filter(|container| !container.ready)
        .find_map(|container| {
            if has_stopped_being_ready(container, status) {
                let detail = format!(
                    "its container {} was ready, and now fails its readiness probe",
                    container.name
                );
                return problem("Unresponsive", Some(&detail));
            }
            let waiting = container
                .state
                .as_ref()
                .and_then(|state| state.waiting.as_ref());
            let crash = [&container.state, &container.last_state]
                .into_iter()
                .find_map(|state| state.as_ref()?.terminated.as_ref());
            match waiting.and_then(|waiting| waiting.reason.as_deref()) {
                Some(reason) if reason.contains("Image") => {
                    problem("ImagePullFailed", waiting?.message.as_deref())
                }
                Some("CreateContainerConfigError") => {
                    problem("ContainerConfigInvalid", waiting?.message.as_deref())
                }
                _ => {
                    // The message is the end of the log, where a failing `baton` prints its cause.
                    let crash = crash.filter(|crash| crash.exit_code != 0)?;
                    let cause = crash
                        .message
                        .iter()
                        .flat_map(|log| log.lines())
                        .rfind(|line| line.starts_with("error: "));
                    let was_killed = crash.exit_code == KILLED_EXIT_CODE
                        && crash.reason.as_deref() != Some("OOMKilled");
                    let killed = "it was killed, as happens when it fails its liveness probe";
                    let cause = cause.or(was_killed.then_some(killed));
                    problem("Crashed", cause.or(crash.reason.as_deref()))
                }
            }
        })
}

/// Whether the pod turned unready after this container had started. A container that is still
/// starting belongs to a pod that has been unready since before that.
fn has_stopped_being_ready(container: &ContainerStatus, pod: &PodStatus) -> bool {
    let running = container
        .state
        .as_ref()
        .and_then(|state| state.running.as_ref());
    let Some(started_at) = running.and_then(|running| running.started_at.as_ref()) else {
        return false;
    };
    pod.conditions.iter().flatten().any(|condition| {
        condition.type_ == "Ready"
            && condition.status == "False"
            && condition.last_transition_time.as_ref() > Some(started_at)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn deployment(observed: i64, [replicas, updated, available]: [i32; 3]) -> Deployment {
        let status = json!({"observedGeneration": observed, "replicas": replicas, "updatedReplicas": updated, "availableReplicas": available});
        from_value(
            json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": status}),
        )
        .unwrap()
    }

    #[test]
    fn a_rollout_is_over_only_when_all_pods_are_new_and_available() {
        assert!(has_rolled_out(&deployment(2, [2, 2, 2])));
        for unfinished in [
            deployment(1, [2, 2, 2]),
            deployment(2, [3, 2, 2]),
            deployment(2, [2, 1, 2]),
            deployment(2, [2, 2, 1]),
        ] {
            assert!(!has_rolled_out(&unfinished));
        }
    }

    #[test]
    fn the_cause_comes_from_the_pod() {
        let cause = |status: Value| {
            let pod = from_value(json!({"metadata": {"name": "p"}, "status": status})).unwrap();
            let Problem { reason, message } =
                why_not_rolled_out(&deployment(2, [2, 2, 1]), &[pod], &[]);
            format!("{reason}: {message}")
        };
        let unschedulable = json!({"conditions": [{"reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu"}]});
        assert_eq!(
            cause(unschedulable),
            "Unschedulable: pod p: Insufficient nvidia.com/gpu"
        );
        let pull = json!({"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}}]});
        assert_eq!(cause(pull), "ImagePullFailed: pod p: not found");
        let crash = json!({"containerStatuses": [{"lastState": {"terminated": {"exitCode": 1, "message": "INFO hi\nerror: no model\n"}}}]});
        assert_eq!(cause(crash), "Crashed: pod p: error: no model");
        let unready_since = |time: &str, last_state: Value| {
            json!({
                "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": time}],
                "containerStatuses": [{
                    "name": "worker",
                    "state": {"running": {"startedAt": "2030-01-01T10:00:00Z"}},
                    "lastState": last_state,
                }],
            })
        };
        let killed = json!({"terminated": {"exitCode": 137, "reason": "Error"}});
        assert_eq!(
            cause(unready_since("2030-01-01T11:00:00Z", killed.clone())),
            "Unresponsive: pod p: its container worker was ready, and now fails its readiness probe"
        );
        assert_eq!(
            cause(unready_since("2030-01-01T09:59:00Z", killed)),
            "Crashed: pod p: it was killed, as happens when it fails its liveness probe"
        );
        assert!(cause(unready_since("2030-01-01T09:59:00Z", json!({}))).starts_with("Progressing"));
        assert_eq!(
            cause(json!({})),
            "Progressing: 2 pods wanted, 2 up to date, 1 available"
        );
    }
}
