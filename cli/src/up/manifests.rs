//! Reads the manifests that a cluster would be given.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_crds::{API_GROUP, API_VERSION, Invalid, Router, SecretKeyRef, WorkerPool};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::locate;
use crate::input::read_text;

const QUICKSTART: &str = include_str!("../../../examples/quickstart.yaml");

type Entries = BTreeMap<String, Vec<u8>>;

/// One Router, and the pools and Secrets that go with it.
pub struct Stack {
    pub router: Router,
    pub pools: Vec<WorkerPool>,
    secrets: BTreeMap<String, Entries>,
}

#[derive(Default)]
struct Found {
    routers: BTreeMap<String, Router>,
    pools: BTreeMap<String, WorkerPool>,
    secrets: BTreeMap<String, Entries>,
}

/// A mistake that is in one field of a resource.
#[derive(Debug, thiserror::Error)]
#[error("{field}: {problem}")]
struct Mistake {
    field: String,
    problem: String,
}

impl From<Invalid> for Mistake {
    fn from(Invalid { field, problem }: Invalid) -> Self {
        Self {
            field: field.into(),
            problem: problem.into(),
        }
    }
}

impl Mistake {
    fn new(field: String, problem: String) -> Self {
        let advice = locate::suggestion(&problem).map(|meant| format!("; did you mean `{meant}`?"));
        Self {
            field,
            problem: problem + &advice.unwrap_or_default(),
        }
    }
}

impl Stack {
    /// Each source is a file, a folder of them, or `-` for standard input. With none, the quickstart.
    pub fn read(sources: &[PathBuf]) -> Result<Self> {
        let mut found = Found::default();
        if sources.is_empty() {
            found.add_file("the quickstart", QUICKSTART)?;
        }
        for source in sources {
            for path in
                files_of(source).with_context(|| format!("cannot list {}", source.display()))?
            {
                let name = path.display().to_string();
                found.add_file(&name, &read_text(&path).context(name.clone())?)?;
            }
        }
        found.into_stack()
    }

    pub fn secret(&self, name: &str) -> Result<&Entries> {
        self.secrets
            .get(name)
            .with_context(|| format!("the manifests have no Secret named {name}"))
    }

    pub fn secret_text(&self, SecretKeyRef { name, key }: &SecretKeyRef) -> Result<String> {
        let value = self
            .secret(name)?
            .get(key)
            .with_context(|| format!("the Secret {name} has no entry {key}"))?;
        String::from_utf8(value.clone())
            .with_context(|| format!("the entry {key} of the Secret {name} is not text"))
    }
}

fn files_of(source: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !source.is_dir() {
        return Ok(vec![source.to_owned()]);
    }
    let mut files = std::fs::read_dir(source)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| {
        path.extension()
            .is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == *known))
    });
    files.sort();
    Ok(files)
}

impl Found {
    fn add_file(&mut self, name: &str, text: &str) -> Result<()> {
        for (index, document) in serde_yaml::Deserializer::from_str(text).enumerate() {
            let read = || -> Result<Value> {
                let mut document = serde_yaml::Value::deserialize(document)?;
                document.apply_merge()?;
                Ok(serde_json::to_value(document)?)
            };
            let mut place = String::new();
            self.add(read().context(name.to_owned())?, &mut place)
                .map_err(|error| {
                    let field = error
                        .downcast_ref::<Mistake>()
                        .map_or("kind", |mistake| &mistake.field);
                    let line = [field, "kind"].iter().find_map(|field| {
                        locate::line_of(text, index, &format!("{place}.{field}"))
                    });
                    error.context(line.map_or(name.to_owned(), |line| format!("{name}:{line}")))
                })?;
        }
        Ok(())
    }

    /// If it fails in an item of a list, it leaves the path to that item in `place`.
    fn add(&mut self, mut object: Value, place: &mut String) -> Result<()> {
        if object.is_null() {
            return Ok(());
        }
        let text = |pointer| {
            object
                .pointer(pointer)
                .and_then(Value::as_str)
                .map(str::to_owned)
        };
        let (Some(version), Some(kind)) = (text("/apiVersion"), text("/kind")) else {
            bail!("a document has no apiVersion or no kind")
        };
        let name = text("/metadata/name").unwrap_or_default();
        if let Some(Value::Array(items)) = object
            .get_mut("items")
            .filter(|_| kind.ends_with("List"))
            .map(Value::take)
        {
            return items.into_iter().enumerate().try_for_each(|(index, item)| {
                self.add(item, place)
                    .inspect_err(|_| place.insert_str(0, &format!("items[{index}]")))
            });
        }
        let mut add = || match (version.as_str(), kind.as_str()) {
            ("v1", "Secret") => insert(&mut self.secrets, &name, entries(parse(object.take())?)?),
            (API_VERSION, "Router") => {
                let router: Router = parse(as_stored(object.take())?)?;
                router.validate().map_err(Mistake::from)?;
                insert(&mut self.routers, &name, router)
            }
            (API_VERSION, "WorkerPool") => {
                let pool: WorkerPool = parse(as_stored(object.take())?)?;
                pool.validate().map_err(Mistake::from)?;
                insert(&mut self.pools, &name, pool)
            }
            _ if version.starts_with(API_GROUP) => {
                bail!("Baton has the kinds Router and WorkerPool, in {API_VERSION}")
            }
            _ => Ok(()),
        };
        add().with_context(|| format!("{kind} {name}"))
    }

    fn into_stack(mut self) -> Result<Stack> {
        let names: Vec<_> = self.routers.keys().cloned().collect();
        let (_, router) = self
            .routers
            .pop_first()
            .with_context(|| format!("the manifests have no Router of {API_VERSION}"))?;
        ensure!(
            names.len() == 1,
            "baton up runs one Router, but the manifests have {}",
            names.join(" and ")
        );
        for (name, pool) in &self.pools {
            let (wanted, present) = (&pool.spec.router, router.name_any());
            ensure!(
                *wanted == present,
                "WorkerPool {name}: spec.router is {wanted}, but the Router is named {present}"
            );
        }
        Ok(Stack {
            router,
            pools: self.pools.into_values().collect(),
            secrets: self.secrets,
        })
    }
}

fn insert<T>(known: &mut BTreeMap<String, T>, name: &str, value: T) -> Result<()> {
    ensure!(
        known.insert(name.to_owned(), value).is_none(),
        "it is declared twice"
    );
    Ok(())
}

fn parse<T: DeserializeOwned>(object: Value) -> Result<T> {
    Ok(serde_path_to_error::deserialize(object)
        .map_err(|error| Mistake::new(error.path().to_string(), error.inner().to_string()))?)
}

/// What the API server does to a resource: it drops nulls and the status, and refuses unknown fields.
fn as_stored(mut object: Value) -> Result<Value> {
    fn drop_nulls(value: &mut Value) {
        if let Value::Object(fields) = value {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
    }
    drop_nulls(&mut object);
    let fields = object.as_object_mut().expect("it has a kind");
    fields.remove("status");
    fields.entry("spec").or_insert(json!({}));
    match fields
        .keys()
        .find(|field| !["apiVersion", "kind", "metadata", "spec"].contains(&field.as_str()))
    {
        Some(field) => {
            bail!(Mistake::new(
                field.clone(),
                format!("unknown field `{field}`, expected `metadata` or `spec`")
            ))
        }
        None => Ok(object),
    }
}

fn entries(secret: Secret) -> Result<Entries> {
    let data = secret
        .data
        .into_iter()
        .flatten()
        .map(|(key, value)| (key, value.0));
    let entries: Entries = data
        .chain(
            secret
                .string_data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, value.into_bytes())),
        )
        .collect();
    for key in entries.keys() {
        // Kubernetes' own rule. Entries become file names.
        let plain = key
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        ensure!(
            plain && !["", "."].contains(&key.as_str()) && !key.starts_with(".."),
            "the entry name {key:?} must be letters, digits, `-`, `_` and `.`"
        );
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTER: &str =
        "{apiVersion: serving.baton.dev/v1alpha1, kind: Router, metadata: {name: chat}}";

    fn read(bytes: impl AsRef<[u8]>) -> Result<Stack> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Stack::read(&[file.path().to_owned()])
    }

    fn with_pool(spec: &str) -> String {
        format!(
            "{ROUTER}\n---\n{{apiVersion: {API_VERSION}, kind: WorkerPool, metadata: {{name: p}}, spec: {spec}}}"
        )
    }

    #[test]
    fn the_quickstart_reads_the_same_however_it_was_saved() {
        let specs = |stack: Stack| {
            (
                stack.router.spec,
                stack
                    .pools
                    .into_iter()
                    .map(|pool| pool.spec)
                    .collect::<Vec<_>>(),
            )
        };
        let expected = specs(Stack::read(&[]).unwrap());
        assert_eq!(expected.1.len(), 2);
        let windows = format!("\u{feff}{}", QUICKSTART.replace('\n', "\r\n"));
        let documents: Vec<_> = serde_yaml::Deserializer::from_str(QUICKSTART)
            .map(|one| Value::deserialize(one).unwrap())
            .collect();
        for saved in [
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.into_bytes(),
            format!("---\n---\n{{apiVersion: v1, kind: ConfigMap}}\n---\n{QUICKSTART}\n---\n")
                .into_bytes(),
            json!({"apiVersion": "v1", "kind": "List", "items": documents})
                .to_string()
                .into_bytes(),
        ] {
            assert_eq!(specs(read(saved).unwrap()), expected);
        }
    }

    #[test]
    fn a_mistake_has_its_line_and_perhaps_a_suggestion() {
        let line_of =
            |text: &str, word| text.lines().position(|line| line.contains(word)).unwrap() + 1;
        let list = |text: &str| {
            let items = text.replace('\n', "\n  ").replace("  ---", "-");
            format!("apiVersion: v1\nkind: List\nitems:\n-\n  {items}")
        };
        for (sound, unsound, ending) in [
            ("role: Decode", "rloe: Decode", "did you mean `role`?"),
            ("role: Decode", "role: decode", "did you mean `Decode`?"),
            (
                "device: 512Mi",
                "block_size: 32",
                "did you mean `blockSize`?",
            ),
            ("device: 512Mi", "colour: red", "`pool`"),
            (
                "device: 512Mi",
                "blockSize: 15",
                "must be even for the Native engine",
            ),
            (
                "name: chat-decode",
                "name: 7.up",
                "not ending with a hyphen",
            ),
        ] {
            for text in [
                QUICKSTART.replace(sound, unsound),
                list(&QUICKSTART.replace(sound, unsound)),
            ] {
                let error = format!("{:#}", read(&text).err().unwrap());
                assert!(
                    error.contains(&format!(":{}: WorkerPool", line_of(&text, unsound)))
                        && error.ends_with(ending),
                    "{error}"
                );
            }
        }
    }

    #[test]
    fn anchors_and_what_kubectl_prints_are_read() {
        let shared =
            "{x: &shared {router: chat, model: {name: m}}, apiVersion: v1, kind: List, items: [";
        let stored = "metadata: {name: p, namespace: n, uid: u, generation: 2, managedFields: [{manager: kubectl}]}, status: {replicas: 1}";
        let pool = format!(
            "{{apiVersion: {API_VERSION}, kind: WorkerPool, {stored}, spec: {{<<: *shared, replicas: 3}}}}"
        );
        assert_eq!(
            read(format!("{shared}{ROUTER}, {pool}]}}")).unwrap().pools[0]
                .spec
                .replicas,
            3
        );
    }

    #[test]
    fn a_mistake_is_refused_with_its_resource_and_field() {
        for (manifest, cause) in [
            (
                with_pool("{router: chat, model: {name: m}, replicsa: 2}"),
                "WorkerPool p: spec.replicsa: unknown field",
            ),
            (
                with_pool("{router: chat, model: {name: m}, role: prefill}"),
                "spec.role: unknown variant `prefill`",
            ),
            (
                with_pool("{router: chat, model: {name: m}, kvCache: {device: 1GB}}"),
                "spec.kvCache.device: \"1GB\" is not a size",
            ),
            (
                with_pool("{router: chat, model: {name: m}, replicas: -1}"),
                "spec.replicas: must not be negative",
            ),
            (with_pool("{router: chat}"), "missing field `model`"),
            (
                with_pool("{router: other, model: {name: m}}"),
                "spec.router is other, but the Router is named chat",
            ),
            (
                format!("{ROUTER}\n---\n{ROUTER}"),
                "Router chat: it is declared twice",
            ),
            (
                ROUTER.replace("v1alpha1", "v1"),
                "in serving.baton.dev/v1alpha1",
            ),
            (ROUTER.replace("}}", "}, spce: {}}"), "unknown field `spce`"),
            ("a: [".to_owned(), "line 2"),
            (String::new(), "no Router"),
        ] {
            let error = format!("{:#}", read(&manifest).err().unwrap());
            assert!(error.contains(cause), "{error:?} lacks {cause:?}");
        }
    }
}
