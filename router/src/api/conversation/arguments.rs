//! The arguments of an earlier call.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::api::shape::{Excess, Shape};
use crate::api::surrogates;

/// Of a call's `arguments`: inside the body, a message, a call, their two lists and a function.
const ARGUMENTS_DEPTH: usize = 6;

/// Templates expect an object where the API has a string of JSON. Arguments that a model got wrong,
/// or did not finish, stay a string.
pub fn convert(arguments: &mut Value, shape: &mut Shape) -> Result<(), Excess> {
    let json = match &*arguments {
        Value::Object(_) => return Ok(()),
        Value::Null => "{}",
        Value::String(json) if matches!(json.trim(), "" | "null") => "{}",
        Value::String(json) => json,
        other => {
            *arguments = other.to_string().into();
            return Ok(());
        }
    };
    if !json.trim_start().starts_with('{') || serde_json::from_str::<IgnoredAny>(json).is_err() {
        return Ok(());
    }
    shape.add_embedded(json, ARGUMENTS_DEPTH)?;
    if let Ok(parsed) = serde_json::from_slice(&surrogates::repair(json.as_bytes())) {
        *arguments = parsed;
    }
    Ok(())
}
