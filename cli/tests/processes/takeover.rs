//! An answer goes on from exactly where its worker left it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use baton_e2e::{Api, Fleet, Process, Worker, output_proxy};
use baton_protocol::wire::Finish;

use super::*;

/// Eight endpoints, which fail a request when `tokens_left` runs out, and then set that to `refill`.
async fn failing_fleet(
    tokens_left: &Arc<AtomicUsize>,
    refill: usize,
) -> (Api, (Process, Worker, Fleet, TinyModel)) {
    let (fleet, model) = (Fleet::default(), TinyModel::new(1));
    let (worker, mut addresses) = (
        fleet.worker(&pool("w", &model, json!({})), 0).await,
        Vec::new(),
    );
    for _ in 0..8 {
        let (tokens_left, failed) = (tokens_left.clone(), parking_lot::Mutex::new(Vec::new()));
        let address = output_proxy(&worker, move |output| {
            let left = tokens_left.load(SeqCst);
            if failed.lock().contains(&output.ticket) {
                output.tokens.clear();
            } else if output.tokens.len() > left {
                output.tokens.truncate(left);
                output.logprobs.truncate(left);
                output.set_finish(Finish::Refused);
                tokens_left.store(refill, SeqCst);
                failed.lock().push(output.ticket);
            } else {
                tokens_left.fetch_sub(output.tokens.len(), SeqCst);
            }
        });
        addresses.push(address.await);
    }
    let (router, api) = fleet.router(json!({}), &addresses).await;
    (api, (router, worker, fleet, model))
}

#[tokio::test]
async fn a_takeover_after_any_token_changes_nothing() {
    let tokens_left = Arc::new(AtomicUsize::new(usize::MAX));
    let (api, _running) = failing_fleet(&tokens_left, usize::MAX).await;
    let sampled = json!({"temperature": 1.2, "seed": 3, "max_tokens": 40, "frequency_penalty": 1, "repetition_penalty": 1.5});
    // Every character of it takes several tokens, and so does the stop string.
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[é🙂]{5}日本語$"}}});
    let mut takeovers = 0.0;
    for changes in [
        json!({"logprobs": true}),
        json!({"response_format": schema, "stop": "日本"}),
    ] {
        let request = streamed(chat(merged(sampled.clone(), changes)));
        let expected = api.ask(request.clone()).await;
        for sent in 0..expected.token_ids().len() {
            api.at_rest(0).await;
            tokens_left.store(sent, SeqCst);
            let found = api.ask(request.clone()).await;
            assert_eq!(
                (found.text(), found.token_ids()),
                (expected.text(), expected.token_ids()),
                "after {sent}"
            );
            assert_eq!(found.finish_reason(), expected.finish_reason());
            assert_eq!(
                found.usage()["total_tokens"],
                expected.usage()["total_tokens"]
            );
            takeovers += 1.0;
        }
    }
    assert_eq!(
        api.metric("baton_takeovers_total").await,
        f64::max(takeovers, 55.0)
    );
}

#[tokio::test]
async fn a_request_that_fails_every_worker_is_given_up_on() {
    let (api, _running) = failing_fleet(&Arc::new(AtomicUsize::new(0)), 0).await;
    let refused = api.try_ask(streamed(chat(json!({})))).await;
    assert!(
        refused.status == 503 && refused.error().contains("tried on 3 workers"),
        "{}",
        refused.raw
    );

    let (api, _running) = failing_fleet(&Arc::new(AtomicUsize::new(2)), 2).await;
    let broken_off = api.try_ask(streamed(chat(json!({})))).await;
    assert_eq!((broken_off.status, broken_off.token_ids().len()), (200, 12));
    assert!(
        broken_off.error().contains("tried on 6 workers"),
        "{}",
        broken_off.raw
    );
}
