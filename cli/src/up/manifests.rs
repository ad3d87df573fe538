//! Reads the manifests that a cluster would be given.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_crds::{API_GROUP, API_VERSION, Invalid, Router, SecretKeyRef, WorkerPool};
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::locate;
use crate::input::read_text;

const QUICKSTART: &str = include_str!("../../../examples/quickstart.yaml");

type SecretData = BTreeMap<String, Vec<u8>>;

/// One Router, and the pools and Secrets that go with it.
pub struct Stack {
    pub router: Router,
    pub pools: Vec<WorkerPool>,
    secrets: BTreeMap<String, SecretData>,
}

/// What has been read so far, by name.
#[derive(Default)]
struct Resources {
    routers: BTreeMap<String, Router>,
    pools: BTreeMap<String, WorkerPool>,
    secrets: BTreeMap<String, SecretData>,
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
        let problem = match locate::suggestion(&problem) {
            Some(meant) => format!("{problem}; did you mean `{meant}`?"),
            None => problem,
        };
        Self { field, problem }
    }
}

impl Stack {
    /// Each source is a file, a folder of them, or `-` for standard input. With none, it reads the
    /// quickstart.
    pub fn read(sources: &[PathBuf]) -> Result<Self> {
        let mut resources = Resources::default();
        if sources.is_empty() {
            resources.add_file("the quickstart", QUICKSTART)?;
        }
        for source in sources {
            let files = files_of(source);
            for path in files.with_context(|| format!("cannot list {}", source.display()))? {
                let name = path.display().to_string();
                resources.add_file(&name, &read_text(&path).context(name.clone())?)?;
            }
        }
        resources.into_stack()
    }

    pub fn secret(&self, name: &str) -> Result<&SecretData> {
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
    let mut files = Vec::new();
    for entry in std::fs::read_dir(source)? {
        let path = entry?.path();
        let extension = path.extension().and_then(|extension| extension.to_str());
        if matches!(extension, Some("yaml" | "yml" | "json")) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

impl Resources {
    fn add_file(&mut self, name: &str, text: &str) -> Result<()> {
        for (index, document) in serde_yaml::Deserializer::from_str(text).enumerate() {
            let object = read_document(document).context(name.to_owned())?;
            let mut item_path = String::new();
            let Err(error) = self.add(object, &mut item_path) else {
                continue;
            };
            let line_of = |field| locate::line_of(text, index, &format!("{item_path}.{field}"));
            let mistake = error.downcast_ref::<Mistake>();
            let line_of_field = mistake.and_then(|mistake| line_of(mistake.field.as_str()));
            let place = match line_of_field.or_else(|| line_of("kind")) {
                Some(line) => format!("{name}:{line}"),
                None => name.to_owned(),
            };
            return Err(error.context(place));
        }
        Ok(())
    }

    /// If it fails in an item of a list, it leaves the path to that item in `item_path`.
    fn add(&mut self, mut object: Value, item_path: &mut String) -> Result<()> {
        if object.is_null() {
            return Ok(());
        }
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let incomplete = "a document has no apiVersion or no kind";
        let version = text(&object["apiVersion"]).context(incomplete)?;
        let kind = text(&object["kind"]).context(incomplete)?;
        if kind.ends_with("List")
            && let Some(Value::Array(items)) = object.get_mut("items")
        {
            for (index, item) in items.drain(..).enumerate() {
                if let Err(error) = self.add(item, item_path) {
                    item_path.insert_str(0, &format!("items[{index}]"));
                    return Err(error);
                }
            }
            return Ok(());
        }
        let name = text(&object["metadata"]["name"]).unwrap_or_default();
        self.add_resource(&version, &kind, &name, object)
            .with_context(|| format!("{kind} {name}"))
    }

    fn add_resource(&mut self, version: &str, kind: &str, name: &str, object: Value) -> Result<()> {
        match (version, kind) {
            ("v1", "Secret") => insert(&mut self.secrets, name, secret_data(parse(object)?)?),
            (API_VERSION, "Router") => {
                let router: Router = parse(as_stored(object)?)?;
                router.validate().map_err(Mistake::from)?;
                insert(&mut self.routers, name, router)
            }
            (API_VERSION, "WorkerPool") => {
                let pool: WorkerPool = parse(as_stored(object)?)?;
                pool.validate().map_err(Mistake::from)?;
                insert(&mut self.pools, name, pool)
            }
            _ if version.starts_with(API_GROUP) => {
                bail!("Baton has the kinds Router and WorkerPool, in {API_VERSION}")
            }
            _ => Ok(()),
        }
    }

    fn into_stack(mut self) -> Result<Stack> {
        let names: Vec<_> = self.routers.keys().cloned().collect();
        let (router_name, router) = self
            .routers
            .pop_first()
            .with_context(|| format!("the manifests have no Router of {API_VERSION}"))?;
        ensure!(
            names.len() == 1,
            "baton up runs one Router, but the manifests have {}",
            names.join(" and ")
        );
        for (name, pool) in &self.pools {
            let wanted = &pool.spec.router;
            ensure!(
                *wanted == router_name,
                "WorkerPool {name}: spec.router is {wanted}, but the Router is named \
                 {router_name}"
            );
        }
        Ok(Stack {
            router,
            pools: self.pools.into_values().collect(),
            secrets: self.secrets,
        })
    }
}

fn read_document(document: serde_yaml::Deserializer) -> Result<Value> {
    let mut document = serde_yaml::Value::deserialize(document)?;
    document.apply_merge()?;
    Ok(serde_json::to_value(document)?)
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

/// Does what the API server does to a resource: drops nulls and the status, and refuses unknown
/// fields.
fn as_stored(mut object: Value) -> Result<Value> {
    drop_nulls(&mut object);
    let fields = object.as_object_mut().expect("it has a kind");
    fields.remove("status");
    fields.entry("spec").or_insert(json!({}));
    for field in fields.keys() {
        if !["apiVersion", "kind", "metadata", "spec"].contains(&field.as_str()) {
            let problem = format!("unknown field `{field}`, expected `metadata` or `spec`");
            bail!(Mistake::new(field.clone(), problem));
        }
    }
    Ok(object)
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, value| !value.is_null());
        for value in fields.values_mut() {
            drop_nulls(value);
        }
    }
}

fn secret_data(secret: Secret) -> Result<SecretData> {
    let mut entries = SecretData::new();
    for (key, bytes) in secret.data.unwrap_or_default() {
        entries.insert(key, bytes.0);
    }
    for (key, text) in secret.string_data.unwrap_or_default() {
        entries.insert(key, text.into_bytes());
    }
    for key in entries.keys() {
        // Kubernetes' own rule. SecretData become file names.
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
            "{ROUTER}\n---\n\
             {{apiVersion: {API_VERSION}, kind: WorkerPool, metadata: {{name: p}}, spec: {spec}}}"
        )
    }

    #[test]
    fn the_quickstart_reads_the_same_however_it_was_saved() {
        let expected = Stack::read(&[]).unwrap();
        assert_eq!(expected.pools.len(), 2);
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
            let stack = read(saved).unwrap();
            assert_eq!(json!(stack.router), json!(expected.router));
            assert_eq!(json!(stack.pools), json!(expected.pools));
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
        let stored = "metadata: {name: p, namespace: n, uid: u, generation: 2, \
                      managedFields: [{manager: kubectl}]}, status: {replicas: 1}";
        let pool = format!(
            "{{apiVersion: {API_VERSION}, kind: WorkerPool, {stored}, \
             spec: {{<<: *shared, replicas: 3}}}}"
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
