//! Reads tensors from a folder of safetensors files, one at a time, and digests them on the way.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

pub(crate) struct Checkpoint {
    shards: Vec<Shard>,
    /// Covers tensors in the order read, so it does not depend on how they are sharded.
    pub digest: blake3::Hasher,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let shards = shard_names(folder)?
            .into_iter()
            .map(|name| {
                let path = folder.join(name);
                Shard::open(&path).with_context(|| format!("cannot read {}", path.display()))
            })
            .collect::<Result<_>>()?;
        Ok(Self { shards, digest: blake3::Hasher::new_derive_key("baton weights v1") })
    }

    /// A weight matrix, as bf16 bit patterns in row-major order.
    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Vec<u16>> {
        self.read(name, &[rows, columns], |value| bf16::from_f32(value).to_bits())
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        self.read(name, &[length], |value| value)
    }

    fn read<T>(&mut self, name: &str, shape: &[usize], convert: impl Fn(f32) -> T) -> Result<Vec<T>> {
        let (shard, info) = self
            .shards
            .iter()
            .find_map(|shard| Some((shard, shard.header.info(name)?)))
            .with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(info.shape == shape, "tensor {name} has shape {:?}, but config.json implies {shape:?}", info.shape);
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        shard
            .file
            .read_exact_at(&mut bytes, shard.data_start + start as u64)
            .with_context(|| format!("cannot read tensor {name} from {}", shard.path.display()))?;
        self.digest.update(format!("{name} {:?} {shape:?}\n", info.dtype).as_bytes()).update(&bytes);
        let halves = bytes.as_chunks().0.iter();
        Ok(match info.dtype {
            Dtype::BF16 => halves.map(|raw| convert(bf16::from_le_bytes(*raw).to_f32())).collect(),
            Dtype::F16 => halves.map(|raw| convert(f16::from_le_bytes(*raw).to_f32())).collect(),
            Dtype::F32 => bytes.as_chunks().0.iter().map(|raw| convert(f32::from_le_bytes(*raw))).collect(),
            other => bail!("tensor {name} is {other:?}; only BF16, F16 and F32 are supported"),
        })
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    const SINGLE: &str = "model.safetensors";
    if folder.join(SINGLE).exists() {
        return Ok([SINGLE.to_owned()].into());
    }
    let path = folder.join("model.safetensors.index.json");
    let text = std::fs::read_to_string(&path)
        .with_context(|| format!("{} has neither {SINGLE} nor a readable {SINGLE}.index.json", folder.display()))?;
    let index: Index = serde_json::from_str(&text).with_context(|| format!("cannot parse {}", path.display()))?;
    Ok(index.weight_map.into_values().collect())
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0).context("it is not a safetensors file")?;
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(header_bytes <= MAX_HEADER_BYTES.min(size - 8), "it is not a safetensors file (a Git LFS pointer?)");
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8)?;
        let header: Metadata = serde_json::from_slice(&header).context("its header is invalid")?;
        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(header.data_len() as u64);
        ensure!(size == expected, "it has {size} bytes, but its header promises {expected}");
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }
}
