//! The `tojson` filter of transformers, which is Python's `json.dumps` with `ensure_ascii` off.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
}

pub fn filter(
    value: &minijinja::Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options
        .get::<Option<minijinja::Value>>("indent")?
        .filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| {
        indent
            .as_usize()
            .map_or(indent.to_string(), |width| " ".repeat(width.min(64)))
    });
    let separators = options
        .get::<Option<Vec<String>>>("separators")?
        .and_then(|pair| pair.try_into().ok());
    let style = Style {
        ensure_ascii: ensure_ascii
            .or(options.get("ensure_ascii")?)
            .unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        separators: separators.unwrap_or([
            if indent.is_some() { "," } else { ", " }.into(),
            ": ".into(),
        ]),
        indent,
    };
    let value = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    let mut text = String::new();
    style.write(&value, 0, &mut text);
    Ok(text)
}

pub fn dumps(value: &Value) -> String {
    let style = Style {
        ensure_ascii: false,
        sort_keys: false,
        indent: None,
        separators: [", ".into(), ": ".into()],
    };
    let mut text = String::new();
    style.write(value, 0, &mut text);
    text
}

impl Style {
    fn write(&self, value: &Value, depth: usize, text: &mut String) {
        let (mut entries, [open, close]): (Vec<_>, _) = match value {
            Value::Array(items) => (items.iter().map(|item| (None, item)).collect(), ['[', ']']),
            Value::Object(fields) => (
                fields.iter().map(|(key, item)| (Some(key), item)).collect(),
                ['{', '}'],
            ),
            Value::String(string) => return self.write_string(string, text),
            Value::Number(number) if number.is_f64() => {
                return write_float(number.as_f64().unwrap_or_default(), text);
            }
            other => return text.push_str(&other.to_string()),
        };
        if self.sort_keys {
            entries.sort_by_key(|(key, _)| *key);
        }
        let break_line = |depth: usize, text: &mut String| {
            text.extend(
                self.indent
                    .as_ref()
                    .map(|unit| format!("\n{}", unit.repeat(depth))),
            )
        };
        text.push(open);
        for (index, (key, item)) in entries.iter().enumerate() {
            text.push_str(if index > 0 { &self.separators[0] } else { "" });
            break_line(depth + 1, text);
            if let Some(key) = key {
                self.write_string(key, text);
                text.push_str(&self.separators[1]);
            }
            self.write(item, depth + 1, text);
        }
        if !entries.is_empty() {
            break_line(depth, text);
        }
        text.push(close);
    }

    fn write_string(&self, string: &str, text: &mut String) {
        for letter in Value::from(string).to_string().chars() {
            if self.ensure_ascii && letter > '~' {
                letter
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| _ = write!(text, "\\u{unit:04x}"));
            } else {
                text.push(letter);
            }
        }
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn write_float(number: f64, text: &mut String) {
    let shortest = format!("{number:?}");
    match shortest
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => _ = write!(text, "{digits}e{exponent:+03}"),
        None => text.push_str(&shortest),
    }
}
