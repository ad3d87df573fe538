//! A model's tensors, read in one order for every device.

use anyhow::Result;

use crate::{Checkpoint, Config};

/// Puts tensors in the form and the place that a device computes with.
pub(crate) trait Packer {
    type Matrix;
    type Vector;

    /// `weights` is `[outputs][inputs]`, and `bias` is empty or `[outputs]`.
    fn matrix(&self, weights: &[u16], bias: &[f32], inputs: usize) -> Result<Self::Matrix>;
    fn gated(&self, gate_and_up: [(Vec<u16>, Vec<f32>); 2], inputs: usize) -> Result<Self::Matrix>;
    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector>;
}

pub(crate) struct Weights<M, V> {
    pub embedding: M,
    pub layers: Vec<Layer<M, V>>,
    pub final_norm: V,
    /// `None` when it is tied to the embedding.
    pub head: Option<M>,
}

pub(crate) struct Layer<M, V> {
    pub attention_norm: V,
    /// Queries, keys and values side by side.
    pub qkv: M,
    /// For queries, then for keys.
    pub qk_norms: Option<[V; 2]>,
    pub output: M,
    pub mlp_norm: V,
    pub gate_up: M,
    pub down: M,
}

impl<M, V> Weights<M, V> {
    pub fn load(
        checkpoint: &mut Checkpoint,
        config: &Config,
        packer: &impl Packer<Matrix = M, Vector = V>,
    ) -> Result<Self> {
        let mut table = |name| {
            packer.matrix(
                &checkpoint.matrix(name, config.vocab_size, config.hidden_size)?,
                &[],
                config.hidden_size,
            )
        };
        Ok(Self {
            embedding: table("model.embed_tokens.weight")?,
            head: if config.tied_embeddings {
                None
            } else {
                Some(table("lm_head.weight")?)
            },
            layers: (0..config.layers())
                .map(|index| Layer::load(checkpoint, config, packer, index))
                .collect::<Result<_>>()?,
            final_norm: packer
                .vector(checkpoint.vector("model.norm.weight", config.hidden_size)?)?,
        })
    }
}

impl<M, V> Layer<M, V> {
    fn load(
        checkpoint: &mut Checkpoint,
        config: &Config,
        packer: &impl Packer<Matrix = M, Vector = V>,
        index: usize,
    ) -> Result<Self> {
        let Config {
            hidden_size: hidden,
            intermediate_size: intermediate,
            head_size,
            ..
        } = *config;
        let (query_size, kv_size) = (config.heads * head_size, config.kv_heads * head_size);
        let mut norm = |name: &str, length| {
            packer
                .vector(checkpoint.vector(&format!("model.layers.{index}.{name}.weight"), length)?)
        };
        let attention_norm = norm("input_layernorm", hidden)?;
        let mlp_norm = norm("post_attention_layernorm", hidden)?;
        let qk_norms = match config.qk_norm {
            true => Some([
                norm("self_attn.q_norm", head_size)?,
                norm("self_attn.k_norm", head_size)?,
            ]),
            false => None,
        };

        let mut linear = |name: &str, outputs, inputs, has_bias| -> Result<(Vec<u16>, Vec<f32>)> {
            let name = format!("model.layers.{index}.{name}");
            let bias = if has_bias {
                checkpoint.vector(&format!("{name}.bias"), outputs)?
            } else {
                Vec::new()
            };
            Ok((
                checkpoint.matrix(&format!("{name}.weight"), outputs, inputs)?,
                bias,
            ))
        };
        let mut qkv = (Vec::new(), Vec::new());
        for (name, outputs) in [
            ("q_proj", query_size),
            ("k_proj", kv_size),
            ("v_proj", kv_size),
        ] {
            let (weights, bias) = linear(
                &format!("self_attn.{name}"),
                outputs,
                hidden,
                config.qkv_bias,
            )?;
            qkv.0.extend(weights);
            qkv.1.extend(bias);
        }
        let output = linear("self_attn.o_proj", hidden, query_size, config.output_bias)?;
        let gate = linear("mlp.gate_proj", intermediate, hidden, config.mlp_bias)?;
        let up = linear("mlp.up_proj", intermediate, hidden, config.mlp_bias)?;
        let down = linear("mlp.down_proj", hidden, intermediate, config.mlp_bias)?;
        Ok(Self {
            attention_norm,
            qkv: packer.matrix(&qkv.0, &qkv.1, hidden)?,
            qk_norms,
            output: packer.matrix(&output.0, &output.1, query_size)?,
            mlp_norm,
            gate_up: packer.gated([gate, up], hidden)?,
            down: packer.matrix(&down.0, &down.1, intermediate)?,
        })
    }
}
