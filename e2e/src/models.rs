//! Models to test with.

use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Downloads the model once, into Hugging Face's cache.
pub async fn smollm2_folder() -> PathBuf {
    let spec = serde_json::from_value(json!({"router": "", "model": {"name": SMOLLM2}})).unwrap();
    baton_worker::download::Hub::from_env()
        .model_folder(&spec)
        .await
        .unwrap()
}

/// A seeded random Llama with one token a byte. It is real enough for every path through Baton, and needs no download.
pub struct TinyModel(tempfile::TempDir);

impl TinyModel {
    pub const END_TOKEN: u32 = 256;
    /// With 16 tokens a block.
    pub const BLOCK_BYTES: usize = 4096;

    pub fn new(seed: u64) -> Self {
        Self::with_context(seed, 8192)
    }

    pub fn with_context(seed: u64, context: u32) -> Self {
        Self::build(seed, context, 96)
    }

    /// As with real models, its blocks take much longer to compute than to load.
    pub fn heavy(seed: u64) -> Self {
        Self::build(seed, 8192, 8192)
    }

    fn build(seed: u64, context: u32, intermediate: usize) -> Self {
        let (vocab, hidden, kv, layers) = (257, 64, 32, 2);
        let model = Self(tempfile::tempdir().unwrap());
        model.write("config.json", json!({
            "architectures": ["LlamaForCausalLM"], "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": intermediate,
            "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": context,
        }));
        let template = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}assistant:";
        model.write(
            "tokenizer_config.json",
            json!({"eos_token": "<end>", "chat_template": template}),
        );
        model.write("tokenizer.json", Self::tokenizer());

        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![vocab, hidden]),
            ("lm_head".to_owned(), vec![vocab, hidden]),
            ("model.norm".to_owned(), vec![hidden]),
        ];
        for layer in 0..layers {
            let parts = [
                ("input_layernorm", vec![hidden]),
                ("post_attention_layernorm", vec![hidden]),
                ("self_attn.q_proj", vec![hidden, hidden]),
                ("self_attn.k_proj", vec![kv, hidden]),
                ("self_attn.v_proj", vec![kv, hidden]),
                ("self_attn.o_proj", vec![hidden, hidden]),
                ("mlp.gate_proj", vec![intermediate, hidden]),
                ("mlp.up_proj", vec![intermediate, hidden]),
                ("mlp.down_proj", vec![hidden, intermediate]),
            ];
            shapes
                .extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        // Large enough that attention is sharp, so a wrong block changes the answer.
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fill = |shape: &[usize]| -> Vec<u8> {
            let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
            // A wide layer's many inputs must not drown out attention.
            let spread = 0.7 * (96.0 / shape[shape.len() - 1] as f32).sqrt().min(1.0);
            (0..shape.iter().product())
                .flat_map(|_| (centre + (random.f32() - 0.5) * spread).to_le_bytes())
                .collect()
        };
        let data: Vec<_> = shapes.iter().map(|(_, shape)| fill(shape)).collect();
        let tensors = shapes.into_iter().zip(&data).map(|((name, shape), bytes)| {
            (
                name + ".weight",
                TensorView::new(Dtype::F32, shape, bytes).unwrap(),
            )
        });
        safetensors::serialize_to_file(tensors, None, &model.as_ref().join("model.safetensors"))
            .unwrap();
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

    pub fn write(&self, file: &str, content: Value) {
        std::fs::write(self.as_ref().join(file), content.to_string()).unwrap();
    }

    /// A request for `output_tokens`, whose prompt has exactly `prompt_tokens`. Prompts of one `family` extend each other.
    pub fn request(family: u64, prompt_tokens: usize, output_tokens: usize) -> Value {
        let mut random = fastrand::Rng::with_seed(family);
        let prompt: Vec<_> = (0..prompt_tokens).map(|_| random.u8(..)).collect();
        json!({"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": true})
    }
}

impl AsRef<Path> for TinyModel {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}
