//! Repeats a prompt before its answer, with its tokens' log-probabilities if they were asked for.

use std::sync::Arc;

use baton_protocol::wire::Logprobs;

use super::choice::Event;
use crate::text::TextModel;

pub struct Echo {
    text: String,
    characters: usize,
    /// Empty unless log-probabilities were asked for.
    tokens: Vec<PlacedToken>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PlacedToken {
    pub token: u32,
    /// Where it is in the text, in characters.
    pub text_offset: usize,
}

#[derive(Debug, PartialEq)]
pub struct PromptToken {
    pub place: PlacedToken,
    /// Nothing predicts a prompt's first token, so it has none.
    pub logprobs: Option<Logprobs>,
}

impl Echo {
    pub fn new(text: String, scored_tokens: &[u32], model: &TextModel) -> Arc<Self> {
        let mut rest = text.as_bytes();
        let mut text_offset = 0;
        let mut tokens = Vec::with_capacity(scored_tokens.len());
        for &token in scored_tokens {
            tokens.push(PlacedToken { token, text_offset });
            let (own, later) = rest.split_at(length_in(rest, token, model));
            text_offset += own.iter().filter(|byte| starts_character(**byte)).count();
            rest = later;
        }
        Arc::new(Self {
            characters: text.chars().count(),
            text,
            tokens,
        })
    }

    /// `scores` come with a choice's first event, and begin at the prompt's second token.
    pub fn add_to(&self, event: &mut Event, scores: Vec<Logprobs>) {
        for token in &mut event.logprobs {
            token.text_offset += self.characters;
        }
        if !event.is_first {
            return;
        }
        event.reply.content.insert_str(0, &self.text);
        let scores = std::iter::once(None).chain(scores.into_iter().map(Some));
        let pairs = self.tokens.iter().zip(scores);
        event.prompt = pairs
            .map(|(&place, logprobs)| PromptToken { place, logprobs })
            .collect();
    }
}

/// How many of the first bytes of `text` stand for the token.
fn length_in(text: &[u8], token: u32, model: &TextModel) -> usize {
    let bytes = model.vocabulary.bytes(token);
    if bytes.is_empty() {
        // The tokenizer may have added it, as it does BOS.
        let name = model.encoder.token_name(token).unwrap_or_default();
        return if text.starts_with(name.as_bytes()) {
            name.len()
        } else {
            0
        };
    }
    // SentencePiece gives the first word a space that the text does not have.
    let has_added_space = bytes.starts_with(b" ") && !text.starts_with(b" ");
    text.len().min(bytes.len() - usize::from(has_added_space))
}

/// In UTF-8, every byte does but those of the form `10xxxxxx`.
pub fn starts_character(byte: u8) -> bool {
    byte & 0b1100_0000 != 0b1000_0000
}
