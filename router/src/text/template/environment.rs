//! The syntax, filters, functions and globals that transformers gives a template.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex_automata::meta::Regex;

use super::{json, strings};
use crate::text::vocabulary::configured_token;

pub fn new(tokenizer_config: &serde_json::Value) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build();
    environment.set_syntax(syntax.expect("the delimiters are the defaults"));
    environment.set_unknown_method_callback(strings::call_method);
    environment.add_filter("replace", strings::replace_filter);
    environment.add_filter("split", strings::split_filter);
    environment.add_filter("tojson", json::filter);
    environment.add_test("iterable", has_items);
    environment.add_test("sequence", has_items);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);

    for (name, token) in tokenizer_config.as_object().into_iter().flatten() {
        if name.ends_with("_token")
            && let Some(text) = configured_token(token)
        {
            environment.add_global(name.clone(), text);
        }
    }
    // transformers passes these as None, and templates test them with `is not none`.
    environment.add_global("tools", ());
    environment.add_global("documents", ());
    environment.add_global("add_generation_prompt", true);
    environment
}

/// As in Python, where None is neither iterable nor a sequence, and a string is both.
fn has_items(value: &Value) -> bool {
    matches!(
        value.kind(),
        ValueKind::Undefined
            | ValueKind::String
            | ValueKind::Seq
            | ValueKind::Map
            | ValueKind::Iterable
    )
}

fn raise_exception(message: String) -> Result<(), Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: String) -> Result<String, Error> {
    let now = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC);
    jiff::fmt::strtime::format(&format, &now)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// Jinja2 turns every line ending into a newline. The `generation` tag of transformers only marks
/// text for training, so it becomes a block that is always rendered.
pub fn as_jinja2_reads(source: &str) -> String {
    let tags =
        Regex::new(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}").expect("the pattern is fixed");
    let mut source = source.replace("\r\n", "\n");
    while let Some(tag) = tags.find(&source).map(|found| found.range()) {
        let block = source[tag.clone()]
            .replace("endgeneration", "endif")
            .replace("generation", "if true");
        source.replace_range(tag, &block);
    }
    source
}
