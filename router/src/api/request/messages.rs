//! Brings a chat's messages to the form that templates expect.

use serde_json::{Map, Value};

use super::{ApiError, Body, require};
use crate::api::shape::{Excess, Shape};

const MAX_MESSAGES: usize = 10_000;
/// Of a call's `arguments` in the body: in a function, a call, a message and their two lists.
const ARGUMENTS_DEPTH: usize = 6;

pub(super) fn template_variables(
    body: &mut Body,
    shape: &mut Shape,
) -> Result<Map<String, Value>, ApiError> {
    let messages = body.messages.take().unwrap_or_default();
    require(!messages.is_empty(), "messages", || {
        "must be a list of at least one message".into()
    })?;
    require(messages.len() <= MAX_MESSAGES, "messages", || {
        format!("must have at most {MAX_MESSAGES} messages")
    })?;
    let mut variables = body.chat_template_kwargs.take().unwrap_or_default();
    variables.remove("tools");
    let tools = body.tools.take().filter(|tools| !tools.is_empty());
    for (name, value) in [
        (
            "add_generation_prompt",
            body.add_generation_prompt.map(Value::from),
        ),
        (
            "reasoning_effort",
            body.reasoning_effort.take().map(Value::from),
        ),
        (
            "tools",
            tools
                .filter(|_| {
                    body.tool_choice
                        .as_ref()
                        .is_none_or(|choice| choice != "none")
                })
                .map(Value::from),
        ),
        (
            "messages",
            Some(
                messages
                    .into_iter()
                    .enumerate()
                    .map(|(index, fields)| message(index, fields, shape))
                    .collect::<Result<_, _>>()?,
            ),
        ),
    ] {
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(variables)
}

/// A known role, content as one string, and the arguments of calls as objects.
fn message(
    index: usize,
    mut message: Map<String, Value>,
    shape: &mut Shape,
) -> Result<Value, ApiError> {
    let invalid = |field: &str, problem: &str| {
        let param = format!("messages[{index}].{field}");
        ApiError::invalid(&param, format!("`{param}` {problem}."))
    };
    match message.get("role").and_then(Value::as_str) {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => {
            return Err(invalid(
                "role",
                "must be system, developer, user, assistant or tool",
            ));
        }
    }
    message["content"] = match message.entry("content").or_insert(Value::Null).take() {
        Value::String(text) => text,
        Value::Null if message["role"] == "assistant" => String::new(),
        Value::Array(parts) => {
            let texts =
                parts.iter().map(
                    |part| match (part["type"].as_str(), part["text"].as_str()) {
                        (Some("text"), Some(text)) => Ok(text),
                        (Some(kind), _) if kind != "text" => Err(invalid(
                            "content",
                            &format!("has a part of type `{kind}`, which is not supported"),
                        )),
                        _ => Err(invalid("content", "has a part without `type` and `text`")),
                    },
                );
            texts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        _ => {
            return Err(invalid(
                "content",
                "must be a string or a list of text parts",
            ));
        }
    }
    .into();
    // Clients echo absent fields as null or as an empty list, and templates test for a field's presence.
    message.retain(|_, value| {
        !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty())
    });
    if let Some(calls) = message.get_mut("tool_calls") {
        for call in calls
            .as_array_mut()
            .ok_or_else(|| invalid("tool_calls", "must be a list"))?
        {
            let function = call
                .get_mut("function")
                .filter(|function| function["name"].is_string());
            let function = function
                .ok_or_else(|| invalid("tool_calls", "has a call without `function.name`"))?;
            parse_arguments(function, shape).map_err(|excess| {
                invalid(
                    "tool_calls",
                    &format!("has `arguments` with which the request {excess}"),
                )
            })?;
        }
    }
    Ok(message.into())
}

/// Templates expect an object where the API has a string of JSON.
fn parse_arguments(function: &mut Value, shape: &mut Shape) -> Result<(), Excess> {
    let Some(written) = function["arguments"].as_str() else {
        return Ok(());
    };
    let json = if written.trim().is_empty() {
        "{}"
    } else {
        written
    };
    // Arguments that a model got wrong are passed on as they are.
    if serde_json::from_str::<serde::de::IgnoredAny>(json).is_err() {
        return Ok(());
    }
    shape.add_embedded(json, ARGUMENTS_DEPTH)?;
    if let Ok(arguments) = serde_json::from_str(json) {
        function["arguments"] = arguments;
    }
    Ok(())
}
