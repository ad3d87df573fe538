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

pub struct Checkpoint {
    /// With none, tensors are made up.
    shards: Vec<Shard>,
    /// Covers tensors in the order read, so it does not depend on how they are sharded.
    digest: blake3::Hasher,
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
        ensure!(
            !Vec::is_empty(&shards),
            "the index in {} names no file",
            folder.display()
        );
        Ok(Self {
            shards,
            ..Self::random()
        })
    }

    /// Seeded random weights for any shape, for tests that need no download.
    pub fn random() -> Self {
        Self {
            shards: Vec::new(),
            digest: blake3::Hasher::new_derive_key("baton weights v1"),
        }
    }

    /// A digest of the tensors that were read, and of every setting that changes what they compute.
    pub(crate) fn finish(mut self, config: &crate::Config) -> [u8; 32] {
        config.digest_into(&mut self.digest);
        self.digest.finalize().into()
    }

    /// A weight matrix, as bf16 bit patterns in row-major order.
    pub(crate) fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Vec<u16>> {
        self.read(name, &[rows, columns], |value| {
            bf16::from_f32(value).to_bits()
        })
    }

    pub(crate) fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        self.read(name, &[length], |value| value)
    }

    fn read<T>(
        &mut self,
        name: &str,
        shape: &[usize],
        convert: impl Fn(f32) -> T,
    ) -> Result<Vec<T>> {
        if self.shards.is_empty() {
            let mut random = fastrand::Rng::with_seed(name.bytes().fold(0, |seed: u64, byte| {
                seed.wrapping_mul(131) ^ u64::from(byte)
            }));
            // Each product then keeps the spread of its input, and norms stay near one.
            let spread = if let [_, inputs] = shape {
                (12.0 / *inputs as f32).sqrt()
            } else {
                0.5
            };
            let centre = f32::from(name.ends_with("norm.weight"));
            return Ok((0..shape.iter().product())
                .map(|_| convert(centre + (random.f32() - 0.5) * spread))
                .collect());
        }
        let (shard, info) = self
            .shards
            .iter()
            .find_map(|shard| Some((shard, shard.header.info(name)?)))
            .with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        shard
            .file
            .read_exact_at(&mut bytes, shard.data_start + start as u64)
            .with_context(|| format!("cannot read tensor {name} from {}", shard.path.display()))?;
        self.digest
            .update(format!("{name} {:?} {shape:?}\n", info.dtype).as_bytes())
            .update(&bytes);
        let halves = bytes.as_chunks().0.iter();
        Ok(match info.dtype {
            Dtype::BF16 => halves
                .map(|raw| convert(bf16::from_le_bytes(*raw).to_f32()))
                .collect(),
            Dtype::F16 => halves
                .map(|raw| convert(f16::from_le_bytes(*raw).to_f32()))
                .collect(),
            Dtype::F32 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|raw| convert(f32::from_le_bytes(*raw)))
                .collect(),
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
    let text = std::fs::read_to_string(&path).with_context(|| {
        format!(
            "{} has neither {SINGLE} nor a readable {SINGLE}.index.json",
            folder.display()
        )
    })?;
    let index: Index =
        serde_json::from_str(&text).with_context(|| format!("cannot parse {}", path.display()))?;
    Ok(index.weight_map.into_values().collect())
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0)
            .context("it is not a safetensors file")?;
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(
            header_bytes <= MAX_HEADER_BYTES.min(size - 8),
            "it is not a safetensors file (a Git LFS pointer?)"
        );
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8)?;
        let header: Metadata = serde_json::from_slice(&header).context("its header is invalid")?;
        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(header.data_len() as u64);
        ensure!(
            size == expected,
            "it has {size} bytes, but its header promises {expected}"
        );
        Ok(Self {
            path: path.to_owned(),
            file,
            header,
            data_start,
        })
    }
}
