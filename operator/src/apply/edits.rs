//! Undoes hand edits. Server-side apply leaves alone the fields that somebody else has added to a
//! child. Making them the operator's own lets its next apply remove them.
//!
//! Each entry of `managedFields` has the set of fields that one writer owns. A set is a tree of
//! objects, in which an empty object is a field.

use serde_json::{Value, json};

use crate::children::MANAGER;

/// Where `kubectl rollout restart` writes, which is allowed.
const POD_ANNOTATIONS: &str = "/f:spec/f:template/f:metadata/f:annotations";

/// The child's `managedFields` with all of its spec given to the operator, or `None` if the
/// operator has it all already.
pub fn claim(live: &Value) -> Option<Vec<Value>> {
    let mut entries = live["metadata"]["managedFields"].as_array()?.clone();
    let is_ours = |entry: &Value| entry["manager"] == MANAGER && entry["operation"] == "Apply";
    let mut edits = Vec::new();
    for entry in &mut entries {
        if !is_ours(entry) {
            edits.extend(take_spec_fields(&mut entry["fieldsV1"]));
        }
    }
    if edits.is_empty() {
        return None;
    }
    let ours = entries.iter_mut().find(|entry| is_ours(entry))?;
    for edit in edits {
        add_fields(&mut ours["fieldsV1"]["f:spec"], edit);
    }
    entries.retain(|entry| entry["fieldsV1"] != json!({}));
    Some(entries)
}

/// Takes the fields under `spec` out of a set, but for the pod's annotations.
fn take_spec_fields(set: &mut Value) -> Option<Value> {
    let pod_annotations = set.pointer_mut(POD_ANNOTATIONS).map(Value::take);
    let spec = set.as_object_mut()?.shift_remove("f:spec")?;
    if let Some(annotations) = pod_annotations {
        set["f:spec"] = json!({"f:template": {"f:metadata": {"f:annotations": annotations}}});
    }
    has_a_field(&spec).then_some(spec)
}

/// A part that has been taken out is null.
fn has_a_field(set: &Value) -> bool {
    set.as_object()
        .is_some_and(|parts| parts.is_empty() || parts.values().any(has_a_field))
}

fn add_fields(set: &mut Value, more: Value) {
    let Value::Object(parts) = more else {
        return;
    };
    if set.is_null() {
        *set = json!({});
    }
    for (name, part) in parts {
        if !part.is_null() {
            add_fields(&mut set[name], part);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_is_claimed_and_a_restart_or_a_status_is_not() {
        let ours = |fields: Value| {
            let set = json!({"f:spec": fields});
            json!({"manager": MANAGER, "operation": "Apply", "fieldsV1": set})
        };
        let live = |entries: &[&Value]| json!({"metadata": {"managedFields": entries}});
        let annotations = json!({"f:metadata": {"f:annotations": {".": {}, "f:at": {}}}});
        let restart = json!({"fieldsV1": {"f:spec": {"f:template": annotations}}});
        let status = json!({"fieldsV1": {"f:status": {"f:replicas": {}}}});
        let before = ours(json!({"f:replicas": {}}));
        assert_eq!(claim(&live(&[&before, &restart, &status])), None);

        let edit = json!({"fieldsV1": {"f:spec": {"f:paused": {}}}});
        let after = ours(json!({"f:replicas": {}, "f:paused": {}}));
        assert_eq!(
            claim(&live(&[&edit, &before, &restart, &status])),
            Some(vec![after, restart, status])
        );
    }
}
