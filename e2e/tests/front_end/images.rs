//! SmolVLM tells red from blue, whichever cache its prompt comes from.

use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use baton_e2e::{Api, Reply, Up, merged, pool, router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

const MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
const RED: &[u8] = include_bytes!("red.png");
const BLUE: &[u8] = include_bytes!("blue.png");

fn smolvlm(name: &str, changes: Value) -> Value {
    let args = [
        r#"--mm-processor-kwargs={"do_image_splitting": false}"#,
        r#"--limit-mm-per-prompt={"image": 1}"#,
        "--skip-mm-profiling",
        // Without bf16 instructions, one image in 16 bits takes a CPU most of a minute.
        "--dtype=float32",
        "--allowed-media-domains=127.0.0.1",
    ];
    let spec = json!({
        "engine": {"kind": "VLLM", "args": args},
        "kvCache": {"blockSize": 16, "host": "64Mi"},
    });
    let mut pool = pool(name, "", merged(spec, changes));
    pool["spec"]["model"] = json!({"name": MODEL});
    pool
}

fn data_url(png: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))
}

fn question(url: &str) -> Value {
    let content = json!([
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this image? Answer in one word."},
    ]);
    json!({"model": MODEL, "messages": [{"role": "user", "content": content}], "max_tokens": 4})
}

async fn expect_colour(api: &Api, url: &str, colour: &str) -> Reply {
    let reply = api.ask(question(url)).await;
    assert!(
        reply.text().to_lowercase().contains(colour),
        "{}",
        reply.raw
    );
    reply
}

/// The prompt's tokens in whole blocks, less its last token, which is always computed.
fn reusable_tokens(reply: &Reply) -> u64 {
    (reply.prompt_token_ids().len() as u64 - 1) / 16 * 16
}

#[tokio::test]
async fn equal_images_hit_and_different_ones_never_do() {
    let stack = Up::start(&[router(json!({})), smolvlm("w", json!({}))]).await;
    let red = expect_colour(&stack, &data_url(RED), "red").await;
    let blue = expect_colour(&stack, &data_url(BLUE), "blue").await;
    assert_eq!(red.prompt_token_ids(), blue.prompt_token_ids());
    assert_eq!(blue.cached_tokens(), 0);

    let blocks = 2 * reusable_tokens(&red) / 16;
    let worker = stack
        .worker_when("w-0", |worker| {
            let cached = &worker["cached_blocks"];
            cached["host"].as_u64() >= Some(blocks) && cached["device"].as_u64() >= Some(blocks)
        })
        .await;
    // transformers 5 leaves out the rule for digits that this model's tokenizer.json has.
    let reason = worker["front_end_reason"].as_str().unwrap();
    assert!(reason.contains("renders a conversation differently"));
    // The names made from vLLM's events are those made from the request.
    assert_eq!(worker["index_digests"][0], worker["index_digests"][1]);
    assert_eq!(stack.clear("?tier=device").await.status, 200);
    let again = expect_colour(&stack, &data_url(RED), "red").await;
    assert_eq!(again.token_ids(), red.token_ids());
    let tokens = &stack.explain(&again).await["tokens"];
    assert_eq!(tokens["reused_host"], reusable_tokens(&red), "{tokens}");

    every_dialect_finds_the_image_cached(&stack, reusable_tokens(&red)).await;
    only_the_allowed_domain_is_fetched(&stack).await;
    let broken = stack.try_ask(question(&data_url(b"no image"))).await;
    assert_eq!(broken.status, 400, "{}", broken.raw);
}

async fn every_dialect_finds_the_image_cached(api: &Api, reusable_tokens: u64) {
    let mut request = question(&data_url(RED));
    let source =
        json!({"type": "base64", "media_type": "image/png", "data": BASE64_STANDARD.encode(RED)});
    request["messages"][0]["content"][0] = json!({"type": "image", "source": source});
    let message = api.post("/v1/messages", request.to_string()).await;
    assert_eq!(message.usage()["cache_read_input_tokens"], reusable_tokens);

    let mut input = request["messages"].take();
    input[0]["content"][0] = json!({"type": "input_image", "image_url": data_url(RED)});
    let request = json!({"model": MODEL, "input": input, "max_output_tokens": 4});
    let response = api.post("/v1/responses", request.to_string()).await;
    assert_eq!(
        response.usage()["input_tokens_details"]["cached_tokens"],
        reusable_tokens
    );
}

async fn only_the_allowed_domain_is_fetched(api: &Api) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let routes = axum::Router::new().route("/blue.png", get(BLUE));
    tokio::spawn(axum::serve(listener, routes).into_future());

    let fetched = expect_colour(api, &format!("http://127.0.0.1:{port}/blue.png"), "blue").await;
    assert_eq!(fetched.cached_tokens(), reusable_tokens(&fetched));
    let elsewhere = format!("http://localhost:{port}/blue.png");
    let refused = api.try_ask(question(&elsewhere)).await;
    assert_eq!(refused.status, 400);
    assert!(refused.error().contains("localhost"), "{}", refused.raw);
}

#[tokio::test]
async fn an_images_blocks_are_routed_by_and_handed_over() {
    let with_batons_front_end = |name, role| {
        let mut pool = smolvlm(name, json!({"role": role}));
        pool["spec"]["model"]["frontEnd"] = "Baton".into();
        pool
    };
    let stack = Up::start(&[
        router(json!({"placement": {"disaggregation": "Always"}})),
        with_batons_front_end("prefill", "Prefill"),
        with_batons_front_end("decode", "Decode"),
    ])
    .await;
    let red = expect_colour(&stack, &data_url(RED), "red").await;
    expect_colour(&stack, &data_url(BLUE), "blue").await;
    assert_eq!(red.header("x-baton-prefill-worker"), Some("prefill-0"));
    let blocks = 2 * reusable_tokens(&red) / 16;
    let has_both = |worker: &Value| {
        worker["totals"]["received_blocks"] == blocks
            && worker["cached_blocks"]["device"].as_u64() >= Some(blocks)
    };
    stack.worker_when("decode-0", has_both).await;
}
