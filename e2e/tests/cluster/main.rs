//! The chart and the operator on a real cluster. It needs `kubectl`, `helm` and:
//!
//! - `KUBECONFIG`, for a cluster without Baton;
//! - `BATON_E2E_IMAGE`, an image that every node has loaded, under that tag and under the tag with
//!   `-next` added;
//! - `BATON_E2E_MODEL`, the folder on every node that holds SmolLM2, since pods may have no outside
//!   network.
//!
//! With `BATON_E2E_RELEASED_IMAGE`, an image of the first release, it also upgrades from that
//! release's operator, and runs pods that pin the image.
//!
//! It reaches pods through the API server's proxy, so it needs no route to them. But the nodes must
//! run on this machine, where it freezes their processes.

mod adapters;
mod autoscaling;
mod commits;
mod frozen;
mod gitops;
mod groups;
mod kubectl;
mod outage;
mod quickstart;
mod refusals;
mod released;
mod rollouts;
mod sharing;

use self::kubectl::{attempt, eventually, install_chart, run, this_image};

/// One test, because each stage needs the cluster as the one before left it.
#[tokio::test]
async fn baton_installs_serves_changes_and_leaves_nothing_behind() {
    match released::image() {
        Some(image) => released::its_operator_is_upgraded_without_a_restart(&image).await,
        None => install_chart(&this_image()).await,
    }
    quickstart::test().await;

    // Together, because they mostly wait.
    let troubles = async {
        tokio::join!(
            refusals::test(),
            frozen::test(),
            commits::test(),
            groups::test(),
            adapters::test(),
            autoscaling::test(),
            sharing::test()
        );
    };
    match released::image() {
        Some(image) => released::its_pods_serve_during(troubles, &image).await,
        None => troubles.await,
    }
    run("kubectl delete baton --all --cascade=foreground").await;
    // A Deployment stays until its pods have drained.
    eventually("only the operator's Deployment is left", async || {
        (run("kubectl get deployments -o name").await.lines().count() == 1).then_some(())
    })
    .await;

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
    eventually("all children are gone", async || {
        only_the_operator_is_left().await.then_some(())
    })
    .await;
    kubectl::remove_everything().await;
}

async fn only_the_operator_is_left() -> bool {
    let kinds = "all,secrets,serviceaccounts,roles,rolebindings,endpointslices,pdb,netpol";
    let names = run(&format!("kubectl get {kinds} -o name")).await;
    let others: Vec<_> = names
        .lines()
        .filter(|name| !name.contains("baton"))
        .collect();
    let token = attempt("kubectl get secret baton-fleet-token", "").await;
    others == ["serviceaccount/default"] && token.is_err()
}
