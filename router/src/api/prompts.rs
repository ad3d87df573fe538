//! Reads a field that is a string, token ids, or a list of either.

use serde_json::value::RawValue;

use crate::pipeline::{Error, Prompt};

pub fn read(field: &str, prompt: Option<&RawValue>) -> Result<Vec<Prompt>, Error> {
    let rule = "must be a string, a list of token ids, or a list of either";
    read_any_form(prompt.map_or("", RawValue::get)).map_err(|_| Error::breaks_rule(field, rule))
}

/// Tells the form from the first characters, so that a long prompt is read only once.
fn read_any_form(json: &str) -> serde_json::Result<Vec<Prompt>> {
    let Some(items) = json.strip_prefix('[') else {
        return Ok(vec![Prompt::Text(serde_json::from_str(json)?)]);
    };
    Ok(match items.trim_start().chars().next() {
        Some('"') => {
            let texts: Vec<String> = serde_json::from_str(json)?;
            texts.into_iter().map(Prompt::Text).collect()
        }
        Some('[') => {
            let lists: Vec<Vec<u32>> = serde_json::from_str(json)?;
            lists.into_iter().map(Prompt::Tokens).collect()
        }
        _ => vec![Prompt::Tokens(serde_json::from_str(json)?)],
    })
}
