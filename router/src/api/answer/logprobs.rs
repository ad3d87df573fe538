//! Log-probabilities, in the two shapes that OpenAI has for them.

use baton_protocol::wire::Logprobs;
use serde_json::{Map, Value, json};

use super::Piece;
use crate::api::request::Route;
use crate::text::TextModel;

/// OpenAI's value for a token that cannot occur. JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

/// With the `count` likeliest tokens at each position.
pub fn describe(route: Route, piece: &Piece, count: usize, model: &TextModel) -> Value {
    let bytes = |token: u32| match model.vocabulary.bytes(token) {
        [] => model.encoder.name(token).unwrap_or_default().into_bytes(),
        bytes => bytes.to_vec(),
    };
    let likeliest = |found: &Logprobs| -> Vec<(u32, f32)> {
        found
            .top_tokens
            .iter()
            .copied()
            .zip(found.top_values.iter().copied())
            .take(count)
            .collect()
    };
    let positions = piece
        .tokens
        .iter()
        .zip(&piece.logprobs)
        .map(|(token, (found, _))| ((*token, found.chosen), likeliest(found)));
    if route == Route::Chat {
        let entry = |(token, value): (u32, f32)| json!({"token": String::from_utf8_lossy(&bytes(token)), "logprob": value.max(IMPOSSIBLE), "bytes": bytes(token)});
        let content = positions.map(|(chosen, top)| {
            let mut described = entry(chosen);
            described["top_logprobs"] = top.into_iter().map(entry).collect();
            described
        });
        return json!({"content": content.collect::<Value>(), "refusal": null});
    }
    // Here tokens are keys, so parts of characters must stay apart.
    let name = |token| {
        String::from_utf8(bytes(token))
            .unwrap_or_else(|part| format!("bytes:{}", part.as_bytes().escape_ascii()))
    };
    let entry = |(token, value): (u32, f32)| (name(token), json!(value.max(IMPOSSIBLE)));
    let (tokens, values): (Vec<_>, Vec<_>) =
        positions.clone().map(|(chosen, _)| entry(chosen)).unzip();
    let top = positions.map(|(chosen, top)| {
        top.into_iter()
            .chain([chosen])
            .map(entry)
            .collect::<Map<_, _>>()
    });
    let offsets = piece.logprobs.iter().map(|(_, offset)| *offset);
    json!({"tokens": tokens, "token_logprobs": values, "top_logprobs": top.collect::<Value>(), "text_offset": offsets.collect::<Value>()})
}
