//! The `tojson` filter of transformers, which is Python's `json.dumps` with `ensure_ascii` off.

use std::io::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::limits::{BYTES_PER_FUEL, MAX_OUTPUT_BYTES};

/// Twice what a request may have. Only a template can build a deeper value.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            ensure_ascii: false,
            sort_keys: false,
            indent: None,
            item_separator: ", ".into(),
            key_separator: ": ".into(),
        }
    }
}

impl Style {
    fn from_arguments(ensure_ascii: Option<bool>, options: &Kwargs) -> Result<Self, Error> {
        let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?);
        let mut style = Self {
            ensure_ascii: ensure_ascii.unwrap_or(false),
            sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
            ..Self::default()
        };
        let indent = options.get::<Option<Value>>("indent")?;
        if let Some(indent) = indent.filter(|indent| !indent.is_none()) {
            style.item_separator = ",".into();
            style.indent = Some(match indent.as_usize() {
                Some(width) => " ".repeat(width.min(MAX_INDENT)),
                None => indent.to_string(),
            });
        }
        let separators = options.get::<Option<Vec<String>>>("separators")?;
        if let Some([after_item, after_key]) = separators.as_deref() {
            style.item_separator = after_item.clone();
            style.key_separator = after_key.clone();
        }
        Ok(style)
    }
}

pub fn filter(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let writer = JsonWriter::run(&Style::from_arguments(ensure_ascii, &options)?, value)?;
    // A value takes about as long to write as two instructions take to run.
    state.consume_fuel((2 * writer.values + writer.text.len() / BYTES_PER_FUEL) as u64)?;
    Ok(writer.into_string())
}

pub fn dumps(value: &Value) -> Result<String, Error> {
    Ok(JsonWriter::run(&Style::default(), value)?.into_string())
}

struct JsonWriter {
    text: Vec<u8>,
    values: usize,
}

impl JsonWriter {
    fn run(style: &Style, value: &Value) -> Result<Self, Error> {
        let mut writer = Self {
            text: Vec::new(),
            values: 0,
        };
        writer.write_value(style, value, 0)?;
        Ok(writer)
    }

    fn into_string(self) -> String {
        String::from_utf8(self.text).expect("only whole strings were written")
    }

    fn push(&mut self, text: &str) {
        self.text.extend_from_slice(text.as_bytes());
    }

    fn write_value(&mut self, style: &Style, value: &Value, depth: usize) -> Result<(), Error> {
        self.values += 1;
        if self.text.len() > MAX_OUTPUT_BYTES || depth > MAX_DEPTH {
            return Err(ErrorKind::OutOfFuel.into());
        }
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => self.write_list(style, value, depth)?,
            ValueKind::Map => self.write_map(style, value, depth)?,
            ValueKind::String => self.write_string(style, value.as_str().unwrap_or_default()),
            ValueKind::Number if !value.is_integer() => self.write_float(value.clone().try_into()?),
            _ => serde_json::to_writer(&mut self.text, value)
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?,
        }
        Ok(())
    }

    fn write_list(&mut self, style: &Style, list: &Value, depth: usize) -> Result<(), Error> {
        self.push("[");
        let mut is_empty = true;
        for item in list.try_iter()?.checked() {
            if !is_empty {
                self.push(&style.item_separator);
            }
            is_empty = false;
            self.break_line(style, depth + 1);
            self.write_value(style, &item?, depth + 1)?;
        }
        if !is_empty {
            self.break_line(style, depth);
        }
        self.push("]");
        Ok(())
    }

    fn write_map(&mut self, style: &Style, map: &Value, depth: usize) -> Result<(), Error> {
        let mut keys: Vec<Value> = map.try_iter()?.collect();
        if style.sort_keys {
            keys.sort();
        }
        self.push("{");
        for (index, key) in keys.iter().enumerate() {
            if index > 0 {
                self.push(&style.item_separator);
            }
            self.break_line(style, depth + 1);
            match key.as_str() {
                Some(name) => self.write_string(style, name),
                None => self.write_string(style, &dumps(key)?),
            }
            self.push(&style.key_separator);
            self.write_value(style, &map.get_item(key)?, depth + 1)?;
        }
        if !keys.is_empty() {
            self.break_line(style, depth);
        }
        self.push("}");
        Ok(())
    }

    fn break_line(&mut self, style: &Style, depth: usize) {
        if let Some(indent) = &style.indent {
            self.push("\n");
            for _ in 0..depth {
                self.push(indent);
            }
        }
    }

    fn write_string(&mut self, style: &Style, string: &str) {
        if !style.ensure_ascii {
            serde_json::to_writer(&mut self.text, string).expect("memory can be written to");
            return;
        }
        for character in serde_json::Value::from(string).to_string().chars() {
            if character <= '~' {
                self.text.push(character as u8);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(self.text, "\\u{unit:04x}").expect("memory can be written to");
            }
        }
    }

    /// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two
    /// digits.
    fn write_float(&mut self, number: f64) {
        if !number.is_finite() {
            return self.push("null");
        }
        let shortest = format!("{number:?}");
        if let Some((digits, exponent)) = shortest.split_once('e')
            && let Ok(exponent) = exponent.parse::<i32>()
        {
            self.push(&format!("{digits}e{exponent:+03}"));
        } else {
            self.push(&shortest);
        }
    }
}
