//! Requests whose prompts no cache holds.

use baton_e2e::{TinyModel, merged};
use serde_json::{Value, json};

pub fn request(prompt_tokens: usize, output_tokens: usize) -> Value {
    TinyModel::request(fastrand::u64(..), prompt_tokens, output_tokens)
}

pub fn streamed_request(prompt_tokens: usize, output_tokens: usize) -> Value {
    merged(
        request(prompt_tokens, output_tokens),
        json!({"stream": true}),
    )
}
