//! Compares JSON schemas, which describe both the resources and the chart's values.

use serde_json::Value;

/// Each way in which `current` refuses, or reads differently, what `released` accepted.
pub fn breaking_changes(released: &Value, current: &Value, path: &str) -> Vec<String> {
    let Some(keywords) = current.as_object() else {
        return vec![format!("{path} is gone")];
    };
    let mut changes = Vec::new();
    for (keyword, now) in keywords {
        let before = &released[keyword];
        if is_stricter(keyword, before, now) {
            changes.push(format!("{path}: {keyword} was {before}, and is {now}"));
        }
    }
    for keyword in [
        "default",
        "nullable",
        "x-kubernetes-preserve-unknown-fields",
    ] {
        if let Some(before) = released.get(keyword)
            && !includes(&current[keyword], before)
        {
            let now = &current[keyword];
            changes.push(format!("{path}: {keyword} was {before}, and is {now}"));
        }
    }
    if let Some(fields) = released["properties"].as_object() {
        for (name, field) in fields {
            let now = &current["properties"][name];
            changes.extend(breaking_changes(field, now, &format!("{path}.{name}")));
        }
    }
    for keyword in ["items", "additionalProperties"] {
        if released[keyword].is_object() && current[keyword].is_object() {
            let path = format!("{path}[]");
            changes.extend(breaking_changes(
                &released[keyword],
                &current[keyword],
                &path,
            ));
        }
    }
    changes
}

/// `before` is null if the keyword is new.
fn is_stricter(keyword: &str, before: &Value, now: &Value) -> bool {
    match keyword {
        "type" | "pattern" | "format" => now != before,
        "enum" | "anyOf" => before.is_null() || !includes(now, before),
        "required" => !includes(before, now),
        "minimum" | "minLength" | "minItems" => before.is_null() || now.as_f64() > before.as_f64(),
        "maximum" | "maxLength" | "maxItems" => before.is_null() || now.as_f64() < before.as_f64(),
        "additionalProperties" => *now == false && *before != false,
        _ => false,
    }
}

/// Whether `whole` has every field and item of `part`, at any depth.
pub fn includes(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .all(|(name, field)| includes(&whole[name], field)),
        (Value::Array(candidates), Value::Array(items)) => items
            .iter()
            .all(|item| candidates.iter().any(|candidate| includes(candidate, item))),
        _ => whole == part,
    }
}

/// A JSON pointer to each field that the schema names, and that has no named fields of its own.
pub fn leaf_fields(schema: &Value, pointer: &str) -> Vec<String> {
    let Some(fields) = schema["properties"].as_object() else {
        return vec![pointer.to_owned()];
    };
    fields
        .iter()
        .flat_map(|(name, field)| leaf_fields(field, &format!("{pointer}/{name}")))
        .collect()
}

#[test]
fn a_schema_may_grow_but_not_shrink() {
    use baton_e2e::merged;
    use serde_json::json;

    let released = json!({
        "properties": {
            "kind": {"enum": ["a", "b"], "default": "a"},
            "count": {"type": "integer", "minimum": 1},
            "names": {"items": {"type": "string"}},
        },
    });
    let count_breaks = |changes| {
        let current = merged(released.clone(), changes);
        breaking_changes(&released, &current, "").len()
    };
    for harmless in [
        json!({"kind": {"enum": ["c", "b", "a"]}}),
        json!({"count": {"minimum": 0}}),
        json!({"new": {"required": ["name"]}}),
    ] {
        assert_eq!(
            count_breaks(json!({"properties": harmless})),
            0,
            "{harmless}"
        );
    }
    for breaking in [
        json!({"kind": null}),
        json!({"kind": {"enum": ["a"]}}),
        json!({"kind": {"default": "b"}}),
        json!({"count": {"type": "string"}}),
        json!({"count": {"minimum": 2}}),
        json!({"count": {"maximum": 9}}),
        json!({"names": {"items": {"maxLength": 9}}}),
    ] {
        assert_eq!(
            count_breaks(json!({"properties": breaking})),
            1,
            "{breaking}"
        );
    }
    assert_eq!(count_breaks(json!({"required": ["kind"]})), 1);
    assert_eq!(count_breaks(json!({"additionalProperties": false})), 1);
}
