//! A request in no dialect, and the limits that hold for all of them.

use serde_json::Value;

use super::chat::Chat;
use super::constraint::Constraint;
use super::error::Error;
use super::sampling::SamplingOptions;

const MAX_CHOICES_PER_PROMPT: u32 = 128;
const MAX_CHOICES: usize = 1024;
/// As OpenAI's.
const MAX_EMBEDDINGS: usize = 2048;
const MAX_MESSAGES: usize = 10_000;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_SALT_BYTES: usize = 1024;

pub struct Request {
    pub model: String,
    pub purpose: Purpose,
    /// At least one.
    pub prompts: Vec<Prompt>,
    /// Whether text gets the tokens that the tokenizer puts around it, such as BOS.
    pub add_special_tokens: bool,
    pub choices_per_prompt: u32,
    pub max_tokens: MaxTokens,
    /// No end token or stop ends a choice that has fewer tokens.
    pub min_tokens: u32,
    /// How many tokens the reasoning may have.
    pub thinking_token_budget: Option<u32>,
    pub include_reasoning: bool,
    /// Whether special tokens are left out of the answer's text.
    pub skip_special_tokens: bool,
    pub sampling: SamplingOptions,
    pub constraint: Constraint,
    pub asked_form: AskedForm,
    /// Asks for each token's log-probability, and for those of this many of the likeliest.
    pub logprobs: Option<u32>,
    /// Whether each choice begins with its prompt, which must not be a chat.
    pub echo: bool,
    pub stop_strings: Vec<String>,
    /// Each once.
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub cache_salt: String,
    /// Whether the dialect passes events on as they come, and so keeps less in memory.
    pub is_streamed: bool,
    /// Whether the dialect repeats each prompt's token ids in each of its choices.
    pub repeats_prompts: bool,
    pub fields: FieldNames,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Generate,
    /// Each prompt gives a vector, and no token.
    Embed,
    /// Only the prompt's tokens are wanted, so it need not fit the model's context.
    Tokenize,
}

/// What the constraint was made from, in OpenAI's terms, for an engine that makes its own.
#[derive(Default)]
pub struct AskedForm {
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    pub response_format: Option<Value>,
}

/// What the client's dialect calls the parts of a request, for error messages.
#[derive(Clone, Copy)]
pub struct FieldNames {
    pub prompt: &'static str,
    pub choices_per_prompt: &'static str,
    pub max_tokens: &'static str,
    pub logprobs: &'static str,
    pub stop_strings: &'static str,
    pub format: &'static str,
}

impl FieldNames {
    /// Those of a chat completion.
    pub const USUAL: Self = Self {
        prompt: "messages",
        choices_per_prompt: "n",
        max_tokens: "max_tokens",
        logprobs: "logprobs",
        stop_strings: "stop",
        format: "response_format",
    };
}

/// How many tokens each choice may have.
#[derive(Clone, Copy)]
pub enum MaxTokens {
    /// The client's own figure. If there is no room for it, the request is refused.
    Asked(u32),
    /// A default, which is cut to the room that there is.
    UpTo(u32),
    RestOfContext,
}

pub enum Prompt {
    Chat(Chat),
    Text(String),
    Tokens(Vec<u32>),
}

impl Request {
    /// One free and unstreamed choice for each prompt, drawn as the model's defaults say.
    pub fn new(model: String, prompts: Vec<Prompt>, fields: FieldNames) -> Self {
        Self {
            model,
            purpose: Purpose::Generate,
            prompts,
            add_special_tokens: true,
            choices_per_prompt: 1,
            max_tokens: MaxTokens::RestOfContext,
            min_tokens: 0,
            thinking_token_budget: None,
            include_reasoning: true,
            skip_special_tokens: true,
            sampling: SamplingOptions::default(),
            constraint: Constraint::default(),
            asked_form: AskedForm::default(),
            logprobs: None,
            echo: false,
            stop_strings: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            cache_salt: String::new(),
            is_streamed: false,
            repeats_prompts: false,
            fields,
        }
    }

    pub fn scores_prompts(&self) -> bool {
        self.echo && self.logprobs.is_some()
    }

    pub fn has_images(&self) -> bool {
        matches!(&self.prompts[0], Prompt::Chat(chat) if chat.has_images())
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt as usize
    }

    /// Checks all that can be checked without the model.
    pub fn check(&self) -> Result<(), Error> {
        self.check_prompts()?;
        if self.cache_salt.len() > MAX_SALT_BYTES {
            let rule = format_args!("must be at most {MAX_SALT_BYTES} bytes");
            return Err(Error::breaks_rule("cache_salt", rule));
        }
        if matches!(self.max_tokens, MaxTokens::Asked(0)) && !self.echo {
            let field = self.fields.max_tokens;
            return Err(Error::breaks_rule(field, "must be at least 1"));
        }
        if let MaxTokens::Asked(most) | MaxTokens::UpTo(most) = self.max_tokens
            && self.min_tokens > most
        {
            let rule = format_args!("must be at most `{}`, {most}", self.fields.max_tokens);
            return Err(Error::breaks_rule("min_tokens", rule));
        }
        if self.logprobs.is_some_and(|count| count > MAX_TOP_LOGPROBS) {
            return Err(Self::bad_logprobs(self.fields.logprobs));
        }
        if self.scores_prompts() && self.constraint.schema.is_some() {
            let what = format_args!("With `echo` and `logprobs`, `{}`", self.fields.format);
            return Err(Error::unsupported(self.fields.format, what));
        }
        self.sampling.check()?;
        self.check_stops()
    }

    /// A model either embeds or generates.
    pub fn check_purpose(&self, model_embeds: bool) -> Result<(), Error> {
        let rule = match (self.purpose, model_embeds) {
            (Purpose::Generate, true) => "is an embedding model, for /v1/embeddings",
            (Purpose::Embed, false) => "must be an embedding model, and this one generates text",
            _ => return Ok(()),
        };
        Err(Error::breaks_rule("model", rule))
    }

    /// For a number of log-probabilities that is too large, or no number.
    pub fn bad_logprobs(field: &str) -> Error {
        Error::breaks_rule(field, format_args!("must be from 0 to {MAX_TOP_LOGPROBS}"))
    }

    /// For stop strings that are too many, too long, or no strings.
    pub fn bad_stop_strings(field: &str) -> Error {
        let rule = format_args!(
            "must be a string or up to {MAX_STOPS} strings, each of at most {MAX_STOP_BYTES} bytes"
        );
        Error::breaks_rule(field, rule)
    }

    fn check_prompts(&self) -> Result<(), Error> {
        let FieldNames {
            prompt: prompt_field,
            choices_per_prompt: choices_field,
            ..
        } = self.fields;
        for prompt in &self.prompts {
            let Prompt::Chat(chat) = prompt else { continue };
            if chat.messages().is_empty() {
                let rule = "must be a list of at least one message";
                return Err(Error::breaks_rule(prompt_field, rule));
            }
            if chat.messages().len() > MAX_MESSAGES {
                let rule = format_args!("must have at most {MAX_MESSAGES} messages");
                return Err(Error::breaks_rule(prompt_field, rule));
            }
        }
        if !(1..=MAX_CHOICES_PER_PROMPT).contains(&self.choices_per_prompt) {
            let rule = format_args!("must be from 1 to {MAX_CHOICES_PER_PROMPT}");
            return Err(Error::breaks_rule(choices_field, rule));
        }
        if self.purpose == Purpose::Embed {
            if self.prompts.len() > MAX_EMBEDDINGS {
                let rule = format_args!("must have at most {MAX_EMBEDDINGS} entries");
                return Err(Error::breaks_rule(prompt_field, rule));
            }
        } else if self.choices() > MAX_CHOICES {
            let rule = format_args!("times `{choices_field}` must be at most {MAX_CHOICES}");
            return Err(Error::breaks_rule(prompt_field, rule));
        }
        Ok(())
    }

    fn check_stops(&self) -> Result<(), Error> {
        if self.stop_token_ids.len() > MAX_STOPS {
            let rule = format_args!("must have at most {MAX_STOPS} ids");
            return Err(Error::breaks_rule("stop_token_ids", rule));
        }
        let is_too_long = |stop: &String| stop.len() > MAX_STOP_BYTES;
        if self.stop_strings.len() > MAX_STOPS || self.stop_strings.iter().any(is_too_long) {
            return Err(Self::bad_stop_strings(self.fields.stop_strings));
        }
        Ok(())
    }
}
