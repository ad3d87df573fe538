//! Turns messages into token ids and ids into text, with the files that a worker supplied.

mod control_tokens;
mod decoder;
mod encoder;
mod reply;
mod template;
mod vocabulary;

use std::sync::{Arc, Weak};

use anyhow::{Context, Result, anyhow, ensure};
use baton_protocol::wire::TextFiles;
use hashbrown::HashMap;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::Tokenizer;

use self::control_tokens::ControlTokens;
pub use self::decoder::{Stops, TextDecoder};
pub use self::encoder::{Budget, EncodeError, Encoder};
pub use self::reply::{Call, CallFormat, ReplyFormat, Reasoning, Reply, ReplyReader, ExpectedCalls};
pub use self::template::ChatTemplate;
use self::vocabulary::{Vocabulary, configured_token};

pub struct TextModel {
    pub encoder: Encoder,
    pub vocabulary: Vocabulary,
    /// If it cannot be used, why not. Completions work without it.
    pub template: Result<ChatTemplate, String>,
    pub control_tokens: ControlTokens,
    pub end_tokens: Vec<u32>,
    /// Whether it may open an answer with reasoning.
    pub may_reason: bool,
    pub defaults: SamplingDefaults,
}

/// From the model's `generation_config.json`.
#[derive(Default, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl TextModel {
    pub fn new(files: &TextFiles) -> Result<Self> {
        let parse = |text: &str, name: &str| match text {
            "" => Ok(Value::Null),
            _ => {
                serde_json::from_str::<Value>(text).with_context(|| format!("cannot parse {name}"))
            }
        };
        let tokenizer_config = parse(&files.tokenizer_config_json, "tokenizer_config.json")?;
        let generation_config = parse(&files.generation_config_json, "generation_config.json")?;
        let config = parse(&files.config_json, "config.json")?;
        let mut tokenizer = Tokenizer::from_bytes(&files.tokenizer_json)
            .map_err(|error| anyhow!("cannot parse tokenizer.json: {error}"))?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|error| anyhow!(error))?;

        let declared = [&generation_config["eos_token_id"], &config["eos_token_id"]].into_iter();
        let mut end_tokens: Vec<u32> = declared
            .flat_map(|ids| {
                ids.as_array()
                    .map_or(std::slice::from_ref(ids), Vec::as_slice)
            })
            .filter_map(|id| id.as_u64()?.try_into().ok())
            .chain(
                configured_token(&tokenizer_config["eos_token"])
                    .and_then(|token| tokenizer.token_to_id(token)),
            )
            .collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let vocabulary = Vocabulary::new(&tokenizer);
        let template = ChatTemplate::new(&files.chat_template_jinja, &tokenizer_config);
        let sample_chat = template.as_ref().map_or("", |found| &found.sample_chat);
        Ok(Self {
            control_tokens: ControlTokens::new(&tokenizer, sample_chat)?,
            may_reason: tokenizer.token_to_id("<think>").is_some()
                || template
                    .as_ref()
                    .is_ok_and(|template| template.mentions("<think>")),
            encoder: Encoder::new(tokenizer, &vocabulary)?,
            vocabulary,
            template,
            end_tokens,
            defaults: SamplingDefaults::deserialize(generation_config).unwrap_or_default(),
        })
    }
}

/// Loads each set of files once, and keeps it for as long as a worker or a request uses it.
#[derive(Default)]
pub struct TextModels(parking_lot::Mutex<HashMap<Vec<u8>, Arc<Entry>>>);

type Entry = tokio::sync::Mutex<Weak<TextModel>>;

impl TextModels {
    pub async fn get(
        &self,
        digest: &[u8],
        fetch: impl Future<Output = Result<TextFiles>>,
    ) -> Result<Arc<TextModel>> {
        let entry = {
            let mut entries = self.0.lock();
            entries.retain(|_, entry| {
                Arc::strong_count(entry) > 1
                    || entry.try_lock().is_ok_and(|model| model.strong_count() > 0)
            });
            entries.entry_ref(digest).or_default().clone()
        };
        let mut loaded = entry.lock().await;
        if let Some(model) = loaded.upgrade() {
            return Ok(model);
        }
        let files = fetch.await?;
        ensure!(
            files.digest() == digest,
            "its files do not match their digest"
        );
        let model = Arc::new(tokio::task::spawn_blocking(move || TextModel::new(&files)).await??);
        *loaded = Arc::downgrade(&model);
        Ok(model)
    }
}
