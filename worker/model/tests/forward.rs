//! The forward pass against logits that transformers recorded (`record_fixtures.py`), and against
//! itself.

use std::path::{Path, PathBuf};

use baton_model::{Checkpoint, Config, CpuModel, Isa, KvLayout, SequenceChunk};
use safetensors::SafeTensors;

const MODELS: [&str; 5] = [
    "llama-llama3-rope",
    "llama-biases-linear-rope",
    "mistral-window",
    "qwen2-yarn-window",
    "qwen3",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

fn recorded<T: bytemuck::Pod>(name: &str, tensor: &str) -> Vec<T> {
    let file = std::fs::read(fixture(name).join("expected.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    tensors
        .tensor(tensor)
        .unwrap()
        .data()
        .chunks(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect()
}

fn load(folder: &Path, isa: Isa, threads: usize) -> anyhow::Result<CpuModel> {
    let config = Config::read(folder)?;
    CpuModel::load(Checkpoint::open(folder)?, config, isa, threads)
}

struct Sequence {
    tokens: Vec<u32>,
    position: usize,
    block_size: usize,
    blocks: Vec<Vec<u32>>,
}

impl Sequence {
    fn new(tokens: &[u32], layout: KvLayout, block_size: usize) -> Self {
        // All ones is NaN: whatever a block held before must not matter.
        let blocks =
            vec![vec![u32::MAX; layout.block_bytes() / 4]; tokens.len().div_ceil(block_size)];
        Self {
            tokens: tokens.to_vec(),
            position: 0,
            block_size,
            blocks,
        }
    }

    fn next_chunk(&mut self, length: usize) -> SequenceChunk<'_> {
        let position = self.position;
        self.position = self.tokens.len().min(position + length);
        let (sealed, open) = self.blocks.split_at_mut(position / self.block_size);
        SequenceChunk {
            tokens: &self.tokens[position..self.position],
            position,
            sealed: sealed
                .iter()
                .map(|block| bytemuck::cast_slice(block))
                .collect(),
            open: open
                .iter_mut()
                .map(|block| bytemuck::cast_slice_mut(block))
                .collect(),
            logit_rows: 1,
        }
    }
}

/// The logits after every token, computed a token at a time.
fn decode(name: &str, isa: Isa) -> Vec<f32> {
    let model = load(&fixture(name), isa, 1).unwrap();
    let config = Config::read(&fixture(name)).unwrap();
    let layout = KvLayout::new(&config, 16).unwrap();
    let tokens = recorded(name, "tokens");
    let mut sequence = Sequence::new(&tokens, layout, 16);
    tokens
        .iter()
        .flat_map(|_| model.forward(layout, &mut [sequence.next_chunk(1)], &|| {}))
        .collect()
}

#[test]
fn logits_match_transformers_on_every_instruction_set() {
    for name in MODELS {
        let expected: Vec<f32> = recorded(name, "logits");
        for isa in Isa::available() {
            let logits = decode(name, isa);
            assert_eq!(logits.len(), expected.len());
            // The logits have a spread of about 1, and rounding to bf16 moves them by about 0.01.
            let errors = || {
                logits
                    .iter()
                    .zip(&expected)
                    .map(|(got, want)| (got - want).abs())
            };
            let mean = errors().sum::<f32>() / logits.len() as f32;
            assert!(mean < 0.015, "{name} on {isa}: mean error {mean}");
            assert!(
                errors().all(|error| error < 0.1),
                "{name} on {isa}: largest error {}",
                errors().fold(0.0, f32::max)
            );
        }
    }
}

#[test]
fn logits_do_not_depend_on_batching_chunking_threads_or_block_size() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in MODELS {
        let tokens = recorded(name, "tokens");
        for isa in Isa::available() {
            let expected = decode(name, isa);
            let model = load(&fixture(name), isa, 3).unwrap();
            let config = Config::read(&fixture(name)).unwrap();
            for block_size in [2, 6, 16, 24, 64] {
                let layout = KvLayout::new(&config, block_size).unwrap();
                let mut batch: Vec<_> = (0..4)
                    .map(|_| Sequence::new(&tokens, layout, block_size))
                    .collect();
                while !batch.is_empty() {
                    let mut chunks: Vec<_> = batch
                        .iter_mut()
                        .map(|one| one.next_chunk(random.usize(1..30)))
                        .collect();
                    let mut want: Vec<f32> = Vec::new();
                    for chunk in &mut chunks {
                        let length = chunk.tokens.len();
                        chunk.logit_rows = [0, 1, 1, random.usize(..=length)][random.usize(..4)];
                        let end = (chunk.position + length) * config.vocab_size;
                        want.extend(&expected[end - chunk.logit_rows * config.vocab_size..end]);
                    }
                    assert!(
                        model.forward(layout, &mut chunks, &|| {}) == want,
                        "{name} on {isa}, block size {block_size}"
                    );
                    batch.retain(|one| one.position < tokens.len());
                }
            }
        }
    }
}

fn copy_of(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(fixture(name))
        .unwrap()
        .map(Result::unwrap)
    {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

fn edit(path: PathBuf, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    std::fs::write(&path, change(std::fs::read(&path).unwrap())).unwrap();
}

fn replace(from: &str, to: &str) -> impl FnOnce(Vec<u8>) -> Vec<u8> {
    move |bytes| {
        String::from_utf8(bytes)
            .unwrap()
            .replace(from, to)
            .into_bytes()
    }
}

#[test]
fn the_digest_follows_weights_and_settings_but_not_the_path() {
    let digest = |folder: &Path| load(folder, Isa::best(), 1).unwrap().digest();
    let original = digest(&fixture("qwen3"));
    assert_eq!(digest(copy_of("qwen3").path()), original);

    let retrained = copy_of("qwen3");
    edit(retrained.path().join("model.safetensors"), |mut bytes| {
        *bytes.last_mut().unwrap() ^= 1;
        bytes
    });
    assert_ne!(digest(retrained.path()), original);

    let stretched = copy_of("qwen3");
    edit(
        stretched.path().join("config.json"),
        replace("1000000.0", "2000000.0"),
    );
    assert_ne!(digest(stretched.path()), original);
}

#[test]
fn a_damaged_folder_is_refused_with_the_cause() {
    let refusal = |file: &str, change: &dyn Fn(Vec<u8>) -> Vec<u8>| {
        let folder = copy_of("qwen3");
        edit(folder.path().join(file), change);
        format!("{:#}", load(folder.path(), Isa::best(), 1).err().unwrap())
    };
    let truncated = refusal("model.safetensors", &|bytes| {
        bytes[..bytes.len() - 1].to_vec()
    });
    assert!(
        truncated.contains("model.safetensors") && truncated.contains("header promises"),
        "{truncated}"
    );
    let pointer = refusal("model.safetensors", &|_| {
        b"version https://git-lfs.github.com/spec/v1".to_vec()
    });
    assert!(pointer.contains("Git LFS"), "{pointer}");
    let reshaped = refusal("config.json", &|bytes| {
        replace("\"intermediate_size\": 58", "\"intermediate_size\": 60")(bytes)
    });
    assert!(
        reshaped.contains("mlp.gate_proj.weight has shape [58, 48]"),
        "{reshaped}"
    );
}
