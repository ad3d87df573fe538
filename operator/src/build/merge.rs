//! Merges a partial pod template over a full one, as `kubectl patch` would. It works on JSON, so fields
//! newer than our Kubernetes types pass through, and the API server names the ones that are misspelt.

use serde_json::Value;

/// Objects merge, null removes, the lists named in [`merge_key`] merge by that key, and anything else replaces.
pub fn merge(base: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else {
        return *base = patch;
    };
    if !base.is_object() {
        *base = Value::Object(Default::default());
    }
    for (field, value) in fields {
        match (&mut base[&field], value, merge_key(&field)) {
            (_, Value::Null, _) => drop(
                base.as_object_mut()
                    .and_then(|object| object.shift_remove(&field)),
            ),
            (Value::Array(items), Value::Array(patches), Some(key)) => {
                for patch in patches {
                    match items.iter_mut().find(|item| item[key] == patch[key]) {
                        // A volume or a variable has one source, so a new one replaces the old.
                        Some(item) if matches!(field.as_str(), "volumes" | "env") => *item = patch,
                        Some(item) => merge(item, patch),
                        None => items.push(patch),
                    }
                }
            }
            (existing, value, _) => {
                if field.ends_with("Probe") && names_another_handler(existing, &value) {
                    *existing = Value::Null;
                }
                merge(existing, value)
            }
        }
    }
}

/// A probe has one handler, so a probe with another handler replaces the old one whole.
fn names_another_handler(probe: &Value, patch: &Value) -> bool {
    let handlers = ["exec", "grpc", "httpGet", "tcpSocket"];
    handlers
        .iter()
        .any(|handler| probe[handler].is_null() && !patch[handler].is_null())
}

fn merge_key(field: &str) -> Option<&'static str> {
    match field {
        "containers" | "initContainers" | "env" | "volumes" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        "ports" => Some("containerPort"),
        _ => None,
    }
}
