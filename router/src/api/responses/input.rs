//! Turns `instructions` and the items of `input` into messages.

use serde_json::Value;

use super::NO_STATE;
use crate::api::conversation::{Turns, arguments, parts};
use crate::api::json::Field;
use crate::api::shape::Shape;
use crate::pipeline::Error;

pub fn messages(
    instructions: Option<String>,
    input: Field,
    shape: &mut Shape,
) -> Result<Vec<Value>, Error> {
    let mut turns = Turns::default();
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        turns.say("system", vec![parts::text(text)]);
    }
    match &input.value {
        Value::String(_) => turns.say("user", content(input)?),
        Value::Array(_) => {
            for item in input.items()? {
                add_item(&mut turns, item, shape)?;
            }
        }
        _ => return Err(input.breaks_rule("must be a string or a list of items")),
    }
    Ok(turns.into_messages())
}

fn add_item(turns: &mut Turns, mut item: Field, shape: &mut Shape) -> Result<(), Error> {
    match item.kind() {
        "message" | "" => add_message(turns, item)?,
        "reasoning" => {
            if turns.has_only_spoken() {
                turns.end_answer();
            }
            turns.add_reasoning(&reasoning(item)?);
        }
        "function_call" => {
            let mut given = item.take("arguments");
            let converted = arguments::convert(&mut given.value, shape);
            converted.map_err(|excess| {
                given.breaks_rule(format_args!("is such that the request {excess}"))
            })?;
            let id = item.take("call_id").string()?;
            turns.add_call(id, item.take("name").string()?, given.value);
        }
        "function_call_output" => {
            let id = item.take("call_id").string()?;
            turns.add_result(id, content(item.take("output"))?);
        }
        "item_reference" => return Err(item.refuse_kind(NO_STATE)),
        _ => {
            let advice = "Send messages, reasoning, function calls and their outputs.";
            return Err(item.refuse_kind(advice));
        }
    }
    Ok(())
}

fn add_message(turns: &mut Turns, mut message: Field) -> Result<(), Error> {
    let role = message.take("role");
    match role.value.as_str() {
        Some("assistant") => {
            if turns.has_only_spoken() {
                turns.end_answer();
            }
            turns.add_to_answer(content(message.take("content"))?);
        }
        Some(role @ ("user" | "system" | "developer")) => {
            turns.say(role, content(message.take("content"))?);
        }
        _ => return Err(role.breaks_rule("must be system, developer, user or assistant")),
    }
    Ok(())
}

/// Some clients keep only a summary. Another service's `encrypted_content` cannot be read.
fn reasoning(mut item: Field) -> Result<String, Error> {
    let mut text_of = |name| -> Result<String, Error> {
        let parts = item.take(name).items()?;
        parts.map(|mut part| part.take("text").string()).collect()
    };
    let text = text_of("content")?;
    if text.is_empty() {
        return text_of("summary");
    }
    Ok(text)
}

fn content(content: Field) -> Result<Vec<Value>, Error> {
    parts::read(content, |mut part| match part.kind() {
        "input_text" | "output_text" | "text" => Ok(parts::text(part.take("text").string()?)),
        "refusal" => Ok(parts::text(part.take("refusal").string()?)),
        "input_image" => {
            let url = part.take("image_url");
            if !url.value.is_string() {
                let rule = "must be a URL or a data URL, since Baton stores no files";
                return Err(url.breaks_rule(rule));
            }
            Ok(parts::image(url.value, part.take("detail").value))
        }
        _ => Err(part.refuse_kind("Send `input_text` or `input_image`.")),
    })
}
