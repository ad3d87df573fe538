//! Eviction that learns, with real routers and workers.

use baton_e2e::{Api, Fleet};

use super::*;

/// A learner works out its hints at most four times a second.
const PAUSE: std::time::Duration = std::time::Duration::from_millis(15);

/// Six short prompts come back in turn, and long ones that never do come in between. Each round has
/// more than the caches hold, so LRU would seldom hit. Returns the last two rounds' hits.
async fn hits_after_learning(api: &Api) -> usize {
    let mut hits = Vec::new();
    for turn in 0..120 {
        let reply = api.ask(TinyModel::request(turn % 6, 129, 1)).await;
        hits.push(reply.cached_tokens() > 0);
        api.ask(TinyModel::request(100 + turn, 1025, 1)).await;
        tokio::time::sleep(PAUSE).await;
    }
    hits.iter().rev().take(12).filter(|hit| **hit).count()
}

#[tokio::test]
async fn what_comes_back_outlasts_what_does_not_on_the_device_and_in_each_tier() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let folder = tempfile::tempdir().unwrap();
    let blocks = |count: usize| count * TinyModel::BLOCK_BYTES;
    // With one worker the router hashes nothing, and that worker learns by itself.
    for (workers, cache) in [
        (2, json!({"device": blocks(120)})),
        (1, json!({"device": blocks(66), "host": blocks(200)})),
        (
            1,
            json!({"device": blocks(66), "disk": {"size": blocks(200), "path": folder.path()}}),
        ),
    ] {
        let changes = json!({"engine": {"kind": "Simulated", "speedup": 20}, "kvCache": cache});
        let workers = fleet.workers(&pool("w", &model, changes), workers).await;
        let addresses = Vec::from_iter(workers.iter().map(|worker| worker.address));
        let (_router, api) = fleet.router(json!({}), &addresses).await;
        let hits = hits_after_learning(&api).await;
        assert!(hits >= 9, "{hits} of 12 with {cache}");
    }
}
