//! What a worker does between SIGTERM and its exit, and what a new one takes from its peers.

use baton_e2e::{Fleet, Reply, Signal, signal};

use super::*;

#[tokio::test]
async fn a_worker_finishes_its_stream_or_hands_it_over_in_time() {
    let model = TinyModel::heavy(1);
    let manifests = [router(json!({})), pool("w", &model, json!({"replicas": 2}))];
    for (grace_seconds, handed_over) in [("300", 0.0), ("5", 1.0)] {
        let stack = Up::start_with(&manifests, |command| {
            command.env("BATON_GRACE_SECONDS", grace_seconds);
        })
        .await;
        let request = streamed(TinyModel::request(1, 10, 2000));
        let workers = stack.workers().await;
        let response = stack.begin(request.clone()).await;
        let id = response.headers()["x-baton-decode-worker"]
            .to_str()
            .unwrap();
        let serving = workers.iter().find(|worker| worker["id"] == id).unwrap();
        signal(pid(serving), Signal::TERM);

        let reply = Reply::read(response).await;
        assert_eq!(reply.token_ids(), stack.ask(request).await.token_ids());
        let takeovers = "baton_takeovers_total{model=\"m\",cause=\"leaving\"";
        assert_eq!(stack.metric(takeovers).await, handed_over);
    }
}

#[tokio::test]
async fn its_hottest_prefixes_go_to_its_peer_as_far_as_there_is_room() {
    let fleet = Fleet::default();
    let model = TinyModel::heavy(1);
    let blocks = |count: usize| count * TinyModel::BLOCK_BYTES;
    let request = |family| TinyModel::request(family, 161, 5);
    for cache in [
        json!({"device": blocks(33)}),
        json!({"device": blocks(12), "host": blocks(33)}),
    ] {
        let mut leaving = fleet.worker(&pool("old", &model, json!({})), 0).await;
        let staying = fleet
            .worker(&pool("new", &model, json!({"kvCache": cache})), 0)
            .await;
        let (first_router, api) = fleet.router(json!({}), &[leaving.address]).await;
        let mut expected = Vec::new();
        for family in [0, 1, 2, 0, 1, 2, 3, 4] {
            expected.push(api.ask(request(family)).await.token_ids());
        }
        drop(first_router);

        let (_router, api) = fleet
            .router(json!({}), &[leaving.address, staying.address])
            .await;
        signal(leaving.process.pid, Signal::TERM);
        assert!(leaving.process.exit().await.success());
        for (family, expected) in (0..3).zip(expected) {
            let reply = api.ask(request(family)).await;
            assert_eq!(reply.cached_tokens(), 160, "{cache}");
            assert_eq!(reply.token_ids(), expected, "{cache}");
        }
        assert_eq!(api.ask(request(3)).await.cached_tokens(), 0);
    }
}

#[tokio::test]
async fn a_new_worker_pulls_its_peers_hottest_prefixes_into_a_quarter_of_its_cache() {
    let fleet = Fleet::default();
    let model = TinyModel::new(1);
    let manifest = pool(
        "w",
        &model,
        json!({"kvCache": {"device": 80 * TinyModel::BLOCK_BYTES}}),
    );
    let request = |family| TinyModel::request(family, 161, 5);
    let old = fleet.worker(&manifest, 0).await;
    let (mut router, api) = fleet.router(json!({}), &[old.address]).await;
    let mut expected = Vec::new();
    for family in [0, 1, 0, 1, 2, 3] {
        expected.push(api.ask(request(family)).await.token_ids());
    }

    let new = fleet.worker(&manifest, 0).await;
    Fleet::set_workers(&mut router, &[old.address, new.address]).await;
    api.worker_when("w1", |worker| worker["cached_blocks"]["device"] == 20)
        .await;
    let (_router, api) = fleet.router(json!({}), &[new.address]).await;
    for (family, expected) in (0..2).zip(expected) {
        let reply = api.ask(request(family)).await;
        assert_eq!((reply.cached_tokens(), reply.token_ids()), (160, expected));
    }
    assert_eq!(api.ask(request(2)).await.cached_tokens(), 0);
}
