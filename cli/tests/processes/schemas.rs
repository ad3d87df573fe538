//! JSON schemas that are large, deep or shared by many choices.

use baton_e2e::{Reply, Signal, Usage, eventually, signal};
use futures::future::join_all;
use serde_json::Map;

use super::*;

const MAX_PROCESS_MIB: f64 = 200.0;

fn under(schema: &Value, changes: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    chat(merged(json!({"response_format": format}), changes))
}

fn pattern(pattern: &str) -> Value {
    json!({"type": "string", "pattern": pattern})
}

/// It logs each trial and each compilation.
async fn talkative_worker(model: &TinyModel) -> Up {
    let manifests = [router(json!({})), pool("w", model, json!({}))];
    Up::start_with(&manifests, |command| {
        command.env("RUST_LOG", "info,baton_worker::schema=debug");
    })
    .await
}

async fn worker_pid(stack: &Up) -> u64 {
    pid(&stack.workers().await[0])
}

fn children(pid: u64) -> Vec<u64> {
    let is_child = |other: &u64| {
        let status = std::fs::read_to_string(format!("/proc/{other}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{pid}\n")) && status.contains("\nVmHWM:")
    };
    let entries = std::fs::read_dir("/proc").unwrap();
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(is_child)
        .collect()
}

/// The worker's one child, once its trials have ended.
async fn mask_process(worker: u64) -> u64 {
    let only_child = async || match children(worker)[..] {
        [only] => Some(only),
        _ => None,
    };
    eventually("only the mask process is left", only_child).await
}

async fn assert_memory_is_bounded(worker: u64) {
    for pid in [worker, mask_process(worker).await] {
        let peak = Usage::of(pid).peak_mib;
        assert!(peak < MAX_PROCESS_MIB, "a process took {peak} MiB");
    }
}

fn count_lines(stack: &Up, text: &str) -> usize {
    stack.process.log().matches(text).count()
}

/// `d0` to `dN`, each made by `define` from a reference to the next. The last is `last`.
fn definitions(count: usize, last: Value, define: impl Fn(String) -> Value) -> Value {
    let mut definitions = Map::new();
    for number in 0..count {
        let next = format!("#/$defs/d{}", number + 1);
        definitions.insert(format!("d{number}"), define(next));
    }
    definitions.insert(format!("d{count}"), last);
    json!({"$ref": "#/$defs/d0", "$defs": definitions})
}

fn chained_references(count: usize) -> Value {
    definitions(count, json!({"const": "end"}), |next| json!({"$ref": next}))
}

fn optional_properties(count: usize) -> Value {
    let properties: Map<_, _> = (0..count)
        .map(|number| (format!("p{number}"), json!({"type": "null"})))
        .collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// A keyword beside a `$ref` makes llguidance copy the target, so each level doubles the size.
fn doubling_references() -> Value {
    definitions(40, json!({"type": "object"}), |next| {
        let copy = json!({"type": "object", "$ref": next});
        json!({"type": "object", "properties": {"a": copy, "b": copy}})
    })
}

/// It compiles. After the `x`, one step of the lexer builds every suffix of every suffix.
fn pattern_that_explodes_midway() -> Value {
    pattern(&format!("^0123456789x{}$", "a?b?".repeat(12_000)))
}

#[tokio::test]
async fn a_long_chain_of_references_is_followed() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let reply = stack.ask(under(&chained_references(800), json!({}))).await;
    assert_eq!(reply.text(), r#""end""#);
}

#[tokio::test]
async fn a_costly_schema_gets_an_answer_or_a_400_and_the_worker_lives_on() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let worker = worker_pid(&stack).await;
    let either = |number: usize| {
        let requiring = |name: String| json!({"type": "object", "required": [name]});
        json!({"anyOf": [requiring(format!("a{number}")), requiring(format!("b{number}"))]})
    };
    let product: Vec<_> = (0..40).map(either).collect();
    let huge = 4_000_000_000u64;
    let cases = [
        ("chained references", chained_references(8_000)),
        ("optional properties", optional_properties(7_000)),
        ("doubling references", doubling_references()),
        ("a reference to itself", json!({"$ref": "#"})),
        ("a product of choices", json!({"allOf": product})),
        ("a long text", json!({"const": "x".repeat(200_000)})),
        ("a long list", json!({"const": vec![0; 100_000]})),
        ("many items", json!({"type": "array", "minItems": huge})),
        ("many letters", json!({"type": "string", "minLength": huge})),
        ("nested counts", pattern("^((a{1000}){1000}){1000}$")),
        ("nested groups", pattern(&"(".repeat(100_000))),
        ("many classes", pattern(&r"\p{L}?".repeat(30_000))),
    ];
    for (name, schema) in cases {
        let reply = stack
            .try_ask(under(&schema, json!({"max_tokens": 8})))
            .await;
        let is_answer = reply.status == 200 && reply.finish_reason().is_some();
        let is_refusal = reply.status == 400 && reply.error().contains("schema");
        assert!(is_answer || is_refusal, "{name}: {}", reply.raw);
        assert!(
            !reply.raw.contains("must have at most"),
            "{name} is too long"
        );
        assert_eq!(worker_pid(&stack).await, worker, "{name}");
    }
    let simple = stack.ask(under(&json!({"const": 7}), json!({}))).await;
    assert_eq!(simple.text(), "7");
    assert_memory_is_bounded(worker).await;
}

#[tokio::test]
async fn a_large_enum_is_compiled_once_for_all_choices_and_later_requests() {
    let stack = talkative_worker(&TinyModel::new(1)).await;
    let values: Vec<_> = (0..17_000)
        .map(|number| format!("value-{number}"))
        .collect();
    let schema = json!({"enum": values});
    let request = under(&schema, json!({"n": 128, "temperature": 2, "seed": 1}));
    let reply = stack.ask(request).await;
    let choices = reply.parts[0]["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 128);
    for choice in choices {
        let content = choice["message"]["content"].as_str().unwrap();
        assert!(values.contains(&serde_json::from_str(content).unwrap()));
    }
    stack.ask(under(&schema, json!({}))).await;
    assert_eq!(count_lines(&stack, "passed its trial"), 1);
    assert_eq!(count_lines(&stack, "compiled a schema"), 1);
    assert_memory_is_bounded(worker_pid(&stack).await).await;
}

#[tokio::test]
async fn many_schemas_at_once_each_hold_their_own_answer() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let ask = |number: usize| stack.ask(under(&json!({"const": number}), json!({})));
    for (number, reply) in join_all((0..80).map(ask)).await.iter().enumerate() {
        assert_eq!(reply.text(), number.to_string());
    }
}

#[tokio::test]
async fn a_schema_that_explodes_midway_fails_alone() {
    let stack = one_worker(&TinyModel::new(1), json!({})).await;
    let worker = worker_pid(&stack).await;
    let long = json!({"max_tokens": 2000, "temperature": 2, "seed": 1});
    let innocent = streamed(under(&pattern("^[a-z]{500}$"), long));
    let expected = stack.ask(innocent.clone()).await.text();

    let under_way = stack.begin(innocent).await;
    let explosive = under(&pattern_that_explodes_midway(), json!({"n": 8}));
    let refused = stack.try_ask(explosive).await;
    assert_eq!(refused.status, 400, "{}", refused.raw);
    assert!(
        refused.error().contains("too complex to follow"),
        "{}",
        refused.raw
    );
    assert_eq!(Reply::read(under_way).await.text(), expected);
    assert_eq!(worker_pid(&stack).await, worker);
}

#[tokio::test]
async fn a_late_mask_holds_up_no_other_request_and_its_answer_outlives_the_mask_process() {
    let stack = talkative_worker(&TinyModel::new(1)).await;
    let long = json!({"max_tokens": 4000, "temperature": 2, "seed": 1});
    let request = streamed(under(&pattern("^[a-z]{1200}$"), long));
    let expected = stack.ask(request.clone()).await.text();
    let mask_process = mask_process(worker_pid(&stack).await).await;

    let under_way = stack.begin(request).await;
    signal(mask_process, Signal::STOP);
    stack.ask(chat(json!({}))).await;
    assert_eq!(count_lines(&stack, "restarting the process"), 0);

    signal(mask_process, Signal::KILL);
    assert_eq!(Reply::read(under_way).await.text(), expected);
    assert_eq!(count_lines(&stack, "restarting the process"), 1);
}
