//! A LoRA's folder, as PEFT saves it. All of this blocks.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_model::python_json;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::download::{Hub, LORA_FILES};
use crate::model_config::ModelConfig;

const CONFIG: &str = LORA_FILES[0];
const WEIGHTS: &str = LORA_FILES[1];
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Before a layer's number, in the names of a language model's tensors.
const LAYER_PREFIX: &str = "base_model.model.model.layers.";

/// Where any node finds the same files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Origin {
    Folder(PathBuf),
    Hub { repository: String, commit: String },
}

impl Origin {
    pub async fn folder(&self, hub: &Hub) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.clone()),
            Self::Hub { repository, commit } => hub.lora_folder(repository, commit).await,
        }
    }
}

/// It differs once a file has been written or replaced.
#[derive(PartialEq)]
pub struct Stamp([Option<[i64; 4]>; 2]);

impl Stamp {
    pub fn of(folder: &Path) -> Self {
        Self(LORA_FILES.map(|name| {
            let file = std::fs::metadata(folder.join(name)).ok()?;
            Some([
                file.ino() as i64,
                file.size() as i64,
                file.ctime(),
                file.ctime_nsec(),
            ])
        }))
    }
}

/// In hex. Stored blocks are named after it, so its value may never change.
pub fn digest(folder: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new_derive_key("baton adapter v1");
    for name in LORA_FILES {
        let mut of_file = blake3::Hasher::new();
        of_file.update_reader(open(folder, name)?)?;
        hasher.update(of_file.finalize().as_bytes());
    }
    Ok(hasher.finalize().to_hex()[..32].to_owned())
}

fn open(folder: &Path, name: &str) -> Result<File> {
    let path = folder.join(name);
    File::open(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Returns its configuration, unless the files are damaged or are for another model. An engine may
/// notice that only in its forward pass, and end.
pub fn check(folder: &Path, model: &ModelConfig) -> Result<Value> {
    let text = python_json::read(&folder.join(CONFIG)).context(CONFIG)?;
    let config: Value = serde_json::from_str(&text).context(CONFIG)?;
    let kind = config["peft_type"].as_str().unwrap_or("LORA");
    ensure!(
        kind == "LORA",
        "it is of the type {kind}, and only LoRA is supported"
    );
    let tensors = read_header(open(folder, WEIGHTS)?).context(WEIGHTS)?;
    for (name, tensor) in tensors.tensors() {
        check_tensor(&name, &tensor.shape, model)
            .with_context(|| format!("it is for another model: {name}"))?;
    }
    Ok(config)
}

fn read_header(mut file: File) -> Result<Metadata> {
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file");
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new((&file).take(length)))?;
    let expected = 8 + length + header.data_len() as u64;
    let bytes = file.metadata()?.len();
    ensure!(
        bytes == expected,
        "it has {bytes} bytes, and should have {expected}"
    );
    Ok(header)
}

/// It passes what it does not know.
fn check_tensor(name: &str, shape: &[usize], model: &ModelConfig) -> Result<()> {
    let Some((layer, module)) = name
        .strip_prefix(LAYER_PREFIX)
        .and_then(|rest| rest.split_once('.'))
    else {
        return Ok(());
    };
    if let (Ok(layer), Ok(layers)) = (layer.parse::<usize>(), model.size("num_hidden_layers")) {
        ensure!(layer < layers, "this model has {layers} layers");
    }
    let width = match (module, shape) {
        (
            "self_attn.q_proj.lora_A.weight"
            | "self_attn.k_proj.lora_A.weight"
            | "self_attn.v_proj.lora_A.weight"
            | "mlp.gate_proj.lora_A.weight"
            | "mlp.up_proj.lora_A.weight",
            [_, inputs],
        ) => *inputs,
        ("self_attn.o_proj.lora_B.weight" | "mlp.down_proj.lora_B.weight", [outputs, _]) => {
            *outputs
        }
        _ => return Ok(()),
    };
    let hidden_size = model.size("hidden_size").unwrap_or(width);
    ensure!(
        width == hidden_size,
        "it is {width} wide, and this model is {hidden_size}"
    );
    Ok(())
}

/// The files are not those that the digest was taken of.
#[derive(Debug, thiserror::Error)]
#[error("its files have changed")]
pub struct Changed;

/// Makes the folder `to`, which appears only once it is whole.
pub fn copy(from: &Path, to: &Path, expected_digest: &str) -> Result<()> {
    if to.exists() {
        return Ok(());
    }
    let parent = to.parent().context("the copy has no folder")?;
    std::fs::create_dir_all(parent)?;
    let partial = tempfile::tempdir_in(parent)?;
    for name in LORA_FILES {
        let mut source = open(from, name).context(Changed)?;
        std::io::copy(&mut source, &mut File::create(partial.path().join(name))?)?;
    }
    ensure!(digest(partial.path())? == expected_digest, Changed);
    match std::fs::rename(partial.path(), to) {
        // Under `baton up`, the members of a group share the folder.
        Err(_) if to.exists() => Ok(()),
        renamed => Ok(renamed?),
    }
}
