//! Keeps the library equal to the pool's list of LoRAs, and to the files that the list names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_crds::Adapter;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::files::{self, Origin, Stamp};
use super::library::{Library, Version};
use crate::download::{Hub, commit_of};
use crate::model_config::ModelConfig;

/// How often the list and the folders are looked at.
const POLL: Duration = Duration::from_secs(1);
const STARTING_POLL: Duration = Duration::from_millis(50);
/// After a failure, even if nothing has changed.
const RETRY: Duration = Duration::from_secs(60);
const MAX_PREPARING: usize = 4;

/// Where the pool's LoRAs are listed.
pub enum List {
    Fixed(Vec<Adapter>),
    /// As JSON. It may change at any time.
    File(PathBuf),
}

struct Catalogue {
    library: Arc<Library>,
    hub: Hub,
    model: ModelConfig,
    preparing: Semaphore,
}

/// By name: each entry of the list, with the task that follows its files.
type Keepers = HashMap<String, (Adapter, AbortOnDropHandle<()>)>;

/// Returns when each LoRA can be served or has failed, so that a rollout leaves none without a
/// worker. It goes on in the background.
pub async fn start(library: Arc<Library>, list: List, hub: Hub, model_folder: &Path) -> Result<()> {
    let catalogue = Arc::new(Catalogue {
        library,
        hub,
        model: ModelConfig::read(model_folder)?,
        preparing: Semaphore::new(MAX_PREPARING),
    });
    let mut keepers = Keepers::new();
    catalogue.update(&mut keepers, list.read().await?).await;
    while !keepers.keys().all(|name| catalogue.library.has_entry(name)) {
        sleep(STARTING_POLL).await;
    }
    tokio::spawn(async move {
        loop {
            sleep(POLL).await;
            match list.read().await {
                Ok(adapters) => catalogue.update(&mut keepers, adapters).await,
                Err(error) => tracing::debug!(%error, "keeping the last list of adapters"),
            }
            catalogue.library.tidy().await;
        }
    });
    Ok(())
}

impl List {
    async fn read(&self) -> Result<Vec<Adapter>> {
        match self {
            Self::Fixed(adapters) => Ok(adapters.clone()),
            Self::File(path) => {
                let read =
                    async { anyhow::Ok(serde_json::from_slice(&tokio::fs::read(path).await?)?) };
                read.await
                    .with_context(|| format!("cannot read the adapters in {}", path.display()))
            }
        }
    }
}

impl Catalogue {
    async fn update(self: &Arc<Self>, keepers: &mut Keepers, adapters: Vec<Adapter>) {
        let mut former = std::mem::take(keepers);
        for adapter in adapters {
            let keeper = match former.remove(&adapter.name) {
                Some((known, keeper)) if known == adapter => keeper,
                // Its old weights serve until the new ones have been tried.
                _ => AbortOnDropHandle::new(tokio::spawn(self.clone().keep(adapter.clone()))),
            };
            keepers.insert(adapter.name.clone(), (adapter, keeper));
        }
        for (name, (_, keeper)) in former {
            // Once it has ended, it cannot offer the name again.
            keeper.abort();
            let _ = keeper.await;
            tracing::info!(adapter = name, "no longer offering an adapter");
            self.library.set(&name, None);
        }
    }

    async fn keep(self: Arc<Self>, adapter: Adapter) {
        let name = &adapter.name;
        loop {
            let stamp = stamp_of(&adapter).await;
            let entry = self
                .prepare(&adapter)
                .await
                .map_err(|error| format!("{error:#}"));
            match &entry {
                Ok(version) => {
                    tracing::info!(adapter = name, version.digest, "offering an adapter")
                }
                Err(problem) => tracing::warn!(adapter = name, problem, "cannot load an adapter"),
            }
            let retry_at = entry.is_err().then(|| Instant::now() + RETRY);
            self.library.set(name, Some(entry));
            while stamp_of(&adapter).await == stamp && retry_at.is_none_or(|at| Instant::now() < at)
            {
                sleep(POLL).await;
            }
        }
    }

    async fn prepare(self: &Arc<Self>, adapter: &Adapter) -> Result<Version> {
        let _turn = self.preparing.acquire().await?;
        let (origin, folder) = self.fetch(adapter).await?;
        let catalogue = self.clone();
        let digest = spawn_blocking(move || {
            let digest = files::digest(&folder)?;
            let config = files::check(&folder, &catalogue.model)?;
            catalogue.library.host.check(&config)?;
            anyhow::Ok(digest)
        });
        let digest = digest.await??;
        // In a task of its own, since this one may be aborted while the engine has the files.
        tokio::spawn(self.library.clone().try_out(origin, digest)).await?
    }

    async fn fetch(&self, adapter: &Adapter) -> Result<(Origin, PathBuf)> {
        if let Some(folder) = &adapter.path {
            return Ok((Origin::Folder(folder.clone()), folder.clone()));
        }
        let repository = adapter.repository.clone().unwrap_or_default();
        let revision = adapter.revision.as_deref().unwrap_or("main");
        let folder = self.hub.lora_folder(&repository, revision).await?;
        let commit = commit_of(&folder).unwrap_or(revision).to_owned();
        Ok((Origin::Hub { repository, commit }, folder))
    }
}

/// `None` for one from the Hub, whose files never change.
async fn stamp_of(adapter: &Adapter) -> Option<Stamp> {
    let folder = adapter.path.clone()?;
    spawn_blocking(move || Stamp::of(&folder)).await.ok()
}
