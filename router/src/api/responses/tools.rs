//! Brings `tools`, `tool_choice` and `text.format` into the terms of chat completions.

use serde_json::{Value, json};

use crate::api::conversation::tools;
use crate::api::json::Field;
use crate::pipeline::Error;

const NO_HOSTED_TOOLS: &str =
    "Baton runs no tools. Offer it as a `function`, and run it in the client.";

pub fn functions(given: Field) -> Result<Vec<Value>, Error> {
    let each = given.items()?.map(|tool| match tool.kind() {
        "function" => tools::from_flat(tool, "parameters"),
        _ => Err(tool.refuse_kind(NO_HOSTED_TOOLS)),
    });
    each.collect()
}

pub fn choice(mut given: Field) -> Result<Option<Value>, Error> {
    Ok(match &given.value {
        Value::Null => None,
        Value::String(_) => Some(given.value),
        _ if given.kind() == "allowed_tools" => {
            let allowed = given.take("tools").items()?.map(named_function);
            let allowed = allowed.collect::<Result<Value, Error>>()?;
            let allowed = json!({"mode": given.value["mode"], "tools": allowed});
            Some(json!({"type": "allowed_tools", "allowed_tools": allowed}))
        }
        _ => Some(named_function(given)?),
    })
}

fn named_function(mut given: Field) -> Result<Value, Error> {
    if given.kind() != "function" {
        return Err(given.refuse_kind(NO_HOSTED_TOOLS));
    }
    Ok(tools::named(given.take("name").string()?))
}

pub fn format(mut given: Field) -> Result<Option<Value>, Error> {
    match given.kind() {
        _ if given.value.is_null() => Ok(None),
        "text" => Ok(None),
        "json_object" => Ok(Some(json!({"type": "json_object"}))),
        "json_schema" => Ok(Some(tools::format_of(given.take("schema").schema()?))),
        _ => Err(given.refuse_kind("Send `text`, `json_object` or `json_schema`.")),
    }
}
