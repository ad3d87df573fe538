//! Reads `tools`, `tool_choice` and `response_format`, as chat completions have them.

use std::borrow::Cow;

use hashbrown::HashSet;
use serde_json::{Map, Value, json};

use super::parts;
use crate::api::json::Field;
use crate::pipeline::{AskedForm, Constraint, ConstraintError, Error, Function, ToolChoice};

/// `format_field` is what the client's dialect calls `response_format`.
pub fn constraint(
    tools: &[Value],
    asked: &AskedForm,
    format_field: &str,
) -> Result<Constraint, Error> {
    let mut functions = Vec::with_capacity(tools.len());
    for (index, tool) in tools.iter().enumerate() {
        functions.push(function(index, tool)?);
    }
    let format = response_schema(asked.response_format.as_ref())?;
    let choice = match allowed_tools(asked.tool_choice.as_ref())? {
        Some(allowed) => allowed.narrow(&mut functions)?,
        None => tool_choice(asked.tool_choice.as_ref())?,
    };
    let parallel_calls = asked.parallel_tool_calls.unwrap_or(true);
    Constraint::new(functions, choice, parallel_calls, format.as_deref()).map_err(|error| {
        let field = match error {
            ConstraintError::TooManyFunctions | ConstraintError::FunctionsTooLarge => "tools",
            ConstraintError::FormatTooLarge => format_field,
            ConstraintError::NoSuchFunction => "tool_choice",
        };
        error.in_field(field, "tools")
    })
}

fn function(index: usize, tool: &Value) -> Result<Function<'_>, Error> {
    if let Some(kind) = tool["type"].as_str()
        && kind != "function"
    {
        let field = format!("tools[{index}].type");
        return Err(Error::unsupported(
            &field,
            format_args!("A tool of type `{kind}`"),
        ));
    }
    let name = tool["function"]["name"].as_str().unwrap_or_default();
    let parameters = &tool["function"]["parameters"];
    if name.is_empty() || !(parameters.is_object() || parameters.is_null()) {
        let rule = "needs a `name`, and `parameters` as a JSON schema";
        return Err(Error::breaks_rule(
            &format!("tools[{index}].function"),
            rule,
        ));
    }
    Ok(Function { name, parameters })
}

/// Reads a function whose fields are in the tool itself, as the other dialects have it.
pub fn from_flat(mut tool: Field, schema_field: &str) -> Result<Value, Error> {
    let name = tool.take("name");
    if name.value.as_str().is_none_or(str::is_empty) {
        return Err(name.breaks_rule("must be a name"));
    }
    let mut function = json!({"name": name.value, "description": tool.take("description").value});
    let schema = tool.take(schema_field);
    if !schema.value.is_null() {
        function["parameters"] = schema.schema()?;
    }
    // Their clients also send `false`, which a chat leaves out. The prompt would then differ.
    if tool.value["strict"] == true {
        function["strict"] = true.into();
    }
    Ok(parts::typed("function", function))
}

/// A `tool_choice` of one function.
pub fn named(name: String) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

/// A `response_format` with this schema.
pub fn format_of(schema: Value) -> Value {
    parts::typed(
        "json_schema",
        Map::from_iter([("schema".to_owned(), schema)]).into(),
    )
}

/// The tools as a template gets them. They must have been checked.
pub fn for_prompt(mut tools: Vec<Value>, choice: Option<&Value>) -> Result<Vec<Value>, Error> {
    keep_offered(&mut tools, choice)?;
    Ok(tools.into_iter().map(in_standard_form).collect())
}

/// Many templates write a tool as JSON. With vLLM's order of fields and its nulls, the prompt is
/// the same as vLLM's, and does not depend on how a client orders them.
fn in_standard_form(mut tool: Value) -> Value {
    let Some(Value::Object(mut given)) = tool.get_mut("function").map(Value::take) else {
        return tool;
    };
    let mut function = Map::with_capacity(given.len());
    for field in ["name", "description", "parameters"] {
        function.insert(field.into(), given.shift_remove(field).unwrap_or_default());
    }
    function.extend(given.into_iter().filter(|(_, value)| !value.is_null()));
    let fields = [
        ("type".to_owned(), "function".into()),
        ("function".to_owned(), function.into()),
    ];
    Map::from_iter(fields).into()
}

/// Leaves out of the prompt what the model may not call, unless a grammar sees to that. The prompt
/// then stays the same from turn to turn, and so stays cached.
fn keep_offered(tools: &mut Vec<Value>, choice: Option<&Value>) -> Result<(), Error> {
    if choice.is_some_and(|choice| choice == "none") {
        tools.clear();
    }
    if let Some(allowed) = allowed_tools(choice)?.filter(|allowed| !allowed.must_call) {
        tools.retain(|tool| {
            let name = tool["function"]["name"].as_str();
            name.is_some_and(|name| allowed.names.contains(name))
        });
    }
    Ok(())
}

struct AllowedTools<'a> {
    names: HashSet<&'a str>,
    must_call: bool,
}

impl AllowedTools<'_> {
    fn narrow(&self, functions: &mut Vec<Function>) -> Result<ToolChoice<'static>, Error> {
        functions.retain(|function| self.names.contains(function.name));
        let found: HashSet<_> = functions.iter().map(|function| function.name).collect();
        if found.len() < self.names.len() {
            return Err(ConstraintError::NoSuchFunction.in_field("tool_choice", "tools"));
        }
        Ok(if self.must_call {
            ToolChoice::Required
        } else {
            ToolChoice::Auto
        })
    }
}

fn allowed_tools(choice: Option<&Value>) -> Result<Option<AllowedTools<'_>>, Error> {
    let Some(choice) = choice.filter(|choice| choice["type"] == "allowed_tools") else {
        return Ok(None);
    };
    let allowed = &choice["allowed_tools"];
    let tools = allowed["tools"].as_array();
    let names = tools.and_then(|tools| {
        let names = tools.iter().map(|tool| tool["function"]["name"].as_str());
        names.collect()
    });
    match (names, allowed["mode"].as_str()) {
        (Some(names), Some(mode @ ("auto" | "required"))) => Ok(Some(AllowedTools {
            names,
            must_call: mode == "required",
        })),
        _ => {
            let rule = "needs `mode` as auto or required, and `tools` as a list of functions";
            Err(Error::breaks_rule("tool_choice.allowed_tools", rule))
        }
    }
}

fn tool_choice(choice: Option<&Value>) -> Result<ToolChoice<'_>, Error> {
    let Some(choice) = choice else {
        return Ok(ToolChoice::Auto);
    };
    if let Some(name) = choice["function"]["name"].as_str() {
        return Ok(ToolChoice::Named(name));
    }
    match choice.as_str() {
        Some("none") => Ok(ToolChoice::None),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        _ => Err(Error::unsupported(
            "tool_choice",
            "A `tool_choice` other than none, auto, required, one function or allowed_tools",
        )),
    }
}

fn response_schema(format: Option<&Value>) -> Result<Option<Cow<'_, Value>>, Error> {
    let Some(format) = format else {
        return Ok(None);
    };
    match format["type"].as_str() {
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(Cow::Owned(json!({"type": "object"})))),
        Some("json_schema") => {
            let schema = &format["json_schema"]["schema"];
            if !schema.is_object() {
                let field = "response_format.json_schema.schema";
                return Err(Error::breaks_rule(field, "must be a JSON schema"));
            }
            Ok(Some(Cow::Borrowed(schema)))
        }
        _ => Err(Error::unsupported(
            "response_format",
            "A `response_format` other than text, json_object or json_schema",
        )),
    }
}
