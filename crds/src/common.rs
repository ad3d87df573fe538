//! What both resources share.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Leaves room in a 63-character Service name for a suffix.
pub(crate) const MAX_NAME_LENGTH: usize = 55;
pub(crate) const NAME_PATTERN: &str = "^[a-z]([-a-z0-9]*[a-z0-9])?$";
pub(crate) const NAME_RULE: &str = "must be at most 55 lower-case letters, digits and hyphens, \
    starting with a letter and not ending with a hyphen";

pub(crate) fn one() -> i32 {
    1
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    /// The name of a Secret in the same namespace.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretKeyRef {
    /// The name of a Secret in the same namespace.
    #[schemars(length(min = 1))]
    pub name: String,
    /// The key of an entry in that Secret.
    #[schemars(length(min = 1))]
    pub key: String,
}

/// Part of a pod template. It has no schema, because the full one would make the CRDs too large to
/// apply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PodTemplate(pub serde_json::Map<String, serde_json::Value>);

impl JsonSchema for PodTemplate {
    fn schema_name() -> Cow<'static, str> {
        "PodTemplate".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The number of pods that there should be: `spec.replicas`, or what autoscaling has decided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desired_replicas: Option<i32>,
    /// The number of pods that exist. A worker that spans nodes counts as one.
    pub replicas: i32,
    /// The number of pods that are ready.
    pub ready_replicas: i32,
    /// The label selector of the pods, for autoscalers.
    pub selector: String,
    /// The image that the pods run.
    pub image: String,
    /// For a pool: the Hub commit that its workers serve. In a rollout it changes when the last old
    /// pod has gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// For a pool: what renders its chats and reads its replies, `Baton` or `Engine`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub front_end: Option<String>,
    /// For a pool: why its front end is the engine's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub front_end_reason: Option<String>,
    /// For a pool: the format in which its model's reasoning and tool calls are read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_format: Option<String>,
    /// `Ready` is true once every pod is ready and runs the current spec. `Reconciling` is present
    /// while `Ready` is false. docs/operations.md lists the others.
    pub conditions: Vec<Condition>,
}
