//! Encoding by `tokenizers`, for whatever the fast path cannot vouch for.

use tokenizers::pattern::Pattern;
use tokenizers::{
    Model, OffsetReferential, OffsetType, Offsets, PreTokenizer, Result, Token, Tokenizer,
};

/// The steps of `Tokenizer::encode`, without the offsets, masks and names that it keeps per token.
/// `marker` is taken out once the added tokens have been found.
pub fn encode(tokenizer: &Tokenizer, text: &str, marker: Option<&str>) -> Result<Vec<u32>> {
    let mut splits = tokenizer
        .get_added_vocabulary()
        .extract_and_normalize(tokenizer.get_normalizer(), text);
    if let Some(marker) = marker {
        splits.normalize(|split| split.replace(Literal(marker), ""))?;
    }
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut splits)?;
    }

    let mut ids = Vec::new();
    for (word, _, added) in splits.get_splits(OffsetReferential::Normalized, OffsetType::None) {
        if let Some(added) = added {
            ids.extend(added.iter().map(|token| token.id));
            continue;
        }
        for token in tokenizer.get_model().tokenize(word)? {
            if marker.is_some() && spells_special_token(tokenizer, word, &token) {
                ids.extend(spell_out(tokenizer, &token.value)?);
            } else {
                ids.push(token.id);
            }
        }
    }
    Ok(ids)
}

/// Some models, Unigram ones for example, have special tokens in their own vocabulary too. The
/// token for an unknown character is special as well, but the word does not spell it.
fn spells_special_token(tokenizer: &Tokenizer, word: &str, token: &Token) -> bool {
    let (start, end) = token.offsets;
    let added = tokenizer.get_added_vocabulary();
    added.is_special_token(&token.value) && word.get(start..end) == Some(&token.value)
}

/// Encodes one character at a time.
fn spell_out(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for character in text.chars() {
        let tokens = tokenizer.get_model().tokenize(&character.to_string())?;
        ids.extend(tokens.iter().map(|token| token.id));
    }
    Ok(ids)
}

/// `tokenizers` takes a `&str` as a pattern too, but compiles a regex from it at every use.
struct Literal<'a>(&'a str);

impl Pattern for Literal<'_> {
    fn find_matches(&self, inside: &str) -> Result<Vec<(Offsets, bool)>> {
        let mut spans = Vec::new();
        let mut end = 0;
        for (start, found) in inside.match_indices(self.0) {
            spans.push(((end, start), false));
            end = start + found.len();
            spans.push(((start, end), true));
        }
        spans.push(((end, inside.len()), false));
        Ok(spans)
    }
}
