//! Routers and workers while discovery or the fleet token is not what it should be.

use baton_e2e::{Fleet, eventually};

use super::*;

#[tokio::test]
async fn a_router_that_has_never_heard_from_discovery_stays_unready_and_says_so() {
    let (mut router, api) = Fleet::default()
        .router_without_discovery(json!({}), &[])
        .await;
    // This waits for as long as a first sync may take.
    let reply = api.try_ask(chat(json!({}))).await;
    assert_eq!(reply.status, 503);
    assert!(reply.error().contains("API server"), "{}", reply.raw);
    assert_eq!(api.admin("/readyz").await.status, 503);
    Fleet::set_workers(&mut router, &[]).await;
    eventually("it is ready", async || {
        (api.admin("/readyz").await.status == 200).then_some(())
    })
    .await;
}

#[tokio::test]
async fn pods_with_the_new_token_and_pods_with_only_the_old_work_together() {
    let model = TinyModel::new(1);
    let stale = Fleet::default();
    stale.set_secret("token", "old");
    let updated = Fleet::default();
    updated.set_secret("token", "new");
    updated.set_secret("previous", "old");
    for (first, second) in [(&stale, &updated), (&updated, &stale)] {
        let prefill = first
            .worker(&pool("p", &model, json!({"role": "Prefill"})), 0)
            .await;
        let decode = second
            .worker(&pool("d", &model, json!({"role": "Decode"})), 0)
            .await;
        let always = json!({"placement": {"disaggregation": "Always"}});
        let (_router, api) = first
            .router(always, &[prefill.address, decode.address])
            .await;
        api.ask(TinyModel::request(1, 160, 5)).await;
        assert_eq!(api.total_at_rest(2, "received_blocks").await, 10);
    }
}
