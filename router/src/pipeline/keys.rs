//! API keys, from a mounted Secret with one file per tenant.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::RwLock;

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

pub struct ApiKeys(RwLock<Vec<Tenant>>);

struct Tenant {
    name: String,
    /// Digests compare in constant time.
    key_digest: blake3::Hash,
}

impl ApiKeys {
    /// Reads the folder now, and again and again from then on.
    pub fn follow(folder: PathBuf) -> Result<Arc<Self>> {
        let tenants = read(&folder)
            .with_context(|| format!("cannot read the API keys in {}", folder.display()))?;
        let keys = Arc::new(Self(RwLock::new(tenants)));
        tokio::spawn(keys.clone().keep_reloading(folder));
        Ok(keys)
    }

    /// The name of the tenant that has this key.
    pub fn tenant(&self, key: &[u8]) -> Option<String> {
        let digest = blake3::hash(key.trim_ascii());
        let tenants = self.0.read();
        let tenant = tenants.iter().find(|tenant| tenant.key_digest == digest)?;
        Some(tenant.name.clone())
    }

    async fn keep_reloading(self: Arc<Self>, folder: PathBuf) {
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            match read(&folder) {
                Ok(tenants) => *self.0.write() = tenants,
                Err(error) => {
                    tracing::warn!(%error, "cannot reload the API keys; keeping the last ones");
                }
            }
        }
    }
}

fn read(folder: &Path) -> std::io::Result<Vec<Tenant>> {
    let mut tenants = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        // A mounted Secret also has folders of the kubelet's own.
        if !entry.path().is_file() {
            continue;
        }
        let key = std::fs::read(entry.path())?;
        if !key.trim_ascii().is_empty() {
            tenants.push(Tenant {
                name: entry.file_name().to_string_lossy().into_owned(),
                key_digest: blake3::hash(key.trim_ascii()),
            });
        }
    }
    tenants.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(tenants)
}
