//! Turns one choice's tokens into text, reasoning and tool calls.

use std::sync::Arc;

use baton_protocol::wire::{Finish, Logprobs, Output};

use crate::text::{Expectation, Reply, ReplyReader, Stops, TextDecoder, TextModel};

/// What a choice has gained. An unstreamed answer is the sum of the pieces that a stream would have sent.
#[derive(Debug, Default, PartialEq)]
pub struct Piece {
    pub index: usize,
    pub is_first: bool,
    pub reply: Reply,
    pub tokens: Vec<u32>,
    /// For each token, if they were asked for, with its place in the text in characters.
    pub logprobs: Vec<(Logprobs, usize)>,
    pub finish_reason: Option<&'static str>,
}

impl Piece {
    pub fn extend(&mut self, later: Self) {
        self.reply.reasoning.push_str(&later.reply.reasoning);
        self.reply.content.push_str(&later.reply.content);
        self.reply.calls.extend(later.reply.calls);
        self.tokens.extend(later.tokens);
        self.logprobs.extend(later.logprobs);
        self.finish_reason = later.finish_reason;
    }
}

pub struct Choice {
    index: usize,
    model: Arc<TextModel>,
    expectation: Expectation,
    decoder: TextDecoder,
    reader: ReplyReader,
    has_begun: bool,
    characters: usize,
    /// How much more text it may have.
    bytes_left: usize,
    text: String,
}

impl Choice {
    pub fn new(
        index: usize,
        model: Arc<TextModel>,
        stops: Stops,
        expectation: Expectation,
    ) -> Self {
        let (decoder, reader) = (TextDecoder::new(&stops), ReplyReader::new(&expectation));
        Self {
            index,
            model,
            expectation,
            decoder,
            reader,
            has_begun: false,
            characters: 0,
            bytes_left: stops.max_text_bytes,
            text: String::new(),
        }
    }

    /// Takes a token at a time, so that usage does not depend on how outputs were batched.
    pub fn absorb(&mut self, mut output: Output) -> Piece {
        let mut piece = Piece {
            index: self.index,
            is_first: !std::mem::replace(&mut self.has_begun, true),
            ..Piece::default()
        };
        let (mut finish, mut count) = (output.finish(), 0);
        let shown = match finish {
            Finish::EndToken => output.tokens.len().saturating_sub(1),
            _ => output.tokens.len(),
        };
        let mut logprobs = output.logprobs.into_iter();
        for token in &output.tokens {
            count += 1;
            piece
                .logprobs
                .extend(logprobs.next().map(|logprobs| (logprobs, self.characters)));
            if count <= shown && self.decode(*token) {
                finish = Finish::EndToken;
                break;
            }
            if self.bytes_left == 0 {
                finish = Finish::Length;
                break;
            }
        }
        output.tokens.truncate(count);
        piece.tokens = output.tokens;
        if finish != Finish::None {
            self.decoder.finish(&mut self.text);
        }
        self.reader.push(&self.text, &mut piece.reply);
        self.text.clear();
        if finish != Finish::None {
            self.reader.finish(&mut piece.reply);
            piece.finish_reason = Some(match finish {
                Finish::Length => "length",
                _ if piece.reply.calls.is_empty() => "stop",
                _ => "tool_calls",
            });
        }
        piece
    }

    /// Returns whether a stop string has ended the answer.
    fn decode(&mut self, token: u32) -> bool {
        let bytes = self.model.vocabulary.bytes(token);
        let marker = bytes
            .is_empty()
            .then(|| self.model.encoder.token_name(token))
            .flatten();
        let bytes = marker
            .as_deref()
            .filter(|name| self.expectation.needs(name))
            .map_or(bytes, str::as_bytes);
        self.bytes_left = self.bytes_left.saturating_sub(bytes.len());
        self.characters += bytes
            .iter()
            .filter(|byte| !(0x80..0xc0).contains(*byte))
            .count();
        self.decoder.push(bytes, &mut self.text)
    }
}

#[cfg(test)]
mod tests {
    use baton_protocol::wire::TextFiles;
    use serde_json::{Map, json};

    use super::*;
    use crate::text::{CallFormat, Reasoning, Tools};

    /// Thirteen tokens, of which the markers are special ones, and one character takes two.
    #[test]
    fn every_way_of_batching_tokens_gives_the_same_answer() {
        let words = [
            "<think>",
            "hm",
            "</think>",
            "<0xC3>",
            "<0xA9>",
            "[TOOL_CALLS]",
            "f",
            "[ARGS]",
            "{}",
            "<other>",
            "ST",
            "OP",
            "!",
        ];
        let vocab: Map<_, _> = words
            .iter()
            .zip(0..)
            .map(|(word, id)| (word.to_string(), json!(id)))
            .collect();
        let special = [0, 2, 5, 7, 9].map(|id| {
            json!({"id": id, "content": words[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "added_tokens": special, "decoder": {"type": "ByteFallback"}});
        let model = Arc::new(
            TextModel::new(&TextFiles {
                tokenizer_json: tokenizer.to_string(),
                ..Default::default()
            })
            .unwrap(),
        );
        let tools = Tools {
            format: CallFormat::Mistral,
            names: ["f".into()].into(),
            parallel: true,
        };
        let expectation = Expectation {
            reasoning: Reasoning::Possible,
            calls: Some(tools),
        };
        let tokens = Vec::from_iter(0..words.len() as u32);
        for cuts in 0..1u32 << (words.len() - 1) {
            let mut choice = Choice::new(
                0,
                model.clone(),
                Stops::new(vec!["STOP".into()], 1000),
                expectation.clone(),
            );
            let (mut batches, mut whole) = (
                tokens.split_inclusive(|token| cuts >> token & 1 == 1),
                Piece::default(),
            );
            while whole.finish_reason.is_none() {
                whole.extend(choice.absorb(Output {
                    tokens: batches.next().unwrap().to_vec(),
                    ..Output::default()
                }));
            }
            let Reply {
                reasoning,
                content,
                calls,
            } = whole.reply;
            assert_eq!(
                [&reasoning, &content, &calls[0].name, &calls[0].arguments],
                ["hm", "é", "f", "{}"]
            );
            assert_eq!(
                (whole.tokens.len(), whole.finish_reason),
                (12, Some("tool_calls"))
            );
        }
    }
}
