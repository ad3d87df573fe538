//! Chat templates, in the Jinja environment that transformers gives them.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::token_text;

const NAME: &str = "chat_template";

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// `chat_template.jinja` wins over the template in `tokenizer_config.json`.
    pub fn new(jinja_file: &str, tokenizer_config: &Value) -> Result<Self, String> {
        let configured = &tokenizer_config["chat_template"];
        let named_default =
            || configured.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
        let source = Some(jinja_file).filter(|file| !file.is_empty()).or(configured.as_str()).or_else(named_default);
        let source = source.ok_or("This model has no chat template. Use /v1/completions.")?;

        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .expect("the delimiters are the defaults"),
        );
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(&format, &jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC))
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, token) in
            tokenizer_config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"))
        {
            if let Some(text) = token_text(token) {
                environment.add_global(name.clone(), text);
            }
        }
        // transformers passes these as None, and templates test them with `is not none`.
        ["tools", "documents"].into_iter().for_each(|name| environment.add_global(name, ()));
        environment.add_global("add_generation_prompt", true);
        environment
            .add_template_owned(NAME, source.to_owned())
            .map_err(|error| format!("This model's chat template cannot be used: {error}"))?;
        Ok(Self(environment))
    }

    /// `variables` holds `messages`, and whatever else the request gives the template.
    pub fn render(&self, variables: &Map<String, Value>) -> Result<String, String> {
        let rendered = self.0.get_template(NAME).and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|error| {
            format!(
                "The model's chat template refused the messages: {}",
                error.detail().map_or(error.to_string(), str::to_owned)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(jinja_file: &str, config: Value) -> Result<String, String> {
        let variables = json!({"messages": [{"role": "user", "content": " <hi> "}]});
        ChatTemplate::new(jinja_file, &config)?.render(variables.as_object().unwrap())
    }

    #[test]
    fn templates_get_special_tokens_python_methods_and_trimmed_blocks() {
        let source = "{{ bos_token }}{% for m in messages %}\n  {% if tools is none %}\n{{ m.content.strip() }}{% endif %}\n{% endfor %}{{ eos_token }}";
        let config = json!({"chat_template": source, "bos_token": {"content": "<s>"}, "eos_token": "</s>"});
        assert_eq!(render("", config).unwrap(), "<s><hi></s>");
    }

    #[test]
    fn the_file_wins_then_the_default_entry() {
        let config = json!({"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]});
        assert_eq!(render("file", config.clone()).unwrap(), "file");
        assert_eq!(render("", config).unwrap(), "plain");
        assert!(render("", Value::Null).unwrap_err().contains("no chat template"));
    }

    #[test]
    fn a_raised_exception_reaches_the_client() {
        assert!(
            render("{{ raise_exception('Roles must alternate') }}", Value::Null)
                .unwrap_err()
                .ends_with("Roles must alternate")
        );
    }
}
