//! What an answer may be: which functions it may call, and the schema that holds it to that.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::error::Error;
use super::schema::{enforceable, enforceable_arguments};

const MAX_FUNCTIONS: usize = 1024;
const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// A function that the client offers.
pub struct Function<'a> {
    pub name: &'a str,
    /// The JSON schema of its arguments, or null if it takes none.
    pub parameters: &'a Value,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolChoice<'a> {
    None,
    Auto,
    Required,
    Named(&'a str),
}

/// Which part of a request makes no constraint. A dialect knows what it calls that part.
#[derive(Debug)]
pub enum ConstraintError {
    TooManyFunctions,
    FunctionsTooLarge,
    FormatTooLarge,
    NoSuchFunction,
}

impl ConstraintError {
    /// `functions_field` is where the dialect has its functions, and `field` the one at fault.
    pub fn in_field(self, field: &str, functions_field: &str) -> Error {
        let rule = match self {
            Self::TooManyFunctions => format!("must have at most {MAX_FUNCTIONS} tools"),
            Self::FunctionsTooLarge | Self::FormatTooLarge => {
                format!("must have at most {} KiB of schema", MAX_SCHEMA_BYTES >> 10)
            }
            Self::NoSuchFunction => {
                format!("asks for a function that `{functions_field}` does not have")
            }
        };
        Error::breaks_rule(field, rule)
    }
}

#[derive(Default)]
pub struct Constraint {
    /// `None` if the answer is free.
    pub(super) form: Option<Form>,
    /// The same as one JSON schema, in which a call has no markers.
    pub(super) schema: Option<String>,
    /// Of the functions that may be called.
    pub(super) names: Arc<[String]>,
    pub(super) parallel_calls: bool,
}

/// An answer must be either calls or content. Its schemas are ready for a compiler.
pub struct Form {
    /// Empty if it may not call.
    pub functions: Vec<Callable>,
    pub allows_several_calls: bool,
    /// `None` if it must call.
    pub content: Option<Value>,
}

pub struct Callable {
    pub name: String,
    pub arguments: Value,
}

impl Constraint {
    /// `format` is the JSON schema of an answer that is not a call.
    pub fn new(
        mut functions: Vec<Function>,
        choice: ToolChoice,
        parallel_calls: bool,
        format: Option<&Value>,
    ) -> Result<Self, ConstraintError> {
        if functions.len() > MAX_FUNCTIONS {
            return Err(ConstraintError::TooManyFunctions);
        }
        if format.is_some_and(|schema| schema.to_string().len() > MAX_SCHEMA_BYTES) {
            return Err(ConstraintError::FormatTooLarge);
        }
        match choice {
            ToolChoice::None => functions.clear(),
            ToolChoice::Named(name) => functions.retain(|function| function.name == name),
            ToolChoice::Auto | ToolChoice::Required => {}
        }

        let must_call = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
        if must_call && functions.is_empty() {
            return Err(ConstraintError::NoSuchFunction);
        }
        let mut form = None;
        // With tools and a format it is either of them, so that neither option silences the other.
        if must_call || format.is_some() {
            form = Some(Form {
                functions: callables(&functions)?,
                allows_several_calls: parallel_calls && !matches!(choice, ToolChoice::Named(_)),
                content: format.filter(|_| !must_call).map(enforceable),
            });
        }
        let names = functions.iter().map(|function| function.name.to_owned());
        Ok(Self {
            schema: form.as_ref().map(Form::schema).transpose()?,
            form,
            names: names.collect(),
            parallel_calls,
        })
    }
}

fn callables(functions: &[Function]) -> Result<Vec<Callable>, ConstraintError> {
    let mut callables = Vec::new();
    let mut bytes = 0;
    for function in functions {
        // A schema is measured first, since rewriting it copies it.
        let given_bytes = function.parameters.to_string().len();
        bytes += given_bytes;
        if bytes > MAX_SCHEMA_BYTES {
            return Err(ConstraintError::FunctionsTooLarge);
        }
        let arguments = enforceable_arguments(function.parameters);
        // Rewriting may also make it longer.
        bytes += arguments.to_string().len().saturating_sub(given_bytes);
        let name = function.name.to_owned();
        callables.push(Callable { name, arguments });
    }
    Ok(callables)
}

impl Form {
    fn schema(&self) -> Result<String, ConstraintError> {
        if let Some(content) = self.content.as_ref().filter(|_| self.functions.is_empty()) {
            return Ok(content.to_string());
        }
        let mut definitions = Definitions::default();
        let content = self.content.as_ref().map(|schema| definitions.add(schema));
        let functions = self.functions.iter();
        let calls = functions.map(|function| definitions.add_call(function));
        let mut root = json!({"anyOf": calls.collect::<Value>()});
        if self.allows_several_calls {
            root = json!({"type": "array", "items": root, "minItems": 1});
        }
        if let Some(content) = content {
            root = json!({"anyOf": [content, root]});
        }
        root["$defs"] = definitions.0.into();

        let schema = root.to_string();
        if schema.len() > MAX_SCHEMA_BYTES {
            return Err(ConstraintError::FunctionsTooLarge);
        }
        Ok(schema)
    }
}

/// Several schemas, as the `$defs` of one.
#[derive(Default)]
struct Definitions(Map<String, Value>);

impl Definitions {
    /// Returns a reference to it.
    fn add(&mut self, schema: &Value) -> Value {
        let name = format!("part{}", self.0.len());
        let location = format!("#/$defs/{name}");
        let mut schema = schema.clone();
        if let Some(fields) = schema.as_object_mut() {
            fields.retain(|key, _| key != "$id" && key != "$schema");
        }
        relocate_references(&mut schema, &location);
        self.0.insert(name, schema);
        json!({"$ref": location})
    }

    /// Returns the schema of a call to `function`.
    fn add_call(&mut self, function: &Callable) -> Value {
        let arguments = self.add(&function.arguments);
        json!({
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": false,
        })
    }
}

/// Keeps a schema's references to itself working at its new `location`. The recursion is no deeper
/// than a request may be nested.
fn relocate_references(schema: &mut Value, location: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && let Some(path) = target.strip_prefix('#')
    {
        *target = format!("{location}{path}");
    }
    match schema {
        Value::Object(fields) => {
            for field in fields.values_mut() {
                relocate_references(field, location);
            }
        }
        Value::Array(items) => {
            for item in items {
                relocate_references(item, location);
            }
        }
        _ => {}
    }
}
