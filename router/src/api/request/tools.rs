//! `tools`, `tool_choice` and `response_format`: what an answer may be, and the schema that holds it to that.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{ApiError, Body, Route, require};
use crate::text::{CallFormat, Expectation, Reasoning, Tools};

const MAX_TOOLS: usize = 1024;
const MAX_SCHEMA_BYTES: usize = 256 << 10;

pub struct Guidance {
    /// Empty if the answer is free.
    pub schema: String,
    /// The tools that may be called.
    names: Arc<[String]>,
    parallel: bool,
}

impl Guidance {
    pub(super) fn of(body: &Body, route: Route) -> Result<Self, ApiError> {
        let tools = body.tools.as_deref().unwrap_or_default();
        require(route == Route::Chat || tools.is_empty(), "tools", || {
            "is for /v1/chat/completions".into()
        })?;
        require(tools.len() <= MAX_TOOLS, "tools", || {
            format!("must have at most {MAX_TOOLS} tools")
        })?;
        let mut functions = tools
            .iter()
            .enumerate()
            .map(function)
            .collect::<Result<Vec<_>, _>>()?;
        let (format, parallel) = (
            response_schema(body.response_format.as_ref())?,
            body.parallel_tool_calls != Some(false),
        );
        let choice = body.tool_choice.as_ref();
        let schema =
            match choice.map(|choice| (choice.as_str(), choice["function"]["name"].as_str())) {
                Some((Some("none"), _)) => {
                    functions.clear();
                    format
                }
                // Either a call or the format, so that neither option silences the other.
                None | Some((Some("auto"), _)) => match format {
                    Some(format) if !functions.is_empty() => {
                        check_size(functions.iter().map(|(_, schema)| *schema), "tools")?;
                        let mut parts = Parts::default();
                        let either = [parts.add(&format), parts.calls(&functions, parallel)];
                        Some(parts.into_schema(json!({"anyOf": either})))
                    }
                    format => format,
                },
                Some((Some("required"), name) | (None, name @ Some(_))) => {
                    functions.retain(|(offered, _)| name.is_none_or(|name| name == *offered));
                    require(!functions.is_empty(), "tool_choice", || {
                        "asks for a function that `tools` does not have".into()
                    })?;
                    check_size(functions.iter().map(|(_, schema)| *schema), "tools")?;
                    let mut parts = Parts::default();
                    let calls = parts.calls(&functions, parallel && name.is_none());
                    Some(parts.into_schema(calls))
                }
                _ => {
                    return Err(ApiError::unsupported(
                        "tool_choice",
                        "A `tool_choice` other than none, auto, required or one function",
                    ));
                }
            };
        let schema = schema.map(|schema| schema.to_string()).unwrap_or_default();
        let field = if functions.is_empty() {
            "response_format"
        } else {
            "tools"
        };
        if schema.len() > MAX_SCHEMA_BYTES {
            return Err(too_large(field));
        }
        Ok(Self {
            schema,
            names: functions
                .into_iter()
                .map(|(name, _)| name.to_owned())
                .collect(),
            parallel,
        })
    }

    /// Under a schema the answer is JSON from its first token, so there is no reasoning and a call has no marker.
    pub fn expectation(&self, format: CallFormat, reasoning: Reasoning) -> Expectation {
        let (format, reasoning) = if self.schema.is_empty() {
            (format, reasoning)
        } else {
            (CallFormat::Llama3, Reasoning::Never)
        };
        let calls = (!self.names.is_empty()).then(|| Tools {
            format,
            names: self.names.clone(),
            parallel: self.parallel,
        });
        Expectation { reasoning, calls }
    }
}

/// Refuses schemas that are too large together, before they are copied and combined.
fn check_size<'a>(
    schemas: impl IntoIterator<Item = &'a Value>,
    field: &str,
) -> Result<(), ApiError> {
    let mut bytes = 0;
    for schema in schemas {
        bytes += schema.to_string().len();
        if bytes > MAX_SCHEMA_BYTES {
            return Err(too_large(field));
        }
    }
    Ok(())
}

fn too_large(field: &str) -> ApiError {
    let limit = MAX_SCHEMA_BYTES >> 10;
    ApiError::invalid(
        field,
        format!("`{field}` must have at most {limit} KiB of schema."),
    )
}

/// A tool's name, and the schema of its arguments or null.
fn function((index, tool): (usize, &Value)) -> Result<(&str, &Value), ApiError> {
    if let Some(kind) = tool["type"].as_str().filter(|kind| *kind != "function") {
        return Err(ApiError::unsupported(
            &format!("tools[{index}].type"),
            &format!("A tool of type `{kind}`"),
        ));
    }
    let (name, parameters) = (
        tool["function"]["name"].as_str().unwrap_or_default(),
        &tool["function"]["parameters"],
    );
    let is_sound = !name.is_empty() && (parameters.is_object() || parameters.is_null());
    require(is_sound, &format!("tools[{index}].function"), || {
        "needs a `name`, and `parameters` as a JSON schema".into()
    })?;
    Ok((name, parameters))
}

fn response_schema(format: Option<&Value>) -> Result<Option<Value>, ApiError> {
    let Some(format) = format else {
        return Ok(None);
    };
    match format["type"].as_str() {
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") => {
            let schema = &format["json_schema"]["schema"];
            require(
                schema.is_object(),
                "response_format.json_schema.schema",
                || "must be a JSON schema".into(),
            )?;
            check_size([schema], "response_format")?;
            Ok(Some(schema.clone()))
        }
        _ => Err(ApiError::unsupported(
            "response_format",
            "A `response_format` other than text, json_object or json_schema",
        )),
    }
}

/// Several schemas as the definitions of one.
#[derive(Default)]
struct Parts(Map<String, Value>);

impl Parts {
    /// Returns a reference to it.
    fn add(&mut self, schema: &Value) -> Value {
        let (name, mut schema) = (format!("part{}", self.0.len()), schema.clone());
        let home = format!("#/$defs/{name}");
        schema
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|key, _| key != "$id" && key != "$schema"));
        rebase(&mut schema, &home);
        self.0.insert(name, schema);
        json!({"$ref": home})
    }

    fn calls(&mut self, functions: &[(&str, &Value)], several: bool) -> Value {
        let no_arguments =
            json!({"type": "object", "properties": {}, "additionalProperties": false});
        let call = |(name, parameters): &(&str, &Value)| {
            let has_some = parameters
                .as_object()
                .is_some_and(|fields| !fields.is_empty());
            let properties = json!({"name": {"const": name}, "arguments": self.add(if has_some { parameters } else { &no_arguments })});
            json!({"type": "object", "properties": properties, "required": ["name", "arguments"], "additionalProperties": false})
        };
        let call = json!({"anyOf": functions.iter().map(call).collect::<Value>()});
        if several {
            json!({"type": "array", "items": call, "minItems": 1})
        } else {
            call
        }
    }

    fn into_schema(self, mut root: Value) -> Value {
        root["$defs"] = self.0.into();
        root
    }
}

/// Keeps a schema's references to itself working where it now is.
fn rebase(schema: &mut Value, home: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && let Some(path) = target.strip_prefix('#')
    {
        *target = format!("{home}{path}");
    }
    match schema {
        Value::Object(fields) => fields.values_mut().for_each(|value| rebase(value, home)),
        Value::Array(items) => items.iter_mut().for_each(|item| rebase(item, home)),
        _ => {}
    }
}
