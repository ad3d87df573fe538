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
    let mut requests = Vec::new();
    for (index, length) in (0..).zip(lengths) {
        let sampling = json!({"temperature": (index % 2) as f32, "top_p": 0.9, "seed": index});
        requests.push(merged(TinyModel::request(index, length, 40), sampling));
    }
    requests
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

    let three_threads = one_worker(&model, json!({"engine": {"threads": 3}})).await;
    assert_eq!(ids(&all_at_once(&three_threads).await), expected, "a batch");

    let split_stack = split(&model, json!({})).await;
    assert_eq!(ids(&one_by_one(&split_stack).await), expected, "a split");

    let small_blocks = split(&model, json!({"kvCache": {"blockSize": 6}})).await;
    let replies = all_at_once(&small_blocks).await;
    assert_eq!(ids(&replies), expected, "a split batch");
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
    assert_eq!(reply.worker(), "decode-0");
    assert_eq!(reply.header("x-baton-prefill-worker"), Some("prefill-0"));
    assert_eq!(reply.cached_tokens(), 0, "a hand-over is not reuse");
    let workers = stack.at_rest(2).await;
    let decode = &workers[0];
    let prefill = &workers[1];
    assert_eq!(decode["totals"]["prefilled_tokens"], 1);
    assert_eq!(decode["totals"]["received_blocks"], 13);
    assert_eq!(prefill["totals"]["prefilled_tokens"], 196);
    assert_eq!(prefill["totals"]["received_blocks"], 0);
    assert_eq!(
        prefill["cached_blocks"],
        json!({"device": 12, "host": 0, "disk": 0})
    );

    let longer = stack.ask(TinyModel::request(1, 260, 5)).await;
    assert_eq!(longer.cached_tokens(), 192);
    let decode = &stack.at_rest(4).await[0];
    assert_eq!(decode["totals"]["prefilled_tokens"], 2);
    assert_eq!(
        decode["totals"]["received_blocks"], 18,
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
    let longer = stack.ask(TinyModel::request(1, 150, 1)).await;
    assert_eq!(longer.cached_tokens(), 96);
}

#[tokio::test]
async fn zeroing_the_transferred_bytes_changes_the_answer_and_losing_them_does_not() {
    let model = TinyModel::new(1);
    let request = TinyModel::request(1, 70, 20);
    let alone = one_worker(&model, json!({})).await.ask(request).await;
    let prompt = alone.prompt_token_ids();
    let pair = Pair::start(model.as_ref()).await;
    let forged = async |edit| {
        pair.answer_with_forged_blocks(&prompt, 20, TinyModel::BLOCK_BYTES, edit)
            .await
    };
    assert_eq!(forged(|_| {}).await, alone.token_ids());
    assert_ne!(forged(|bytes| bytes.fill(0)).await, alone.token_ids());

    let hang_up = async |_, _| {};
    assert_eq!(pair.answer(&prompt, 20, hang_up).await, alone.token_ids());
}

#[tokio::test]
async fn a_worker_answers_only_to_the_fleet_token() {
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    let worker = fleet.worker(&pool("w", &model, json!({})), 0).await;
    let request = baton_protocol::wire::TextFilesRequest {};

    let mut member = worker.client(Fleet::token()).await;
    assert!(member.get_text_files(request).await.is_ok());

    let mut stranger = worker.client(FleetToken::fixed("wrong")).await;
    let refusal = stranger.get_text_files(request).await.unwrap_err();
    assert!(refusal.message().contains("fleet token"));
}
