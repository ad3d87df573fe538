//! A prefill worker and a decode worker whose caches have several groups, or differ in ranks.

use serde_json::{Value, json};

use super::hand_over::{DECODE, PREFILL};
use super::subject::{Subject, at_rest, await_total, take_out_of_service};
use crate::{Api, Signal, TinyModel, merged, signal};

/// Twelve blocks and four tokens.
const PROMPT_TOKENS: usize = 196;
const STORED_TOKENS: u64 = 192;
const STORED_FULL_BLOCKS: u64 = 12;
const ANSWER_TOKENS: usize = 20;

pub struct Layouts {
    /// Changes to each pool.
    pub prefill: Value,
    pub decode: Value,
    /// How many blocks of other groups a prefix needs, beside its full-attention blocks.
    pub window_blocks: u64,
}

pub(super) fn request() -> Value {
    TinyModel::request(1, PROMPT_TOKENS, ANSWER_TOKENS)
}

/// The hand-over and the host tier must each give the tokens that the decode engine gives alone.
/// Returns those.
pub async fn hand_over_and_host_tier(subject: &Subject, layouts: Layouts) -> Vec<u32> {
    let uses_nixl = layouts.decode["engine"]["transfer"] == "Nixl";
    let decode = json!({"role": "Decode", "kvCache": {"host": "16Mi"}});
    let pools = [
        subject.pool("decode", merged(decode, layouts.decode)),
        subject.pool(
            "prefill",
            merged(json!({"role": "Prefill"}), layouts.prefill),
        ),
    ];
    let stack = subject
        .start(json!({"disaggregation": "Always"}), &pools)
        .await;
    for worker in stack.workers().await {
        assert!(worker["block_problem"].is_null(), "{worker}");
    }
    for pool in stack.topology().await["pools"].as_array().unwrap() {
        assert!(pool["pairing_problem"].is_null(), "{pool}");
    }
    let request = request();
    let next_turn = TinyModel::request(1, PROMPT_TOKENS + 70, ANSWER_TOKENS);

    let stored_blocks = STORED_FULL_BLOCKS + layouts.window_blocks;
    let received_blocks = if uses_nixl { 0 } else { stored_blocks };
    let handed_over = hands_over(&stack, &request, received_blocks).await;
    await_total(&stack, DECODE, "offloaded_blocks", stored_blocks).await;
    let is_on_every_member = |worker: &Value| worker["cached_blocks"]["host"] == stored_blocks;
    stack.worker_when(DECODE, is_on_every_member).await;
    let prefill = take_out_of_service(&stack, PREFILL).await;
    let from_host = loads_from_the_host(&stack, &request).await;
    let next_turn_from_host = loads_from_the_host(&stack, &next_turn).await;

    let alone = computes(&stack, &request).await;
    assert_eq!(handed_over, alone, "through the hand-over");
    assert_eq!(from_host, alone, "through the host tier");
    assert_eq!(next_turn_from_host, computes(&stack, &next_turn).await);
    signal(prefill, Signal::KILL);
    alone
}

async fn hands_over(api: &Api, request: &Value, received_blocks: u64) -> Vec<u32> {
    let reply = api.ask(request.clone()).await;
    assert_eq!(reply.header("x-baton-prefill-worker"), Some(PREFILL));
    assert_eq!(reply.cached_tokens(), 0);
    let has_answered = |worker: &Value| worker["totals"]["generated_tokens"] == ANSWER_TOKENS;
    let totals = &api.worker_when(DECODE, has_answered).await["totals"];
    assert_eq!(totals["received_blocks"], received_blocks);
    // NIXL also brings the last, partial block.
    let computed_tokens = totals["prefilled_tokens"].as_u64().unwrap();
    let after_stored = PROMPT_TOKENS as u64 - STORED_TOKENS;
    assert!(computed_tokens <= after_stored, "{totals}");
    reply.token_ids()
}

async fn loads_from_the_host(api: &Api, request: &Value) -> Vec<u32> {
    at_rest(api, DECODE).await;
    assert_eq!(api.clear("?pool=decode&tier=device").await.status, 200);
    let reply = api.ask(request.clone()).await;
    assert_eq!(reply.cached_tokens(), STORED_TOKENS);
    let explanation = api.explain(&reply).await;
    assert_eq!(explanation["tokens"]["reused_host"], STORED_TOKENS);
    reply.token_ids()
}

async fn computes(api: &Api, request: &Value) -> Vec<u32> {
    at_rest(api, DECODE).await;
    assert_eq!(api.clear("?pool=decode").await.status, 200);
    let reply = api.ask(request.clone()).await;
    assert_eq!(reply.header("x-baton-prefill-worker"), None);
    assert_eq!(reply.cached_tokens(), 0);
    reply.token_ids()
}
