//! Tools for a model whose template has no place for them. They are written into the messages, in Hermes' format.

use serde_json::{Map, Value, json};

use super::json::dumps;

pub fn spell_out(variables: &Map<String, Value>) -> Map<String, Value> {
    let list = |name: &str| {
        variables
            .get(name)
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
    };
    let tools: String = list("tools").map(|tool| dumps(tool) + "\n").collect();
    let offer = format!(
        "These functions are available:\n<tools>\n{tools}</tools>\nTo call one, answer with:\n\
         <tool_call>\n{{\"name\": NAME, \"arguments\": ARGUMENTS}}\n</tool_call>"
    );
    let mut messages: Vec<_> = list("messages").map(in_plain_text).collect();
    match messages
        .first_mut()
        .filter(|first| first["role"] == "system")
    {
        Some(system) => system["content"] = format!("{}\n\n{offer}", content(system)).into(),
        None => messages.insert(0, json!({"role": "system", "content": offer})),
    }
    let mut variables = variables.clone();
    variables["messages"] = messages.into();
    variables
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn in_plain_text(message: &Value) -> Value {
    if message["role"] == "tool" {
        return json!({"role": "user", "content": format!("<tool_response>\n{}\n</tool_response>", content(message))});
    }
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls =
        calls.map(|call| format!("<tool_call>\n{}\n</tool_call>", dumps(&call["function"])));
    let parts: Vec<_> = [content(message).to_owned()]
        .into_iter()
        .filter(|text| !text.is_empty())
        .chain(calls)
        .collect();
    json!({"role": message["role"], "content": parts.join("\n")})
}
