//! Tools for a model whose template has no place for them. They are written into the messages, in
//! Hermes' format.

use minijinja::{Error, Value};

use super::json::dumps;
use super::variables::Variables;

struct PlainMessage {
    role: String,
    content: String,
}

pub fn write_tools_into_messages(variables: &mut Variables) -> Result<(), Error> {
    let list = |wanted: &str| {
        let found = variables
            .iter()
            .find(|(name, _)| name.as_str() == Some(wanted));
        found.map_or(Value::UNDEFINED, |(_, value)| value.clone())
    };
    let offer = describe_tools(&list("tools"))?;
    let mut messages = Vec::new();
    for message in list("messages").try_iter()? {
        messages.push(in_plain_text(&message)?);
    }
    match messages.first_mut() {
        Some(first) if first.role == "system" => {
            first.content.push_str("\n\n");
            first.content.push_str(&offer);
        }
        _ => {
            let system = PlainMessage {
                role: "system".into(),
                content: offer,
            };
            messages.insert(0, system);
        }
    }
    let messages = messages
        .into_iter()
        .map(|message| Value::from_pairs([("role", message.role), ("content", message.content)]));
    variables.push(("messages".into(), messages.collect()));
    Ok(())
}

fn describe_tools(tools: &Value) -> Result<String, Error> {
    let mut lines = String::new();
    for tool in tools.try_iter()? {
        lines.push_str(&dumps(&tool)?);
        lines.push('\n');
    }
    Ok(format!(
        "These functions are available:\n<tools>\n{lines}</tools>\nTo call one, answer with:\n\
         <tool_call>\n{{\"name\": NAME, \"arguments\": ARGUMENTS}}\n</tool_call>"
    ))
}

fn in_plain_text(message: &Value) -> Result<PlainMessage, Error> {
    let role = message.get_attr("role")?.to_string();
    let mut content = message.get_attr("content")?.to_string();
    if role == "tool" {
        return Ok(PlainMessage {
            role: "user".into(),
            content: format!("<tool_response>\n{content}\n</tool_response>"),
        });
    }
    for call in message.get_attr("tool_calls")?.try_iter()? {
        if !content.is_empty() {
            content.push('\n');
        }
        let function = dumps(&call.get_attr("function")?)?;
        content.push_str(&format!("<tool_call>\n{function}\n</tool_call>"));
    }
    Ok(PlainMessage { role, content })
}
