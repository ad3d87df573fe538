//! The LoRAs that the worker offers, and the few of them that its engine has loaded. A request loads
//! its own, and the one that has been unused the longest makes room.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_protocol::wire;
use hashbrown::HashMap;
use tokio::sync::watch;

use super::copies::Copies;
use super::files::{Changed, Origin};
use super::host::{LoadedLora, LoraHost};
use crate::reporter::Reporter;

/// How long a request waits for the catalogue to find what has replaced its LoRA.
const REPLACEMENT_LIMIT: Duration = Duration::from_secs(30);

/// One set of files.
#[derive(Clone)]
pub(super) struct Version {
    pub digest: String,
    pub origin: Origin,
    pub load_time: Duration,
}

/// What has come of one entry of the list.
pub(super) type Entry = Result<Version, String>;

pub struct Library {
    pub(super) host: Box<dyn LoraHost>,
    copies: Copies,
    /// Of each rank.
    reporters: Vec<Reporter>,
    state: watch::Sender<State>,
    /// Held for each load and unload. Engines do one at a time anyway.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// By name.
    entries: BTreeMap<String, Entry>,
    /// By digest.
    loaded: HashMap<String, Resident>,
}

struct Resident {
    /// Each request has a clone.
    lora: Arc<LoadedLora>,
    last_used: Instant,
}

impl State {
    fn version(&self, digest: &str) -> Option<&Version> {
        let mut versions = self.entries.values().flatten();
        versions.find(|version| version.digest == digest)
    }

    /// One that no request has, if it is no longer listed or more than `capacity` are loaded.
    fn next_to_unload(&self, capacity: usize) -> Option<String> {
        let loaded = self.loaded.iter();
        let unused = loaded.filter(|(_, resident)| Arc::strong_count(&resident.lora) == 1);
        let is_listed = |digest| self.version(digest).is_some();
        let (digest, _) =
            unused.min_by_key(|(digest, resident)| (is_listed(digest), resident.last_used))?;
        (!is_listed(digest) || self.loaded.len() > capacity).then(|| digest.clone())
    }

    fn describe(&self, capacity: usize) -> wire::Adapters {
        let adapters = self.entries.iter().map(|(name, entry)| match entry {
            Ok(version) => wire::Adapter {
                name: name.clone(),
                digest: version.digest.clone(),
                is_loaded: self.loaded.contains_key(&version.digest),
                load_seconds: version.load_time.as_secs_f64(),
                problem: String::new(),
            },
            Err(problem) => wire::Adapter {
                name: name.clone(),
                problem: problem.clone(),
                ..wire::Adapter::default()
            },
        });
        wire::Adapters {
            adapters: adapters.collect(),
            capacity: capacity as u32,
        }
    }
}

impl Library {
    pub fn new(host: Box<dyn LoraHost>, copies: Copies, reporters: Vec<Reporter>) -> Arc<Self> {
        Arc::new(Self {
            host,
            copies,
            reporters,
            state: watch::Sender::default(),
            turn: tokio::sync::Mutex::default(),
        })
    }

    /// Changes the state, and tells routers.
    fn edit(&self, edit: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            edit(state);
            let adapters = Arc::new(state.describe(self.host.capacity()));
            for reporter in &self.reporters {
                reporter.set_adapters(adapters.clone());
            }
        });
    }

    /// `None` withdraws the name.
    pub(super) fn set(&self, name: &str, entry: Option<Entry>) {
        self.edit(|state| {
            match entry {
                Some(entry) => state.entries.insert(name.to_owned(), entry),
                None => state.entries.remove(name),
            };
        });
    }

    pub(super) fn has_entry(&self, name: &str) -> bool {
        self.state.borrow().entries.contains_key(name)
    }

    /// `None` unless it is loaded.
    pub fn find(&self, digest: &str) -> Option<Arc<LoadedLora>> {
        let mut found = None;
        self.state.send_if_modified(|state| {
            if let Some(resident) = state.loaded.get_mut(digest) {
                resident.last_used = Instant::now();
                found = Some(resident.lora.clone());
            }
            false
        });
        found
    }

    /// Loads it for a request. A caller that goes away leaves the load to finish.
    pub async fn load(self: &Arc<Self>, digest: &str) -> Result<Arc<LoadedLora>> {
        let library = self.clone();
        let wanted = digest.to_owned();
        let outcome = tokio::spawn(async move { library.load_in_turn(&wanted).await }).await?;
        if outcome.as_ref().is_err_and(|error| error.is::<Changed>()) {
            // The router can then start the request again, on the new weights.
            let mut states = self.state.subscribe();
            let replaced = states.wait_for(|state| state.version(digest).is_none());
            let _ = tokio::time::timeout(REPLACEMENT_LIMIT, replaced).await;
        }
        outcome
    }

    async fn load_in_turn(&self, digest: &str) -> Result<Arc<LoadedLora>> {
        let _turn = self.turn.lock().await;
        if let Some(lora) = self.find(digest) {
            return Ok(lora);
        }
        let version = self.state.borrow().version(digest).cloned();
        let version = version.context("it has been changed or removed")?;
        self.unload_beyond(self.host.capacity() - 1).await;
        let lora = Arc::new(self.give_to_engine(&version.origin, digest).await?);
        let resident = Resident {
            lora: lora.clone(),
            last_used: Instant::now(),
        };
        self.edit(|state| {
            state.loaded.insert(digest.to_owned(), resident);
        });
        Ok(lora)
    }

    /// Shows that the engine takes the files, and times their load. It leaves them unloaded, so that
    /// requests decide which worker has which LoRA.
    pub(super) async fn try_out(
        self: Arc<Self>,
        origin: Origin,
        digest: String,
    ) -> Result<Version> {
        let _turn = self.turn.lock().await;
        let known = self
            .state
            .borrow()
            .version(&digest)
            .map(|version| version.load_time);
        let mut load_time = known.unwrap_or_default();
        if known.is_none() && self.find(&digest).is_none() {
            let started = Instant::now();
            let lora = self.give_to_engine(&origin, &digest).await?;
            load_time = started.elapsed();
            self.take_from_engine(&lora, &digest).await;
        }
        Ok(Version {
            digest,
            origin,
            load_time,
        })
    }

    /// Unloads what requests have kept loaded beyond its time.
    pub(super) async fn tidy(&self) {
        let _turn = self.turn.lock().await;
        self.unload_beyond(self.host.capacity()).await;
    }

    async fn unload_beyond(&self, capacity: usize) {
        while self.state.borrow().next_to_unload(capacity).is_some() {
            let mut removed = None;
            // A request may have taken it just now.
            self.edit(|state| {
                let digest = state.next_to_unload(capacity);
                removed = digest.and_then(|digest| state.loaded.remove_entry(&digest));
            });
            if let Some((digest, resident)) = removed {
                self.take_from_engine(&resident.lora, &digest).await;
            }
        }
    }

    async fn give_to_engine(&self, origin: &Origin, digest: &str) -> Result<LoadedLora> {
        let loading = async {
            let folder = self.copies.make(origin, digest).await?;
            self.host.load(digest, &folder).await
        };
        let outcome = loading.await;
        if outcome.is_err() {
            self.copies.remove(digest).await;
        }
        outcome
    }

    async fn take_from_engine(&self, lora: &LoadedLora, digest: &str) {
        if let Err(error) = self.host.unload(lora).await {
            tracing::warn!(error = format!("{error:#}"), "cannot unload an adapter");
        }
        self.copies.remove(digest).await;
    }
}
