//! A model's tensors, packed for the CPU kernels.

use anyhow::Result;

use super::kernels::Matrix;
use crate::Config;
use crate::checkpoint::Checkpoint;

pub(super) struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_norm: Vec<f32>,
    /// `None` when it is tied to the embedding.
    pub head: Option<Matrix>,
}

pub(super) struct Layer {
    pub attention_norm: Vec<f32>,
    /// Queries, keys and values side by side.
    pub qkv: Matrix,
    /// For queries, then for keys.
    pub qk_norms: Option<[Vec<f32>; 2]>,
    pub output: Matrix,
    pub mlp_norm: Vec<f32>,
    pub gate_up: Matrix,
    pub down: Matrix,
}

impl Weights {
    pub fn load(checkpoint: &mut Checkpoint, config: &Config) -> Result<Self> {
        let mut table = |name: &str| -> Result<Matrix> {
            Ok(Matrix::new(&checkpoint.matrix(name, config.vocab_size, config.hidden_size)?, &[], config.hidden_size)?)
        };
        Ok(Self {
            embedding: table("model.embed_tokens.weight")?,
            head: if config.tied_embeddings { None } else { Some(table("lm_head.weight")?) },
            layers: (0..config.layers()).map(|index| Layer::load(checkpoint, config, index)).collect::<Result<_>>()?,
            final_norm: checkpoint.vector("model.norm.weight", config.hidden_size)?,
        })
    }
}

impl Layer {
    fn load(checkpoint: &mut Checkpoint, config: &Config, index: usize) -> Result<Self> {
        let Config { hidden_size: hidden, intermediate_size: intermediate, head_size, .. } = *config;
        let (query_size, kv_size) = (config.heads * head_size, config.kv_heads * head_size);
        let mut norm = |name: &str, length| checkpoint.vector(&format!("model.layers.{index}.{name}.weight"), length);
        let attention_norm = norm("input_layernorm", hidden)?;
        let mlp_norm = norm("post_attention_layernorm", hidden)?;
        let qk_norms = match config.qk_norm {
            true => Some([norm("self_attn.q_norm", head_size)?, norm("self_attn.k_norm", head_size)?]),
            false => None,
        };

        let mut linear = |name: &str, outputs, inputs, has_bias| -> Result<(Vec<u16>, Vec<f32>)> {
            let name = format!("model.layers.{index}.{name}");
            let bias = if has_bias { checkpoint.vector(&format!("{name}.bias"), outputs)? } else { Vec::new() };
            Ok((checkpoint.matrix(&format!("{name}.weight"), outputs, inputs)?, bias))
        };
        let mut qkv = (Vec::new(), Vec::new());
        for (name, outputs) in [("q_proj", query_size), ("k_proj", kv_size), ("v_proj", kv_size)] {
            let (weights, bias) = linear(&format!("self_attn.{name}"), outputs, hidden, config.qkv_bias)?;
            qkv.0.extend(weights);
            qkv.1.extend(bias);
        }
        let output = linear("self_attn.o_proj", hidden, query_size, config.output_bias)?;
        let gate = linear("mlp.gate_proj", intermediate, hidden, config.mlp_bias)?;
        let up = linear("mlp.up_proj", intermediate, hidden, config.mlp_bias)?;
        let down = linear("mlp.down_proj", hidden, intermediate, config.mlp_bias)?;
        Ok(Self {
            attention_norm,
            qkv: Matrix::new(&qkv.0, &qkv.1, hidden)?,
            qk_norms,
            output: Matrix::new(&output.0, &output.1, query_size)?,
            mlp_norm,
            gate_up: Matrix::gated([gate, up], hidden)?,
            down: Matrix::new(&down.0, &down.1, intermediate)?,
        })
    }
}
