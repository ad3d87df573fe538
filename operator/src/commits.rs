//! Keeps all pods of a rollout on one commit of their model, although its branch may move.
//!
//! The operator may have neither a route to the Hub nor a token. So each pod's init container
//! resolves the revision, and leaves the commit in the pod's status. The operator writes the first
//! answer of each rollout into a ConfigMap, and every worker takes its commit from there. From then
//! on a pod that restarts or is added needs no operator.

use std::collections::{BTreeMap, BTreeSet};

use baton_crds::names::COMMIT_ANNOTATION;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::apply::apply;
use crate::children::{Child, MANAGED_BY_LABEL, MANAGER, Owner, child_metadata};
use crate::diagnose::has_rolled_out;
use crate::failure::Failure;
use crate::pod::resolver::{self, ROLLOUT_LABEL};
use crate::status;

/// Each rollout's commit, by its pods' [`ROLLOUT_LABEL`].
type Commits = BTreeMap<String, String>;

/// Brings the pool's ConfigMap up to date, and returns the commit for its status.
pub async fn settle<K: Owner>(
    client: &Client,
    pool: &K,
    deployment: &Deployment,
) -> Result<Option<String>, Failure> {
    let namespace = pool.namespace().unwrap_or_default();
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
    let live = config_maps.get_opt(&pool.commits_name()).await?;
    let recorded = live.map(recorded_in).unwrap_or_default();
    let shown = status::commit_of(pool);

    let resolves = has_a_resolver(deployment);
    if resolves || !recorded.is_empty() {
        let api = Api::<Pod>::namespaced(client.clone(), &namespace);
        // The API server's cache will do, since a pod's next change brings another reconcile.
        let selector = ListParams::default()
            .match_any()
            .labels(&pool.selector_with_followers());
        let pods = api.list(&selector).await?.items;
        let commits = decide(&recorded, &pods);
        if commits != recorded {
            apply(client, config_map(pool, &commits)).await?;
        }
        annotate(&api, &pods, &commits).await;
        if resolves {
            return Ok(served_commit(&commits, &pods, shown));
        }
    }
    if has_rolled_out(deployment) {
        Ok(pool.fixed_commit().map(String::from))
    } else {
        Ok(shown)
    }
}

fn recorded_in(config_map: ConfigMap) -> Commits {
    let manager = config_map.labels().get(MANAGED_BY_LABEL);
    if manager.is_some_and(|manager| manager == MANAGER) {
        config_map.data.unwrap_or_default()
    } else {
        Commits::new()
    }
}

fn config_map<K: Owner>(pool: &K, commits: &Commits) -> Child {
    Child::new(ConfigMap {
        metadata: child_metadata(pool, pool.commits_name()),
        data: Some(commits.clone()),
        ..Default::default()
    })
}

fn has_a_resolver(deployment: &Deployment) -> bool {
    let spec = deployment.spec.as_ref();
    let pod = spec.and_then(|spec| spec.template.spec.as_ref());
    let containers = pod.and_then(|pod| pod.init_containers.as_ref());
    let mut containers = containers.into_iter().flatten();
    containers.any(|container| container.name == resolver::CONTAINER)
}

fn rollout_of(pod: &Pod) -> Option<&String> {
    pod.labels().get(ROLLOUT_LABEL)
}

/// `None` until its init container has ended well. That of an older image says nothing.
fn resolved_by(pod: &Pod) -> Option<&str> {
    let containers = pod.status.as_ref()?.init_container_statuses.as_ref()?;
    let mut containers = containers.iter();
    let resolver = containers.find(|container| container.name == resolver::CONTAINER)?;
    let exit = resolver.state.as_ref()?.terminated.as_ref()?;
    let commit = exit.message.as_ref()?.trim();
    (exit.exit_code == 0 && !commit.is_empty()).then_some(commit)
}

/// A rollout keeps its commit for as long as it has a pod. Once it has been replaced it is
/// forgotten, so that going back to an earlier spec resolves the revision again.
fn decide(recorded: &Commits, pods: &[Pod]) -> Commits {
    let mut commits = recorded.clone();
    // A pool that is scaled to zero comes back with the model that it had.
    if !pods.is_empty() {
        commits.retain(|rollout, _| pods.iter().any(|pod| rollout_of(pod) == Some(rollout)));
    }
    let mut propose = |pod: &Pod, commit: Option<&str>| {
        if let (Some(rollout), Some(commit)) = (rollout_of(pod), commit) {
            let entry = commits.entry(rollout.clone());
            entry.or_insert_with(|| commit.to_owned());
        }
    };
    // These restore a ConfigMap that has been deleted.
    for pod in pods {
        let annotation = pod.annotations().get(COMMIT_ANNOTATION);
        propose(pod, annotation.map(String::as_str));
    }
    for pod in pods {
        propose(pod, resolved_by(pod));
    }
    commits
}

/// A change of its pod also makes the kubelet refresh the ConfigMap's files at once, and not
/// within a minute or two. So a failure here costs only time.
async fn annotate(api: &Api<Pod>, pods: &[Pod], commits: &Commits) {
    for pod in pods {
        let commit = rollout_of(pod).and_then(|rollout| commits.get(rollout));
        if commit.is_none() || pod.annotations().get(COMMIT_ANNOTATION) == commit {
            continue;
        }
        let name = pod.name_any();
        let patch = Patch::Merge(json!({"metadata": {"annotations": {COMMIT_ANNOTATION: commit}}}));
        let parameters = PatchParams::default();
        if let Err(error) = api.patch_metadata(&name, &parameters, &patch).await {
            tracing::warn!(%error, pod = name, "cannot note its commit on a pod");
        }
    }
}

/// What the status has `shown` stands while old and new pods differ.
fn served_commit(commits: &Commits, pods: &[Pod], shown: Option<String>) -> Option<String> {
    let mut served = BTreeSet::new();
    for pod in pods {
        if pod.metadata.deletion_timestamp.is_none() {
            served.insert(rollout_of(pod).and_then(|rollout| commits.get(rollout)));
        }
    }
    if served.len() > 1 {
        return shown;
    }
    served.pop_first().flatten().cloned()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    fn pod_with(rollout: &str, resolver_state: Value) -> Pod {
        let resolver = json!({"name": "resolve-model", "state": resolver_state});
        let pod = json!({
            "metadata": {"labels": {"pod-template-hash": rollout}},
            "status": {"initContainerStatuses": [resolver]},
        });
        from_value(pod).unwrap()
    }

    fn pod(rollout: &str, resolved: &str) -> Pod {
        let exit = json!({"exitCode": 0, "message": resolved});
        pod_with(rollout, json!({"terminated": exit}))
    }

    fn commits(entries: Value) -> Commits {
        from_value(entries).unwrap()
    }

    #[test]
    fn pods_that_start_together_get_one_commit_and_later_ones_get_the_same() {
        let first = decide(&Commits::new(), &[pod("a", "c1"), pod("a", "c2")]);
        assert_eq!(first, commits(json!({"a": "c1"})));
        assert_eq!(decide(&first, &[pod("a", "c3")]), first);
        assert_eq!(decide(&first, &[]), first);
    }

    #[test]
    fn a_rollout_has_its_own_commit_and_the_old_one_goes_with_its_pods() {
        let before = commits(json!({"a": "c1"}));
        let shown = || Some("c1".to_owned());
        let pods = [pod("a", "c1"), pod("b", "c2")];
        let during = decide(&before, &pods);
        assert_eq!(during, commits(json!({"a": "c1", "b": "c2"})));
        assert_eq!(served_commit(&during, &pods, shown()), shown());

        let after = decide(&during, &pods[1..]);
        assert_eq!(after, commits(json!({"b": "c2"})));
        assert_eq!(served_commit(&after, &pods[1..], shown()).unwrap(), "c2");
    }

    #[test]
    fn a_failure_or_an_older_image_names_no_commit() {
        let failure = json!({"terminated": {"exitCode": 1, "message": "error: no model"}});
        let pods = [
            pod_with("a", failure),
            pod_with("a", json!({"terminated": {"exitCode": 0}})),
            pod_with("a", json!({"running": {}})),
        ];
        assert_eq!(decide(&Commits::new(), &pods), Commits::new());
        assert_eq!(served_commit(&Commits::new(), &pods, None), None);
    }

    #[test]
    fn a_lost_record_is_restored_from_what_pods_were_given() {
        let mut overruled = pod("a", "c2");
        let annotations = overruled.annotations_mut();
        annotations.insert(COMMIT_ANNOTATION.into(), "c1".into());
        let restored = decide(&Commits::new(), &[pod("a", "c3"), overruled]);
        assert_eq!(restored, commits(json!({"a": "c1"})));
    }
}
