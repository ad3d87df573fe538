//! Keeps control tokens in a client's text from becoming those tokens.
//!
//! Before a chat is rendered, a marker is put inside each control token that its text spells, so
//! that the tokenizer does not find the token there. The encoder then takes the marker out again.
//! The marker is a random number, drawn per request: no text can forge it, and no filter of a
//! template, such as `tojson` or `upper`, changes it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use tokenizers::Tokenizer;

use super::reply::{THINK_CLOSE, THINK_OPEN};

/// Per request. Each makes the text longer by a marker.
pub const MAX_MARKS: usize = 200_000;

/// A model's control tokens.
pub struct ControlTokens {
    /// The tokenizer's special tokens, and the turn delimiters.
    pub all: Arc<TokenSet>,
    /// The added tokens that the template writes around turns. Not every tokenizer calls them
    /// special: DeepSeek's does not.
    pub turn_delimiters: TokenSet,
}

impl ControlTokens {
    /// `sample_chat` is a plain conversation as the model's template renders it.
    pub fn new(tokenizer: &Tokenizer, sample_chat: &str) -> Result<Self> {
        let mut all = Vec::new();
        let mut turn_delimiters = Vec::new();
        for token in tokenizer.get_added_tokens_decoder().into_values() {
            let text = token.content;
            // A single character or a run of whitespace has no other spelling.
            if text.trim().chars().count() < 2 {
                continue;
            }
            let is_markup = token.special || !text.starts_with(char::is_alphanumeric);
            let is_reasoning_tag = text == THINK_OPEN || text == THINK_CLOSE;
            let delimits_turns = is_markup && !is_reasoning_tag && sample_chat.contains(&text);
            if delimits_turns {
                turn_delimiters.push(text.clone());
            }
            if delimits_turns || token.special {
                all.push(text);
            }
        }
        Ok(Self {
            all: Arc::new(TokenSet::new(all)?),
            turn_delimiters: TokenSet::new(turn_delimiters)?,
        })
    }
}

/// Tokens to look for in text.
#[derive(Debug)]
pub struct TokenSet {
    finder: AhoCorasick,
    sorted: Vec<String>,
    is_first_byte: [bool; 256],
}

impl TokenSet {
    fn new(mut tokens: Vec<String>) -> Result<Self> {
        tokens.sort();
        let mut is_first_byte = [false; 256];
        for token in &tokens {
            is_first_byte[usize::from(token.as_bytes()[0])] = true;
        }
        Ok(Self {
            finder: AhoCorasick::new(&tokens)?,
            sorted: tokens,
            is_first_byte,
        })
    }

    pub fn count_in(&self, text: &str) -> usize {
        self.finder.find_iter(text).count()
    }

    /// The places where a token starts that the end of `text` cuts short.
    fn unfinished_starts<'a>(&'a self, text: &'a str) -> impl Iterator<Item = usize> + 'a {
        let earliest = text.len().saturating_sub(self.finder.max_pattern_len());
        (earliest..text.len()).filter(move |&start| {
            self.is_first_byte[usize::from(text.as_bytes()[start])]
                && self.has_token_starting_with(&text[start..])
        })
    }

    fn has_token_starting_with(&self, prefix: &str) -> bool {
        let first = self.sorted.partition_point(|token| token.as_str() < prefix);
        self.sorted
            .get(first)
            .is_some_and(|token| token.starts_with(prefix))
    }
}

/// A request has more than [`MAX_MARKS`] control tokens in its text.
#[derive(Debug)]
pub struct TooManyMarks;

/// The marks in one request's text.
#[derive(Default)]
pub struct Marks {
    /// Drawn when the first mark is made. Ordinary chats need none.
    marker: Option<String>,
    count: usize,
}

impl Marks {
    /// Puts the marker after the first character of each of `tokens` in `text`. It does the same
    /// to a token that is unfinished at the end, which the next message could complete.
    pub fn mark<'a>(
        &mut self,
        text: &'a str,
        tokens: &TokenSet,
    ) -> Result<Cow<'a, str>, TooManyMarks> {
        let whole = tokens.finder.find_overlapping_iter(text);
        let unfinished = tokens.unfinished_starts(text.trim_end());
        let mut starts = BTreeSet::new();
        for start in whole.map(|found| found.start()).chain(unfinished) {
            starts.insert(start);
            if self.count + starts.len() > MAX_MARKS {
                return Err(TooManyMarks);
            }
        }
        if starts.is_empty() {
            return Ok(Cow::Borrowed(text));
        }

        self.count += starts.len();
        let marker = self.marker.get_or_insert_with(draw_marker);
        let mut marked = String::with_capacity(text.len() + starts.len() * marker.len());
        let mut copied = 0;
        for start in starts {
            let place = text.ceil_char_boundary(start + 1);
            marked.push_str(&text[copied..place]);
            marked.push_str(marker);
            copied = place;
        }
        marked.push_str(&text[copied..]);
        Ok(Cow::Owned(marked))
    }

    /// `None` if nothing has been marked.
    pub fn into_marker(self) -> Option<String> {
        self.marker
    }
}

/// Not from `fastrand`, whose state a client could work out from the ids that it is sent.
fn draw_marker() -> String {
    format!("{:020}", RandomState::new().hash_one(()))
}
