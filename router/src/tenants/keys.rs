//! API keys, from a mounted Secret that has a file for each tenant, and a line for each key.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hashbrown::HashMap;
use parking_lot::RwLock;

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// A Secret's entries, by name.
pub type Entries = BTreeMap<String, Vec<u8>>;

pub struct ApiKeys(RwLock<KeyTable>);

#[derive(Default)]
pub struct KeyTable {
    /// By a key's digest, so that the time of a lookup says nothing about any key.
    tenants: HashMap<blake3::Hash, String>,
    /// What is wrong with the Secret. It quotes no key.
    pub problem: Option<String>,
}

impl KeyTable {
    /// It leaves out each key that has a problem.
    pub fn new(entries: &Entries) -> Self {
        let mut table = Self::default();
        let mut shared = Vec::new();
        for (tenant, bytes) in entries {
            // Editors on Windows put this mark before a file's text.
            let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
            let lines = bytes.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
            for (number, key) in (1..).zip(lines).filter(|(_, key)| !key.is_empty()) {
                if key
                    .iter()
                    .any(|byte| byte.is_ascii_control() && *byte != b'\t')
                {
                    let problem = format!("line {number} of {tenant} is not plain text in UTF-8");
                    table.problem.get_or_insert(problem);
                    continue;
                }
                let digest = blake3::hash(key);
                let earlier = table.tenants.insert(digest, tenant.clone());
                if let Some(other) = earlier.filter(|other| other != tenant) {
                    table.problem = Some(format!("{other} and {tenant} have the same key"));
                    shared.push(digest);
                }
            }
        }
        for digest in shared {
            table.tenants.remove(&digest);
        }
        table
    }

    /// Keeps the keys that it has if the `newer` ones have a problem.
    fn update(&mut self, newer: Self) {
        match newer.problem {
            None => *self = newer,
            problem if problem == self.problem => {}
            problem => {
                tracing::warn!(problem, "keeping the last good API keys");
                self.problem = problem;
            }
        }
    }
}

impl ApiKeys {
    /// Reads the folder now, and again and again from then on.
    pub fn follow(folder: PathBuf) -> Result<Arc<Self>> {
        let entries = read(&folder)
            .with_context(|| format!("cannot read the API keys in {}", folder.display()))?;
        let table = KeyTable::new(&entries);
        if let Some(problem) = &table.problem {
            tracing::warn!(problem, "leaving some API keys out");
        }
        let keys = Arc::new(Self(RwLock::new(table)));
        tokio::spawn(keys.clone().keep_reloading(folder));
        Ok(keys)
    }

    /// The name of the tenant that has this key.
    pub fn tenant(&self, key: &[u8]) -> Option<String> {
        let digest = blake3::hash(key.trim_ascii());
        self.0.read().tenants.get(&digest).cloned()
    }

    pub fn problem(&self) -> Option<String> {
        self.0.read().problem.clone()
    }

    /// How many keys each tenant has.
    pub fn counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for tenant in self.0.read().tenants.values() {
            *counts.entry(tenant.clone()).or_default() += 1;
        }
        counts
    }

    async fn keep_reloading(self: Arc<Self>, folder: PathBuf) {
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let newer = match read(&folder) {
                Ok(entries) => KeyTable::new(&entries),
                Err(error) => KeyTable {
                    problem: Some(format!("it cannot be read: {error}")),
                    ..KeyTable::default()
                },
            };
            self.0.write().update(newer);
        }
    }
}

fn read(folder: &Path) -> std::io::Result<Entries> {
    let mut entries = Entries::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        // A mounted Secret also has folders of the kubelet's own.
        if entry.path().is_file() {
            let name = entry.file_name().to_string_lossy().into_owned();
            entries.insert(name, std::fs::read(entry.path())?);
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(entries: &[(&str, &str)]) -> KeyTable {
        let entries = entries
            .iter()
            .map(|(name, text)| (name.to_string(), text.as_bytes().to_vec()));
        KeyTable::new(&entries.collect())
    }

    fn owner<'a>(table: &'a KeyTable, key: &str) -> Option<&'a str> {
        let found = table.tenants.get(&blake3::hash(key.as_bytes()));
        found.map(String::as_str)
    }

    #[test]
    fn each_line_is_a_key_however_the_file_was_saved() {
        let table = table(&[("a", "\u{feff}old\r\n\r\n new \r\nold"), ("revoked", "\n")]);
        assert_eq!(table.problem, None);
        assert_eq!([owner(&table, "old"), owner(&table, "new")], [Some("a"); 2]);
        assert_eq!(owner(&table, ""), None);
    }

    #[test]
    fn a_bad_secret_is_named_and_changes_no_key() {
        let mut keys = table(&[("a", "1"), ("b", "2")]);
        for (entries, problem) in [
            (&[("a", "1"), ("b", "3\n1")], "a and b have the same key"),
            (
                &[("a", "1"), ("b", "3\n4\0")],
                "line 2 of b is not plain text in UTF-8",
            ),
        ] {
            keys.update(table(entries));
            assert_eq!(keys.problem.as_deref(), Some(problem));
            assert_eq!(
                ["1", "2", "3"].map(|key| owner(&keys, key)),
                [Some("a"), Some("b"), None]
            );
        }
        keys.update(table(&[("b", "3")]));
        assert_eq!((owner(&keys, "1"), owner(&keys, "3")), (None, Some("b")));
        assert_eq!(keys.problem, None);
    }

    #[test]
    fn without_a_good_secret_a_shared_key_is_nobodys() {
        let keys = table(&[("a", "1\n2"), ("b", "1"), ("c", "1")]);
        assert_eq!((owner(&keys, "1"), owner(&keys, "2")), (None, Some("a")));
    }
}
