//! Finds a model's folder, downloading it from the Hugging Face Hub into the cache that other tools
//! share.
//!
//! A download has two rounds. The small files come first, and show whether the engine could start
//! at all. Only then come the weights.

mod cache;
mod checksum;
mod client;
mod files;
mod lora;
mod retry;
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_crds::{EngineKind, WorkerPoolSpec};

pub use self::cache::commit_of;
use self::cache::{Repository, Snapshot, is_safe_path};
use self::client::{HubClient, Listing};
use self::files::Selection;
pub use self::lora::LORA_FILES;
use self::retry::Patience;
use self::transfer::Transfer;

/// A file of an unknown kind that is larger than this is taken for weights or data, and left out.
const MAX_SMALL_FILE_BYTES: u64 = 128 << 20;

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_switched_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
}

/// The folder of Hugging Face's tools. In a pod it is the model cache's volume.
pub(crate) fn hugging_face_home() -> PathBuf {
    if let Some(home) = variable("HF_HOME") {
        return home.into();
    }
    let caches = match variable("XDG_CACHE_HOME") {
        Some(caches) => PathBuf::from(caches),
        None => std::env::home_dir().unwrap_or_default().join(".cache"),
    };
    caches.join("huggingface")
}

/// The token that `hf auth login` saved.
fn saved_token(home: &Path) -> Option<String> {
    if is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let path = variable("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from);
    let token = std::fs::read_to_string(path).ok()?;
    Some(token).filter(|token| !token.trim().is_empty())
}

impl Hub {
    /// Follows the variables of Hugging Face's own clients.
    pub fn from_env() -> Self {
        let home = hugging_face_home();
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            token: variable("HF_TOKEN").or_else(|| saved_token(&home)),
            offline: is_switched_on("HF_HUB_OFFLINE"),
        }
    }

    /// The folder with the files that the pool's engine needs.
    pub async fn model_folder(&self, spec: &WorkerPoolSpec) -> Result<PathBuf> {
        self.model_folder_at(spec, None).await
    }

    /// As [`Self::model_folder`]. With a `commit`, the spec's revision is not resolved again.
    pub async fn model_folder_at(
        &self,
        spec: &WorkerPoolSpec,
        commit: Option<&str>,
    ) -> Result<PathBuf> {
        if let Some(path) = &spec.model.path
            && !path.as_os_str().is_empty()
        {
            ensure!(
                path.is_dir(),
                "model.path {} is not a folder",
                path.display()
            );
            return Ok(path.clone());
        }
        let revision = commit.unwrap_or(spec.model.revision_or_main());
        let folder = async { Download::new(self, spec, revision)?.folder().await };
        folder.await.with_context(|| failure(spec, revision))
    }

    async fn list(
        &self,
        id: &str,
        revision: &str,
        patience: Patience,
    ) -> Result<(HubClient, Listing)> {
        ensure!(
            !self.offline,
            "HF_HUB_OFFLINE is set, and only cached models can be used"
        );
        let client = HubClient::new(&self.endpoint, id, self.token.as_deref())?;
        let listing = client.list(revision, patience).await?;
        Ok((client, listing))
    }

    /// The commit that the spec's revision stands for now. Nothing is downloaded.
    pub async fn resolve(&self, spec: &WorkerPoolSpec) -> Result<String> {
        let revision = spec.model.revision_or_main();
        let source = async { Download::new(self, spec, revision)?.find_source().await };
        match source.await.with_context(|| failure(spec, revision))? {
            Source::Hub { listing, .. } => Ok(listing.commit),
            Source::Cache(snapshot) => Ok(snapshot.commit),
        }
    }
}

fn failure(spec: &WorkerPoolSpec, revision: &str) -> String {
    format!("cannot get the model {} at {revision}", spec.model.name)
}

/// The download of one revision of a pool's model.
struct Download<'a> {
    hub: &'a Hub,
    spec: &'a WorkerPoolSpec,
    /// A branch, a tag or a commit.
    revision: &'a str,
    repository: Repository,
}

enum Source {
    Hub {
        client: Box<HubClient>,
        listing: Listing,
    },
    /// The Hub could not be asked.
    Cache(Snapshot),
}

impl<'a> Download<'a> {
    fn new(hub: &'a Hub, spec: &'a WorkerPoolSpec, revision: &'a str) -> Result<Self> {
        let model = &spec.model.name;
        ensure!(
            model.split('/').count() <= 2 && is_safe_path(model),
            "it is not a Hub id; set model.path to use a folder"
        );
        ensure!(
            is_safe_path(revision) && is_safe_path(spec.model.revision_or_main()),
            "that is not a branch, tag or commit"
        );
        Ok(Self {
            hub,
            spec,
            revision,
            repository: Repository::new(&hub.cache, model),
        })
    }

    /// Asks the Hub first, since a branch may have moved.
    async fn find_source(&self) -> Result<Source> {
        let cached = self.repository.snapshot_of(self.revision);
        let is_usable = self.has_enough(&cached, cached.files());
        let patience = if is_usable {
            Patience::WITH_A_FALLBACK
        } else {
            Patience::FULL
        };
        match self.ask_hub(patience).await {
            Err(error) if is_usable => {
                tracing::info!(cause = format!("{error:#}"), "using the cached model");
                Ok(Source::Cache(cached))
            }
            answer => answer,
        }
    }

    async fn ask_hub(&self, patience: Patience) -> Result<Source> {
        let (client, listing) = self
            .hub
            .list(&self.spec.model.name, self.revision, patience)
            .await?;
        Ok(Source::Hub {
            client: Box::new(client),
            listing,
        })
    }

    async fn folder(&self) -> Result<PathBuf> {
        let (client, listing) = match self.find_source().await? {
            Source::Hub { client, listing } => (client, listing),
            Source::Cache(snapshot) => return Ok(snapshot.folder),
        };
        let snapshot = self.repository.snapshot(&listing.commit);
        let was_cached = self.has_enough(&snapshot, listing.files.clone());
        if let Err(error) = self.fill(&snapshot, &client, &listing).await {
            // The first release fetched fewer files, and its cache may be read-only.
            if !was_cached {
                return Err(error);
            }
            let cause = format!("{error:#}");
            tracing::warn!(cause, "using the cached model, which may lack some files");
        }
        let revision = self.spec.model.revision_or_main();
        // A worker that restarts on an older commit must not move the branch back to it.
        let may_be_outdated = was_cached && self.revision != revision;
        if !may_be_outdated
            && let Err(error) = self.repository.save_reference(revision, &listing.commit)
        {
            tracing::warn!(%error, revision, "cannot note the revision's commit in the cache");
        }
        Ok(snapshot.folder)
    }

    /// Whether `snapshot` has those of a model's `files` that no engine can do without.
    fn has_enough(&self, snapshot: &Snapshot, files: files::Names) -> bool {
        let selection = Selection::new(self.spec, files);
        let essential = selection.essential_files(&snapshot.folder);
        essential.is_ok_and(|names| names.iter().all(|name| snapshot.has(name)))
    }

    async fn fill(&self, snapshot: &Snapshot, client: &HubClient, listing: &Listing) -> Result<()> {
        let selection = Selection::new(self.spec, listing.files.clone());
        selection.check_text_files()?;
        let transfer = Transfer::new(client, &self.repository, snapshot);

        let mut small_files = transfer.find_missing(selection.small_files()).await?;
        small_files.retain(|file| file.bytes.is_none_or(|bytes| bytes <= MAX_SMALL_FILE_BYTES));
        transfer.fetch_all(small_files).await?;

        match self.spec.engine.kind {
            EngineKind::Native => drop(baton_model::Config::read(&snapshot.folder)?),
            EngineKind::Vllm => selection.check_processor(&snapshot.folder)?,
            EngineKind::Sglang | EngineKind::Simulated => {}
        }

        let mut weights = selection.weights(&snapshot.folder)?;
        weights.extend(selection.side_weights());
        let weights = transfer.find_missing(weights).await?;
        transfer.fetch_all(weights).await
    }
}
