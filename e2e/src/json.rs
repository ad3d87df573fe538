//! Requests and manifests are JSON values, which a test changes where it needs to.

use serde_json::Value;

/// `base` with the fields of `changes` laid over it, at any depth.
pub fn merged(mut base: Value, changes: Value) -> Value {
    match changes {
        Value::Object(fields) if base.is_object() => {
            for (field, value) in fields {
                base[&field] = merged(base[&field].take(), value);
            }
            base
        }
        other => other,
    }
}
