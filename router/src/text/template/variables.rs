//! Turns a request's JSON into the template's values, and marks the control tokens in its text.

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::{Map, Value as Json};

use crate::text::control_tokens::{ControlTokens, Marks, TokenSet, TooManyMarks};

/// A template's variables by name. Of two with one name, the later counts.
pub type Variables = Vec<(Value, Value)>;

/// Without `control_tokens`, nothing is marked.
pub fn convert(
    variables: &Map<String, Json>,
    control_tokens: Option<&ControlTokens>,
    marks: &mut Marks,
) -> Result<Variables, TooManyMarks> {
    let mut converted = Vec::with_capacity(variables.len() + 1);
    for (name, json) in variables {
        let value = match (control_tokens, json) {
            (Some(tokens), Json::Array(messages)) if name == "messages" => messages
                .iter()
                .map(|message| convert_message(message, tokens, marks))
                .collect::<Result<Value, _>>()?,
            // A variable such as `eos_token` is there to name a control token.
            (Some(tokens), _) if !name.ends_with("_token") => mark(json, &tokens.all, marks)?,
            _ => Serde(json).into(),
        };
        converted.push((name.into(), value));
    }
    Ok(converted)
}

fn convert_message(
    message: &Json,
    tokens: &ControlTokens,
    marks: &mut Marks,
) -> Result<Value, TooManyMarks> {
    let Json::Object(fields) = message else {
        return mark(message, &tokens.all, marks);
    };
    let role = message["role"].as_str().unwrap_or_default();
    let mut converted = Vec::with_capacity(fields.len());
    for (name, json) in fields {
        let value = match (role, name.as_str()) {
            // The system message is the application's own, and some models take switches there.
            (_, "role") | ("system", "content") => Serde(json).into(),
            // An earlier answer may have the markup of reasoning and calls. But a user can have
            // the model repeat any text, so it must not be able to end its turn.
            ("assistant", "content" | "reasoning_content" | "reasoning" | "thinking") => {
                mark(json, &tokens.turn_delimiters, marks)?
            }
            _ => mark(json, &tokens.all, marks)?,
        };
        converted.push((marks.mark(name, &tokens.all)?, value));
    }
    Ok(Value::from_pairs(converted))
}

/// Marks `tokens` in every string and every field name.
fn mark(json: &Json, tokens: &TokenSet, marks: &mut Marks) -> Result<Value, TooManyMarks> {
    Ok(match json {
        Json::String(text) => marks.mark(text, tokens)?.into(),
        Json::Array(items) => {
            let mut converted = Vec::with_capacity(items.len());
            for item in items {
                converted.push(mark(item, tokens, marks)?);
            }
            converted.into()
        }
        Json::Object(fields) => {
            let mut converted = Vec::with_capacity(fields.len());
            for (name, field) in fields {
                converted.push((marks.mark(name, tokens)?, mark(field, tokens, marks)?));
            }
            Value::from_pairs(converted)
        }
        _ => Serde(json).into(),
    })
}
