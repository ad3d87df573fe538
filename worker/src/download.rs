//! Finds a model's folder, downloading it from the Hugging Face Hub into the cache that other tools share.

use std::collections::{BTreeSet, HashMap};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use baton_crds::{EngineKind, WorkerPoolSpec};
use baton_protocol::wire::TextFiles;
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;
use serde::Deserialize;

const TEXT_FILES: [&str; 5] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
];
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
const ATTEMPTS: u32 = 3;

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The Hub answered, and asking again will not help.
#[derive(Debug)]
struct Denied(StatusCode);

impl std::error::Error for Denied {}

impl std::fmt::Display for Denied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let hint = "check model.name and model.revision; a private or gated model needs model.tokenSecretRef";
        write!(formatter, "the Hub answered {}: {hint}", self.0)
    }
}

impl Hub {
    /// Follows the variables of Hugging Face's own clients.
    pub fn from_env() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let caches = variable("XDG_CACHE_HOME").map_or_else(
            || std::env::home_dir().unwrap_or_default().join(".cache"),
            PathBuf::from,
        );
        let home = variable("HF_HOME").map_or_else(|| caches.join("huggingface"), PathBuf::from);
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            token: variable("HF_TOKEN"),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")),
        }
    }

    /// The folder with the files that the pool's engine needs.
    pub async fn model_folder(&self, spec: &WorkerPoolSpec) -> Result<PathBuf> {
        if let Some(path) = spec
            .model
            .path
            .as_ref()
            .filter(|path| !path.as_os_str().is_empty())
        {
            ensure!(
                path.is_dir(),
                "model.path {} is not a folder",
                path.display()
            );
            return Ok(path.clone());
        }
        let (name, revision) = (
            &spec.model.name,
            spec.model.revision.as_deref().unwrap_or("main"),
        );
        self.snapshot(name, revision, spec.engine.kind)
            .await
            .with_context(|| format!("cannot get the model {name} at {revision}"))
    }

    async fn snapshot(&self, name: &str, revision: &str, engine: EngineKind) -> Result<PathBuf> {
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_plain),
            "it is not a Hub id; set model.path to use a folder"
        );
        ensure!(
            revision.split('/').all(is_plain),
            "that is not a branch, tag or commit"
        );
        let repository = self
            .cache
            .join(format!("models--{}", name.replace('/', "--")));
        let reference = repository.join("refs").join(revision);
        let client = http_client()
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(120))
            .build()
            .context("cannot set up HTTPS")?;
        let listing = match self.list(&client, name, revision).await {
            Ok(listing) => listing,
            Err(error) => {
                let commit =
                    std::fs::read_to_string(&reference).unwrap_or_else(|_| revision.to_owned());
                let folder = repository.join("snapshots").join(commit.trim());
                let complete = weight_files(&folder, engine, |file| folder.join(file).exists())
                    .is_ok_and(|files| {
                        files
                            .iter()
                            .map(String::as_str)
                            .chain(TEXT_FILES.into_iter().take(2))
                            .all(|file| folder.join(file).exists())
                    });
                if !complete {
                    return Err(error);
                }
                tracing::info!(cause = format!("{error:#}"), "using the cached model");
                return Ok(folder);
            }
        };
        ensure!(is_plain(&listing.sha), "the Hub named a strange commit");
        let folder = repository.join("snapshots").join(&listing.sha);
        let listed = |file: &str| {
            listing
                .siblings
                .iter()
                .any(|sibling| sibling.rfilename == file)
        };
        let fetch = async |file: &str| {
            let url = format!(
                "{}/{name}/resolve/{}/{file}",
                self.endpoint.trim_end_matches('/'),
                listing.sha
            );
            self.ensure_file(&client, &url, &folder, file)
                .await
                .with_context(|| format!("cannot download {file}"))
        };
        for file in TEXT_FILES
            .into_iter()
            .chain([WEIGHTS_INDEX])
            .filter(|file| listed(file))
        {
            fetch(file).await?;
        }
        if engine == EngineKind::Native {
            // Better refused now than after gigabytes of weights.
            baton_model::Config::read(&folder)?;
        }
        for file in weight_files(&folder, engine, listed)? {
            fetch(&file).await?;
        }
        if std::fs::read_to_string(&reference).ok().as_ref() != Some(&listing.sha) {
            std::fs::create_dir_all(reference.parent().expect("it is inside the repository"))?;
            std::fs::write(&reference, &listing.sha)
                .with_context(|| format!("cannot write {}", reference.display()))?;
        }
        Ok(folder)
    }

    async fn list(&self, client: &reqwest::Client, name: &str, revision: &str) -> Result<Listing> {
        ensure!(
            !self.offline,
            "HF_HUB_OFFLINE is set, and only cached models can be used"
        );
        let url = format!(
            "{}/api/models/{name}/revision/{}",
            self.endpoint.trim_end_matches('/'),
            revision.replace('/', "%2F")
        );
        Ok(self.get(client, &url).await?.json().await?)
    }

    async fn get(&self, client: &reqwest::Client, url: &str) -> Result<reqwest::Response> {
        let request = client.get(url);
        let response = match &self.token {
            Some(token) => request.bearer_auth(token.trim()),
            None => request,
        }
        .send()
        .await?;
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
                Err(Denied(status).into())
            }
            _ => Ok(response.error_for_status()?),
        }
    }

    async fn ensure_file(
        &self,
        client: &reqwest::Client,
        url: &str,
        folder: &Path,
        file: &str,
    ) -> Result<()> {
        let path = folder.join(file);
        if path.exists() {
            return Ok(());
        }
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        // Workers that share a cache wait for the first one, and a file appears only when it is whole.
        let lock = std::fs::File::create(folder.join(".lock"))?;
        let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        let partial = folder.join(format!(".{file}.partial"));
        for attempt in 1.. {
            if path.exists() {
                break;
            }
            match self.download(client, url, &partial, file).await {
                Ok(()) => std::fs::rename(&partial, &path)?,
                Err(error) if attempt == ATTEMPTS || error.is::<Denied>() => return Err(error),
                Err(error) => {
                    tracing::warn!(
                        file,
                        error = format!("{error:#}"),
                        "trying the download again"
                    );
                    tokio::time::sleep(Duration::from_millis(500) * attempt).await;
                }
            }
        }
        Ok(())
    }

    async fn download(
        &self,
        client: &reqwest::Client,
        url: &str,
        path: &Path,
        name: &str,
    ) -> Result<()> {
        let mut response = self.get(client, url).await?;
        let style = ProgressStyle::with_template(
            "{msg:24} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        )?;
        let progress = ProgressBar::new(response.content_length().unwrap_or(0))
            .with_style(style.progress_chars("=> "))
            .with_message(name.to_owned());
        if progress.is_hidden() {
            tracing::info!(
                file = name,
                bytes = response.content_length(),
                "downloading"
            );
        }
        let mut file = std::fs::File::create(path)?;
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
            progress.inc(chunk.len() as u64);
        }
        file.sync_all()?;
        progress.finish();
        Ok(())
    }
}

pub fn http_client() -> reqwest::ClientBuilder {
    crate::choose_tls_provider();
    reqwest::Client::builder()
}

fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn weight_files(
    folder: &Path,
    engine: EngineKind,
    exists: impl Fn(&str) -> bool,
) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    if engine == EngineKind::Simulated {
        Ok(BTreeSet::new())
    } else if exists(WEIGHTS) {
        Ok([WEIGHTS.to_owned()].into())
    } else if exists(WEIGHTS_INDEX) {
        let index: Index = serde_json::from_slice(&std::fs::read(folder.join(WEIGHTS_INDEX))?)?;
        ensure!(
            index.weight_map.values().all(|file| is_plain(file)),
            "{WEIGHTS_INDEX} names a file outside the model"
        );
        Ok(index.weight_map.into_values().collect())
    } else {
        bail!("it has no safetensors weights")
    }
}

/// What a router needs in order to tokenise for the model in `folder`.
pub fn read_text_files(folder: &Path) -> Result<TextFiles> {
    let [
        config,
        tokenizer,
        tokenizer_config,
        template,
        generation_config,
    ] = TEXT_FILES.map(|file| {
        let path = folder.join(file);
        match std::fs::read_to_string(&path) {
            Err(error)
                if error.kind() == ErrorKind::NotFound && !TEXT_FILES[..2].contains(&file) =>
            {
                Ok(String::new())
            }
            read => read.with_context(|| format!("cannot read {}", path.display())),
        }
    });
    Ok(TextFiles {
        config_json: config?,
        tokenizer_json: tokenizer?,
        tokenizer_config_json: tokenizer_config?,
        chat_template_jinja: template?,
        generation_config_json: generation_config?,
    })
}
