//! OpenAI's API, as a client sees it.

use super::*;

/// Checks that the stream and the whole answer agree, and returns their `object` fields.
async fn compare_stream_and_whole(stack: &Up, request: Value) -> Objects {
    // So that both find the same part of the prompt cached.
    stack.ask(request.clone()).await;
    let whole = stack.ask(request.clone()).await;
    let stream = stack.ask(streamed(request)).await;
    assert_eq!(stream.header("content-type"), Some("text/event-stream"));
    assert_eq!(stream.text(), whole.text());
    assert_eq!(stream.token_ids(), whole.token_ids());
    assert_eq!(stream.usage(), whole.usage());
    assert_eq!(whole.finish_reason(), Some("length"));
    assert_eq!(whole.usage()["completion_tokens"], 60);

    // Every token of the tiny model but its end token is one byte.
    let ids = whole.token_ids().into_iter();
    let bytes: Vec<u8> = ids.filter_map(|id| id.try_into().ok()).collect();
    assert_eq!(whole.text(), String::from_utf8_lossy(&bytes));
    Objects {
        whole: whole.parts[0]["object"].clone(),
        streamed: stream.parts[0]["object"].clone(),
    }
}

struct Objects {
    whole: Value,
    streamed: Value,
}

#[tokio::test]
async fn a_stream_equals_the_whole_answer() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let objects = compare_stream_and_whole(&stack, chat(json!({}))).await;
    assert_eq!(objects.whole, "chat.completion");
    assert_eq!(objects.streamed, "chat.completion.chunk");

    let completion = json!({"prompt": "héllo", "max_tokens": 60, "ignore_eos": true});
    let objects = compare_stream_and_whole(&stack, completion).await;
    assert_eq!(objects.whole, "text_completion");
    assert_eq!(objects.streamed, "text_completion");
}

#[tokio::test]
async fn messages_go_through_the_models_template() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let message = json!({"role": "developer", "content": parts});
    let request = chat(json!({"messages": [message], "user": "x", "tools": null}));
    let reply = stack.ask(request).await;

    let mut expected: Vec<u32> = "system: a\nb".bytes().map(u32::from).collect();
    expected.push(TinyModel::END_TOKEN);
    expected.extend("assistant:".bytes().map(u32::from));
    assert_eq!(reply.prompt_token_ids(), expected);
    assert!(reply.header("x-request-id").unwrap().starts_with("chat-"));
}

#[tokio::test]
async fn the_seed_decides_a_sampled_answer() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let ids = async |changes| {
        let request = chat(merged(json!({"temperature": 1.5}), changes));
        stack.ask(request).await.token_ids()
    };
    let seeded = ids(json!({"seed": -7})).await;
    assert_eq!(ids(json!({"seed": -7})).await, seeded);
    assert_ne!(ids(json!({"seed": 8})).await, seeded);

    let unseeded = ids(json!({})).await;
    assert_ne!(ids(json!({})).await, unseeded);

    let greedy = ids(json!({"temperature": 0})).await;
    assert_eq!(ids(json!({"top_p": 0.001})).await, greedy);
}

#[tokio::test]
async fn an_answer_ends_at_a_stop_string_an_end_token_or_the_context() {
    let room_for_128_tokens = json!({"kvCache": {"device": 8 * TinyModel::BLOCK_BYTES}});
    let stack = one_worker(&TinyModel::new(1), room_for_128_tokens).await;
    let full = stack.ask(chat(json!({"max_tokens": null}))).await;
    assert_eq!(full.usage()["total_tokens"], 128);

    let text = full.text();
    let stop: String = text.chars().skip(20).take(3).collect();
    let stopped = stack.ask(streamed(chat(json!({"stop": [stop]})))).await;
    assert_eq!(stopped.text(), text[..text.find(&stop).unwrap()]);
    assert_eq!(stopped.finish_reason(), Some("stop"));

    let first_token = full.token_ids()[0];
    let ended = stack
        .ask(chat(json!({"stop_token_ids": [first_token]})))
        .await;
    assert_eq!(ended.text(), "");
    assert_eq!(ended.token_ids(), [first_token]);
    assert_eq!(ended.finish_reason(), Some("stop"));
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_cause() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let refuses = async |request, cause| {
        let reply = stack.try_ask(request).await;
        assert_eq!(reply.status, 400, "{cause}: {}", reply.raw);
        assert!(reply.error().contains(cause), "{cause}: {}", reply.raw);
    };
    let refuses_chat = async |changes, cause| refuses(chat(changes), cause).await;

    refuses_chat(json!({"model": null}), "`model` is required").await;
    refuses_chat(json!({"messages": []}), "at least one message").await;
    let king = json!({"role": "king", "content": ""});
    refuses_chat(json!({"messages": [king]}), "messages[0].role").await;
    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    let with_image = json!({"role": "user", "content": [image]});
    refuses_chat(json!({"messages": [with_image]}), "image_url").await;
    refuses_chat(json!({"temperature": "hot"}), "`temperature`").await;
    refuses_chat(json!({"top_p": 1.5}), "`top_p` must be from 0 to 1").await;
    refuses_chat(json!({"max_tokens": 0}), "at least 1").await;
    refuses_chat(
        json!({"max_completion_tokens": 0}),
        "`max_completion_tokens`",
    )
    .await;
    let too_long = json!({"max_tokens": 9000, "stream": true});
    refuses_chat(too_long, "context length is 8192").await;
    refuses_chat(json!({"n": 0}), "`n` must be from 1 to 128").await;
    refuses_chat(json!({"stop": [1]}), "`stop` must be a string or").await;
    refuses_chat(json!({"stop": vec!["a"; 65]}), "up to 64 strings").await;
    let too_many = json!({"logprobs": true, "top_logprobs": 21});
    refuses_chat(too_many, "`top_logprobs` must be from 0 to 20").await;
    refuses_chat(json!({"best_of": 3}), "`best_of` is not supported").await;
    let unknown_token = json!({"logit_bias": {"999": 1}});
    refuses_chat(unknown_token, "outside the model's vocabulary").await;
    refuses_chat(json!({"tool_choice": "required"}), "`tools` does not have").await;
    let hosted_tool = json!({"tools": [{"type": "web_search"}]});
    refuses_chat(hosted_tool, "type `web_search` is not supported").await;

    refuses(json!({"prompt": ""}), "must not be empty").await;
    refuses(json!({"prompt": [1, 999]}), "Token 999").await;
    refuses(json!({"prompt": ["a", 1]}), "a list of either").await;
    refuses(json!({"prompt": "x".repeat(100_000)}), "at least 20000").await;

    let unknown_model = stack.try_ask(chat(json!({"model": "other"}))).await;
    assert_eq!(unknown_model.status, 404);
    assert!(unknown_model.error().contains("serves [\"m\"]"));
    let not_json = stack.post("/v1/completions", "{".into()).await;
    assert!(not_json.error().contains("not a JSON object"));
    assert_eq!(stack.get("/v1/completions").await.status, 405);
    assert_eq!(stack.get("/topology").await.status, 404);
    assert_eq!(stack.topology().await["router"]["totals"]["requests"], 0);
}

#[tokio::test]
async fn one_router_serves_every_model_and_knows_an_empty_pool() {
    let first = TinyModel::new(1);
    let second = TinyModel::new(2);
    let stack = Up::start(&[
        router(json!({})),
        pool("a", &first, json!({})),
        pool("b", &second, json!({"model": {"name": "org/second"}})),
        pool(
            "c",
            &second,
            json!({"model": {"name": "idle"}, "replicas": 0}),
        ),
    ])
    .await;

    let listed = stack.get("/v1/models").await;
    let models = listed.parts[0]["data"].as_array().unwrap();
    let names: Vec<_> = models.iter().map(|model| &model["id"]).collect();
    assert_eq!(names, ["idle", "m", "org/second"]);
    let described = stack.get("/v1/models/org/second").await;
    assert_eq!(described.parts[0]["max_model_len"], 8192);

    let ask = async |model| stack.try_ask(chat(json!({"model": model}))).await;
    assert_eq!(ask("m").await.worker(), "a-0");
    assert_eq!(ask("org/second").await.worker(), "b-0");
    let refused = ask("idle").await;
    assert_eq!(refused.status, 503);
    assert_eq!(refused.header("retry-after"), Some("1"));
    assert!(
        refused.error().contains("no running worker"),
        "{}",
        refused.raw
    );
}

#[tokio::test]
async fn keys_admit_tenants_who_share_no_cache() {
    let model = TinyModel::new(1);
    let key_b_in_base64 = "a2V5LWI=";
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"a": "key-a"},
        "data": {"b": key_b_in_base64},
    });
    let stack = Up::start(&[
        router(json!({"apiKeysSecretRef": {"name": "keys"}})),
        pool("w", &model, json!({})),
        secret,
    ])
    .await;
    assert_eq!(stack.get("/v1/models").await.status, 401);
    let wrong_key = stack.with_key("key-c").try_ask(chat(json!({}))).await;
    assert_eq!(wrong_key.status, 401);

    let cached_tokens = async |key, salt| {
        let request = merged(TinyModel::request(1, 40, 1), json!({"cache_salt": salt}));
        stack.with_key(key).ask(request).await.cached_tokens()
    };
    // Each finds nothing at first, and then its own two whole blocks.
    for expected in [0, 32] {
        assert_eq!(cached_tokens("key-a", "").await, expected);
        assert_eq!(cached_tokens("key-b", "").await, expected);
        assert_eq!(cached_tokens("key-a", "salt").await, expected);
    }
}
