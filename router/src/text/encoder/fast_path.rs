//! The fast path, for byte-level BPE. Most words of a text are one token, which a table finds.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aho_corasick::AhoCorasick;
use hashbrown::HashMap;
use serde_json::json;
use tokenizers::{Model, ModelWrapper, NormalizerWrapper, Tokenizer};
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

use super::budget::{EncodeError, PromptIds, Work};
use super::pre_tokenizer::{self, Stage};
use crate::text::vocabulary::{Vocabulary, byte_level_alphabet};

pub struct FastPath {
    stages: Vec<Stage>,
    wants_nfc: bool,
    /// Added tokens that are matched after normalising. A text with one is left to `tokenizers`.
    normalized_tokens: AhoCorasick,
    by_bytes: HashMap<Box<[u8]>, WholeWord>,
    alphabet: Vec<char>,
}

/// A word that the vocabulary has as one token.
struct WholeWord {
    id: u32,
    /// Merges need not reach a token from its own bytes, so the model is asked the first time.
    is_confirmed: AtomicBool,
}

fn is_nfc(text: &str) -> bool {
    text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes
}

impl FastPath {
    /// `None` for a tokenizer that it cannot vouch for.
    pub fn new(tokenizer: &Tokenizer, vocabulary: &Vocabulary) -> Option<Self> {
        let wants_nfc = match tokenizer.get_normalizer() {
            None => false,
            Some(NormalizerWrapper::NFC(_)) => true,
            Some(_) => return None,
        };
        let ModelWrapper::BPE(bpe) = tokenizer.get_model() else {
            return None;
        };
        if bpe.dropout.is_some_and(|share| share != 0.0) {
            return None;
        }
        let added = tokenizer.get_added_tokens_decoder();
        let normalized_tokens: Vec<_> = added
            .values()
            .filter(|token| token.normalized)
            .map(|token| &token.content)
            .collect();
        if !normalized_tokens.iter().all(|token| is_nfc(token)) {
            return None;
        }
        let stages = pre_tokenizer::stages(&json!(tokenizer.get_pre_tokenizer()))?;

        let mut by_bytes = HashMap::with_capacity(bpe.get_vocab_size());
        for id in 0..bpe.get_vocab_size() as u32 {
            let is_confirmed = AtomicBool::new(false);
            by_bytes.insert(vocabulary.bytes(id).into(), WholeWord { id, is_confirmed });
        }
        Some(Self {
            stages,
            wants_nfc,
            normalized_tokens: AhoCorasick::new(normalized_tokens).ok()?,
            by_bytes,
            alphabet: byte_level_alphabet().collect(),
        })
    }

    /// Returns false, perhaps midway, for a text that it cannot vouch for.
    pub fn encode(
        &self,
        text: &str,
        model: &ModelWrapper,
        prompt: &mut PromptIds,
    ) -> Result<bool, EncodeError> {
        if self.wants_nfc && !is_nfc(text) {
            return Ok(false);
        }
        if self.normalized_tokens.patterns_len() > 0 && self.normalized_tokens.is_match(text) {
            return Ok(false);
        }
        pre_tokenizer::split(&self.stages, text, &mut |word| {
            self.encode_word(word, model, prompt)
        })
    }

    fn encode_word(
        &self,
        word: &str,
        model: &ModelWrapper,
        prompt: &mut PromptIds,
    ) -> Result<(), EncodeError> {
        let whole = self.by_bytes.get(word.as_bytes());
        if let Some(whole) = whole
            && whole.is_confirmed.load(Relaxed)
        {
            prompt.pay(Work::Tokens(1))?;
            return prompt.extend(&[whole.id]);
        }

        let start = prompt.ids.len();
        prompt.pay(Work::Merge(word.len()))?;
        prompt.extend_with(word, |text| self.merge(text, model))?;
        if let Some(whole) = whole {
            let is_confirmed = prompt.ids[start..] == [whole.id];
            whole.is_confirmed.store(is_confirmed, Relaxed);
        }
        Ok(())
    }

    fn merge(&self, word: &str, model: &ModelWrapper) -> tokenizers::Result<Vec<u32>> {
        let spelt: String = word
            .bytes()
            .map(|byte| self.alphabet[usize::from(byte)])
            .collect();
        let tokens = model.tokenize(&spelt)?;
        Ok(tokens.iter().map(|token| token.id).collect())
    }
}
