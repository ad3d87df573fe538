//! Bearer keys, from a mounted Secret with one file a tenant.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::RwLock;

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// Tenants' names, each with the digest of its key. Digests compare in constant time.
pub struct ApiKeys(RwLock<Vec<(String, blake3::Hash)>>);

impl ApiKeys {
    pub fn follow(folder: PathBuf) -> Result<Arc<Self>> {
        let tenants = read(&folder)
            .with_context(|| format!("cannot read the API keys in {}", folder.display()))?;
        let keys = Arc::new(Self(RwLock::new(tenants)));
        let followed = keys.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RELOAD_INTERVAL).await;
                match read(&folder) {
                    Ok(tenants) => *followed.0.write() = tenants,
                    Err(error) => {
                        tracing::warn!(%error, "cannot reload the API keys; keeping the last ones")
                    }
                }
            }
        });
        Ok(keys)
    }

    /// The tenant that an `authorization` header belongs to.
    pub fn tenant(&self, header: &[u8]) -> Option<String> {
        let (scheme, key) = header.split_at_checked("Bearer ".len())?;
        let shown = blake3::hash(key.trim_ascii());
        let tenants = self.0.read();
        let (tenant, _) = tenants
            .iter()
            .find(|(_, digest)| *digest == shown && scheme.eq_ignore_ascii_case(b"Bearer "))?;
        Some(tenant.clone())
    }
}

fn read(folder: &Path) -> std::io::Result<Vec<(String, blake3::Hash)>> {
    let mut tenants = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        // A mounted Secret also has folders of the kubelet's own.
        let key = if path.is_file() {
            std::fs::read(&path)?
        } else {
            Vec::new()
        };
        if let Some(name) = path.file_name().filter(|_| !key.trim_ascii().is_empty()) {
            tenants.push((
                name.to_string_lossy().into_owned(),
                blake3::hash(key.trim_ascii()),
            ));
        }
    }
    tenants.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(tenants)
}
