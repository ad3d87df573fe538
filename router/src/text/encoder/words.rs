//! The fast path, for byte-level BPE. Most pieces of a text are one token, which a table finds.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aho_corasick::AhoCorasick;
use hashbrown::HashMap;
use serde_json::json;
use tokenizers::{Model, ModelWrapper, NormalizerWrapper, Tokenizer};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::pieces::{self, Stage};
use super::{Tokens, Unencoded};
use crate::text::vocabulary::{Vocabulary, byte_letters};

pub struct Words {
    stages: Vec<Stage>,
    wants_nfc: bool,
    /// Added tokens that are matched after normalising. A text that has one is left to `tokenizers`.
    late_tokens: AhoCorasick,
    /// Merges need not reach a token from its own bytes, so an entry counts once the model has agreed with it.
    whole: HashMap<Box<[u8]>, (u32, AtomicBool)>,
    letters: Vec<char>,
}

fn is_nfc(text: &str) -> bool {
    text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes
}

impl Words {
    pub fn new(tokenizer: &Tokenizer, vocabulary: &Vocabulary) -> Option<Self> {
        let wants_nfc = match tokenizer.get_normalizer() {
            None => false,
            Some(NormalizerWrapper::NFC(_)) => true,
            Some(_) => return None,
        };
        let added = tokenizer.get_added_tokens_decoder();
        let late: Vec<_> = added
            .values()
            .filter(|token| token.normalized)
            .map(|token| &token.content)
            .collect();
        let is_steady = matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.dropout.is_none_or(|share| share == 0.0));
        let stages = pieces::stages(&json!(tokenizer.get_pre_tokenizer()))
            .filter(|_| is_steady && late.iter().all(|token| is_nfc(token)))?;
        let entry = |id| (vocabulary.bytes(id).into(), (id, AtomicBool::new(false)));
        Some(Self {
            stages,
            wants_nfc,
            late_tokens: AhoCorasick::new(late).ok()?,
            whole: (0..tokenizer.get_model().get_vocab_size() as u32)
                .map(entry)
                .collect(),
            letters: byte_letters().collect(),
        })
    }

    /// Returns false, perhaps midway, for a text that it cannot vouch for.
    pub(super) fn encode(
        &self,
        text: &str,
        model: &ModelWrapper,
        tokens: &mut Tokens,
    ) -> Result<bool, Unencoded> {
        if (self.wants_nfc && !is_nfc(text))
            || (self.late_tokens.patterns_len() > 0 && self.late_tokens.is_match(text))
        {
            return Ok(false);
        }
        let merge = |piece: &str| {
            let spelt: String = piece
                .bytes()
                .map(|byte| self.letters[usize::from(byte)])
                .collect();
            Ok(model
                .tokenize(&spelt)?
                .iter()
                .map(|token| token.id)
                .collect())
        };
        pieces::split(
            &self.stages,
            text,
            &mut |piece| match self.whole.get(piece.as_bytes()) {
                Some((id, is_agreed)) if is_agreed.load(Relaxed) => tokens.extend(&[*id]),
                entry => {
                    let start = tokens.ids.len();
                    tokens.extend_with(piece, merge)?;
                    entry.inspect(|(id, is_agreed)| {
                        is_agreed.store(tokens.ids[start..] == [*id], Relaxed)
                    });
                    Ok(())
                }
            },
        )
    }
}
