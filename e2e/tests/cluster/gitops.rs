//! The operator under tools that apply, compare and upgrade again and again.

use serde_json::{Value, json};

use crate::kubectl::*;

/// The resources and their children, without what Helm has made.
const CHILDREN: &str = "\
    baton,deployments,services,serviceaccounts,roles,rolebindings,netpol,secrets \
    -l !app.kubernetes.io/instance,!owner";
const OPERATOR_PODS: &str = "app.kubernetes.io/name=baton";
const POOL: &str = "workerpool/tiny";

pub async fn test() {
    // The API server respells the CPU request and drops the false.
    let mut pool = tiny_pool(json!({}));
    let container = &mut pool["spec"]["podTemplate"]["spec"]["containers"][0];
    container["stdin"] = false.into();
    container["resources"] = json!({"requests": {"cpu": 0.01}});
    let longest = "n".repeat(55);
    let idle = resource(
        "WorkerPool",
        &longest,
        json!({"router": longest, "replicas": 0, "model": {"name": "m"}}),
    );
    let stack = list([
        pool,
        idle,
        resource("Router", "tiny", json!({})),
        resource("Router", &longest, json!({})),
    ]);
    apply(stack.clone()).await.unwrap();
    provide_tiny_models().await;
    run("kubectl wait baton --all --for=condition=Ready --timeout=180s").await;
    run(&format!(
        "kubectl wait {POOL} --for=condition=CacheAwareRouting --timeout=60s"
    ))
    .await;
    assert_eq!(
        get("pods -l serving.baton.dev/pool").await["items"][0]["spec"]["enableServiceLinks"],
        false
    );
    run("kubectl get pdb/tiny-workers pdb/tiny-router netpol/tiny-workers").await;

    a_new_operator_writes_and_restarts_nothing(&stack).await;
    run(&format!(
        "kubectl delete router/{longest} workerpool/{longest}"
    ))
    .await;
    a_budget_keeps_the_last_worker_through_a_drain().await;
    one_value_upgrades_the_fleet().await;
    hand_edits_are_put_back().await;
    an_autoscaler_can_own_the_replicas().await;
    works_as_a_kubectl_plugin().await;
}

/// A resource's status may change, as when it reports another image than the operator's.
async fn versions(what: &str) -> Vec<String> {
    let mut versions = Vec::new();
    for item in get(what).await["items"].as_array().unwrap() {
        let name = &item["metadata"]["name"];
        let is_resource = item["apiVersion"] == baton_crds::API_VERSION;
        let version = &item["metadata"][if is_resource {
            "generation"
        } else {
            "resourceVersion"
        }];
        versions.push(format!("{} {name} {version}", item["kind"]));
    }
    versions
}

/// `values` are flags for `helm upgrade`, which must replace the operator's pod. None of the objects
/// that `what` selects may be written. Returns the new operator's log.
pub async fn assert_an_upgrade_leaves_alone(what: &str, values: &str) -> String {
    let before = versions(what).await;
    let old_operator = pod_names(OPERATOR_PODS).await.remove(0);
    run(&format!("helm upgrade baton charts/baton --wait {values}")).await;
    eventually("a new operator leads", async || {
        let lease = get("lease baton-operator").await;
        let holder = lease["spec"]["holderIdentity"].as_str()?;
        (!holder.starts_with(&old_operator)).then_some(())
    })
    .await;
    // Long enough for it to reconcile everything, and to ask the routers.
    tokio::time::sleep(std::time::Duration::from_secs(13)).await;
    assert_eq!(versions(what).await, before);
    let logs = run(&format!("kubectl logs -l {OPERATOR_PODS} --tail 1000")).await;
    assert_eq!(logs.matches("leading").count(), 1);
    logs
}

async fn only_the_leader_reports_replicas() {
    let mut metrics = String::new();
    for pod in pod_names(OPERATOR_PODS).await {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/pods/{pod}:9000/proxy/metrics");
        metrics += &run(&format!("kubectl get --raw {path}")).await;
    }
    let router = format!(r#"{{namespace="{NAMESPACE}",router="tiny",role="router"}}"#);
    let pool = r#"role="decode",pool="tiny",model="m"} 1"#;
    for (text, count) in [
        ("\nbaton_operator_leader 1", 1),
        ("\nbaton_operator_leader 0", 1),
        (&format!("baton_operator_desired_replicas{router} 1"), 1),
        (&format!("baton_operator_ready_replicas{router} 1"), 1),
        (pool, 2),
    ] {
        assert_eq!(metrics.matches(text).count(), count, "{text} in {metrics}");
    }
}

async fn one_value_upgrades_the_fleet() {
    assert_eq!(
        condition(&get(POOL).await, "ImageCurrent")["reason"],
        "NotUpgraded"
    );
    run("helm upgrade baton charts/baton --wait --reuse-values --set upgradePods=true,replicas=1")
        .await;
    run("kubectl wait baton --all --for=condition=ImageCurrent --timeout=120s").await;
    await_reason(POOL, "RolledOut").await;
    assert!(
        run(&format!("kubectl get {POOL} -o wide"))
            .await
            .contains(&next_image())
    );
}

async fn a_budget_keeps_the_last_worker_through_a_drain() {
    let worker = pod_names(TINY_PODS).await.remove(0);
    patch(POOL, json!({"disruptionBudget": {"minAvailable": 1}})).await;
    let node = get(&format!("pod/{worker}")).await["spec"]["nodeName"].take();
    let drain = format!(
        "kubectl drain {} --pod-selector {TINY_PODS} --delete-emptydir-data --dry-run=server --timeout 3s",
        node.as_str().unwrap()
    );
    let refusal = attempt(&drain, "").await.unwrap_err();
    assert!(refusal.contains("disruption budget"), "{refusal}");
    patch(POOL, json!({"disruptionBudget": null})).await;
}

async fn a_new_operator_writes_and_restarts_nothing(stack: &Value) {
    let workers = pod_names(TINY_PODS).await;
    let values = format!("--set replicas=2 {}", image_values(&next_image()));
    let logs = assert_an_upgrade_leaves_alone(CHILDREN, &values).await;
    assert_eq!(logs.matches("applying").count(), 0);
    only_the_leader_reports_replicas().await;
    assert_eq!(
        attempt("kubectl diff -f -", &stack.to_string()).await,
        Ok(String::new())
    );

    attempt("kubectl replace -f -", &stack.to_string())
        .await
        .unwrap();
    run(&format!("kubectl label {POOL} team=a")).await;
    patch(
        "router/tiny",
        json!({"placement": {"disaggregation": "Never"}}),
    )
    .await;
    let pool = get(POOL).await;
    assert_eq!(pod_names(TINY_PODS).await, workers);
    assert_eq!(pool["status"]["image"], this_image());
    assert_eq!(
        get("router/tiny").await["status"]["image"],
        next_image(),
        "it had to restart anyway"
    );
    assert!(pool["metadata"]["finalizers"].is_null());
    assert!(pool["metadata"]["annotations"]["serving.baton.dev/rollout"].is_null());
}

async fn hand_edits_are_put_back() {
    let content = async |child| {
        let printed = attempt(&format!("kubectl get {child} -o json"), "").await;
        let found: Value = serde_json::from_str(&printed.ok()?).unwrap();
        Some(json!([found["spec"], found["rules"], found["type"]]))
    };
    for (child, edit) in [
        ("deployment/tiny-workers", "set env CHILD EXTRA=1"),
        ("deployment/tiny-workers", "scale CHILD --replicas 3"),
        ("deployment/tiny-workers", "rollout pause CHILD"),
        (
            "service/tiny",
            r#"patch CHILD -p {"spec":{"selector":{"extra":"1"}}}"#,
        ),
        ("role/tiny-router", r#"patch CHILD -p {"rules":[]}"#),
        ("netpol/tiny-workers", "delete CHILD"),
        ("pdb/tiny-router", "delete CHILD"),
    ] {
        let before = content(child).await;
        run(&format!("kubectl {}", edit.replace("CHILD", child))).await;
        eventually(&format!("`{edit}` is undone"), async || {
            (content(child).await == before).then_some(())
        })
        .await;
    }
    let workers = pod_names(TINY_PODS).await;
    run("kubectl rollout restart deployment/tiny-workers").await;
    run("kubectl rollout status deployment/tiny-workers --timeout 120s").await;
    assert!(
        pod_names(TINY_PODS)
            .await
            .iter()
            .all(|pod| !workers.contains(pod)),
        "a restart is no edit"
    );
}

/// The cluster has no metrics, but an autoscaler keeps to its minimum without any.
async fn an_autoscaler_can_own_the_replicas() {
    run(&format!("kubectl autoscale {POOL} --min 3 --max 3")).await;
    run(&format!(
        "kubectl wait {POOL} --for=jsonpath={{.status.readyReplicas}}=3 --timeout=120s"
    ))
    .await;
    run("kubectl delete hpa tiny").await;
}

async fn works_as_a_kubectl_plugin() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(baton_e2e::baton_path(), folder.path().join("kubectl-baton"))
        .unwrap();
    let mut kubectl = tokio::process::Command::new("kubectl");
    kubectl.env(
        "PATH",
        format!("{}:{}", folder.path().display(), setting("PATH")),
    );
    kubectl.envs([("HTTPS_PROXY", "http://127.0.0.1:1"), ("NO_PROXY", "*")]);
    let table = baton_e2e::run(kubectl.args(["baton", "status", "tiny", "-n", NAMESPACE]))
        .await
        .unwrap();
    assert!(
        table.contains("tiny-workers-") && table.contains("DEVICE"),
        "{table}"
    );
}

pub async fn works_in_one_namespace_without_helm() {
    let rendered = run(&format!(
        "helm template baton charts/baton --set singleNamespace=true {}",
        image_values(&this_image())
    ))
    .await;
    assert!(!rendered.contains("ClusterRole"));
    attempt("kubectl apply --server-side -f -", &rendered)
        .await
        .unwrap();
    patch(POOL, json!({"replicas": 0})).await;
    let can = async |action: &str| {
        let account = format!("system:serviceaccount:{NAMESPACE}:baton-operator");
        let question = format!("kubectl auth can-i {action} --as {account}");
        attempt(&question, "").await.is_ok()
    };
    assert!(can("list deployments").await);
    assert!(!can("list deployments -n default").await);
    assert!(!can("get secrets/hub").await);

    run("kubectl delete secret baton-fleet-token").await;
    eventually("the token is back", async || {
        attempt("kubectl get secret baton-fleet-token", "")
            .await
            .ok()
    })
    .await;
}
