//! What an engine does for LoRAs.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

#[tonic::async_trait]
pub trait LoraHost: Send + Sync {
    /// How many it keeps loaded.
    fn capacity(&self) -> usize;

    /// Refuses an `adapter_config.json` that the engine would accept, and then not follow.
    fn check(&self, _config: &Value) -> Result<()> {
        Ok(())
    }

    /// The `folder` is on every node, and stays as it is until the LoRA is unloaded.
    async fn load(&self, digest: &str, folder: &Path) -> Result<LoadedLora>;

    async fn unload(&self, lora: &LoadedLora) -> Result<()>;
}

/// It stays loaded while a request has it.
pub struct LoadedLora {
    /// What the engine calls it. It includes the digest.
    pub name: String,
    /// An id of the engine's own, if its keys for blocks depend on one.
    pub engine_id: Option<String>,
}

/// It has timing only.
pub struct SimulatedHost {
    pub speedup: f64,
}

impl SimulatedHost {
    const CAPACITY: usize = 32;
    const LOAD_TIME: Duration = Duration::from_millis(200);
}

#[tonic::async_trait]
impl LoraHost for SimulatedHost {
    fn capacity(&self) -> usize {
        Self::CAPACITY
    }

    async fn load(&self, digest: &str, _: &Path) -> Result<LoadedLora> {
        tokio::time::sleep(Self::LOAD_TIME.div_f64(self.speedup)).await;
        Ok(LoadedLora {
            name: digest.to_owned(),
            engine_id: None,
        })
    }

    async fn unload(&self, _: &LoadedLora) -> Result<()> {
        Ok(())
    }
}
