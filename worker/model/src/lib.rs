//! The native forward pass for the Llama, Mistral, Qwen2 and Qwen3 architectures.
//!
//! A token's logits depend only on the tokens before it, never on how the work was batched or
//! chunked: every output value accumulates in one fixed order.

mod checkpoint;
mod config;
mod cpu;
mod layout;
mod rope;
mod sampling;

pub use config::Config;
pub use cpu::{CpuModel, Isa, SequenceChunk};
pub use layout::KvLayout;
pub use sampling::Sampling;
