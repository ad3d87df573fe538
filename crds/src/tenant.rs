//! An entry of a Router's `tenants`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) const MAX_TENANTS: usize = 1000;
pub(crate) const MAX_WEIGHT: u16 = 1000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Tenant {
    /// The name of its entry in the Secret of `apiKeysSecretRef`.
    #[schemars(length(min = 1))]
    pub name: String,
    /// Its share of an overloaded fleet, beside other tenants of its priority. By default, 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_WEIGHT))]
    pub weight: Option<u16>,
    /// `Batch` work uses what is idle, and yields to `Interactive` work, which is the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<Priority>,
    /// How many tokens of prompts and answers it may use in any minute, on all of the Router's
    /// replicas together. Beyond that it gets 429. By default, there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub tokens_per_minute: Option<u64>,
    /// The models and adapters that it may see and use. By default, all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub models: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Priority {
    Interactive,
    Batch,
}

impl Tenant {
    pub fn weight_or_default(&self) -> u16 {
        self.weight.unwrap_or(1)
    }

    pub fn is_batch(&self) -> bool {
        self.priority == Some(Priority::Batch)
    }

    pub fn may_use(&self, model: &str) -> bool {
        let models = self.models.as_ref();
        models.is_none_or(|models| models.iter().any(|allowed| allowed == model))
    }
}
