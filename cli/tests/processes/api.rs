//! OpenAI's API, as a client sees it.

use super::*;

#[tokio::test]
async fn a_stream_equals_the_whole_answer() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    for (request, objects) in [
        (
            chat(json!({})),
            ["chat.completion", "chat.completion.chunk"],
        ),
        (
            json!({"prompt": "héllo", "max_tokens": 60, "ignore_eos": true}),
            ["text_completion"; 2],
        ),
    ] {
        stack.ask(request.clone()).await;
        let (whole, stream) = (
            stack.ask(request.clone()).await,
            stack.ask(streamed(request)).await,
        );
        assert_eq!(
            [&whole.parts[0]["object"], &stream.parts[0]["object"]],
            objects
        );
        assert_eq!(stream.header("content-type"), Some("text/event-stream"));
        assert_eq!(
            (stream.text(), stream.token_ids(), stream.usage()),
            (whole.text(), whole.token_ids(), whole.usage())
        );
        assert_eq!(
            (whole.finish_reason(), &whole.usage()["completion_tokens"]),
            (Some("length"), &json!(60))
        );
        let bytes: Vec<u8> = whole
            .token_ids()
            .into_iter()
            .filter_map(|token| token.try_into().ok())
            .collect();
        assert_eq!(whole.text(), String::from_utf8_lossy(&bytes));
    }
}

#[tokio::test]
async fn messages_go_through_the_models_template() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let reply = stack
        .ask(chat(json!({"messages": [{"role": "developer", "content": parts}], "user": "x", "tools": null})))
        .await;
    let expected = "system: a\nb"
        .bytes()
        .map(u32::from)
        .chain([TinyModel::END_TOKEN])
        .chain("assistant:".bytes().map(u32::from));
    assert_eq!(reply.prompt_token_ids(), Vec::from_iter(expected));
    assert!(reply.header("x-request-id").unwrap().starts_with("chat-"));
}

#[tokio::test]
async fn the_seed_decides_a_sampled_answer() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let ids = async |changes| {
        stack
            .ask(chat(merged(json!({"temperature": 1.5}), changes)))
            .await
            .token_ids()
    };
    assert_eq!(
        ids(json!({"seed": -7})).await,
        ids(json!({"seed": -7})).await
    );
    assert_ne!(
        ids(json!({"seed": -7})).await,
        ids(json!({"seed": 8})).await
    );
    assert_ne!(ids(json!({})).await, ids(json!({})).await);
    assert_eq!(
        ids(json!({"top_p": 0.001})).await,
        ids(json!({"temperature": 0})).await
    );
}

#[tokio::test]
async fn an_answer_ends_at_a_stop_string_an_end_token_or_the_context() {
    let stack = one_worker(
        &TinyModel::new(1),
        json!({"kvCache": {"device": 8 * TinyModel::BLOCK_BYTES}}),
    )
    .await;
    let full = stack.ask(chat(json!({"max_tokens": null}))).await;
    assert_eq!(full.usage()["total_tokens"], 128);

    let text = full.text();
    let stop: String = text.chars().skip(20).take(3).collect();
    let stopped = stack.ask(streamed(chat(json!({"stop": [stop]})))).await;
    assert_eq!(
        (stopped.text().as_str(), stopped.finish_reason()),
        (&text[..text.find(&stop).unwrap()], Some("stop"))
    );

    let ended = stack
        .ask(chat(json!({"stop_token_ids": [full.token_ids()[0]]})))
        .await;
    assert_eq!(
        (
            ended.text().as_str(),
            ended.token_ids().len(),
            ended.finish_reason()
        ),
        ("", 1, Some("stop"))
    );
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_cause() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (request, status, cause) in [
        (chat(json!({"model": "other"})), 404, "serves [\"m\"]"),
        (chat(json!({"model": null})), 400, "`model` is required"),
        (chat(json!({"messages": []})), 400, "at least one message"),
        (
            chat(json!({"messages": [{"role": "king", "content": ""}]})),
            400,
            "messages[0].role",
        ),
        (chat(json!({"messages": image})), 400, "image_url"),
        (chat(json!({"temperature": "hot"})), 400, "`temperature`"),
        (
            chat(json!({"top_p": 1.5})),
            400,
            "`top_p` must be from 0 to 1",
        ),
        (chat(json!({"max_tokens": 0})), 400, "at least 1"),
        (
            chat(json!({"max_tokens": 9000, "stream": true})),
            400,
            "context length is 8192",
        ),
        (
            chat(json!({"best_of": 3})),
            400,
            "`best_of` is not supported",
        ),
        (
            chat(json!({"logit_bias": {"999": 1}})),
            400,
            "outside the model's vocabulary",
        ),
        (
            chat(json!({"tool_choice": "required"})),
            400,
            "`tools` does not have",
        ),
        (
            chat(json!({"tools": [{"type": "web_search"}]})),
            400,
            "type `web_search` is not supported",
        ),
        (json!({"prompt": ""}), 400, "must not be empty"),
        (json!({"prompt": [1, 999]}), 400, "Token 999"),
        (
            json!({"prompt": "x".repeat(100_000)}),
            400,
            "at least 20000",
        ),
    ] {
        let reply = stack.try_ask(request).await;
        assert!(
            reply.status == status && reply.error().contains(cause),
            "{cause}: {} {}",
            reply.status,
            reply.raw
        );
    }
    assert!(
        stack
            .post("/v1/completions", "{".into())
            .await
            .error()
            .contains("not a JSON object")
    );
    assert_eq!(
        [
            stack.get("/v1/completions").await.status,
            stack.get("/topology").await.status
        ],
        [405, 404]
    );
    assert_eq!(stack.topology().await["router"]["totals"]["requests"], 0);
}

#[tokio::test]
async fn one_router_serves_every_model_and_knows_an_empty_pool() {
    let (first, second) = (TinyModel::new(1), TinyModel::new(2));
    let pools = [
        pool("a", &first, json!({})),
        pool("b", &second, json!({"model": {"name": "org/second"}})),
        pool(
            "c",
            &second,
            json!({"model": {"name": "idle"}, "replicas": 0}),
        ),
    ];
    let stack = Up::start(&[&[router(json!({}))], &pools[..]].concat()).await;
    let listed = stack.get("/v1/models").await.parts.remove(0);
    assert_eq!(
        listed["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|model| &model["id"])
            .collect::<Vec<_>>(),
        ["idle", "m", "org/second"]
    );
    assert_eq!(
        stack.get("/v1/models/org/second").await.parts[0]["max_model_len"],
        8192
    );
    assert_eq!(stack.ask(chat(json!({}))).await.worker(), "a-0");
    assert_eq!(
        stack
            .ask(chat(json!({"model": "org/second"})))
            .await
            .worker(),
        "b-0"
    );
    let refused = stack.try_ask(chat(json!({"model": "idle"}))).await;
    assert_eq!(
        (refused.status, refused.header("retry-after")),
        (503, Some("1"))
    );
    assert!(
        refused.error().contains("no running worker"),
        "{}",
        refused.raw
    );
}

#[tokio::test]
async fn keys_admit_tenants_who_share_no_cache() {
    let model = TinyModel::new(1);
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"a": "key-a"}, "data": {"b": "a2V5LWI="}});
    let stack = Up::start(&[
        router(json!({"apiKeysSecretRef": {"name": "keys"}})),
        pool("w", &model, json!({})),
        secret,
    ])
    .await;
    assert_eq!(
        [
            stack.get("/v1/models").await.status,
            stack
                .with_key("key-c")
                .try_ask(chat(json!({})))
                .await
                .status
        ],
        [401, 401]
    );
    let cached = async |key, salt| {
        stack
            .with_key(key)
            .ask(merged(
                TinyModel::request(1, 40, 1),
                json!({"cache_salt": salt}),
            ))
            .await
            .cached_tokens()
    };
    assert_eq!(
        [
            cached("key-a", "").await,
            cached("key-b", "").await,
            cached("key-a", "salt").await
        ],
        [0; 3]
    );
    assert_eq!(
        [
            cached("key-a", "").await,
            cached("key-b", "").await,
            cached("key-a", "salt").await
        ],
        [32; 3]
    );
}
