//! What a request may ask of its answer.

use baton_e2e::Reply;

use super::*;

/// Each choice as one value, with a stream's pieces put together as a client would.
fn choices(reply: &Reply) -> Vec<Value> {
    fn add(whole: &mut Value, piece: &Value) {
        match (whole, piece) {
            (Value::String(text), Value::String(more)) => text.push_str(more),
            (Value::Array(items), Value::Array(more)) => items.extend(more.clone()),
            (whole @ (Value::Object(_) | Value::Null), Value::Object(fields)) => fields
                .iter()
                .for_each(|(name, value)| add(&mut whole[name.replace("delta", "message")], value)),
            (_, Value::Null) => {}
            (whole, piece) => *whole = piece.clone(),
        }
    }
    let mut wholes = Vec::new();
    for piece in reply
        .parts
        .iter()
        .flat_map(|part| part["choices"].as_array().unwrap())
    {
        let index = piece["index"].as_u64().unwrap() as usize;
        wholes.resize(wholes.len().max(index + 1), Value::Null);
        add(&mut wholes[index], piece);
    }
    wholes
}

#[tokio::test]
async fn several_prompts_and_choices_are_each_what_they_would_be_alone() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let options =
        json!({"temperature": 1, "seed": 5, "max_tokens": 30, "ignore_eos": true, "logprobs": 2});
    let request = merged(options.clone(), json!({"prompt": ["one", "three"], "n": 2}));
    let (whole, stream) = (
        stack.ask(request.clone()).await,
        stack.ask(streamed(request)).await,
    );
    assert_eq!(
        (choices(&stream), stream.usage()),
        (choices(&whole), whole.usage())
    );
    assert_eq!(
        [
            &whole.usage()["prompt_tokens"],
            &whole.usage()["completion_tokens"]
        ],
        [8, 120]
    );
    for (choice, (prompt, seed)) in
        choices(&whole)
            .iter()
            .zip([("one", 5), ("one", 6), ("three", 5), ("three", 6)])
    {
        let alone = stack
            .ask(merged(
                options.clone(),
                json!({"prompt": [prompt.as_bytes()], "seed": seed}),
            ))
            .await;
        assert_eq!(
            (&choice["token_ids"], &choice["text"]),
            (&json!(alone.token_ids()), &json!(alone.text()))
        );
    }
    let before = stack.total_at_rest(12, "prefilled_tokens").await;
    stack
        .ask(merged(TinyModel::request(1, 161, 1), json!({"n": 8})))
        .await;
    assert_eq!(
        stack.total_at_rest(20, "prefilled_tokens").await - before,
        161 + 7,
        "choices share their prompt"
    );
}

#[tokio::test]
async fn logprobs_describe_the_distribution_that_tokens_come_from() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let request = chat(json!({"logprobs": true, "top_logprobs": 20, "max_tokens": 9}));
    let whole = choices(&stack.ask(request.clone()).await).remove(0);
    assert_eq!(choices(&stack.ask(streamed(request)).await)[0], whole);
    let positions = whole["logprobs"]["content"].as_array().unwrap();
    assert_eq!(positions.len(), 9);
    for (position, token) in positions.iter().zip(whole["token_ids"].as_array().unwrap()) {
        let top: Vec<_> = position["top_logprobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["logprob"].as_f64().unwrap())
            .collect();
        assert_eq!(
            (top.len(), &position["bytes"][0], &position["logprob"]),
            (20, token, &json!(top[0]))
        );
        assert!(
            top.is_sorted_by(|a, b| a >= b)
                && (0.1..1.0).contains(&top.iter().map(|value| value.exp()).sum())
        );
    }
    let forced = stack
        .ask(json!({"prompt": "a", "max_tokens": 2, "logprobs": 0, "logit_bias": {"65": 100}}))
        .await;
    let logprobs = &forced.parts[0]["choices"][0]["logprobs"];
    assert_eq!(
        [&logprobs["tokens"], &logprobs["text_offset"]],
        [&json!(["A", "A"]), &json!([0, 1])]
    );
}

#[tokio::test]
async fn penalties_and_the_models_own_defaults_apply() {
    let model = TinyModel::new(1);
    model.write(
        "generation_config.json",
        json!({"temperature": 0.0, "eos_token_id": [66]}),
    );
    let stack = one_worker(&model, json!({})).await;
    let ids = async |changes| {
        stack
            .ask(chat(merged(json!({"max_tokens": 150}), changes)))
            .await
            .token_ids()
    };
    let distinct = |ids: Vec<u32>| std::collections::BTreeSet::from_iter(ids).len();
    let greedy = ids(json!({"temperature": null})).await;
    for same in [
        json!({}),
        json!({"temperature": 2, "top_k": 1}),
        json!({"temperature": 2, "min_p": 1}),
    ] {
        assert_eq!(ids(same).await, greedy);
    }
    for penalty in [
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ] {
        assert!(
            distinct(ids(json!({penalty: 2})).await) > distinct(greedy.clone()),
            "{penalty}"
        );
    }
    assert_eq!(
        ids(json!({"ignore_eos": false, "logit_bias": {"66": 100}})).await,
        [66]
    );
}

fn colours() -> Value {
    let properties = json!({"colour": {"$ref": "#/$defs/colour"}, "count": {"type": "integer", "minimum": 1, "maximum": 9}});
    json!({"type": "object", "properties": properties, "required": ["colour", "count"], "additionalProperties": false,
           "$defs": {"colour": {"enum": ["réd", "blue"]}}})
}

fn assert_fits_colours(json: &str) {
    let found: Value = serde_json::from_str(json).unwrap();
    assert!(
        ["réd", "blue"].contains(&found["colour"].as_str().unwrap())
            && (1..=9).contains(&found["count"].as_u64().unwrap())
    );
}

#[tokio::test]
async fn a_random_model_keeps_to_a_schema_and_to_the_tool_that_it_must_call() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let tool = |name, parameters| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let tools = json!([tool("paint", colours()), tool("rest", Value::Null)]);
    let mut most_calls = 0;
    for seed in 0..8 {
        let sampled = |changes| {
            chat(merged(
                json!({"temperature": 2, "seed": seed, "max_tokens": 4000}),
                changes,
            ))
        };
        let format =
            json!({"type": "json_schema", "json_schema": {"name": "c", "schema": colours()}});
        let formatted = stack.ask(sampled(json!({"response_format": format}))).await;
        assert_fits_colours(&formatted.text());
        assert_eq!(formatted.finish_reason(), Some("stop"));

        let named = sampled(
            json!({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "paint"}}}),
        );
        let choice = stack.ask(named).await.parts[0]["choices"][0].clone();
        assert_eq!(
            (&choice["finish_reason"], choice["message"].get("content")),
            (&json!("tool_calls"), Some(&Value::Null))
        );
        assert_fits_colours(
            choice["message"]["tool_calls"][0]["function"]["arguments"]
                .as_str()
                .unwrap(),
        );

        let required =
            sampled(json!({"tools": tools, "tool_choice": "required", "logit_bias": {"93": -1}}));
        let functions = |reply: Reply| -> Vec<Value> {
            choices(&reply)[0]["message"]["tool_calls"]
                .as_array()
                .unwrap()
                .iter()
                .map(|call| call["function"].clone())
                .collect()
        };
        let calls = functions(stack.ask(required.clone()).await);
        assert_eq!(
            functions(stack.ask(streamed(required.clone())).await),
            calls
        );
        assert_eq!(
            functions(
                stack
                    .ask(merged(required, json!({"parallel_tool_calls": false})))
                    .await
            )
            .len(),
            1
        );
        most_calls = most_calls.max(calls.len());
    }
    assert!(most_calls > 1);

    let unusable = json!({"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}});
    let refused = stack
        .try_ask(streamed(chat(json!({"response_format": unusable}))))
        .await;
    assert!(
        refused.status == 400 && refused.error().contains("colour"),
        "{}",
        refused.raw
    );
    assert!(!stack.process.log().contains("trying another worker"));
}

#[tokio::test]
async fn reasoning_and_calls_in_the_models_own_format_are_set_apart() {
    let model = TinyModel::new(1);
    model.write(
        "tokenizer_config.json",
        json!({"chat_template": "{{ tools | tojson }}<tool_call><think>"}),
    );
    let mut tokenizer = TinyModel::tokenizer();
    tokenizer["added_tokens"][0]["content"] =
        r#"Hm.</think>So:<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#.into();
    tokenizer["added_tokens"][0]["special"] = false.into();
    model.write("tokenizer.json", tokenizer);
    let stack = one_worker(&model, json!({})).await;
    let request = chat(
        json!({"tools": [{"function": {"name": "f"}}], "logit_bias": {"256": 100}, "max_tokens": 1}),
    );
    for request in [request.clone(), streamed(request)] {
        let message = choices(&stack.ask(request).await)[0]["message"].take();
        assert_eq!(
            [&message["reasoning_content"], &message["content"]],
            ["Hm.", "So:"]
        );
        assert_eq!(
            message["tool_calls"][0]["function"],
            json!({"name": "f", "arguments": r#"{"a": 1}"#})
        );
    }
}
