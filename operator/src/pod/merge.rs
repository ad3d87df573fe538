//! Merges a user's `podTemplate` over a full one, as `kubectl patch` would. It works on JSON, so
//! that fields newer than our Kubernetes types pass through, and the API server names misspelt
//! ones.

use serde_json::{Map, Value};

/// Objects merge, null removes, the lists that [`merge_key`] knows merge by that key, and anything
/// else replaces.
pub fn merge(base: &mut Value, patch: Value) {
    let Value::Object(patch_fields) = patch else {
        *base = patch;
        return;
    };
    let mut fields = match base.take() {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    for (name, patch) in patch_fields {
        if patch.is_null() {
            fields.shift_remove(&name);
        } else {
            let field = fields.entry(&name).or_insert(Value::Null);
            merge_field(&name, field, patch);
        }
    }
    *base = Value::Object(fields);
}

fn merge_field(name: &str, field: &mut Value, patch: Value) {
    if let Some(key) = merge_key(name)
        && let Value::Array(items) = field
        && let Value::Array(patches) = patch
    {
        for patch in patches {
            match items.iter_mut().find(|item| item[key] == patch[key]) {
                // A volume or a variable has one source, so a new one replaces the old.
                Some(item) if matches!(name, "volumes" | "env") => *item = patch,
                Some(item) => merge(item, patch),
                None => items.push(patch),
            }
        }
        return;
    }
    // A probe has one handler, so a probe with another handler replaces the old one whole.
    if name.ends_with("Probe") && names_another_handler(field, &patch) {
        *field = Value::Null;
    }
    merge(field, patch);
}

fn names_another_handler(probe: &Value, patch: &Value) -> bool {
    let handlers = ["exec", "grpc", "httpGet", "tcpSocket"];
    handlers
        .iter()
        .any(|handler| probe[handler].is_null() && !patch[handler].is_null())
}

/// The field that identifies an item of this list.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "env" | "volumes" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        "ports" => Some("containerPort"),
        _ => None,
    }
}
