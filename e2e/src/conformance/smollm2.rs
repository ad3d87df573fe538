//! What only a real model can show of an engine.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::scoring::scores_a_text_as_it_generated_it;
use super::subject::request;
use crate::{Api, merged, smollm2_folder};

/// With 16 tokens per block.
pub const BLOCK_BYTES: usize = 368_640;

pub fn chat(changes: Value) -> Value {
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    merged(json!({"messages": [question]}), changes)
}

pub async fn follows_every_option(api: &Api) {
    answers_sensibly(api).await;
    gives_logprobs(api).await;
    // Prompts and answers are rounded to 16 bits along different paths.
    scores_a_text_as_it_generated_it(api, request(api, "lamp", 60, 8).await, 0.15).await;
    follows_a_schema(api).await;
    makes_a_forced_call(api).await;
    goes_on_until_min_tokens(api).await;
    stops_only_at_the_requests_end_tokens(api).await;
    applies_biases_and_penalties(api).await;
    survives_extreme_sampling(api).await;
}

async fn answers_sensibly(api: &Api) {
    let reply = api.ask(chat(json!({}))).await;
    assert_eq!(reply.text(), "The capital of France is Paris.");
    assert_eq!(reply.finish_reason(), Some("stop"));
    let pattern = api.ask(request(api, "chair", 196, 20).await).await.text();
    assert!(pattern.contains("is in room"), "{pattern}");
}

async fn gives_logprobs(api: &Api) {
    let options = json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 1});
    let reply = api.ask(chat(options)).await;
    let first = &reply.parts[0]["choices"][0]["logprobs"]["content"][0];
    assert_eq!(first["token"], "The");
    assert_eq!(first["top_logprobs"][0]["token"], "The");
    let runner_up = &first["top_logprobs"][1];
    assert!(
        first["logprob"].as_f64() > runner_up["logprob"].as_f64(),
        "{first}"
    );
}

async fn follows_a_schema(api: &Api) {
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"enum": ["Rome"]}}});
    let reply = api.ask(chat(json!({"response_format": format}))).await;
    assert_eq!(reply.text(), "\"Rome\"");
}

fn forced_call() -> Value {
    let tags =
        json!({"type": "array", "items": {"const": "a"}, "uniqueItems": true, "maxItems": 0});
    let parameters = json!({
        "properties": {"city": {"enum": ["Rome"]}, "tags": tags},
        "required": ["city", "tags"],
        "additionalProperties": false,
    });
    let tool = json!({"type": "function", "function": {"name": "visit", "parameters": parameters}});
    chat(json!({"tools": [tool], "tool_choice": "required", "parallel_tool_calls": false}))
}

async fn makes_a_forced_call(api: &Api) {
    let reply = api.ask(forced_call()).await;
    assert_eq!(
        reply.calls(),
        json!([{"visit": {"city": "Rome", "tags": []}}])
    );
    assert_eq!(reply.finish_reason(), Some("tool_calls"));
}

async fn goes_on_until_min_tokens(api: &Api) {
    // SmolLM2 ends its turns with the token 2.
    let reply = api
        .ask(chat(json!({"logit_bias": {"2": 100}, "min_tokens": 3})))
        .await;
    assert_eq!(reply.text(), "The capital of");
    assert_eq!(reply.finish_reason(), Some("stop"));
}

/// With `ignore_eos`, the model's own end token is a token like any other.
async fn stops_only_at_the_requests_end_tokens(api: &Api) {
    let options = json!({"ignore_eos": true, "stop_token_ids": [3], "logit_bias": {"2": 100}});
    let reply = api
        .ask(chat(merged(options.clone(), json!({"max_tokens": 3}))))
        .await;
    assert_eq!(reply.token_ids(), [2; 3]);
    assert_eq!(reply.finish_reason(), Some("length"));
    let reply = api
        .ask(chat(merged(options, json!({"stop_token_ids": [2]}))))
        .await;
    assert_eq!(reply.token_ids(), [2]);
    assert_eq!(reply.finish_reason(), Some("stop"));
}

/// SmolLM2, with four of its special tokens renamed to those of Qwen3, which are not special.
pub async fn with_markers() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let original = smollm2_folder().await;
    for name in ["config.json", "generation_config.json", "model.safetensors"] {
        std::os::unix::fs::symlink(original.join(name), folder.path().join(name)).unwrap();
    }
    let mut tokenizer = std::fs::read_to_string(original.join("tokenizer.json")).unwrap();
    let markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
    for (old, new) in ["start", "text", "code", "output"].into_iter().zip(markers) {
        tokenizer = tokenizer.replace(&format!("<jupyter_{old}>"), new);
    }
    let mut tokenizer: Value = serde_json::from_str(&tokenizer).unwrap();
    for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
        token["special"] = markers
            .iter()
            .all(|marker| token["content"] != *marker)
            .into();
    }
    let template = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
        {{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>";
    let config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    });
    for (name, content) in [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", config),
    ] {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

/// `model` is served from [`with_markers`].
pub async fn keeps_to_a_form_after_reasoning(api: &Api, model: &str) {
    let thinking = json!({"model": model, "thinking_token_budget": 3});
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"enum": ["Rome"]}}});
    let request = chat(json!({"response_format": format}));
    let reply = api.ask(merged(request.clone(), thinking.clone())).await;
    assert_ne!(reply.reasoning(), "");
    assert_eq!(reply.text(), "\"Rome\"");
    // The token 12 is now `</think>`.
    assert_eq!(reply.token_ids()[3], 12);

    let unlimited = json!({"model": model, "logit_bias": {"12": 100}});
    assert_eq!(api.ask(merged(request, unlimited)).await.text(), "\"Rome\"");

    let reply = api.ask(merged(forced_call(), thinking.clone())).await;
    assert_ne!(reply.reasoning(), "");
    assert_eq!(
        reply.calls(),
        json!([{"visit": {"city": "Rome", "tags": []}}])
    );

    let free = api
        .ask(chat(merged(thinking, json!({"max_tokens": 6}))))
        .await;
    assert_eq!(free.token_ids()[3], 12);
}

async fn applies_biases_and_penalties(api: &Api) {
    const FAVOURED: u32 = 2000;
    // As many as vLLM can take.
    let mut biases = json!({FAVOURED.to_string(): 100});
    for token in 1..1024 {
        biases[token.to_string()] = json!(-1);
    }
    let biased = api
        .ask(chat(json!({"logit_bias": biases, "max_tokens": 3})))
        .await;
    assert_eq!(biased.token_ids(), [FAVOURED; 3]);

    let answer = async |penalty: Value| {
        let request = json!({"prompt": "one two one two one two one", "max_tokens": 12});
        api.ask(merged(request, penalty)).await.token_ids()
    };
    let distinct = |tokens: Vec<u32>| HashSet::<u32>::from_iter(tokens).len();
    let unpenalised = distinct(answer(json!({})).await);
    for penalty in [
        json!({"frequency_penalty": 2}),
        json!({"repetition_penalty": 2}),
    ] {
        assert!(
            distinct(answer(penalty.clone()).await) > unpenalised,
            "{penalty}"
        );
    }

    // A presence penalty is too weak to break that pattern. It shows in seeded draws among a few
    // tokens, which would be the same draws if it were ignored.
    let mut few_tokens = json!({});
    for token in FAVOURED..FAVOURED + 30 {
        few_tokens[token.to_string()] = json!(100);
    }
    let draws = json!({"logit_bias": few_tokens, "temperature": 2, "seed": 1, "max_tokens": 30});
    let avoiding = answer(merged(draws.clone(), json!({"presence_penalty": 2}))).await;
    let repeating = answer(merged(draws, json!({"presence_penalty": -2}))).await;
    assert_ne!(avoiding, repeating);
}

/// These are at the edges of what the router lets through.
async fn survives_extreme_sampling(api: &Api) {
    for options in [
        json!({"temperature": 1e-30}),
        json!({"temperature": 2, "top_k": u32::MAX, "seed": u64::MAX}),
        json!({"temperature": 2, "top_k": 1, "top_p": 0, "min_p": 1}),
        json!({"temperature": 0.01, "repetition_penalty": 0.01}),
        json!({"logprobs": true, "top_logprobs": 20}),
    ] {
        api.ask(chat(merged(options, json!({"max_tokens": 2}))))
            .await;
    }
}
