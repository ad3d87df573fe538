//! The `Router` resource. The comments on its fields are what `kubectl explain` prints.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::one;
use crate::tenant::MAX_TENANTS;
use crate::{DisruptionBudget, PodTemplate, SecretRef, Status, Targets, Tenant};

const ORIGIN_PATTERN: &str = r"^(\*|[a-z-]+://[^/* ]+)$";

/// An OpenAI endpoint for the pools that name it. It gets a Service of the same name, on port 8000.
#[derive(CustomResource, Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "serving.baton.dev",
    version = "v1alpha1",
    kind = "Router",
    namespaced,
    category = "baton"
)]
#[kube(
    status = "Status",
    doc = "Serves the OpenAI API and sends each request to where its cache is."
)]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn(
    name = "Disaggregation",
    type_ = "string",
    json_path = ".spec.placement.disaggregation"
))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RouterSpec {
    /// The number of router pods. Leave it out when an autoscaler sets it.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// The Baton image. By default, the operator's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// How many pods a node's drain may take at once. By default, one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disruption_budget: Option<DisruptionBudget>,
    /// How requests are placed on workers.
    #[serde(default)]
    pub placement: Placement,
    /// The latencies that 99% of requests should stay within. Autoscaling aims for them, and misses
    /// are counted. Changing them restarts nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub targets: Option<Targets>,
    /// Makes clients give an API key. In the Secret, each entry is named after a tenant and holds
    /// that tenant's keys, one a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_keys_secret_ref: Option<SecretRef>,
    /// Each tenant's weight, priority, quota and models. One that is not listed has the defaults.
    /// Changing the list restarts nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = MAX_TENANTS),
        extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"])
    )]
    pub tenants: Vec<Tenant>,
    /// How long a request waits when its model has no worker, as after scaling to zero. With 0 it
    /// gets 503 at once.
    #[serde(default)]
    pub wait_for_worker_seconds: u16,
    /// How a control token, such as `<|im_start|>`, is read in a user's or a tool's message. With
    /// `Text`, the default, it stays text. With `Parse` it is that token, so the message can open
    /// and close turns.
    // Left out unless it is `Parse`, since an older image refuses a field that it does not know.
    #[serde(default, skip_serializing_if = "ControlTokensInMessages::is_text")]
    pub control_tokens_in_messages: ControlTokensInMessages,
    /// Web pages of these origins may call the router from a browser. Each is a scheme and a host,
    /// such as `https://chat.example.com`, or `*` for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(regex(pattern = ORIGIN_PATTERN)))]
    pub allowed_origins: Vec<String>,
    /// For proxies that cut a silent connection: a stream begins by then, even with no token, and
    /// a later error is an event in it. By default a stream begins with its first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub send_headers_after_seconds: Option<u16>,
    /// A partial pod template, which is merged over the generated one. The container is named
    /// `router`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    /// When a Prefill worker computes the prompt: `Auto` when that is estimated to be faster,
    /// `Always` whenever one is up, or `Never`.
    #[serde(default)]
    pub disaggregation: Disaggregation,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Disaggregation {
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ControlTokensInMessages {
    #[default]
    Text,
    Parse,
}

impl ControlTokensInMessages {
    fn is_text(&self) -> bool {
        *self == Self::Text
    }
}

impl RouterSpec {
    /// What the process reads. The other fields are reset, so that changing them does not change a
    /// pod's configuration.
    pub fn for_process(&self) -> Self {
        Self {
            replicas: 1,
            image: None,
            disruption_budget: None,
            pod_template: None,
            // In a cluster, routers read these two from their Service.
            tenants: Vec::new(),
            targets: None,
            ..self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn for_process(spec: Value) -> Value {
        json!(RouterSpec::deserialize(spec).unwrap().for_process())
    }

    #[test]
    fn control_tokens_reach_the_process_only_if_they_are_to_be_parsed() {
        let as_released = json!({
            "replicas": 1,
            "placement": {"disaggregation": "Auto"},
            "waitForWorkerSeconds": 0,
        });
        assert_eq!(for_process(json!({})), as_released);
        assert_eq!(
            for_process(json!({"controlTokensInMessages": "Text"})),
            as_released
        );
        let parsing = for_process(json!({"controlTokensInMessages": "Parse"}));
        assert_eq!(parsing["controlTokensInMessages"], "Parse");
    }
}
