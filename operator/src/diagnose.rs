//! Finds why a Deployment has not rolled out.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentStatus};
use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, Event, Pod, PodStatus,
};
use kube::ResourceExt;

use crate::children::wanted_replicas;
use crate::groups::Group;
use crate::problem::{Problem, Reason};

/// A container that has been restarted this often, and is down again, is taken not to heal.
const LASTING_RESTARTS: i32 = 2;
/// 128, plus the number of SIGKILL.
const KILLED_EXIT_CODE: i32 = 137;

pub fn has_rolled_out(deployment: &Deployment) -> bool {
    let Some(status) = &deployment.status else {
        return false;
    };
    let wanted = wanted_replicas(deployment);
    status.observed_generation >= deployment.metadata.generation
        && status.replicas.unwrap_or(0) == wanted
        && status.updated_replicas.unwrap_or(0) == wanted
        && status.available_replicas.unwrap_or(0) == wanted
}

pub fn is_being_created(pod: &Pod) -> bool {
    let Some(status) = &pod.status else {
        return false;
    };
    status.container_statuses.iter().flatten().any(|container| {
        let reason = waiting(container).and_then(|waiting| waiting.reason.as_deref());
        matches!(reason, Some("ContainerCreating" | "PodInitializing"))
    })
}

pub fn why_not_rolled_out(
    deployment: &Deployment,
    pods: &[Pod],
    failed_mounts: &[Event],
) -> Problem {
    let mut problem = first_cause(deployment, pods, failed_mounts);
    let mut conditions = deployment
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let is_overdue =
        conditions.any(|condition| condition.reason.as_deref() == Some("ProgressDeadlineExceeded"));
    // A download, or a new node, may take longer than the Deployment's ten minutes.
    let may_take_long = matches!(problem.reason, Reason::Progressing | Reason::Unschedulable);
    problem.is_lasting |= is_overdue && !may_take_long;
    problem
}

fn first_cause(deployment: &Deployment, pods: &[Pod], failed_mounts: &[Event]) -> Problem {
    let status = deployment.status.clone().unwrap_or_default();
    for condition in status.conditions.iter().flatten() {
        if condition.type_ == "ReplicaFailure" && condition.status == "True" {
            let message = condition.message.clone().unwrap_or_default();
            return Problem::new(Reason::PodsRefused, message);
        }
    }
    // What a group lacks explains whatever else is wrong with its pods.
    let groups = Group::all_in(pods);
    if let Some(problem) = groups.iter().find_map(why_incomplete) {
        return explain_a_missing_spare_gpu(problem, &status);
    }
    for pod in pods {
        if is_living(pod)
            && let Some(problem) = pod.status.as_ref().and_then(why_stuck)
        {
            let problem = Problem {
                is_lasting: problem.is_lasting,
                ..Problem::of_pod(&pod.name_any(), problem.reason, &problem.message)
            };
            return explain_a_missing_spare_gpu(problem, &status);
        }
    }
    if let Some(message) = why_unmounted(pods, failed_mounts) {
        return Problem::new(Reason::VolumeMissing, message);
    }
    let wanted = wanted_replicas(deployment);
    let updated = status.updated_replicas.unwrap_or(0);
    let available = status.available_replicas.unwrap_or(0);
    let unit = if groups.is_empty() { "pods" } else { "groups" };
    let mut message =
        format!("{wanted} {unit} wanted, {updated} up to date, {available} available");
    let waiting = groups
        .iter()
        .filter(|group| group.waits_for_its_turn())
        .count();
    if waiting > 0 {
        message += &format!(", {waiting} waiting until another group has been placed");
    }
    Problem::new(Reason::Progressing, message)
}

/// An evicted pod stays listed for a long time, after another has replaced it.
fn is_living(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_none() && !matches!(phase, Some("Failed" | "Succeeded"))
}

fn why_incomplete(group: &Group) -> Option<Problem> {
    if group.is_over() || group.is_placed() {
        return None;
    }
    let problem = match group.refusal() {
        Some(cause) => Problem::new(Reason::PodsRefused, cause),
        None => group
            .members()
            .find_map(|pod| why_unschedulable(pod.status.as_ref()?))?,
    };
    let message = format!(
        "the group of pod {} has nodes for {} of its {} pods: {}",
        group.leader.name_any(),
        group.placed_members(),
        group.nodes,
        problem.message
    );
    Some(Problem::new(problem.reason, message))
}

/// In a rollout, an old pod may hold the GPU that its replacement waits for.
fn explain_a_missing_spare_gpu(problem: Problem, status: &DeploymentStatus) -> Problem {
    let has_old_pods = status.replicas > status.updated_replicas && status.ready_replicas > Some(0);
    // Only a device plugin's resource has a slash in its name.
    let mut lacking = problem
        .message
        .split("Insufficient ")
        .skip(1)
        .filter_map(|rest| rest.split(' ').next());
    let lacks_a_gpu =
        problem.reason == Reason::Unschedulable && lacking.any(|name| name.contains('/'));
    if !(has_old_pods && lacks_a_gpu) {
        return problem;
    }
    let message = format!(
        "there is no spare GPU for a new pod; set spec.rollout.maxUnavailable to 1 so that an old \
         one goes first ({})",
        problem.message
    );
    Problem::new(Reason::NoSpareGpu, message).lasting_if(true)
}

/// The latest failure counts, since the Event of one that has passed stays for an hour.
fn why_unmounted<'a>(pods: &[Pod], failed_mounts: &'a [Event]) -> Option<&'a String> {
    let holds_up_a_pod = |event: &&Event| {
        pods.iter()
            .any(|pod| is_being_created(pod) && pod.uid() == event.involved_object.uid)
    };
    let events = failed_mounts.iter().filter(holds_up_a_pod);
    let latest = events.max_by_key(|event| &event.last_timestamp)?;
    latest.message.as_ref()
}

fn why_unschedulable(pod: &PodStatus) -> Option<Problem> {
    let mut conditions = pod.conditions.iter().flatten();
    let found =
        conditions.find(|condition| condition.reason.as_deref() == Some("Unschedulable"))?;
    Some(Problem::new(Reason::Unschedulable, found.message.as_ref()?))
}

fn why_stuck(pod: &PodStatus) -> Option<Problem> {
    if let Some(problem) = why_unschedulable(pod) {
        return Some(problem);
    }
    let init_containers = pod.init_container_statuses.iter().flatten();
    init_containers
        .chain(pod.container_statuses.iter().flatten())
        .filter(|container| !container.ready)
        .find_map(|container| why_unready(container, pod))
}

fn why_unready(container: &ContainerStatus, pod: &PodStatus) -> Option<Problem> {
    if has_stopped_being_ready(container, pod) {
        let name = &container.name;
        let message = format!("its container {name} was ready, and now fails its readiness probe");
        return Some(Problem::new(Reason::Unresponsive, message));
    }
    if let Some(waiting) = waiting(container) {
        let reason = match waiting.reason.as_deref().unwrap_or_default() {
            "CreateContainerConfigError" => Some(Reason::ContainerConfigInvalid),
            other if other.contains("Image") => Some(Reason::ImagePullFailed),
            _ => None,
        };
        if let Some(reason) = reason {
            return Some(
                Problem::new(reason, waiting.message.as_ref()?)
                    .lasting_if(reason == Reason::ImagePullFailed),
            );
        }
    }
    let exit = latest_exit(container)?;
    if exit.exit_code == 0 {
        return None;
    }
    Some(
        Problem::new(Reason::Crashed, cause_of(exit)?)
            .lasting_if(container.restart_count >= LASTING_RESTARTS),
    )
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

fn waiting(container: &ContainerStatus) -> Option<&ContainerStateWaiting> {
    container.state.as_ref()?.waiting.as_ref()
}

fn latest_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    [&container.state, &container.last_state]
        .into_iter()
        .find_map(|state| state.as_ref()?.terminated.as_ref())
}

fn cause_of(exit: &ContainerStateTerminated) -> Option<&str> {
    // The message is the end of the log, where a failing `baton` prints its cause.
    let log = exit.message.as_deref().unwrap_or_default();
    if let Some(line) = log.lines().rfind(|line| line.starts_with("error: ")) {
        return Some(line);
    }
    if exit.exit_code == KILLED_EXIT_CODE && exit.reason.as_deref() != Some("OOMKilled") {
        return Some("it was killed, as happens when it fails its liveness probe");
    }
    exit.reason.as_deref()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// A Deployment of two pods that has rolled out, but for one number in its status.
    fn deployment_with(field: &str, value: i32) -> Deployment {
        let mut status = json!({
            "observedGeneration": 2, "replicas": 2, "updatedReplicas": 2, "availableReplicas": 2,
        });
        status[field] = value.into();
        let metadata = json!({"generation": 2});
        from_value(json!({"metadata": metadata, "spec": {"replicas": 2}, "status": status}))
            .unwrap()
    }

    fn cause(pod_status: Value) -> String {
        let pod = from_value(json!({"metadata": {"name": "p"}, "status": pod_status})).unwrap();
        let problem = why_not_rolled_out(&deployment_with("availableReplicas", 1), &[pod], &[]);
        format!("{}: {}", problem.reason, problem.message)
    }

    #[test]
    fn a_rollout_is_over_only_when_all_pods_are_new_and_available() {
        assert!(has_rolled_out(&deployment_with("replicas", 2)));
        for unfinished in [
            deployment_with("observedGeneration", 1),
            deployment_with("replicas", 3),
            deployment_with("updatedReplicas", 1),
            deployment_with("availableReplicas", 1),
        ] {
            assert!(!has_rolled_out(&unfinished));
        }
    }

    #[test]
    fn the_cause_comes_from_the_pod() {
        let condition =
            json!({"reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu"});
        assert_eq!(
            cause(json!({"conditions": [condition]})),
            "Unschedulable: pod p: Insufficient nvidia.com/gpu"
        );
        let pull = json!({"waiting": {"reason": "ImagePullBackOff", "message": "not found"}});
        assert_eq!(
            cause(json!({"containerStatuses": [{"state": pull}]})),
            "ImagePullFailed: pod p: not found"
        );
        let crash = json!({"terminated": {"exitCode": 1, "message": "INFO hi\nerror: no model\n"}});
        assert_eq!(
            cause(json!({"containerStatuses": [{"lastState": crash}]})),
            "Crashed: pod p: error: no model"
        );
        assert_eq!(
            cause(json!({})),
            "Progressing: 2 pods wanted, 2 up to date, 1 available"
        );
    }

    #[test]
    fn of_several_failed_mounts_the_latest_is_the_cause() {
        let creating = json!([{"state": {"waiting": {"reason": "ContainerCreating"}}}]);
        let pod = json!({"metadata": {"uid": "p"}, "status": {"containerStatuses": creating}});
        let failed_mount = |pod: &str, minute: u32, message: &str| {
            from_value(json!({
                "involvedObject": {"uid": pod},
                "lastTimestamp": format!("2030-01-01T10:0{minute}:00Z"),
                "message": message,
            }))
            .unwrap()
        };
        let events = [
            failed_mount("p", 1, "failed to sync secret cache"),
            failed_mount("p", 3, "secret not found"),
            failed_mount("p", 2, "connection refused"),
            failed_mount("another", 4, "claim not found"),
        ];
        let deployment = deployment_with("availableReplicas", 1);
        let problem = why_not_rolled_out(&deployment, &[from_value(pod).unwrap()], &events);
        assert_eq!(problem.message, "secret not found");
    }

    #[test]
    fn a_pod_that_stops_answering_is_told_from_one_that_is_starting() {
        let unready_since = |time: &str, last_state: &Value| {
            cause(json!({
                "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": time}],
                "containerStatuses": [{
                    "name": "worker",
                    "state": {"running": {"startedAt": "2030-01-01T10:00:00Z"}},
                    "lastState": last_state,
                }],
            }))
        };
        let killed = json!({"terminated": {"exitCode": 137, "reason": "Error"}});
        assert_eq!(
            unready_since("2030-01-01T11:00:00Z", &killed),
            "Unresponsive: pod p: its container worker was ready, and now fails its readiness probe"
        );
        assert_eq!(
            unready_since("2030-01-01T09:59:00Z", &killed),
            "Crashed: pod p: it was killed, as happens when it fails its liveness probe"
        );
        assert!(unready_since("2030-01-01T09:59:00Z", &json!({})).starts_with("Progressing"));
    }

    #[test]
    fn an_evicted_pod_is_no_cause_and_only_a_repeated_crash_lasts() {
        let crashed = |restarts: u32| {
            let exit = json!({"terminated": {"exitCode": 137}});
            json!([{"state": exit, "restartCount": restarts}])
        };
        let evicted =
            json!({"phase": "Failed", "reason": "Evicted", "containerStatuses": crashed(0)});
        assert!(cause(evicted).starts_with("Progressing"));
        for (restarts, is_lasting) in [(1, false), (2, true)] {
            let pod =
                from_value(json!({"status": {"containerStatuses": crashed(restarts)}})).unwrap();
            let problem = why_not_rolled_out(&deployment_with("availableReplicas", 1), &[pod], &[]);
            assert_eq!(
                (problem.reason, problem.is_lasting),
                (Reason::Crashed, is_lasting)
            );
        }
    }
}
