//! The parts of a message's content.

use serde_json::{Map, Value};

use crate::api::json::Field;
use crate::pipeline::Error;

/// Reads content that is a string, or a list of a dialect's own parts.
pub fn read(
    content: Field,
    read_part: impl FnMut(Field) -> Result<Value, Error>,
) -> Result<Vec<Value>, Error> {
    match content.value {
        Value::String(string) => Ok(vec![text(string)]),
        Value::Array(_) => content.items()?.map(read_part).collect(),
        _ => Err(content.breaks_rule("must be a string or a list")),
    }
}

/// Unlike `json!`, this does not copy `value`, which may be a whole image.
pub fn typed(kind: &str, value: Value) -> Value {
    Map::from_iter([("type".to_owned(), kind.into()), (kind.to_owned(), value)]).into()
}

pub fn text(text: String) -> Value {
    typed("text", text.into())
}

pub fn image(url: Value, detail: Value) -> Value {
    let mut image = Map::from_iter([("url".to_owned(), url)]);
    if detail.is_string() {
        image.insert("detail".into(), detail);
    }
    typed("image_url", image.into())
}

/// A single text is a plain string, as most clients send it.
pub fn into_content(mut parts: Vec<Value>) -> Value {
    match parts.as_mut_slice() {
        [] => "".into(),
        [only] if only["type"] == "text" => only["text"].take(),
        _ => parts.into(),
    }
}
