//! Seeded LoRA adapters for [`crate::TinyModel`], as PEFT saves them.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::merged;
use crate::models::{HIDDEN_SIZE, KV_SIZE, LAYERS, random_values};

pub struct TinyLora {
    pub seed: u64,
    pub rank: usize,
    /// Of the model that it is for.
    pub hidden_size: usize,
    /// Changes to its `adapter_config.json`.
    pub config: Value,
}

impl TinyLora {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            rank: 8,
            hidden_size: HIDDEN_SIZE,
            config: json!({}),
        }
    }

    /// Writes it to `parent/name`, and returns its entry for `model.adapters`.
    pub fn save(&self, parent: impl AsRef<Path>, name: &str) -> Value {
        let folder = parent.as_ref().join(name);
        std::fs::create_dir_all(&folder).unwrap();
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": self.rank,
            "target_modules": ["q_proj", "v_proj"],
        });
        let config = merged(config, self.config.clone());
        std::fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();

        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut tensors = Vec::new();
        for layer in 0..LAYERS {
            for (module, outputs) in [("q_proj", self.hidden_size), ("v_proj", KV_SIZE)] {
                let prefix = format!("base_model.model.model.layers.{layer}.self_attn.{module}");
                for (half, shape) in [
                    ("A", [self.rank, self.hidden_size]),
                    ("B", [outputs, self.rank]),
                ] {
                    let bytes = random_values(&mut random, &shape);
                    tensors.push((format!("{prefix}.lora_{half}.weight"), shape, bytes));
                }
            }
        }
        let views = tensors.iter().map(|(name, shape, bytes)| {
            (
                name,
                TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap(),
            )
        });
        safetensors::serialize_to_file(views, None, &folder.join("adapter_model.safetensors"))
            .unwrap();
        json!({"name": name, "path": folder})
    }
}
