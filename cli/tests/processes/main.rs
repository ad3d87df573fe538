//! Real router and worker processes, with a tiny random model. These need nothing but Rust.

mod api;
mod paths;
mod placement;
mod simulate;
mod tiers;
mod up;

use baton_e2e::{TinyModel, Up, merged, pool, router};
use serde_json::{Value, json};

async fn one_worker(model: &TinyModel, changes: Value) -> Up {
    Up::start(&[router(json!({})), pool("w", model, changes)]).await
}

/// Its workers are `decode-0` and `prefill-0`.
async fn split(model: &TinyModel, changes: Value) -> Up {
    let with_role = |name, role| pool(name, model, merged(json!({"role": role}), changes.clone()));
    Up::start(&[
        router(json!({"placement": {"disaggregation": "Always"}})),
        with_role("prefill", "Prefill"),
        with_role("decode", "Decode"),
    ])
    .await
}

fn streamed(request: Value) -> Value {
    merged(request, json!({"stream": true, "stream_options": {"include_usage": true}}))
}
