//! Models to test with.

use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::merged;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub async fn smollm2_folder() -> PathBuf {
    hub_folder(SMOLLM2).await
}

/// Downloads the model once, into Hugging Face's cache.
pub async fn hub_folder(name: &str) -> PathBuf {
    // For the native engine, a model that it cannot run is refused.
    let kind = if name == SMOLLM2 { "Native" } else { "VLLM" };
    let spec = json!({"router": "", "model": {"name": name}, "engine": {"kind": kind}});
    let spec = serde_json::from_value(spec).unwrap();
    baton_worker::download::Hub::from_env()
        .model_folder(&spec)
        .await
        .unwrap()
}

const VOCAB_SIZE: usize = 257;
pub(crate) const HIDDEN_SIZE: usize = 64;
pub(crate) const LAYERS: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
pub(crate) const KV_SIZE: usize = HIDDEN_SIZE / HEADS * KV_HEADS;
const USUAL_CONTEXT: u32 = 8192;
const LIGHT_INTERMEDIATE_SIZE: usize = 96;
const HEAVY_INTERMEDIATE_SIZE: usize = 8192;
const CHAT_TEMPLATE: &str = "{% for message in messages %}\
    {{ message.role }}: {{ message.content }}{{ eos_token }}\
    {% endfor %}assistant:";

/// A seeded random Llama with one token per byte. It is real enough for every path through Baton,
/// and needs no download.
pub struct TinyModel {
    folder: tempfile::TempDir,
}

impl TinyModel {
    pub const END_TOKEN: u32 = 256;
    /// With 16 tokens per block.
    pub const BLOCK_BYTES: usize = 4096;

    pub fn new(seed: u64) -> Self {
        Self::with_context(seed, USUAL_CONTEXT)
    }

    pub fn with_context(seed: u64, context: u32) -> Self {
        Self::build(seed, context, LIGHT_INTERMEDIATE_SIZE)
    }

    /// As with real models, its blocks take much longer to compute than to load.
    pub fn heavy(seed: u64) -> Self {
        Self::build(seed, USUAL_CONTEXT, HEAVY_INTERMEDIATE_SIZE)
    }

    fn build(seed: u64, context: u32, intermediate_size: usize) -> Self {
        let model = Self {
            folder: tempfile::tempdir().unwrap(),
        };
        let config = json!({
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": VOCAB_SIZE,
            "hidden_size": HIDDEN_SIZE,
            "intermediate_size": intermediate_size,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "max_position_embeddings": context,
        });
        let tokenizer_config = json!({"eos_token": "<end>", "chat_template": CHAT_TEMPLATE});
        model.write("config.json", config);
        model.write("tokenizer_config.json", tokenizer_config);
        model.write("tokenizer.json", Self::tokenizer());

        let weights = random_weights(seed, intermediate_size);
        let views = weights.iter().map(|tensor| {
            let view = TensorView::new(Dtype::F32, tensor.shape.clone(), &tensor.bytes);
            (&tensor.name, view.unwrap())
        });
        let file = model.as_ref().join("model.safetensors");
        safetensors::serialize_to_file(views, None, &file).unwrap();
        model
    }

    pub fn tokenizer() -> Value {
        let vocab: Map<_, _> = (0..=255u8)
            .map(|byte| (format!("<0x{byte:02X}>"), json!(byte)))
            .collect();
        json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
            "added_tokens": [{
                "id": TinyModel::END_TOKEN, "content": "<end>", "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }],
        })
    }

    /// With these changes to its configuration, and in a form that transformers reads.
    pub fn for_transformers(changes: Value) -> Self {
        let model = Self::new(1);
        let edit = |file: &str, changes: Value| {
            let content = std::fs::read(model.as_ref().join(file)).unwrap();
            model.write(
                file,
                merged(serde_json::from_slice(&content).unwrap(), changes),
            );
        };
        edit(
            "config.json",
            merged(json!({"model_type": "llama"}), changes),
        );
        let tokenizer = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
        edit("tokenizer_config.json", tokenizer);
        model
    }

    pub fn write(&self, file: &str, content: Value) {
        std::fs::write(self.as_ref().join(file), content.to_string()).unwrap();
    }

    /// A request for `output_tokens`, whose prompt has exactly `prompt_tokens`. Prompts of one
    /// `family` extend each other.
    pub fn request(family: u64, prompt_tokens: usize, output_tokens: usize) -> Value {
        let mut random = fastrand::Rng::with_seed(family);
        let prompt: Vec<_> = (0..prompt_tokens).map(|_| random.u8(..)).collect();
        json!({"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": true})
    }
}

impl AsRef<Path> for TinyModel {
    fn as_ref(&self) -> &Path {
        self.folder.path()
    }
}

struct Tensor {
    name: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

fn random_weights(seed: u64, intermediate_size: usize) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut tensors = Vec::new();
    let mut add = |name: &str, shape: &[usize]| {
        tensors.push(Tensor {
            name: format!("{name}.weight"),
            shape: shape.to_vec(),
            bytes: random_values(&mut random, shape),
        });
    };
    add("model.embed_tokens", &[VOCAB_SIZE, HIDDEN_SIZE]);
    add("lm_head", &[VOCAB_SIZE, HIDDEN_SIZE]);
    add("model.norm", &[HIDDEN_SIZE]);
    for layer in 0..LAYERS {
        let name = |part| format!("model.layers.{layer}.{part}");
        add(&name("input_layernorm"), &[HIDDEN_SIZE]);
        add(&name("post_attention_layernorm"), &[HIDDEN_SIZE]);
        add(&name("self_attn.q_proj"), &[HIDDEN_SIZE, HIDDEN_SIZE]);
        add(&name("self_attn.k_proj"), &[KV_SIZE, HIDDEN_SIZE]);
        add(&name("self_attn.v_proj"), &[KV_SIZE, HIDDEN_SIZE]);
        add(&name("self_attn.o_proj"), &[HIDDEN_SIZE, HIDDEN_SIZE]);
        add(&name("mlp.gate_proj"), &[intermediate_size, HIDDEN_SIZE]);
        add(&name("mlp.up_proj"), &[intermediate_size, HIDDEN_SIZE]);
        add(&name("mlp.down_proj"), &[HIDDEN_SIZE, intermediate_size]);
    }
    tensors
}

/// As little-endian `f32`s. They are large enough that attention is sharp, so a wrong block changes
/// the answer.
pub(crate) fn random_values(random: &mut fastrand::Rng, shape: &[usize]) -> Vec<u8> {
    let is_norm = shape.len() == 1;
    let centre = if is_norm { 1.0 } else { 0.0 };
    // A layer with many inputs gets smaller weights, or its output would outweigh attention's.
    let inputs = *shape.last().unwrap() as f32;
    let spread = 0.7 * (LIGHT_INTERMEDIATE_SIZE as f32 / inputs).sqrt().min(1.0);
    (0..shape.iter().product())
        .flat_map(|_| (centre + (random.f32() - 0.5) * spread).to_le_bytes())
        .collect()
}
