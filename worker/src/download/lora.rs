//! Downloads a LoRA adapter, into the same cache as models.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::Hub;
use super::cache::{Repository, is_safe_path};
use super::retry::Patience;
use super::transfer::Transfer;

/// Its configuration and its weights.
pub const LORA_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

impl Hub {
    pub async fn lora_folder(&self, id: &str, revision: &str) -> Result<PathBuf> {
        let folder = self.download_lora(id, revision).await;
        folder.with_context(|| format!("cannot get {id} at {revision}"))
    }

    async fn download_lora(&self, id: &str, revision: &str) -> Result<PathBuf> {
        ensure!(
            id.split('/').count() <= 2 && is_safe_path(id),
            "it is not a Hub id"
        );
        ensure!(
            is_safe_path(revision),
            "that is not a branch, tag or commit"
        );
        let repository = Repository::new(&self.cache, id);
        let cached = repository.snapshot_of(revision);
        let is_cached = LORA_FILES.iter().all(|name| cached.has(name));
        if is_cached && cached.commit == revision {
            return Ok(cached.folder);
        }
        // A failure is tried again later, and must not keep the worker from starting.
        let (client, listing) = match self.list(id, revision, Patience::WITH_A_FALLBACK).await {
            Err(_) if is_cached => return Ok(cached.folder),
            answer => answer?,
        };
        for name in LORA_FILES {
            ensure!(listing.files.contains(name), "it has no {name}");
        }
        let snapshot = repository.snapshot(&listing.commit);
        let transfer = Transfer::new(&client, &repository, &snapshot);
        let missing = transfer
            .find_missing(LORA_FILES.map(String::from).into())
            .await?;
        transfer.fetch_all(missing).await?;
        // Without it, only a start without the Hub would miss the cached files.
        let _ = repository.save_reference(revision, &listing.commit);
        Ok(snapshot.folder)
    }
}
