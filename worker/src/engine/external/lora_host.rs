//! Loads LoRAs into an external engine, for all of its ranks at once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::engine::ExternalEngine;
use crate::lora::{LoadedLora, LoraHost};

/// What a pool with adapters gets, unless `engine.args` say otherwise.
pub const MAX_RANK: usize = 64;
pub const MAX_IN_A_STEP: usize = 8;
pub const MAX_LOADED: usize = 32;
/// An engine loads between its steps.
pub const LOAD_TIMEOUT: Duration = Duration::from_secs(300);

pub struct EngineLoras {
    /// At least one.
    pub ranks: Vec<Arc<ExternalEngine>>,
}

#[tonic::async_trait]
impl LoraHost for EngineLoras {
    fn capacity(&self) -> usize {
        self.ranks[0].adapter.lora_capacity()
    }

    fn check(&self, config: &Value) -> Result<()> {
        self.ranks[0].adapter.check_lora(config)
    }

    async fn load(&self, digest: &str, folder: &Path) -> Result<LoadedLora> {
        self.ranks[0].adapter.load_lora(digest, folder).await
    }

    async fn unload(&self, lora: &LoadedLora) -> Result<()> {
        for rank in &self.ranks {
            if !rank.adapter.keeps_blocks_of_unloaded_loras() {
                rank.mirror.lock().forget_lora(&lora.name);
            }
        }
        self.ranks[0].adapter.unload_lora(lora).await
    }
}
