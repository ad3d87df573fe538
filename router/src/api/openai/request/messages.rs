//! Checks a chat's messages, and brings them to the form that [`Chat`](crate::pipeline::Chat) has.

use serde_json::{Map, Value, json};

use crate::api::conversation::{arguments, parts};
use crate::api::shape::Shape;
use crate::pipeline::Error;

type Message = Map<String, Value>;

pub fn check_and_convert(messages: Vec<Message>, shape: &mut Shape) -> Result<Vec<Value>, Error> {
    let mut converted = Vec::with_capacity(messages.len());
    for (index, mut message) in messages.into_iter().enumerate() {
        let at_fault = |field: &str, rule: String| {
            Error::breaks_rule(&format!("messages[{index}].{field}"), rule)
        };
        check_role(&message).map_err(|rule| at_fault("role", rule))?;
        convert_content(&mut message).map_err(|rule| at_fault("content", rule))?;
        // Clients echo absent fields as null or as an empty list, and templates test for a field's
        // presence.
        message.retain(|_, value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty));
        if message.contains_key("audio") {
            return Err(at_fault("audio", "is not supported".into()));
        }
        // The older way to write one call.
        if let Some(function) = message.shift_remove("function_call") {
            let calls = message.entry("tool_calls");
            calls.or_insert_with(|| json!([{"function": function}]));
        }
        if let Some(calls) = message.get_mut("tool_calls") {
            convert_calls(calls, shape).map_err(|rule| at_fault("tool_calls", rule))?;
        }
        converted.push(message.into());
    }
    Ok(converted)
}

/// The rule that a field breaks, as the end of a sentence.
type BrokenRule = String;

fn check_role(message: &Message) -> Result<(), BrokenRule> {
    match message.get("role").and_then(Value::as_str) {
        Some("system" | "developer" | "user" | "assistant" | "tool") => Ok(()),
        _ => Err("must be system, developer, user, assistant or tool".into()),
    }
}

fn convert_content(message: &mut Message) -> Result<(), BrokenRule> {
    let is_answer = message["role"] == "assistant";
    let refusal = message.shift_remove("refusal");
    let content = message.entry("content").or_insert(Value::Null);
    match content {
        Value::String(_) => {}
        Value::Null if is_answer => *content = "".into(),
        Value::Array(given) => {
            let converted = given.drain(..).map(convert_part);
            *content = parts::into_content(converted.collect::<Result<_, _>>()?);
        }
        _ => return Err("must be a string or a list of parts".into()),
    }
    if let Some(refusal @ Value::String(_)) = refusal
        && *content == ""
    {
        *content = refusal;
    }
    Ok(())
}

/// The result has only the fields that were checked.
fn convert_part(part: Value) -> Result<Value, BrokenRule> {
    let mut fields = match part {
        Value::Object(fields) => fields,
        Value::String(_) => return Ok(parts::typed("text", part)),
        _ => return Err("has a part that is not an object".into()),
    };
    let kind = fields.shift_remove("type").unwrap_or_default();
    let Some(kind) = kind.as_str() else {
        return Err("has a part without `type`".into());
    };
    let mut take = |field: &str| fields.shift_remove(field).unwrap_or_default();
    let string = |value: Value, field: &str| match value {
        Value::String(_) => Ok(value),
        _ => Err(format!(
            "has a part of type `{kind}` without a string as `{field}`"
        )),
    };
    Ok(match kind {
        "text" | "input_text" | "output_text" => {
            parts::typed("text", string(take("text"), "text")?)
        }
        "refusal" => parts::typed("text", string(take("refusal"), "refusal")?),
        "thinking" => {
            let thinking = join_chunks(take("thinking"));
            parts::typed("thinking", string(thinking, "thinking")?)
        }
        "image_url" | "input_image" => {
            let mut image = match take("image_url") {
                Value::Object(image) => image,
                url => Map::from_iter([("url".to_owned(), url)]),
            };
            let url = string(image.shift_remove("url").unwrap_or_default(), "url")?;
            parts::image(url, image.shift_remove("detail").unwrap_or_default())
        }
        _ => {
            return Err(format!(
                "has a part of type `{kind}`, which is not supported"
            ));
        }
    })
}

/// Mistral's clients give a thought as a list of text parts. Anything else is given back.
fn join_chunks(thinking: Value) -> Value {
    let Value::Array(chunks) = &thinking else {
        return thinking;
    };
    let joined: Option<String> = chunks.iter().map(|chunk| chunk["text"].as_str()).collect();
    joined.map_or(thinking, Value::from)
}

fn convert_calls(calls: &mut Value, shape: &mut Shape) -> Result<(), BrokenRule> {
    for call in calls.as_array_mut().ok_or("must be a list")? {
        if !call["function"]["name"].is_string() {
            return Err("has a call without `function.name`".into());
        }
        arguments::convert(&mut call["function"]["arguments"], shape)
            .map_err(|excess| format!("has `arguments` with which the request {excess}"))?;
    }
    Ok(())
}
