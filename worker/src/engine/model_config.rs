//! Sizes from a `config.json` of any architecture, for the engines that do not load the weights
//! themselves.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct ModelConfig {
    pub text: String,
    path: PathBuf,
    fields: Value,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let fields = serde_json::from_str(&text)
            .with_context(|| format!("cannot parse {}", path.display()))?;
        Ok(Self { text, path, fields })
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let value = self.fields[key]
            .as_u64()
            .or(self.fields["text_config"][key].as_u64())
            .filter(|value| *value > 0);
        value
            .map(|value| value as usize)
            .with_context(|| format!("{} has no {key}", self.path.display()))
    }
}
