//! The first release beside this commit. It runs only if `BATON_E2E_RELEASED_IMAGE` is set.

use serde_json::json;

use crate::gitops::assert_an_upgrade_leaves_alone;
use crate::kubectl::*;

const RESOURCES: [&str; 2] = ["router/released", "workerpool/released"];

pub fn image() -> Option<String> {
    std::env::var("BATON_E2E_RELEASED_IMAGE").ok()
}

/// Installs the released operator, and leaves this commit's in its place.
pub async fn its_operator_is_upgraded_without_a_restart(image: &str) {
    install_chart(image).await;
    apply(list([
        resource("Router", "released", json!({})),
        simulated_pool("released", "released", json!({})),
    ]))
    .await
    .unwrap();
    run("kubectl wait baton --all --for=condition=Ready --timeout=180s").await;
    run("kubectl wait workerpool/released --for=condition=CacheAwareRouting --timeout=60s").await;
    // Services get more named ports, and the fleet token's Secret another entry.
    let kept = "baton,deployments,replicasets,pods,serviceaccounts,roles,rolebindings,netpol \
        -l !app.kubernetes.io/instance,!owner";
    assert_an_upgrade_leaves_alone(kept, &image_values(&this_image())).await;
    run("kubectl delete baton --all --cascade=foreground").await;
}

/// `other_work` must last long enough for a probe that the release cannot pass to restart it.
pub async fn its_pods_serve_during(other_work: impl Future<Output = ()>, image: &str) {
    apply(list([
        resource("Router", "released", json!({"image": image})),
        simulated_pool("released", "released", json!({"image": image})),
    ]))
    .await
    .unwrap();
    for resource in RESOURCES {
        await_reason(resource, "RolledOut").await;
    }
    other_work.await;
    let request = json!({"model": "m", "prompt": "Hello", "max_tokens": 2});
    post("released", "completions", request).await.unwrap();
    for resource in RESOURCES {
        assert_eq!(restarts_of(&only_pod(resource).await).await, 0);
    }

    let new_field = json!({"controlTokensInMessages": "Parse"});
    begin_patch("router/released", new_field).await;
    let refusal = await_reason("router/released", "Crashed").await;
    assert!(refusal.contains("controlTokensInMessages"), "{refusal}");
}
