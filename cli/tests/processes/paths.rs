//! The same answer by every path.

use baton_e2e::hand_over::Pair;
use baton_e2e::{Fleet, Reply};
use baton_protocol::FleetToken;
use futures::future::join_all;

use super::*;

/// Prompts around block and chunk boundaries, half of them sampled.
fn requests() -> Vec<Value> {
    let lengths = [
        1, 2, 15, 16, 17, 31, 32, 33, 64, 100, 127, 128, 129, 196, 300, 400,
    ];
    let sampling =
        |index: u64| json!({"temperature": (index % 2) as f32, "top_p": 0.9, "seed": index});
    (0..)
        .zip(lengths)
        .map(|(index, length)| merged(TinyModel::request(index, length, 40), sampling(index)))
        .collect()
}

async fn one_by_one(stack: &Up) -> Vec<Reply> {
    let mut replies = Vec::new();
    for request in requests() {
        replies.push(stack.ask(request).await);
    }
    replies
}

async fn all_at_once(stack: &Up) -> Vec<Reply> {
    join_all(requests().into_iter().map(|request| stack.ask(request))).await
}

fn ids(replies: &[Reply]) -> Vec<Vec<u32>> {
    replies.iter().map(Reply::token_ids).collect()
}

#[tokio::test]
async fn one_worker_a_cache_hit_a_batch_and_a_split_give_the_same_ids() {
    let model = TinyModel::new(1);
    let single = one_worker(&model, json!({})).await;
    let expected = ids(&one_by_one(&single).await);

    let hits = one_by_one(&single).await;
    assert_eq!(ids(&hits), expected, "cache hits");
    for reply in &hits {
        assert_eq!(
            reply.cached_tokens(),
            (reply.prompt_token_ids().len() as u64 - 1) / 16 * 16
        );
    }
    assert_eq!(
        ids(&all_at_once(&one_worker(&model, json!({"engine": {"threads": 3}})).await).await),
        expected,
        "a batch"
    );
    assert_eq!(
        ids(&one_by_one(&split(&model, json!({})).await).await),
        expected,
        "a split"
    );
    assert_eq!(
        ids(&all_at_once(&split(&model, json!({"kvCache": {"blockSize": 6}})).await).await),
        expected,
        "a split batch"
    );
}

#[tokio::test]
async fn preemption_changes_no_token() {
    let model = TinyModel::new(1);
    let requests = || (0..8).map(|family| TinyModel::request(family, 20, 600));
    let roomy = one_worker(&model, json!({})).await;
    let expected = ids(&join_all(requests().map(|request| roomy.ask(request))).await);
    let cramped = one_worker(
        &model,
        json!({"kvCache": {"device": 40 * TinyModel::BLOCK_BYTES}}),
    )
    .await;
    assert_eq!(
        ids(&join_all(requests().map(|request| cramped.ask(request))).await),
        expected
    );
    assert_ne!(cramped.at_rest(8).await[0]["totals"]["preemptions"], 0);
}

#[tokio::test]
async fn decode_goes_on_from_the_prefill_workers_blocks() {
    let model = TinyModel::new(1);
    let stack = split(&model, json!({})).await;
    let reply = stack.ask(TinyModel::request(1, 196, 5)).await;
    assert_eq!(
        (reply.worker(), reply.header("x-baton-prefill-worker")),
        ("decode-0", Some("prefill-0"))
    );
    assert_eq!(reply.cached_tokens(), 0, "a hand-over is not reuse");
    let workers = stack.at_rest(2).await;
    let totals = |worker: &Value| {
        ["prefilled_tokens", "received_blocks"]
            .map(|total| worker["totals"][total].as_u64().unwrap())
    };
    assert_eq!(
        [totals(&workers[0]), totals(&workers[1])],
        [[1, 13], [196, 0]]
    );
    assert_eq!(
        workers[1]["cached_blocks"],
        json!({"device": 12, "host": 0, "disk": 0})
    );

    assert_eq!(
        stack
            .ask(TinyModel::request(1, 260, 5))
            .await
            .cached_tokens(),
        192
    );
    assert_eq!(
        totals(&stack.at_rest(4).await[0]),
        [2, 18],
        "only the blocks that it lacked were pulled"
    );
}

#[tokio::test]
async fn a_prefill_workers_hit_counts_as_reuse_for_a_new_decode_worker() {
    let model = TinyModel::new(1);
    let stack = split(&model, json!({})).await;
    stack.ask(TinyModel::request(1, 100, 1)).await;
    stack.at_rest(2).await;
    stack.kill_and_await("decode-0").await;
    assert_eq!(
        stack
            .ask(TinyModel::request(1, 150, 1))
            .await
            .cached_tokens(),
        96
    );
}

#[tokio::test]
async fn zeroing_the_transferred_bytes_changes_the_answer_and_losing_them_does_not() {
    let model = TinyModel::new(1);
    let request = TinyModel::request(1, 70, 20);
    let alone = one_worker(&model, json!({})).await.ask(request).await;
    let (prompt, pair) = (alone.prompt_token_ids(), Pair::start(model.as_ref()).await);
    assert_eq!(
        pair.answer_with_forged_blocks(&prompt, 20, TinyModel::BLOCK_BYTES, |_| {})
            .await,
        alone.token_ids()
    );
    assert_ne!(
        pair.answer_with_forged_blocks(&prompt, 20, TinyModel::BLOCK_BYTES, |bytes| bytes.fill(0))
            .await,
        alone.token_ids()
    );
    assert_eq!(
        pair.answer(&prompt, 20, async |_, _| {}).await,
        alone.token_ids()
    );
}

#[tokio::test]
async fn a_worker_answers_only_to_the_fleet_token() {
    let (model, fleet) = (TinyModel::new(1), Fleet::default());
    let worker = fleet.worker(&pool("w", &model, json!({})), 0).await;
    let request = baton_protocol::wire::TextFilesRequest {};
    assert!(
        worker
            .client(Fleet::token())
            .await
            .get_text_files(request)
            .await
            .is_ok()
    );
    let refusal = worker
        .client(FleetToken::fixed("wrong"))
        .await
        .get_text_files(request)
        .await
        .unwrap_err();
    assert!(refusal.message().contains("fleet token"));
}
