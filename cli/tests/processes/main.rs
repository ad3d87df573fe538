//! Real router and worker processes, with a tiny random model. These need nothing but Rust.

mod adapters;
mod api;
mod burst;
mod canaries;
mod chaos;
mod commits;
mod control_plane;
mod dialects;
mod draining;
mod eviction;
mod external;
mod external_layouts;
mod fairness;
mod faults;
mod gateways;
mod grammars;
mod groups;
mod limits;
mod options;
mod paths;
mod placement;
mod pressure;
mod prompts;
mod replies;
mod schemas;
mod scoring;
mod signals;
mod simulate;
mod sizing;
mod takeover;
mod tenants;
mod tiers;
mod up;

use baton_e2e::{TinyModel, Up, merged, pool, router};
use serde_json::{Value, json};

async fn one_worker(model: &TinyModel, changes: Value) -> Up {
    Up::start(&[router(json!({})), pool("w", model, changes)]).await
}

/// Its workers are `decode-0` and `prefill-0`.
async fn split(model: &TinyModel, changes: Value) -> Up {
    Up::start(&split_manifests(model, changes)).await
}

fn split_manifests(model: &TinyModel, changes: Value) -> [Value; 3] {
    let with_role = |name, role| pool(name, model, merged(json!({"role": role}), changes.clone()));
    [
        router(json!({"placement": {"disaggregation": "Always"}})),
        with_role("prefill", "Prefill"),
        with_role("decode", "Decode"),
    ]
}

fn chat(changes: Value) -> Value {
    let request = json!({
        "messages": [{"role": "user", "content": "héllo"}],
        "max_tokens": 60,
        "ignore_eos": true,
    });
    merged(request, changes)
}

/// The process id of a router's or a worker's entry in `/topology`.
fn pid(process: &Value) -> u64 {
    process["pid"].as_u64().unwrap()
}

fn streamed(request: Value) -> Value {
    merged(
        request,
        json!({"stream": true, "stream_options": {"include_usage": true}}),
    )
}
