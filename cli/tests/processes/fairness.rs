//! Admission in the router. Waits are counted in the work that went ahead, not in time.

use baton_e2e::{Api, Fleet, Usage, eventually, output_proxy};
use baton_protocol::wire::{Finish, Output};
use futures::future::join_all;

use super::*;

/// What a `Simulated` worker computes in a second, at a speedup of 1.
const PROMPT_TOKENS_PER_SECOND: u64 = 44_000;
const STEPS_PER_SECOND: u64 = 100;

/// One `Simulated` worker, for tenants with the keys `key-of-a` and `key-of-b`.
async fn two_tenants(model: &TinyModel, changes: Value) -> Up {
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"a": "key-of-a", "b": "key-of-b"},
    });
    // Slowed down, so that little work passes while the test itself waits for a core.
    let engine = json!({"engine": {"kind": "Simulated", "speedup": 0.2}});
    Up::start(&[
        router(json!({"apiKeysSecretRef": {"name": "keys"}})),
        secret,
        pool("w", model, merged(engine, changes)),
    ])
    .await
}

fn many_prompts(count: u64, prompt_tokens: usize, output_tokens: usize) -> Value {
    let prompts: Vec<_> = (0..count)
        .map(|family| TinyModel::request(family, prompt_tokens, 1)["prompt"].take())
        .collect();
    json!({"prompt": prompts, "max_tokens": output_tokens, "ignore_eos": true})
}

async fn total(api: &Api, name: &str) -> u64 {
    api.workers().await[0]["totals"][name].as_u64().unwrap()
}

async fn until_some_are_queued(api: &Api) {
    eventually("requests wait in the router", async || {
        (api.metric("baton_queued_requests").await > 0.0).then_some(())
    })
    .await;
}

/// Runs `check` while none of the `requests` has ended, and then hangs up on them.
async fn beside(api: &Api, requests: Vec<Value>, check: impl Future<Output = ()>) {
    let replies = requests.into_iter().map(|body| Box::pin(api.try_ask(body)));
    tokio::select! {
        (reply, ..) = futures::future::select_all(replies) => panic!("one ended: {}", reply.raw),
        () = check => {}
    }
}

/// Leaves the request without a first token for ever.
fn withhold(output: &mut Output) {
    output.tokens.clear();
    output.set_finish(Finish::None);
}

#[tokio::test]
async fn one_request_of_many_prompts_does_not_keep_another_tenant_out() {
    let stack = two_tenants(&TinyModel::new(1), json!({})).await;
    let check = async {
        stack
            .worker_when("w-0", |worker| {
                worker["totals"]["requests"].as_u64() > Some(4)
            })
            .await;
        let before = total(&stack, "prefilled_tokens").await;
        let short = TinyModel::request(1000, 48, 1);
        stack.with_key("key-of-b").ask(short).await;
        let went_ahead = total(&stack, "prefilled_tokens").await - before;
        assert!(went_ahead < PROMPT_TOKENS_PER_SECOND, "{went_ahead}");
        until_some_are_queued(&stack).await;
        for role in ["prefill", "decode"] {
            let demand = format!("baton_demand_requests{{model=\"m\",role=\"{role}\"}}");
            assert_eq!(stack.metric(&demand).await, 200.0);
        }
    };
    let batch = many_prompts(200, 4000, 1);
    beside(&stack.with_key("key-of-a"), vec![batch], check).await;
}

#[tokio::test]
async fn many_long_requests_do_not_keep_another_tenant_out() {
    // The prompts of five of them fill the cache.
    let cache = json!({"kvCache": {"device": 5 * 5824 / 16 * TinyModel::BLOCK_BYTES}});
    let stack = two_tenants(&TinyModel::new(1), cache).await;
    let check = async {
        until_some_are_queued(&stack).await;
        stack
            .worker_when("w-0", |worker| {
                worker["totals"]["generated_tokens"].as_u64() > Some(50)
            })
            .await;
        let before = total(&stack, "generated_tokens").await;
        let short = TinyModel::request(1000, 48, 1);
        stack.with_key("key-of-b").ask(short).await;
        // Each step gives at least one token.
        let at_most_steps = total(&stack, "generated_tokens").await - before;
        assert!(at_most_steps < STEPS_PER_SECOND, "{at_most_steps}");
    };
    let requests = (0..40).map(|family| TinyModel::request(family, 5800, 600));
    beside(&stack.with_key("key-of-a"), requests.collect(), check).await;
}

#[tokio::test]
async fn more_choices_than_a_worker_holds_all_get_their_own_answer() {
    let cache = json!({"kvCache": {"device": 12 * TinyModel::BLOCK_BYTES}});
    let stack = one_worker(&TinyModel::new(1), cache).await;
    let options = json!({"n": 2, "temperature": 1, "seed": 5});
    let reply = stack.ask(merged(many_prompts(20, 40, 12), options)).await;
    let choices = reply.parts[0]["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 40);
    for (index, choice) in (0..).zip(choices) {
        let options = json!({"temperature": 1, "seed": 5 + index % 2});
        let alone = merged(TinyModel::request(index / 2, 40, 12), options);
        let expected = stack.ask(alone).await.token_ids();
        assert_eq!(choice["token_ids"], json!(expected), "choice {index}");
    }
}

#[tokio::test]
async fn admission_follows_the_prefill_workers() {
    let fleet = Fleet::default();
    let model = TinyModel::new(1);
    let with_role = |role| pool("w", &model, json!({"role": role}));
    let prefill = fleet.worker(&with_role("Prefill"), 0).await;
    let decode = fleet.worker(&with_role("Decode"), 0).await;
    let mut addresses = join_all((0..32).map(|_| output_proxy(&prefill, |_| {}))).await;
    addresses.push(output_proxy(&decode, withhold).await);
    let always = json!({"placement": {"disaggregation": "Always"}});
    let (_router, api) = fleet.router(always, &addresses).await;

    let requests = (0..64).map(|family| TinyModel::request(family, 20, 1));
    let check = async {
        eventually("the router has all of them", async || {
            (api.metric("baton_demand_requests").await == 2.0 * 64.0).then_some(())
        })
        .await;
        assert_eq!(api.metric("baton_queued_requests").await, 0.0);
    };
    beside(&api, requests.collect(), check).await;
}

#[tokio::test]
async fn requests_that_fit_one_worker_hold_up_none_for_the_others() {
    let fleet = Fleet::default();
    let model = TinyModel::new(1);
    let small_cache = json!({"kvCache": {"device": 4 * TinyModel::BLOCK_BYTES}});
    let short = fleet.worker(&pool("short", &model, small_cache), 0).await;
    let long = fleet.worker(&pool("long", &model, json!({})), 0).await;
    let stuck_on_long_requests = output_proxy(&long, |output| {
        if !output.logprobs.is_empty() {
            withhold(output);
        }
    });
    let addresses = [short.address, stuck_on_long_requests.await];
    let (_router, api) = fleet.router(json!({}), &addresses).await;

    let long_request = merged(TinyModel::request(1, 100, 1), json!({"logprobs": 0}));
    let check = async {
        until_some_are_queued(&api).await;
        api.ask(TinyModel::request(2, 20, 1)).await;
    };
    beside(&api, vec![long_request; 40], check).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_schema_is_kept_once_for_all_of_a_requests_choices() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let router = pid(&stack.topology().await["router"]);
    let schema = json!({"type": "string", "description": "x".repeat(240_000)});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let request = |n| chat(json!({"n": n, "max_tokens": 2, "response_format": format}));
    stack.ask(request(1)).await;
    let before = Usage::of(router).peak_mib;
    stack.ask(request(128)).await;
    // One copy per choice would be 29 MiB.
    let growth = Usage::of(router).peak_mib - before;
    assert!(growth < 15.0, "{growth} MiB");
}
