//! Loads each set of text files once, and keeps it for as long as a worker or a request uses it.

use std::sync::{Arc, Weak};

use anyhow::{Result, ensure};
use baton_protocol::wire::TextFiles;
use hashbrown::HashMap;

use super::model::TextModel;

#[derive(Default)]
pub struct TextModels {
    by_digest: parking_lot::Mutex<HashMap<Vec<u8>, Arc<Entry>>>,
}

/// It is locked while its model loads, so that others who want the same one wait for that.
type Entry = tokio::sync::Mutex<Weak<TextModel>>;

impl TextModels {
    /// `fetch` is awaited only if the model is not loaded.
    pub async fn get(
        &self,
        digest: &[u8],
        fetch: impl Future<Output = Result<TextFiles>>,
    ) -> Result<Arc<TextModel>> {
        let entry = self.entry(digest);
        let mut loaded = entry.lock().await;
        if let Some(model) = loaded.upgrade() {
            return Ok(model);
        }
        let files = fetch.await?;
        ensure!(
            files.digest() == digest,
            "its files do not match their digest"
        );
        let model = tokio::task::spawn_blocking(move || TextModel::new(&files)).await??;
        let model = Arc::new(model);
        *loaded = Arc::downgrade(&model);
        Ok(model)
    }

    fn entry(&self, digest: &[u8]) -> Arc<Entry> {
        let mut entries = self.by_digest.lock();
        entries.retain(|_, entry| {
            let is_awaited = Arc::strong_count(entry) > 1;
            is_awaited || entry.try_lock().is_ok_and(|model| model.strong_count() > 0)
        });
        entries.entry_ref(digest).or_default().clone()
    }
}
