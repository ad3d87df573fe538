//! Turns `system` and the blocks of `messages` into messages as templates expect them.

use serde_json::Value;

use crate::api::conversation::{Turns, parts};
use crate::api::json::Field;
use crate::pipeline::Error;

/// A coding agent opens its system prompt with this line, which differs in every request. In the
/// prompt it would prevent all reuse.
const BILLING_LINE: &str = "x-anthropic-billing-header";

pub fn messages(system: Field, given: Field) -> Result<Vec<Value>, Error> {
    if given.value.as_array().is_none_or(Vec::is_empty) {
        return Err(given.breaks_rule("must be a list of at least one message"));
    }
    let mut turns = Turns::default();
    if !system.value.is_null() {
        add_system(&mut turns, system)?;
    }
    for mut message in given.items()? {
        let role = message.take("role");
        let content = message.take("content");
        match role.value.as_str() {
            Some("system") => add_system(&mut turns, content)?,
            Some("user") => add_user(&mut turns, content)?,
            Some("assistant") => add_assistant(&mut turns, content)?,
            _ => return Err(role.breaks_rule("must be user, assistant or system")),
        }
    }
    Ok(turns.into_messages())
}

/// The model is then to go on with the last message.
pub fn ends_in_a_prefill(messages: &[Value]) -> bool {
    messages.last().is_some_and(|last| {
        last["role"] == "assistant" && last["content"] != "" && last["tool_calls"].is_null()
    })
}

fn add_system(turns: &mut Turns, content: Field) -> Result<(), Error> {
    let mut content = parts::read(content, part)?;
    content.retain(|part| {
        let is_billing = |text: &str| text.starts_with(BILLING_LINE) && text.lines().count() == 1;
        part["text"] != "" && !part["text"].as_str().is_some_and(is_billing)
    });
    if !content.is_empty() {
        turns.say("system", content);
    }
    Ok(())
}

/// Each result becomes a message of its own, and the rest follows them.
fn add_user(turns: &mut Turns, content: Field) -> Result<(), Error> {
    let mut has_results = false;
    let mut rest = parts::read(content, |mut block| {
        if block.kind() != "tool_result" {
            return part(block);
        }
        let id = block.take("tool_use_id").string()?;
        let result = block.take("content");
        let result = match result.value {
            Value::Null => Vec::new(),
            _ => parts::read(result, part)?,
        };
        turns.add_result(id, result);
        has_results = true;
        Ok(Value::Null)
    })?;
    rest.retain(|part| !part.is_null());
    if !(has_results && rest.is_empty()) {
        turns.say("user", rest);
    }
    Ok(())
}

fn add_assistant(turns: &mut Turns, content: Field) -> Result<(), Error> {
    let mut spoken = parts::read(content, |mut block| {
        match block.kind() {
            "thinking" => turns.add_reasoning(&block.take("thinking").string()?),
            // Only Anthropic can read it.
            "redacted_thinking" => {}
            "tool_use" => {
                let input = block.take("input");
                if !input.value.is_object() {
                    return Err(input.breaks_rule("must be an object"));
                }
                let id = block.take("id").string()?;
                turns.add_call(id, block.take("name").string()?, input.value);
            }
            _ => return part(block),
        }
        Ok(Value::Null)
    })?;
    spoken.retain(|part| !part.is_null());
    turns.add_to_answer(spoken);
    turns.end_answer();
    Ok(())
}

fn part(mut block: Field) -> Result<Value, Error> {
    match block.kind() {
        "text" => Ok(parts::text(block.take("text").string()?)),
        "image" => Ok(parts::image(
            image_url(block.take("source"))?.into(),
            Value::Null,
        )),
        "document" if block.value["source"]["type"] == "text" => {
            Ok(parts::text(block.take("source").take("data").string()?))
        }
        _ => Err(block.refuse_kind("Send its content as `text` or as an `image`.")),
    }
}

fn image_url(mut source: Field) -> Result<String, Error> {
    match source.kind() {
        "url" => source.take("url").string(),
        "base64" => {
            let media_type = source.take("media_type").string()?;
            let data = source.take("data").string()?;
            Ok(format!("data:{media_type};base64,{data}"))
        }
        _ => Err(source.refuse_kind("Baton stores no files. Send `base64` or `url`.")),
    }
}
