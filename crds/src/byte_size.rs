//! Sizes in Kubernetes' notation.

use std::borrow::Cow;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};

/// Each suffix, with its number of bytes.
const UNITS: [(&str, u64); 9] = [
    ("", 1),
    ("k", 1_000),
    ("M", 1_000_000),
    ("G", 1_000_000_000),
    ("T", 1_000_000_000_000),
    ("Ki", 1 << 10),
    ("Mi", 1 << 20),
    ("Gi", 1 << 30),
    ("Ti", 1 << 40),
];

/// A number of bytes, written as an integer or as a string such as `512Mi` or `1.5G`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
        let suffix = text.trim_start_matches(is_numeric);
        let number = &text[..text.len() - suffix.len()];
        if let Some((_, unit_bytes)) = UNITS.iter().find(|(known, _)| *known == suffix)
            && let Ok(units) = number.parse::<f64>()
            && !number.starts_with('.')
            && !number.ends_with('.')
        {
            return Ok(Self((units * *unit_bytes as f64) as u64));
        }
        Err(format!("{text:?} is not a size such as 512Mi or 2Gi"))
    }
}

impl std::fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        for (suffix, unit_bytes) in UNITS.into_iter().rev() {
            if self.0 >= unit_bytes && self.0.is_multiple_of(unit_bytes) {
                return write!(formatter, "{}{suffix}", self.0 / unit_bytes);
            }
        }
        write!(formatter, "0")
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        if let Some(text) = value.as_str() {
            text.parse().map_err(de::Error::custom)
        } else if let Some(bytes) = value.as_u64() {
            Ok(Self(bytes))
        } else {
            let problem = format!("{value} is not a size such as 512Mi or 2Gi");
            Err(de::Error::custom(problem))
        }
    }
}

impl JsonSchema for ByteSize {
    fn schema_name() -> Cow<'static, str> {
        "ByteSize".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "pattern": r"^[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)?$",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_kubernetes_notation() {
        for (text, bytes) in [
            ("512Mi", 512 << 20),
            ("1.5Gi", 3 << 29),
            ("2G", 2_000_000_000),
            ("100", 100),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)));
        }
        for text in ["", "Mi", "-1Gi", "1GB", "1 Gi", "1.Gi", "500m"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
        assert_eq!(ByteSize(3 << 29).to_string(), "1536Mi");
    }
}
