//! Chat templates, in the Jinja environment that transformers gives them.

mod json;
#[cfg(test)]
mod tests;
mod tool_prompt;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind};
use regex_automata::meta::Regex;
use serde_json::{Map, Value};

use super::{CallFormat, token_text};

const PLAIN: &str = "default";
const WITH_TOOLS: &str = "tool_use";

pub struct ChatTemplate {
    environment: Environment<'static>,
    knows_tools: bool,
    /// How the model writes a tool call, going by how its template writes earlier ones.
    pub call_format: CallFormat,
}

impl ChatTemplate {
    /// `chat_template.jinja` wins over the template in `tokenizer_config.json`.
    pub fn new(jinja_file: &str, tokenizer_config: &Value) -> Result<Self, String> {
        let configured = &tokenizer_config["chat_template"];
        let named = |name: &str| {
            configured
                .as_array()?
                .iter()
                .find(|entry| entry["name"] == name)?["template"]
                .as_str()
        };
        let file = Some(jinja_file).filter(|file| !file.is_empty());
        let plain = file.or(configured.as_str()).or_else(|| named(PLAIN));
        let plain = plain.ok_or("This model has no chat template. Use /v1/completions.")?;
        let with_tools = named(WITH_TOOLS)
            .filter(|_| file.is_none())
            .unwrap_or(plain);

        let mut environment = environment(tokenizer_config);
        for (name, source) in [(PLAIN, plain), (WITH_TOOLS, with_tools)] {
            let added = environment.add_template_owned(name, as_jinja2_reads(source));
            added.map_err(|error| format!("This model's chat template cannot be used: {error}"))?;
        }
        let knows_tools = with_tools.contains("tools");
        Ok(Self {
            environment,
            knows_tools,
            call_format: if knows_tools {
                CallFormat::of_template(with_tools)
            } else {
                CallFormat::Hermes
            },
        })
    }

    /// `variables` holds `messages`, and whatever else the request gives the template.
    pub fn render(&self, variables: &Map<String, Value>) -> Result<String, String> {
        let has_tools = variables.contains_key("tools");
        let described = (has_tools && !self.knows_tools).then(|| tool_prompt::spell_out(variables));
        let template = self
            .environment
            .get_template(if has_tools { WITH_TOOLS } else { PLAIN });
        template
            .and_then(|template| template.render(Serde(described.as_ref().unwrap_or(variables))))
            .map_err(|error| {
                let cause = error.detail().map_or(error.to_string(), str::to_owned);
                format!("The model's chat template refused the messages: {cause}")
            })
    }

    /// Whether the source has this word, such as a role that most templates lack.
    pub fn mentions(&self, word: &str) -> bool {
        self.environment
            .get_template(PLAIN)
            .is_ok_and(|template| template.source().contains(word))
    }
}

fn environment(tokenizer_config: &Value) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build();
    environment.set_syntax(syntax.expect("the delimiters are the defaults"));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", json::filter);
    // As in Python, where None is neither and a string is both.
    let has_items = |value: &minijinja::Value| {
        matches!(
            value.kind(),
            ValueKind::Undefined
                | ValueKind::String
                | ValueKind::Seq
                | ValueKind::Map
                | ValueKind::Iterable
        )
    };
    ["iterable", "sequence"]
        .into_iter()
        .for_each(|name| environment.add_test(name, has_items));
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(
            &format,
            &jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC),
        )
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    for (name, token) in tokenizer_config
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| name.ends_with("_token"))
    {
        if let Some(text) = token_text(token) {
            environment.add_global(name.clone(), text);
        }
    }
    // transformers passes these as None, and templates test them with `is not none`.
    ["tools", "documents"]
        .into_iter()
        .for_each(|name| environment.add_global(name, ()));
    environment.add_global("add_generation_prompt", true);
    environment
}

/// Jinja2 turns every line ending into a newline. The `generation` tag of transformers only marks text for training.
fn as_jinja2_reads(source: &str) -> String {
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
