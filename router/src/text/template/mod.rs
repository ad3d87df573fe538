//! Chat templates, in the Jinja environment that transformers gives them.

mod environment;
mod json;
mod limits;
mod strings;
#[cfg(test)]
mod tests;
mod tool_prompt;
mod variables;

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use self::limits::{BASE_FUEL, BoundedOutput, LONG_CHAT_FUEL, MAX_OUTPUT_BYTES};
use self::strings::{GUARD_VARIABLE, GuardedTokens};
use super::control_tokens::{ControlTokens, MAX_MARKS, Marks, TooManyMarks};
use super::reply::CallFormat;

const PLAIN: &str = "default";
const WITH_TOOLS: &str = "tool_use";
/// Enough to run any template out of fuel whose memory multiplies with each message.
const SAMPLE_MESSAGES: usize = 65;

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The same with more fuel. `None` if the template could not render the sample chat.
    long_chat_environment: Option<Environment<'static>>,
    knows_tools: bool,
    /// How the model writes a tool call, going by how its template writes earlier ones.
    pub call_format: CallFormat,
    /// A plain conversation as the template renders it, or nothing if it refuses to.
    pub sample_chat: String,
}

#[derive(Debug)]
pub struct RenderedChat {
    pub text: String,
    /// What has been put inside the control tokens that are to stay text, if there are any.
    pub marker: Option<String>,
}

impl ChatTemplate {
    /// `chat_template.jinja` wins over the template in `tokenizer_config.json`.
    pub fn new(jinja_file: &str, tokenizer_config: &Value) -> Result<Self, String> {
        let configured = &tokenizer_config["chat_template"];
        let (plain, with_tools) = if jinja_file.is_empty() {
            let plain = configured
                .as_str()
                .or_else(|| named_template(configured, PLAIN))
                .ok_or("This model has no chat template. Use /v1/completions.")?;
            let with_tools = named_template(configured, WITH_TOOLS).unwrap_or(plain);
            (plain, with_tools)
        } else {
            (jinja_file, jinja_file)
        };

        let mut environment = environment::new(tokenizer_config);
        environment.set_fuel(Some(BASE_FUEL));
        for (name, source) in [(PLAIN, plain), (WITH_TOOLS, with_tools)] {
            environment
                .add_template_owned(name, environment::as_jinja2_reads(source))
                .map_err(|error| format!("This model's chat template cannot be used: {error}"))?;
        }
        let knows_tools = with_tools.contains("tools");
        let mut template = Self {
            environment,
            long_chat_environment: None,
            knows_tools,
            call_format: if knows_tools {
                CallFormat::of_template(with_tools)
            } else {
                CallFormat::Hermes
            },
            sample_chat: String::new(),
        };
        if let Ok(sample) = template.render(&sample_variables(), None) {
            let mut environment = template.environment.clone();
            environment.set_fuel(Some(LONG_CHAT_FUEL));
            template.long_chat_environment = Some(environment);
            template.sample_chat = sample.text;
        }
        Ok(template)
    }

    /// `variables` holds `messages`, and whatever else the request gives the template. With
    /// `control_tokens`, those that the client's text spells are marked to stay text.
    pub fn render(
        &self,
        variables: &Map<String, Value>,
        control_tokens: Option<&ControlTokens>,
    ) -> Result<RenderedChat, String> {
        let mut marks = Marks::default();
        let mut values =
            variables::convert(variables, control_tokens, &mut marks).map_err(|TooManyMarks| {
                format!("The messages have more than {MAX_MARKS} control tokens in their text.")
            })?;
        if let Some(tokens) = control_tokens {
            let guard = minijinja::Value::from_object(GuardedTokens(tokens.all.clone()));
            values.push((GUARD_VARIABLE.into(), guard));
        }
        let environment = match &self.long_chat_environment {
            Some(generous) if limits::is_safe_long_chat(variables) => generous,
            _ => &self.environment,
        };
        let marker = marks.into_marker();
        match self.run(environment, values, variables.contains_key("tools")) {
            Ok(text) => Ok(RenderedChat { text, marker }),
            Err(error) => Err(explain(&error, marker.as_deref())),
        }
    }

    fn run(
        &self,
        environment: &Environment,
        mut values: variables::Variables,
        has_tools: bool,
    ) -> Result<String, minijinja::Error> {
        if has_tools && !self.knows_tools {
            tool_prompt::write_tools_into_messages(&mut values)?;
        }
        let template = environment.get_template(if has_tools { WITH_TOOLS } else { PLAIN })?;
        let mut output = BoundedOutput::default();
        template.render_captured_to(minijinja::Value::from_pairs(values), &mut output)?;
        Ok(output.into_string())
    }

    /// Whether the source has this word.
    pub fn mentions(&self, word: &str) -> bool {
        self.environment
            .get_template(PLAIN)
            .is_ok_and(|template| template.source().contains(word))
    }
}

/// `tokenizer_config.json` may have a list of templates, each with a name.
fn named_template<'a>(configured: &'a Value, name: &str) -> Option<&'a str> {
    let entries = configured.as_array()?;
    let entry = entries.iter().find(|entry| entry["name"] == name)?;
    entry["template"].as_str()
}

fn sample_variables() -> Map<String, Value> {
    let roles = ["user", "assistant"].iter().cycle().take(SAMPLE_MESSAGES);
    let messages = roles.map(|role| json!({"role": role, "content": "Hello"}));
    Map::from_iter([("messages".to_owned(), messages.collect())])
}

/// The message for the client.
fn explain(error: &minijinja::Error, marker: Option<&str>) -> String {
    match error.kind() {
        ErrorKind::WriteFailure => format!(
            "The model's chat template renders this request as more than {} MiB of text.",
            MAX_OUTPUT_BYTES >> 20
        ),
        ErrorKind::OutOfFuel => {
            "The model's chat template needs too much work or memory to render this request.".into()
        }
        _ => {
            let mut cause = error.detail().map_or_else(|| error.to_string(), Into::into);
            if let Some(marker) = marker {
                cause = cause.replace(marker, "");
            }
            format!("The model's chat template refused the messages: {cause}")
        }
    }
}
