//! Brings a chat's messages to the form that templates expect.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::api::shape::Shape;
use crate::pipeline::Error;

/// Of a call's `arguments`: inside the body, a message, a call, their two lists and a function.
const ARGUMENTS_DEPTH: usize = 6;

/// Gives each message a known role, its content as one string, and its calls' arguments as objects.
pub fn for_template(
    messages: Vec<Map<String, Value>>,
    shape: &mut Shape,
) -> Result<Vec<Value>, Error> {
    let mut converted = Vec::with_capacity(messages.len());
    for (index, mut message) in messages.into_iter().enumerate() {
        let at_fault = |field: &str, rule: String| {
            Error::breaks_rule(&format!("messages[{index}].{field}"), rule)
        };
        convert_role(&mut message).map_err(|rule| at_fault("role", rule))?;
        convert_content(&mut message).map_err(|rule| at_fault("content", rule))?;
        // Clients echo absent fields as null or as an empty list, and templates test for a field's
        // presence.
        message.retain(|_, value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty));
        if let Some(calls) = message.get_mut("tool_calls") {
            convert_calls(calls, shape).map_err(|rule| at_fault("tool_calls", rule))?;
        }
        converted.push(message.into());
    }
    Ok(converted)
}

/// The rule that a field breaks, as the end of a sentence.
type BrokenRule = String;

fn convert_role(message: &mut Map<String, Value>) -> Result<(), BrokenRule> {
    match message.get("role").and_then(Value::as_str) {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err("must be system, developer, user, assistant or tool".into()),
    }
    Ok(())
}

fn convert_content(message: &mut Map<String, Value>) -> Result<(), BrokenRule> {
    let text = match message.get("content").unwrap_or(&Value::Null) {
        Value::String(_) => return Ok(()),
        Value::Null if message["role"] == "assistant" => String::new(),
        Value::Array(parts) => {
            let texts: Result<Vec<_>, _> = parts.iter().map(text_of_part).collect();
            texts?.join("\n")
        }
        _ => return Err("must be a string or a list of text parts".into()),
    };
    message.insert("content".into(), text.into());
    Ok(())
}

fn text_of_part(part: &Value) -> Result<&str, BrokenRule> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some(kind), _) if kind != "text" => Err(format!(
            "has a part of type `{kind}`, which is not supported"
        )),
        _ => Err("has a part without `type` and `text`".into()),
    }
}

fn convert_calls(calls: &mut Value, shape: &mut Shape) -> Result<(), BrokenRule> {
    for call in calls.as_array_mut().ok_or("must be a list")? {
        if !call["function"]["name"].is_string() {
            return Err("has a call without `function.name`".into());
        }
        if let Some(arguments) = call["function"].get_mut("arguments") {
            parse_arguments(arguments, shape)?;
        }
    }
    Ok(())
}

/// Templates expect an object where the API has a string of JSON.
fn parse_arguments(arguments: &mut Value, shape: &mut Shape) -> Result<(), BrokenRule> {
    let json = match arguments.as_str() {
        Some(blank) if blank.trim().is_empty() => "{}",
        Some(json) => json,
        None => return Ok(()),
    };
    // Arguments that a model got wrong are passed on as they are.
    if serde_json::from_str::<IgnoredAny>(json).is_err() {
        return Ok(());
    }
    shape
        .add_embedded(json, ARGUMENTS_DEPTH)
        .map_err(|excess| format!("has `arguments` with which the request {excess}"))?;
    if let Ok(parsed) = serde_json::from_str(json) {
        *arguments = parsed;
    }
    Ok(())
}
