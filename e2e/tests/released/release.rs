//! The folders of `e2e/released`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// Facts about an interface, one per line. A later commit may add facts, and must keep them all.
pub type Facts = BTreeSet<String>;

/// One release's fixtures. Files that are copies have the paths that they have in the repository.
pub struct Release {
    folder: PathBuf,
}

impl Release {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn all() -> Vec<Self> {
        let mut folders = list(&in_repository("e2e/released"));
        folders.retain(|path| path.is_dir());
        assert!(!folders.is_empty(), "there is no release");
        folders.into_iter().map(Self::at).collect()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.join(file)
    }

    pub fn facts(&self, file: &str) -> Facts {
        read(&self.path(file)).lines().map(str::to_owned).collect()
    }

    pub fn write_facts(&self, file: &str, facts: &Facts) {
        let lines: Vec<_> = facts.iter().map(|fact| format!("{fact}\n")).collect();
        fs::write(self.path(file), lines.concat()).unwrap();
    }

    #[track_caller]
    pub fn assert_all_kept(&self, released: &Facts, current: &Facts) {
        assert!(!released.is_empty(), "the fixture is empty");
        let lost: Vec<_> = released.difference(current).collect();
        assert!(lost.is_empty(), "{self} offered {lost:#?}");
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let commit = self.folder.file_name().unwrap();
        write!(formatter, "the release {}", commit.display())
    }
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub fn read(path: &Path) -> String {
    fs::read_to_string(path)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// A file of YAML or JSON.
pub fn read_value(path: &Path) -> Value {
    serde_yaml::from_str(&read(path)).unwrap()
}

pub fn list(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// At any depth.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in list(folder) {
        if path.is_dir() {
            files.extend(files_in(&path));
        } else {
            files.push(path);
        }
    }
    files
}

pub fn copy_folder(from: &Path, to: &Path) {
    for file in files_in(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
}
