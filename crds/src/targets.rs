//! Latency targets, and the limits within which a pool is sized to meet them.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Targets {
    /// The time to a request's first token, such as `2s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_token: Option<TimeSpan>,
    /// The mean gap between an answer's tokens, such as `50ms`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_gap: Option<TimeSpan>,
}

impl Targets {
    pub fn is_late(&self, first_token: Duration) -> bool {
        self.first_token
            .is_some_and(|target| first_token > target.0)
    }

    /// For an answer whose `gaps` have together taken `time`.
    pub fn is_slow(&self, time: Duration, gaps: u32) -> bool {
        gaps > 0 && self.token_gap.is_some_and(|target| time / gaps > target.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Autoscaling {
    /// The fewest workers. With 0, the pool has none while its model is idle. By default, 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<u16>,
    /// The most workers.
    #[schemars(range(min = 1))]
    pub max_replicas: u16,
}

impl Autoscaling {
    pub fn fewest(&self) -> u16 {
        self.min_replicas.unwrap_or(1)
    }

    /// The nearest size within the limits.
    pub fn limit(&self, size: u32) -> u32 {
        size.max(self.fewest().into()).min(self.max_replicas.into())
    }
}

/// A time that is more than none, written as a number and one of `ms`, `s` and `m`.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TimeSpan(pub Duration);

const UNITS: [(&str, f64); 3] = [("ms", 1e-3), ("s", 1.0), ("m", 60.0)];
const MAX_WHOLE_DIGITS: usize = 6;
const MAX_DECIMALS: usize = 3;

impl FromStr for TimeSpan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &text[..text.len() - unit.len()];
        let (whole, decimals) = number.split_once('.').unwrap_or((number, "0"));
        if let Some((_, unit_seconds)) = UNITS.iter().find(|(known, _)| *known == unit)
            && (1..=MAX_WHOLE_DIGITS).contains(&whole.len())
            && (1..=MAX_DECIMALS).contains(&decimals.len())
            && let Ok(units) = number.parse::<f64>()
            && units > 0.0
        {
            let micros = (units * unit_seconds * 1e6).round();
            return Ok(Self(Duration::from_micros(micros as u64)));
        }
        Err(format!(
            "{text:?} is not a time above zero, such as 2s or 50ms"
        ))
    }
}

impl fmt::Display for TimeSpan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let micros = self.0.as_micros() as f64;
        if self.0.as_secs() >= 1_000_000 {
            write!(formatter, "{}m", micros / 60e6)
        } else if self.0.as_secs() > 0 && self.0.subsec_micros().is_multiple_of(1000) {
            write!(formatter, "{}s", micros / 1e6)
        } else {
            write!(formatter, "{}ms", micros / 1e3)
        }
    }
}

impl TryFrom<String> for TimeSpan {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<TimeSpan> for String {
    fn from(span: TimeSpan) -> Self {
        span.to_string()
    }
}

impl JsonSchema for TimeSpan {
    fn schema_name() -> Cow<'static, str> {
        "TimeSpan".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 12,
            "pattern": r"^[0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m)$",
            "x-kubernetes-validations": [{
                "rule": "self.matches('[1-9]')",
                "message": "must be a time above zero, such as 2s or 50ms",
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_a_unit_and_reads_back_as_it_is_written() {
        for (text, micros) in [
            ("2s", 2_000_000),
            ("1.5m", 90_000_000),
            ("0.001ms", 1),
            ("999999.999ms", 999_999_999),
            ("999999.999m", 59_999_999_940_000),
        ] {
            let span: TimeSpan = text.parse().unwrap();
            assert_eq!(span.0, Duration::from_micros(micros));
            assert_eq!(span.to_string().parse(), Ok(span));
        }
        for text in [
            "", "2", "0s", "-1s", "2 s", "1.s", ".5s", "1.2.3s", "1h", "1e9s",
        ] {
            assert!(text.parse::<TimeSpan>().is_err(), "{text}");
        }
    }
}
