//! Reads JSON with errors that name the field at fault, and writes it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::pipeline::{Error, ErrorKind};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// A larger body is never parsed twice.
const MAX_REPARSED_BYTES: usize = 1 << 20;

pub fn read<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    // Keeping track of the field at fault takes time, so the usual body is tried without it first.
    if bytes.len() <= MAX_REPARSED_BYTES
        && let Ok(body) = serde_json::from_slice(bytes)
    {
        return Ok(body);
    }
    let mut deserializer = serde_json::Deserializer::from_slice(bytes);
    let body = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        let field = error.path().to_string();
        let cause = error.inner();
        if cause.is_data() && field != "." {
            Error::invalid(&field, format_args!("Invalid `{field}`: {cause}."))
        } else {
            not_an_object(cause)
        }
    })?;
    deserializer.end().map_err(|cause| not_an_object(&cause))?;
    Ok(body)
}

fn not_an_object(cause: &serde_json::Error) -> Error {
    let message = format_args!("The body is not a JSON object: {cause}.");
    Error::new(ErrorKind::Invalid, message)
}

/// A part of a body that may have one of several forms, with its path for errors. Serde's own
/// errors for such parts say only that no form fits.
pub struct Field {
    pub value: Value,
    path: String,
}

impl Field {
    pub fn new(name: &str, value: Value) -> Self {
        Self {
            value,
            path: name.to_owned(),
        }
    }

    /// Moves a field out of this object. One that is absent is null.
    pub fn take(&mut self, name: &str) -> Self {
        let value = self.value.get_mut(name).map(Value::take);
        Self {
            value: value.unwrap_or_default(),
            path: format!("{}.{name}", self.path),
        }
    }

    /// The object's `type`, which is empty if it has none.
    pub fn kind(&self) -> &str {
        self.value["type"].as_str().unwrap_or_default()
    }

    pub fn string(self) -> Result<String, Error> {
        match self.value {
            Value::String(string) => Ok(string),
            _ => Err(self.breaks_rule("must be a string")),
        }
    }

    /// Null counts as an empty list.
    pub fn items(self) -> Result<impl Iterator<Item = Self>, Error> {
        let items = match self.value {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            _ => return Err(self.breaks_rule("must be a list")),
        };
        let path = self.path;
        Ok(items
            .into_iter()
            .enumerate()
            .map(move |(index, value)| Self {
                value,
                path: format!("{path}[{index}]"),
            }))
    }

    pub fn schema(self) -> Result<Value, Error> {
        if self.value.is_object() {
            Ok(self.value)
        } else {
            Err(self.breaks_rule("must be a JSON schema"))
        }
    }

    pub fn breaks_rule(&self, rule: impl std::fmt::Display) -> Error {
        Error::breaks_rule(&self.path, rule)
    }

    /// For an object whose `type` Baton does not take. `advice` is a sentence.
    pub fn refuse_kind(&self, advice: &str) -> Error {
        let path = &self.path;
        let message = match self.kind() {
            "" => return self.breaks_rule("must be an object with a `type`"),
            kind => format!("`{path}` has the type `{kind}`, which is not supported. {advice}"),
        };
        Error::new(ErrorKind::Unsupported, message).in_field(&format!("{path}.type"))
    }
}

pub fn required_model(model: Option<String>) -> Result<String, Error> {
    model
        .ok_or_else(|| Error::breaks_rule("model", "is required. GET /v1/models lists the choices"))
}

pub fn to_bytes(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(body).expect("plain data can be written to memory")
}

/// Appends one server-sent event.
pub fn write_data(stream: &mut Vec<u8>, data: &impl Serialize) {
    stream.extend(b"data: ");
    serde_json::to_writer(&mut *stream, data).expect("plain data can be written to memory");
    stream.extend(b"\n\n");
}

/// Appends a server-sent event that has `kind` as its name, and as its `type` before the `fields`.
pub fn write_typed(stream: &mut Vec<u8>, kind: &str, fields: impl Serialize) {
    #[derive(Serialize)]
    struct Typed<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: T,
    }
    stream.extend(b"event: ");
    stream.extend(kind.as_bytes());
    stream.push(b'\n');
    let r#type = kind;
    write_data(stream, &Typed { r#type, fields });
}
