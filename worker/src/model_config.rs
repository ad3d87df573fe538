//! Sizes from a `config.json` of any architecture, for the engines that do not load the weights
//! themselves.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_model::python_json;
use serde_json::Value;

use crate::text_files;

/// Where a model that also sees images has the sizes of its language model.
const TEXT_MODEL_FIELDS: [&str; 3] = ["text_config", "llm_config", "language_config"];

pub struct ModelConfig {
    /// As standard JSON.
    pub text: String,
    path: PathBuf,
    fields: Value,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = text_files::config_path(folder);
        let text =
            python_json::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let fields = serde_json::from_str(&text)
            .with_context(|| format!("cannot parse {}", path.display()))?;
        Ok(Self { text, path, fields })
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let nested = TEXT_MODEL_FIELDS.iter().map(|field| &self.fields[field]);
        let value = std::iter::once(&self.fields)
            .chain(nested)
            .find_map(|config| config[key].as_u64())
            .filter(|value| *value > 0);
        value
            .map(|value| value as usize)
            .with_context(|| format!("{} has no {key}", self.path.display()))
    }

    /// How many numbers one token's keys and values are on each of `ranks`, in all layers.
    pub fn kv_values_per_token(&self, ranks: usize) -> Result<usize> {
        let layers = self.size("num_hidden_layers")?;
        // With MLA, every rank has the same one compressed vector.
        if let Ok(compressed) = self.size("kv_lora_rank") {
            return Ok(layers * (compressed + self.size("qk_rope_head_dim").unwrap_or(0)));
        }
        let heads = self.size("num_attention_heads")?;
        let head_size = match self.size("head_dim") {
            Ok(head_size) => head_size,
            Err(_) => self.size("hidden_size")?.div_ceil(heads),
        };
        let kv_heads = self.size("num_key_value_heads").unwrap_or(heads);
        Ok(layers * kv_heads.div_ceil(ranks) * head_size * 2)
    }
}
