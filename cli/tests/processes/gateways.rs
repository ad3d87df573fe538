//! What proxies, load balancers and browsers need.

use baton_e2e::Reply;
use reqwest::Method;

use super::*;

#[tokio::test]
async fn after_early_headers_an_error_is_an_event_of_its_dialect() {
    let model = TinyModel::new(1);
    let spec = json!({"sendHeadersAfterSeconds": 1, "waitForWorkerSeconds": 2});
    let stack = Up::start(&[router(spec), pool("w", &model, json!({"replicas": 0}))]).await;
    let request = chat(json!({"model": "m", "input": "a", "stream": true}));
    let ask = |path| stack.post(path, request.to_string());
    let replies = tokio::join!(
        ask("/v1/chat/completions"),
        ask("/v1/responses"),
        ask("/v1/messages")
    );
    for reply in <[Reply; 3]>::from(replies) {
        assert_eq!(reply.status, 200);
        assert!(reply.raw.starts_with(": keep-alive\n\n"), "{}", reply.raw);
        assert!(reply.error().contains("No worker"));
    }
    assert_eq!(
        stack.metric("baton_responses_total{code=\"503\"").await,
        3.0
    );

    let unknown = merged(request, json!({"model": "other"}));
    assert_eq!(stack.try_ask(unknown).await.status, 404);
    assert_eq!(stack.try_ask(chat(json!({}))).await.status, 503);
}

#[tokio::test]
async fn health_and_a_browsers_preflight_need_no_key() {
    let model = TinyModel::new(1);
    let origin = "https://chat.example.com";
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys"},
        "stringData": {"a": "key-a"},
    });
    let spec = json!({"allowedOrigins": [origin], "apiKeysSecretRef": {"name": "keys"}});
    let stack = Up::start(&[router(spec), secret, pool("w", &model, json!({}))]).await;
    assert_eq!(stack.get("/health").await.status, 200);

    let client = baton_worker::local_http_client().build().unwrap();
    let send = async |method, origin| {
        let request = client
            .request(method, format!("{}/v1/messages", stack.url))
            .header("origin", origin)
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "x-api-key");
        Reply::read(request.send().await.unwrap()).await
    };
    let allowed = "access-control-allow-origin";
    let preflight = send(Method::OPTIONS, origin).await;
    assert_eq!(
        (preflight.status, preflight.header(allowed)),
        (200, Some(origin))
    );
    assert_eq!(
        preflight.header("access-control-allow-headers"),
        Some("x-api-key")
    );
    assert_eq!(
        send(Method::OPTIONS, "https://example.org")
            .await
            .header(allowed),
        None
    );
    let refused = send(Method::POST, origin).await;
    assert_eq!(
        (refused.status, refused.header(allowed)),
        (401, Some(origin))
    );
    assert_eq!(refused.parts[0]["error"]["type"], "authentication_error");

    let with_a_path = router(json!({"allowedOrigins": ["https://example.com/"]}));
    assert!(Up::refusal(&[with_a_path]).await.contains("with no path"));
}

#[tokio::test]
async fn only_the_last_chunk_has_a_usage_that_is_not_null() {
    let model = TinyModel::new(1);
    let stack = one_worker(&model, json!({})).await;
    let reply = stack.ask(streamed(chat(json!({})))).await;
    let (last, earlier) = reply.parts.split_last().unwrap();
    assert_eq!(last["usage"]["completion_tokens"], 60);
    assert!(
        earlier
            .iter()
            .all(|chunk| chunk.get("usage") == Some(&Value::Null))
    );
    let plain = stack.ask(chat(json!({"stream": true}))).await;
    assert!(!plain.raw.contains("\"usage\""));
}
