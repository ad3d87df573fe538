//! Has a worker's engine turn a request's prompts into token ids.

use std::sync::Arc;

use baton_protocol::wire::{
    EngineFrontEnd, EngineReading, Image, PromptKind, RenderRequest, Rendered,
};
use serde_json::{Map, Value};

use super::allowance;
use super::engine_body;
use super::error::{Error, ErrorKind};
use super::front_end::EnginePart;
use super::plan::ReplyPlan;
use super::render::{PromptTally, RenderedPrompt};
use super::request::{Prompt, Request};
use crate::fleet::{Fleet, PinnedRevision, SharedOrder, Unrendered};

/// Each choice sends its worker the chat, and has its images processed again.
const MAX_IMAGE_BYTES_OF_ALL_CHOICES: usize = 128 << 20;
/// Enough of a prompt's end to tell whether it has opened the reasoning.
const ENDING_TOKENS: usize = 64;

/// What workers must be told of a request that an engine has rendered.
#[derive(Default)]
pub struct EngineOrder {
    engine: Option<Arc<EngineFrontEnd>>,
    reading: Option<EngineReading>,
    images: Vec<Image>,
    chat_with_images: String,
}

impl EngineOrder {
    pub fn add_to(self, order: &mut SharedOrder) {
        if self.reading.is_some() {
            // The engine has made its own grammar, which knows its parsers' format.
            order.decode.json_schema.clear();
            order.decode.grammar.clear();
        }
        order.decode.engine_reading = self.reading;
        order.engine = self.engine;
        order.images = self.images;
        order.chat_with_images = self.chat_with_images;
    }
}

/// One per prompt. It copies the messages, so its cost grows with the body.
pub fn requests(request: &Request, part: EnginePart) -> Result<Vec<RenderRequest>, Error> {
    let mut requests = Vec::new();
    for prompt in &request.prompts {
        let (kind, mut body) = match prompt {
            Prompt::Chat(chat) => (PromptKind::Chat, engine_body::of_chat(request, chat)?),
            Prompt::Text(text) => (PromptKind::Completion, completion(request, text.as_str())),
            Prompt::Tokens(tokens) => (PromptKind::Completion, completion(request, &tokens[..])),
        };
        if part == EnginePart::RenderingAndReading {
            add_reading_options(request, &mut body);
        } else {
            // The tools stay in the prompt. The router enforces and reads the rest.
            body.insert("tool_choice".into(), "none".into());
            body.remove("response_format");
        }
        requests.push(RenderRequest {
            kind: kind.into(),
            body: Value::Object(body).to_string(),
        });
    }
    Ok(requests)
}

fn completion(request: &Request, prompt: impl Into<Value>) -> Map<String, Value> {
    let mut body = Map::new();
    body.insert("prompt".into(), prompt.into());
    let adds_special_tokens = request.add_special_tokens.into();
    body.insert("add_special_tokens".into(), adds_special_tokens);
    engine_body::write_response_format(request, &mut body);
    body
}

fn add_reading_options(request: &Request, body: &mut Map<String, Value>) {
    // After a schema's last character, only an end token can follow.
    let ignores_eos = request.ignore_eos && request.constraint.schema.is_none();
    body.insert("ignore_eos".into(), ignores_eos.into());
    let skips_special_tokens = request.skip_special_tokens.into();
    body.insert("skip_special_tokens".into(), skips_special_tokens);
    if let Some(tokens) = request.thinking_token_budget {
        body.insert("thinking_token_budget".into(), tokens.into());
    }
}

pub struct EngineRenderer<'a> {
    pub fleet: &'a Fleet,
    pub request: &'a Request,
    pub pinned: &'a PinnedRevision,
    pub engine: Arc<EngineFrontEnd>,
    pub part: EnginePart,
}

impl EngineRenderer<'_> {
    pub async fn render(
        &self,
        requests: Vec<RenderRequest>,
    ) -> Result<(Vec<RenderedPrompt>, EngineOrder), Error> {
        let request = self.request;
        let needs_vocabulary = match request.logprobs {
            Some(_) => Some(request.fields.logprobs),
            None => request.echo.then_some("echo"),
        };
        if let Some(field) = needs_vocabulary
            && self.pinned.revision.text.tokenizer_problem.is_some()
        {
            let what = format_args!("With this model's tokenizer, `{field}`");
            return Err(Error::unsupported(field, what));
        }
        let mut order = EngineOrder {
            engine: Some(self.engine.clone()),
            ..EngineOrder::default()
        };
        let mut tally = PromptTally::new(request);
        let mut prompts = Vec::new();
        for asked in requests {
            let revision = &self.pinned.revision;
            let rendered = self.fleet.render(revision, &self.engine, &asked).await;
            let Rendered {
                prompt,
                images,
                reading_settings,
            } = rendered.map_err(|failure| self.explain(failure))?;
            tally.add(prompt.len())?;
            prompts.push(self.prompt_of(prompt)?);
            // A completion's prompts all give the same settings, and a chat has one prompt.
            if self.part == EnginePart::RenderingAndReading {
                order.reading = Some(EngineReading {
                    kind: asked.kind,
                    settings: reading_settings,
                    piece_lengths: Vec::new(),
                    follows_schema: request.constraint.schema.is_some(),
                });
            }
            if !images.is_empty() {
                self.check_image_bytes(asked.body.len())?;
                order.images = images;
                order.chat_with_images = asked.body;
            }
        }
        Ok((prompts, order))
    }

    fn prompt_of(&self, tokens: Vec<u32>) -> Result<RenderedPrompt, Error> {
        let reply = if self.part == EnginePart::RenderingAndReading {
            ReplyPlan::with_options(self.request)
        } else {
            let ending = &tokens[tokens.len().saturating_sub(ENDING_TOKENS)..];
            let ending = self.pinned.revision.text.spell(ending);
            ReplyPlan::for_chat(self.request, self.pinned, &ending)?
        };
        Ok(RenderedPrompt {
            max_tokens: allowance::max_tokens(self.request, tokens.len(), self.pinned.context)?,
            tokens,
            reply,
            echo: None,
        })
    }

    fn check_image_bytes(&self, chat_bytes: usize) -> Result<(), Error> {
        let most_choices = MAX_IMAGE_BYTES_OF_ALL_CHOICES / chat_bytes;
        if self.request.choices() > most_choices {
            let rule = format_args!("must be at most {most_choices} with images of this size");
            let field = self.request.fields.choices_per_prompt;
            return Err(Error::breaks_rule(field, rule));
        }
        Ok(())
    }

    fn explain(&self, failure: Unrendered) -> Error {
        let field = self.request.fields.prompt;
        let sentence = |cause: &str| format!("{}.", cause.trim_end_matches('.'));
        match failure {
            Unrendered::Invalid(cause) => {
                let message = format!("The engine refused the request: {}", sentence(&cause));
                Error::new(ErrorKind::Invalid, message)
            }
            Unrendered::TooLong(cause) => {
                Error::new(ErrorKind::ContextExceeded, sentence(&cause)).in_field(field)
            }
            Unrendered::Overloaded(cause) => {
                Error::overloaded(&format!("The engine is overloaded: {cause}."))
            }
            Unrendered::NoWorker(cause) => {
                let message = format!("The request cannot be served now: {}", sentence(&cause));
                Error::new(ErrorKind::NoWorker, message)
            }
        }
    }
}
