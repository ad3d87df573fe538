//! Responses and Messages, beside chat completions.

use baton_e2e::{Api, Parrot, Reply};

use super::*;

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

async fn post(api: &Api, path: &str, request: Value) -> Reply {
    let body = merged(json!({"model": "m"}), request);
    api.post(path, body.to_string()).await
}

async fn serve(parrot: &Parrot) -> Up {
    Up::start(&[router(json!({})), pool("w", parrot, json!({}))]).await
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"city": {"type": "string"}}})
}

fn response_request(changes: Value) -> Value {
    let tool =
        json!({"type": "function", "name": "forecast", "parameters": schema(), "strict": false});
    merged(json!({"input": "Rain?", "tools": [tool]}), changes)
}

fn message_request(changes: Value) -> Value {
    let request = json!({
        "messages": [{"role": "user", "content": "Rain?"}],
        "tools": [{"name": "forecast", "input_schema": schema()}],
        "max_tokens": 32_000,
    });
    merged(request, changes)
}

/// Without repeats.
fn event_types(reply: &Reply) -> String {
    let mut types = Vec::from_iter(
        reply
            .parts
            .iter()
            .map(|event| event["type"].as_str().unwrap()),
    );
    types.dedup();
    types.join(" ").replace("response.", "")
}

#[tokio::test]
async fn one_conversation_shares_its_cache_among_the_three_dialects() {
    let parrot = Parrot::agent();
    let stack = serve(&parrot).await;
    let arguments = r#"{"city": "Quito"}"#;
    let call = json!({"id": "c1", "function": {"name": "forecast", "arguments": arguments}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Yes, and for most of the week."},
        ],
        "tools": [{"type": "function", "function": {"name": "forecast", "parameters": schema()}}],
    });
    let first = stack.ask(chat.clone()).await;
    let prompt = first.prompt_token_ids();
    let reusable = (prompt.len() - 1) / 16 * 16;
    assert_eq!(
        post(&stack, "/tokenize", chat).await.parts[0]["tokens"],
        json!(prompt)
    );

    let input = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "c1", "name": "forecast", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": "Yes, and for most of the week."},
    ]);
    let request = response_request(json!({"instructions": "Be brief.", "input": input}));
    let response = post(&stack, RESPONSES, request).await;
    assert_eq!(
        response.parts[0]["output"][0]["content"][0]["text"],
        "Take a coat."
    );
    assert_eq!(response.usage()["input_tokens"], prompt.len());
    assert_eq!(
        response.usage()["input_tokens_details"]["cached_tokens"],
        reusable
    );

    let result = json!({"type": "tool_result", "tool_use_id": "c1", "content": "Yes, and for most of the week."});
    let request = message_request(json!({
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "metadata": {"user_id": "u"},
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                {"type": "text", "text": "On it."},
                {"type": "tool_use", "id": "c1", "name": "forecast", "input": {"city": "Quito"}},
            ]},
            {"role": "user", "content": [result]},
        ],
    }));
    let message = post(&stack, "/v1/messages?beta=true", request.clone()).await;
    assert_eq!(message.usage()["cache_read_input_tokens"], reusable);
    assert_eq!(message.usage()["input_tokens"], prompt.len() - reusable);
    assert_eq!(stack.explain(&message).await["prompt_tokens"], prompt.len());
    let count = post(&stack, "/v1/messages/count_tokens", request).await;
    assert_eq!(count.parts[0], json!({"input_tokens": prompt.len()}));
}

#[tokio::test]
async fn a_response_has_its_items_in_order_and_says_when_it_is_cut() {
    let parrot = Parrot::agent();
    let stack = serve(&parrot).await;
    let stream = post(&stack, RESPONSES, response_request(json!({"stream": true}))).await;
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done \
        content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done \
        output_item.done completed";
    assert_eq!(event_types(&stream), expected);
    for (number, event) in stream.parts.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
    }
    let arguments = &stream.parts.last().unwrap()["response"]["output"][2]["arguments"];
    assert_eq!(arguments, r#"{"city": "Quito", "days": 3}"#);

    let cut = post(
        &stack,
        RESPONSES,
        response_request(json!({"max_output_tokens": 60})),
    )
    .await;
    let cut = &cut.parts[0];
    assert_eq!(cut["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(cut["output"][1]["status"], "completed");
    assert_eq!(cut["output"][2]["status"], "incomplete");

    let format = json!({"type": "json_schema", "name": "a", "schema": {"const": [1]}});
    let request = json!({"input": "Rain?", "text": {"format": format}});
    let formed = post(&stack, RESPONSES, request).await;
    assert_eq!(
        formed.parts[0]["output"][1]["content"][0]["text"]
            .as_str()
            .unwrap()
            .replace(char::is_whitespace, ""),
        "[1]"
    );
}

#[tokio::test]
async fn a_message_has_its_blocks_in_order_and_says_why_it_ended() {
    let parrot = Parrot::agent();
    let stack = serve(&parrot).await;
    let ask = async |changes| post(&stack, MESSAGES, message_request(changes)).await;
    let stream = ask(json!({"stream": true})).await;
    let block = "content_block_start content_block_delta content_block_stop";
    let expected = format!("message_start {block} {block} {block} message_delta message_stop");
    assert_eq!(event_types(&stream), expected);
    assert!(stream.header("request-id").is_some());

    let stopped = ask(json!({"stop_sequences": ["never", " it."]}))
        .await
        .parts
        .remove(0);
    assert_eq!(stopped["content"][1]["text"], "On");
    assert_eq!(stopped["stop_reason"], "stop_sequence");
    assert_eq!(stopped["stop_sequence"], " it.");

    let cut = ask(json!({"max_tokens": 60})).await.parts.remove(0);
    assert_eq!(cut["stop_reason"], "max_tokens");
    assert!(
        cut["content"][2]["input"]["INVALID_JSON"].is_string(),
        "{cut}"
    );
    let none = ask(json!({"max_tokens": 0})).await.parts.remove(0);
    assert_eq!(
        (&none["content"], &none["stop_reason"]),
        (&json!([]), &json!("max_tokens"))
    );

    let budget = json!({"thinking": {"type": "enabled", "budget_tokens": 4}});
    let thought = ask(budget).await.parts[0]["content"][0]["thinking"].take();
    assert!(thought.as_str().unwrap().starts_with("Look\n"), "{thought}");

    let long = json!({"messages": [{"role": "user", "content": "a".repeat(5000)}]});
    assert!(
        ask(long.clone())
            .await
            .error()
            .starts_with("prompt is too long")
    );
    let count = post(&stack, "/v1/messages/count_tokens", long).await;
    assert!(
        count.parts[0]["input_tokens"].as_u64() > Some(5000),
        "{}",
        count.raw
    );
}

#[tokio::test]
async fn a_last_message_of_the_assistants_is_continued() {
    let model = TinyModel::with_context(1, 64);
    let stack = one_worker(&model, json!({"engine": {"kind": "Simulated"}})).await;
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    let reply = post(
        &stack,
        MESSAGES,
        json!({"messages": messages, "max_tokens": 99}),
    )
    .await;
    assert_eq!(reply.usage()["input_tokens"], "user: a.assistant: b".len());
    assert_eq!(
        reply.parts[0]["stop_reason"],
        "model_context_window_exceeded"
    );
}

#[tokio::test]
async fn bad_input_gets_its_dialects_error_with_the_field_and_a_remedy() {
    let model = TinyModel::new(1);
    let stack = one_worker(&model, json!({})).await;
    let says = |content| json!([{"role": "user", "content": [content]}]);
    for (changes, cause) in [
        (
            json!({"previous_response_id": "r"}),
            "earlier items themselves",
        ),
        (
            json!({"input": [{"type": "item_reference", "id": "r"}]}),
            "earlier items themselves",
        ),
        (
            json!({"tools": [{"type": "web_search"}]}),
            "Offer it as a `function`",
        ),
        (json!({"tools": [{"type": "function"}]}), "`tools[0].name`"),
        (
            json!({"tool_choice": {"type": "function", "name": "x"}}),
            "`tool_choice`",
        ),
        (json!({"input": 1}), "`input` must"),
        (json!({"input": []}), "`input` must"),
        (json!({"input": [1]}), "`input[0].role`"),
        (
            json!({"input": says(json!({"type": "input_file"}))}),
            "`input[0].content[0]`",
        ),
        (
            json!({"input": says(json!({"type": "input_image", "image_url": "data:,"}))}),
            "takes no images",
        ),
        (
            json!({"text": {"format": {"type": "json_schema"}}}),
            "`text.format.schema`",
        ),
        (json!({"max_output_tokens": 0}), "`max_output_tokens`"),
        (json!({"temperature": "hot"}), "`temperature`"),
        (json!({"background": true}), "`background`"),
    ] {
        let reply = post(&stack, RESPONSES, response_request(changes)).await;
        assert_eq!(reply.status, 400, "{}", reply.raw);
        assert!(reply.error().contains(cause), "{}", reply.raw);
        assert!(reply.parts[0]["error"]["param"].is_string());
    }
    for (changes, cause) in [
        (json!({"max_tokens": null}), "`max_tokens` is required"),
        (json!({"messages": [], "system": "a"}), "`messages` must"),
        (
            json!({"messages": [{"role": "tool", "content": "a"}]}),
            "`messages[0].role`",
        ),
        (
            json!({"messages": says(json!({"type": "tool_result"}))}),
            "content[0].tool_use_id`",
        ),
        (
            json!({"messages": says(json!({"type": "image", "source": {"type": "file"}}))}),
            "stores no files",
        ),
        (
            json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}),
            "with an `input_schema`",
        ),
        (json!({"tools": [{"name": "a"}]}), "`tools[0].input_schema`"),
        (json!({"tool_choice": "auto"}), "`tool_choice` must"),
        (json!({"thinking": {"type": "hard"}}), "`thinking.type`"),
        (json!({"stop_sequences": vec!["a"; 65]}), "`stop_sequences`"),
    ] {
        let reply = post(&stack, MESSAGES, message_request(changes)).await;
        assert_eq!(reply.status, 400, "{}", reply.raw);
        assert!(reply.error().contains(cause), "{}", reply.raw);
        assert_eq!(reply.parts[0]["type"], "error");
    }
    let unknown = post(&stack, MESSAGES, message_request(json!({"model": "x"}))).await;
    assert_eq!(unknown.parts[0]["error"]["type"], "not_found_error");
    assert_eq!(stack.get(MESSAGES).await.parts[0]["type"], "error");
    assert!(
        stack
            .get("/v1/responses/r")
            .await
            .error()
            .contains("stores no responses")
    );
    let embedding = post(&stack, "/v1/embeddings", json!({"input": "a"})).await;
    assert!(embedding.error().contains("must be an embedding model"));
}

#[tokio::test]
async fn the_limits_on_size_and_nesting_hold_on_every_route() {
    let model = TinyModel::new(1);
    let stack = one_worker(&model, json!({})).await;
    let nested = format!("{{\"x\": {}{}}}", "[".repeat(70), "]".repeat(70));
    let large = format!("{{\"x\": \"{}\"}}", "a".repeat(17 << 20));
    let others = [
        "/v1/messages/count_tokens",
        "/v1/embeddings",
        "/tokenize",
        "/detokenize",
    ];
    for path in [CHAT, RESPONSES, MESSAGES].into_iter().chain(others) {
        for (body, status, cause) in [
            (&*nested, 400, "nested more than 64"),
            (&*large, 413, "larger than 16 MiB"),
            ("{", 400, "not a JSON object"),
        ] {
            let reply = stack.post(path, body.to_owned()).await;
            assert_eq!(reply.status, status, "{path}");
            assert!(reply.error().contains(cause), "{path}: {}", reply.raw);
            assert_eq!(
                reply.parts[0]["type"] == "error",
                path.starts_with(MESSAGES)
            );
        }
    }
    let arguments =
        json!({"type": "function_call", "call_id": "c", "name": "f", "arguments": nested});
    let reply = post(&stack, RESPONSES, json!({"input": [arguments]})).await;
    assert!(
        reply.error().contains("nested more than 64"),
        "{}",
        reply.raw
    );
}

#[tokio::test]
async fn tokens_and_text_are_turned_into_each_other_as_by_vllm() {
    let model = TinyModel::new(1);
    let stack = one_worker(&model, json!({})).await;
    let request = json!({"prompt": "é<end>", "return_token_strs": true});
    let reply = stack.post("/tokenize", request.to_string()).await;
    let expected = json!({
        "count": 3,
        "max_model_len": 8192,
        "tokens": [0xC3, 0xA9, 256],
        "token_strs": ["<0xC3>", "<0xA9>", "<end>"],
    });
    assert_eq!(reply.parts[0], expected);
    let detokenize =
        async |tokens: &Value| post(&stack, "/detokenize", json!({"tokens": tokens})).await;
    assert_eq!(
        detokenize(&expected["tokens"]).await.parts[0],
        json!({"prompt": "é<end>"})
    );
    assert_eq!(detokenize(&json!([])).await.parts[0], json!({"prompt": ""}));
    assert!(
        detokenize(&json!([257]))
            .await
            .error()
            .contains("vocabulary")
    );
}
