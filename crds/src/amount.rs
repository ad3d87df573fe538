//! Numbers of workers that may be given as a percentage.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const RULE: &str = "must be a whole number, or a percentage from 0% to 100%";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "IntOrString")]
pub enum Amount {
    Count(u16),
    Percent(u8),
}

impl Amount {
    pub fn is_zero(self) -> bool {
        matches!(self, Self::Count(0) | Self::Percent(0))
    }

    /// A percentage is rounded up, as a disruption budget's is.
    pub fn of(self, total: u32) -> u32 {
        match self {
            Self::Count(count) => count.into(),
            Self::Percent(percent) => total.saturating_mul(percent.into()).div_ceil(100),
        }
    }
}

impl TryFrom<Value> for Amount {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let count = || Some(Self::Count(value.as_u64()?.try_into().ok()?));
        let percent = || (0..=100).find(|percent| value == format!("{percent}%"));
        count()
            .or_else(|| percent().map(Self::Percent))
            .ok_or_else(|| format!("{RULE}, and is {value}"))
    }
}

impl From<Amount> for IntOrString {
    fn from(amount: Amount) -> Self {
        match amount {
            Amount::Count(count) => Self::Int(count.into()),
            Amount::Percent(percent) => Self::String(format!("{percent}%")),
        }
    }
}

impl JsonSchema for Amount {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "maximum": u16::MAX,
            "x-kubernetes-validations": [{
                "rule": "type(self) == int || self.matches('^(100|[1-9]?[0-9])%$')",
                "message": RULE,
            }],
        })
    }
}
