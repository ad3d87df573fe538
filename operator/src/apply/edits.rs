//! Server-side apply leaves alone what somebody else has added to a child. Making those fields the operator's own
//! lets the next apply remove them.

use serde_json::{Value, json};

use super::FIELD_MANAGER;
use crate::build::merge;

/// Where `kubectl rollout restart` writes, which is a fair thing to do.
const POD_ANNOTATIONS: &str = "/f:spec/f:template/f:metadata/f:annotations";

/// The child's `managedFields` with all of its spec given to the operator, or `None` if that is how they are.
pub fn claimed(live: &Value) -> Option<Value> {
    let mut entries = live["metadata"]["managedFields"].as_array()?.clone();
    let ours = entries
        .iter()
        .position(|entry| entry["manager"] == FIELD_MANAGER && entry["operation"] == "Apply")?;
    let mut taken = json!({});
    for (_, entry) in entries
        .iter_mut()
        .enumerate()
        .filter(|(index, _)| *index != ours)
    {
        let fields = &mut entry["fieldsV1"];
        let restart = fields.pointer_mut(POD_ANNOTATIONS).map(Value::take);
        let spec = fields
            .as_object_mut()
            .and_then(|fields| fields.shift_remove("f:spec"))
            .unwrap_or_default();
        if has_a_field(&spec) {
            merge(&mut taken, json!({"f:spec": spec}));
        }
        if let Some(annotations) = restart {
            fields["f:spec"] =
                json!({"f:template": {"f:metadata": {"f:annotations": annotations}}});
        }
    }
    taken.get("f:spec")?;
    merge(&mut entries[ours]["fieldsV1"], taken);
    entries.retain(|entry| entry["fieldsV1"] != json!({}));
    Some(entries.into())
}

/// A field is an empty object, and one that has been taken out is null.
fn has_a_field(set: &Value) -> bool {
    set.as_object()
        .is_some_and(|fields| fields.is_empty() || fields.values().any(has_a_field))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_is_claimed_and_a_restart_or_a_status_is_not() {
        let ours = |fields| json!({"manager": FIELD_MANAGER, "operation": "Apply", "fieldsV1": {"f:spec": fields}});
        let restart = json!({"fieldsV1": {"f:spec": {"f:template": {"f:metadata": {"f:annotations": {".": {}, "f:at": {}}}}}}});
        let status = json!({"fieldsV1": {"f:status": {"f:replicas": {}}}});
        let live = |entries: &[&Value]| json!({"metadata": {"managedFields": entries}});
        let before = ours(json!({"f:replicas": {}}));
        assert_eq!(claimed(&live(&[&before, &restart, &status])), None);
        let edit = json!({"fieldsV1": {"f:spec": {"f:paused": {}}}});
        let after = ours(json!({"f:replicas": {}, "f:paused": {}}));
        assert_eq!(
            claimed(&live(&[&edit, &before, &restart, &status])),
            Some(json!([after, restart, status]))
        );
    }
}
