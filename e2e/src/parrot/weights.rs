//! One layer that looks up the next token by the last few.
//!
//! A token's embedding is its code: a 1, and its id's bits as ±1. Attention head `n` copies the code
//! from `n` tokens back into a slot of its own. Each token of the answer has a neuron, which fires
//! when the slots hold the tokens before it. Every weight that must be exact is so in bf16.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

const BITS: usize = 9;
const VOCAB_SIZE: usize = 1 << BITS;
const CODE_SIZE: usize = 1 + BITS;
const HEADS: usize = 32;
const HEAD_SIZE: usize = 32;
/// The hidden state is the token's own code, then a slot per head, and then the next token's code.
const NEXT_CODE: usize = slot(HEADS);
const HIDDEN_SIZE: usize = (NEXT_CODE + CODE_SIZE).next_multiple_of(32);
/// So low that every frequency helps to tell neighbouring positions apart.
const ROPE_THETA: f32 = 10.0;
/// These make attention, the neurons and the logits all but binary.
const QUERY_GAIN: f32 = 2.0;
const NEURON_GAIN: f32 = 16.0;
/// Clients sample at a temperature of 1. With half of this, one answer in 200 went astray.
const LOGIT_GAIN: f32 = 4.0;

const fn slot(head: usize) -> usize {
    (1 + head) * CODE_SIZE
}

fn code(token: usize) -> [f32; CODE_SIZE] {
    assert!(token < VOCAB_SIZE, "there are too many markers");
    let bits = token << 1 | 1;
    std::array::from_fn(|bit| if bits >> bit & 1 == 1 { 1.0 } else { -1.0 })
}

struct Tensor {
    shape: Vec<usize>,
    /// As bf16.
    bytes: Vec<u8>,
}

impl Tensor {
    fn zeros(rows: usize, columns: usize) -> Self {
        Self {
            shape: vec![rows, columns],
            bytes: vec![0; 2 * rows * columns],
        }
    }

    fn norm() -> Self {
        Self {
            shape: vec![HIDDEN_SIZE],
            bytes: bf16(1.0).repeat(HIDDEN_SIZE),
        }
    }

    fn set(&mut self, row: usize, column: usize, value: f32) {
        let index = 2 * (row * self.shape[1] + column);
        self.bytes[index..index + 2].copy_from_slice(&bf16(value));
    }
}

fn bf16(value: f32) -> [u8; 2] {
    (((value.to_bits() + 0x8000) >> 16) as u16).to_le_bytes()
}

/// Returns the fields of `config.json` that describe them.
pub fn write(answer: &[usize], folder: &Path) -> Value {
    let neurons = answer.len().next_multiple_of(32);
    let mut tensors = Vec::from(vocabulary().map(|(name, tensor)| (name.to_owned(), tensor)));
    let norms = ["input_layernorm", "post_attention_layernorm"].map(|name| (name, Tensor::norm()));
    let layer = attention().into_iter().chain(mlp(answer, neurons));
    for (name, tensor) in layer.chain(norms) {
        tensors.push((format!("model.layers.0.{name}"), tensor));
    }
    let views = tensors.iter().map(|(name, tensor)| {
        let view = TensorView::new(Dtype::BF16, tensor.shape.clone(), &tensor.bytes);
        (format!("{name}.weight"), view.unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
    json!({
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "dtype": "bfloat16",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": neurons,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD_SIZE,
        "rope_theta": ROPE_THETA,
        "sliding_window": HEADS + 16,
        "tie_word_embeddings": false,
    })
}

fn vocabulary() -> [(&'static str, Tensor); 3] {
    let mut embeddings = Tensor::zeros(VOCAB_SIZE, HIDDEN_SIZE);
    let mut head = Tensor::zeros(VOCAB_SIZE, HIDDEN_SIZE);
    for token in 0..VOCAB_SIZE {
        for (index, value) in code(token).into_iter().enumerate() {
            embeddings.set(token, index, value);
            head.set(token, NEXT_CODE + index, LOGIT_GAIN * value);
        }
    }
    [
        ("model.embed_tokens", embeddings),
        ("model.norm", Tensor::norm()),
        ("lm_head", head),
    ]
}

/// All keys are equal before their rotation, and each head's query is turned back by its distance.
fn attention() -> [(&'static str, Tensor); 4] {
    const PAIRS: usize = HEAD_SIZE / 2;
    let mut query = Tensor::zeros(HEADS * HEAD_SIZE, HIDDEN_SIZE);
    let mut key = Tensor::zeros(HEAD_SIZE, HIDDEN_SIZE);
    for pair in 0..PAIRS {
        key.set(pair, 0, 1.0);
        let frequency = ROPE_THETA.powf(-(pair as f32) / PAIRS as f32);
        for head in 0..HEADS {
            let (sin, cos) = (-frequency * head as f32).sin_cos();
            query.set(head * HEAD_SIZE + pair, 0, QUERY_GAIN * cos);
            query.set(head * HEAD_SIZE + PAIRS + pair, 0, QUERY_GAIN * sin);
        }
    }
    let mut value = Tensor::zeros(HEAD_SIZE, HIDDEN_SIZE);
    let mut output = Tensor::zeros(HIDDEN_SIZE, HEADS * HEAD_SIZE);
    for index in 0..CODE_SIZE {
        value.set(index, index, 1.0);
        for head in 0..HEADS {
            output.set(slot(head) + index, head * HEAD_SIZE + index, 1.0);
        }
    }
    [
        ("self_attn.q_proj", query),
        ("self_attn.k_proj", key),
        ("self_attn.v_proj", value),
        ("self_attn.o_proj", output),
    ]
}

fn mlp(answer: &[usize], neurons: usize) -> [(&'static str, Tensor); 3] {
    let mut gate = Tensor::zeros(neurons, HIDDEN_SIZE);
    let mut up = Tensor::zeros(neurons, HIDDEN_SIZE);
    let mut down = Tensor::zeros(HIDDEN_SIZE, neurons);
    let context_of = |position: usize| &answer[position.saturating_sub(HEADS)..position];
    for (position, &token) in answer.iter().enumerate() {
        // The gate is 1 if all slots match, and 2 less for each bit that differs.
        let context = context_of(position);
        gate.set(position, slot(0), NEURON_GAIN);
        for (head, &earlier) in context.iter().rev().enumerate() {
            let mut weights = code(earlier);
            weights[0] = if head == 0 { 1.0 } else { 0.0 } - BITS as f32;
            for (index, weight) in weights.into_iter().enumerate() {
                gate.set(position, slot(head) + index, NEURON_GAIN * weight);
            }
        }
        up.set(position, slot(0), 1.0);

        // The answer's first neurons have short contexts, and may fire again here. This one takes
        // back what they say together, which is the last one's token.
        let also_firing = (0..position).rfind(|earlier| context.ends_with(context_of(*earlier)));
        let taken_back = also_firing.map_or([0.0; CODE_SIZE], |earlier| code(answer[earlier]));
        assert!(
            also_firing.is_none_or(|earlier| earlier < HEADS || answer[earlier] == token),
            "the answer goes on in two ways after the same {HEADS} tokens"
        );
        for (index, value) in code(token).into_iter().enumerate() {
            down.set(NEXT_CODE + index, position, value - taken_back[index]);
        }
    }
    [
        ("mlp.gate_proj", gate),
        ("mlp.up_proj", up),
        ("mlp.down_proj", down),
    ]
}
