//! `echo`, with and without log-probabilities.

use baton_e2e::conformance::scores_a_text_as_it_generated_it;
use futures::future::join_all;

use super::*;

#[tokio::test]
async fn a_text_scores_as_it_was_generated_also_beside_a_prefill_pool() {
    let model = TinyModel::new(1);
    let stack = split(&model, json!({"kvCache": {"host": "1Mi"}})).await;
    scores_a_text_as_it_generated_it(&stack, TinyModel::request(1, 100, 200), 0.0).await;
}

#[tokio::test]
async fn a_preempted_prompt_keeps_its_scores() {
    let model = TinyModel::heavy(1);
    let size = (40 * TinyModel::BLOCK_BYTES).to_string();
    let stack = one_worker(&model, json!({"kvCache": {"device": size}})).await;
    let check = |family| {
        scores_a_text_as_it_generated_it(&stack, TinyModel::request(family, 150, 150), 0.0)
    };
    join_all([1, 2, 3, 4].map(check)).await;
    assert!(stack.total_at_rest(20, "preemptions").await > 0);
}

#[tokio::test]
async fn the_prompt_comes_first_and_no_stop_string_is_looked_for_in_it() {
    let model = TinyModel::new(1);
    let stack = one_worker(&model, json!({})).await;
    let request = json!({
        "prompt": "é<end>.",
        "echo": true,
        "stop": ".",
        "max_tokens": 2,
        "logit_bias": {"65": 100},
    });
    assert_eq!(stack.ask(request.clone()).await.text(), "é<end>.AA");
    let ids = merged(
        request.clone(),
        json!({"prompt": [66, 256], "max_tokens": 0}),
    );
    assert_eq!(stack.ask(streamed(ids)).await.text(), "B<end>");

    let scored = merged(request, json!({"logprobs": 0}));
    for reply in [
        stack.ask(scored.clone()).await,
        stack.ask(streamed(scored)).await,
    ] {
        let lists = reply
            .parts
            .iter()
            .map(|part| &part["choices"][0]["logprobs"]["text_offset"]);
        let offsets = Value::from_iter(lists.filter_map(Value::as_array).flatten().cloned());
        assert_eq!(offsets, json!([0, 1, 1, 6, 7, 8]));
    }

    let too_many = json!({"prompt": vec![1; 8000], "echo": true, "logprobs": 20, "n": 8});
    assert!(
        stack
            .try_ask(too_many)
            .await
            .error()
            .contains("to be scored")
    );
}
