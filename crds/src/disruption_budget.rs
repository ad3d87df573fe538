//! How many pods a node drain may take away at once.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Amount;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DisruptionBudget {
    /// How many must stay available: a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_available: Option<Amount>,
    /// How many may be unavailable, instead of `minAvailable`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_unavailable: Option<Amount>,
}

impl Default for DisruptionBudget {
    fn default() -> Self {
        Self {
            min_available: None,
            max_unavailable: Some(Amount::Count(1)),
        }
    }
}

impl DisruptionBudget {
    pub(crate) fn is_valid(self) -> bool {
        self.min_available.is_some() != self.max_unavailable.is_some()
    }

    pub fn allowed_disruptions(self, replicas: u32) -> u32 {
        match self.min_available {
            Some(least) => replicas.saturating_sub(least.of(replicas)),
            None => self.max_unavailable.map_or(0, |most| most.of(replicas)),
        }
    }
}
