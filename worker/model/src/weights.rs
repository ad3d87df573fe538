//! A model's tensors, read in one order for every device. The weights' digest follows that order,
//! so it may never change.

use anyhow::Result;

use crate::checkpoint::Checkpoint;
use crate::config::Config;

/// A linear layer as the checkpoint has it.
pub(crate) struct RawLinear {
    /// `[outputs][inputs]`, as bf16.
    pub weights: Vec<u16>,
    /// `[outputs]`.
    pub bias: Option<Vec<f32>>,
    pub inputs: usize,
}

impl RawLinear {
    pub fn outputs(&self) -> usize {
        self.weights.len() / self.inputs
    }

    /// Puts the outputs of `next` after its own. Both must have a bias, or neither.
    pub fn followed_by(mut self, next: Self) -> Self {
        self.weights.extend(next.weights);
        if let Some(bias) = &mut self.bias {
            bias.extend(next.bias.expect("both layers have a bias"));
        }
        self
    }
}

/// Puts tensors in the form and the place that a device computes with.
pub(crate) trait Packer {
    type Matrix;
    type Vector;

    fn matrix(&mut self, linear: RawLinear) -> Result<Self::Matrix>;
    /// One matrix for both halves of a gated unit.
    fn gated(&mut self, gate: RawLinear, up: RawLinear) -> Result<Self::Matrix>;
    fn vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
}

pub(crate) struct Weights<M, V> {
    pub embedding: M,
    pub layers: Vec<Layer<M, V>>,
    pub final_norm: V,
    /// `None` when it is tied to the embedding.
    head: Option<M>,
}

pub(crate) struct Layer<M, V> {
    pub attention_norm: V,
    /// Queries, keys and values side by side.
    pub qkv: M,
    pub qk_norms: Option<QkNorms<V>>,
    pub output: M,
    pub mlp_norm: V,
    pub gate_up: M,
    pub down: M,
}

pub(crate) struct QkNorms<V> {
    pub query: V,
    pub key: V,
}

impl<M, V> Weights<M, V> {
    pub fn load(
        checkpoint: &mut Checkpoint,
        config: &Config,
        packer: &mut impl Packer<Matrix = M, Vector = V>,
    ) -> Result<Self> {
        let mut vocab_table = |name| {
            packer.matrix(RawLinear {
                weights: checkpoint.matrix(name, config.vocab_size, config.hidden_size)?,
                bias: None,
                inputs: config.hidden_size,
            })
        };
        let embedding = vocab_table("model.embed_tokens.weight")?;
        let head = if config.tied_embeddings {
            None
        } else {
            Some(vocab_table("lm_head.weight")?)
        };
        let mut layers = Vec::new();
        for index in 0..config.layers() {
            layers.push(Layer::load(checkpoint, config, packer, index)?);
        }
        let final_norm = checkpoint.vector("model.norm.weight", config.hidden_size)?;
        Ok(Self {
            embedding,
            layers,
            final_norm: packer.vector(final_norm)?,
            head,
        })
    }

    /// The matrix that gives the logits.
    pub fn head(&self) -> &M {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}

impl<M, V> Layer<M, V> {
    fn load(
        checkpoint: &mut Checkpoint,
        config: &Config,
        packer: &mut impl Packer<Matrix = M, Vector = V>,
        index: usize,
    ) -> Result<Self> {
        let hidden = config.hidden_size;
        let intermediate = config.intermediate_size;
        let query_size = config.heads * config.head_size;
        let kv_size = config.kv_heads * config.head_size;
        let prefix = format!("model.layers.{index}");

        let mut norm = |name: &str, length| {
            packer.vector(checkpoint.vector(&format!("{prefix}.{name}.weight"), length)?)
        };
        let attention_norm = norm("input_layernorm", hidden)?;
        let mlp_norm = norm("post_attention_layernorm", hidden)?;
        let qk_norms = if config.qk_norm {
            Some(QkNorms {
                query: norm("self_attn.q_norm", config.head_size)?,
                key: norm("self_attn.k_norm", config.head_size)?,
            })
        } else {
            None
        };

        let mut linear = |name: &str, outputs, inputs, has_bias| {
            let bias = if has_bias {
                Some(checkpoint.vector(&format!("{prefix}.{name}.bias"), outputs)?)
            } else {
                None
            };
            let weights = checkpoint.matrix(&format!("{prefix}.{name}.weight"), outputs, inputs)?;
            anyhow::Ok(RawLinear {
                weights,
                bias,
                inputs,
            })
        };
        let query = linear("self_attn.q_proj", query_size, hidden, config.qkv_bias)?;
        let key = linear("self_attn.k_proj", kv_size, hidden, config.qkv_bias)?;
        let value = linear("self_attn.v_proj", kv_size, hidden, config.qkv_bias)?;
        let output = linear("self_attn.o_proj", hidden, query_size, config.output_bias)?;
        let gate = linear("mlp.gate_proj", intermediate, hidden, config.mlp_bias)?;
        let up = linear("mlp.up_proj", intermediate, hidden, config.mlp_bias)?;
        let down = linear("mlp.down_proj", hidden, intermediate, config.mlp_bias)?;
        Ok(Self {
            attention_norm,
            qkv: packer.matrix(query.followed_by(key).followed_by(value))?,
            qk_norms,
            output: packer.matrix(output)?,
            mlp_norm,
            gate_up: packer.gated(gate, up)?,
            down: packer.matrix(down)?,
        })
    }
}
