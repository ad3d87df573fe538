//! The chart and the operator on a real cluster. It needs `kubectl`, `helm` and:
//!
//! - `KUBECONFIG`, for a cluster without Baton;
//! - `BATON_E2E_IMAGE`, an image that every node has loaded, under that tag and under the tag with `-next` added;
//! - `BATON_E2E_MODEL`, the folder on every node that holds SmolLM2, since pods may have no outside network.
//!
//! With `BATON_E2E_RELEASED_IMAGE`, an image of the first release, it also runs pods that pin that.
//!
//! It reaches pods through the API server's proxy, so it needs no route to them. But the nodes must
//! run on this machine, where it freezes their processes.

mod frozen;
mod gitops;
mod kubectl;
mod outage;
mod quickstart;
mod refusals;
mod rollouts;

use baton_e2e::eventually;

use self::kubectl::{attempt, image_values, run};

/// One test, because each stage needs the cluster as the one before left it.
#[tokio::test]
async fn baton_installs_serves_changes_and_leaves_nothing_behind() {
    const EVERYTHING: &str = "kubectl get all,secrets,serviceaccounts,roles,rolebindings,endpointslices,pdb,netpol -o name";
    let without_the_operator = async || {
        run(EVERYTHING)
            .await
            .lines()
            .filter(|name| !name.contains("baton"))
            .collect::<String>()
    };
    run(&format!(
        "helm install baton charts/baton --create-namespace --wait {}",
        image_values("")
    ))
    .await;

    quickstart::test().await;
    // Together, because both mostly wait.
    tokio::join!(refusals::test(), frozen::test());
    run("kubectl delete baton --all --cascade=foreground").await;
    run("kubectl label namespace baton-e2e pod-security.kubernetes.io/enforce=restricted").await;
    gitops::test().await;
    rollouts::test().await;

    run("helm uninstall baton --wait").await;
    assert!(
        run("kubectl get baton -o name").await.contains("router"),
        "the resources outlast the release"
    );
    gitops::works_in_one_namespace_without_helm().await;
    run("kubectl delete baton --all").await;
    let is_clean = async || {
        without_the_operator().await == "serviceaccount/default"
            && attempt("kubectl get secret baton-fleet-token", "")
                .await
                .is_err()
    };
    eventually("all children are gone", async || {
        is_clean().await.then_some(())
    })
    .await;
    kubectl::remove_everything().await;
}
