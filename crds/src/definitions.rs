//! The CustomResourceDefinitions: what the types derive, plus what attributes cannot express.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::common::{MAX_NAME_LENGTH, NAME_PATTERN, NAME_RULE};
use crate::names::POOL_SUFFIX;
use crate::rules::{BUDGET_CEL, BUDGET_RULE, POOL_RULES, SUFFIX_RULE, TENANTS_RULE};
use crate::{Router, WorkerPool};

/// The definitions of `Router` and `WorkerPool`.
pub fn definitions() -> [Value; 2] {
    [router_definition(), pool_definition()]
}

pub(crate) fn router_definition() -> Value {
    definition::<Router>(|schema| {
        // Every field is optional, so `spec` is too. The API server would drop an empty list of
        // required fields, which GitOps tools would report as drift.
        if let Value::Object(keywords) = schema {
            keywords.shift_remove("required");
        }
        schema["properties"]["spec"]["default"] = json!({});
        add_rule(
            &mut schema["properties"]["spec"],
            "!has(self.tenants) || size(self.tenants) == 0 || has(self.apiKeysSecretRef)",
            &format!("tenants {TENANTS_RULE}"),
        );
        add_rule(
            &mut schema["properties"]["spec"],
            BUDGET_CEL,
            &format!("disruptionBudget {BUDGET_RULE}"),
        );
        add_rule(
            schema,
            &format!("!self.metadata.name.endsWith('{POOL_SUFFIX}')"),
            &format!("metadata.name {SUFFIX_RULE}"),
        );
    })
}

pub(crate) fn pool_definition() -> Value {
    definition::<WorkerPool>(|schema| {
        let validations = &mut schema["properties"]["spec"]["x-kubernetes-validations"];
        for rule in POOL_RULES {
            if let Some(cel) = rule.cel {
                let field = rule.field.trim_start_matches("spec");
                let check = json!({"rule": cel, "message": rule.problem, "fieldPath": field});
                push(validations, check);
            }
        }
    })
}

fn definition<K: CustomResourceExt>(adjust: impl FnOnce(&mut Value)) -> Value {
    let mut crd = json!(K::crd());
    let version = &mut crd["spec"]["versions"][0];
    let ready = |field: &str| format!(".status.conditions[?(@.type==\"Ready\")].{field}");
    for column in [
        json!({"name": "Desired", "type": "integer", "jsonPath": ".spec.replicas"}),
        json!({"name": "Available", "type": "integer", "jsonPath": ".status.readyReplicas"}),
        json!({"name": "Ready", "type": "string", "jsonPath": ready("status")}),
        json!({"name": "Reason", "type": "string", "jsonPath": ready("reason")}),
        json!({"name": "Size", "type": "integer", "jsonPath": ".status.desiredReplicas", "priority": 1}),
        json!({"name": "Image", "type": "string", "jsonPath": ".status.image", "priority": 1}),
        json!({"name": "Message", "type": "string", "jsonPath": ready("message"), "priority": 1}),
        json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}),
    ] {
        push(&mut version["additionalPrinterColumns"], column);
    }
    let schema = &mut version["schema"]["openAPIV3Schema"];
    let rule = format!(
        "size(self.metadata.name) <= {MAX_NAME_LENGTH} \
         && self.metadata.name.matches('{NAME_PATTERN}')"
    );
    add_rule(schema, &rule, &format!("metadata.name {NAME_RULE}"));
    // Flux and Helm take a resource that has no status to be ready.
    schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
    adjust(schema);
    drop_unknown_formats(schema);
    drop_null_choices(schema);
    crd
}

fn add_rule(schema: &mut Value, rule: &str, message: &str) {
    push(
        &mut schema["x-kubernetes-validations"],
        json!({"rule": rule, "message": message}),
    );
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        absent => *absent = json!([item]),
    }
}

/// The API server warns about formats such as `uint16`. The bounds beside them say the same.
fn drop_unknown_formats(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return;
    };
    let format = keywords.get("format").and_then(Value::as_str);
    if format.is_some_and(|format| format.starts_with("uint")) {
        keywords.shift_remove("format");
    }
    for inner in keywords.values_mut() {
        drop_unknown_formats(inner);
    }
}

/// kubectl's own validation refuses a null among an enum's values. Without `nullable`, the API
/// server reads a null as no value.
fn drop_null_choices(schema: &mut Value) {
    let Value::Object(keywords) = schema else {
        return;
    };
    if let Some(Value::Array(choices)) = keywords.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
        keywords.shift_remove("nullable");
    }
    for inner in keywords.values_mut() {
        drop_null_choices(inner);
    }
}
