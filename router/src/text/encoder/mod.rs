//! Text to token ids, id for id as `tokenizers` gives them. A text is cut before each added token, and each stretch
//! comes from the cache, from the fast path, or failing both from `tokenizers` itself.

mod cache;
mod pieces;
#[cfg(test)]
mod tests;
mod words;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Result, anyhow};
use tokenizers::{AddedToken, Tokenizer};

use self::cache::StretchCache;
use self::words::Words;
use super::vocabulary::Vocabulary;

/// A text with more bytes than this for each token that there is room for is unlikely to fit, and is tried in part.
const AMPLE_BYTES_A_TOKEN: usize = 6;
/// More than cutting a text short could add to its tokens.
const CUT_ALLOWANCE: usize = 256;

#[derive(Debug, PartialEq)]
pub enum Unencoded {
    /// It has at least this many tokens.
    TooLong(usize),
    Failed(String),
}

pub struct Encoder {
    tokenizer: Tokenizer,
    /// The added tokens that are matched before normalising, as `tokenizers` matches them.
    finder: AhoCorasick,
    added: Vec<(u32, AddedToken)>,
    words: Option<Words>,
    cache: StretchCache,
    longest_token: usize,
    /// What the tokenizer puts before and after a text.
    frame: [Vec<u32>; 2],
}

impl Encoder {
    pub fn new(tokenizer: Tokenizer, vocabulary: &Vocabulary) -> Result<Self> {
        let mut added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        // Whether such a token matches depends on its neighbours, so no cut is safe.
        let may_cut = added.iter().all(|(_, token)| !token.single_word);
        added.retain(|(_, token)| may_cut && !token.normalized && !token.content.is_empty());
        let names = added.iter().map(|(_, token)| &token.content);
        let sample = tokenizer
            .encode("a", true)
            .map_err(|error| anyhow!(error))?;
        let (ids, mask) = (sample.get_ids(), sample.get_special_tokens_mask());
        let before = mask.iter().take_while(|special| **special == 1).count();
        let after = mask[before..]
            .iter()
            .rev()
            .take_while(|special| **special == 1)
            .count();
        Ok(Self {
            finder: AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(names)?,
            words: may_cut
                .then(|| Words::new(&tokenizer, vocabulary))
                .flatten(),
            cache: StretchCache::default(),
            longest_token: vocabulary.longest,
            frame: [ids[..before].to_vec(), ids[ids.len() - after..].to_vec()],
            added,
            tokenizer,
        })
    }

    /// Gives up early on a text of more than `limit` tokens. Tenants share no cached stretch, so that one cannot time
    /// another's prompts.
    pub fn encode(&self, text: &str, tenant: &str, limit: usize) -> Result<Vec<u32>, Unencoded> {
        self.check_length(text.len(), limit)?;
        let mut tokens = Tokens {
            ids: Vec::with_capacity(limit.min(text.len() / 3)),
            limit,
        };
        let (mut start, mut lead, mut is_plain) = (0, None, true);
        for found in self.finder.find_iter(text) {
            let (id, token) = &self.added[found.pattern()];
            // A token that takes or is whitespace depends on what is before it.
            if token.lstrip || token.content.starts_with(char::is_whitespace) {
                is_plain = false;
                continue;
            }
            self.encode_stretch(
                &text[start..found.start()],
                lead,
                is_plain,
                tenant,
                &mut tokens,
            )?;
            (start, lead, is_plain) = (found.start(), Some((*id, found.len())), !token.rstrip);
        }
        self.encode_stretch(&text[start..], lead, is_plain, tenant, &mut tokens)?;
        Ok(tokens.ids)
    }

    /// Refuses a text that has too many bytes for any `limit` tokens to cover.
    pub fn check_length(&self, bytes: usize, limit: usize) -> Result<(), Unencoded> {
        let fewest = bytes / self.longest_token;
        if fewest > limit {
            Err(Unencoded::TooLong(fewest))
        } else {
            Ok(())
        }
    }

    /// Adds the tokens that a completion's text starts and ends with, unless it has them already.
    pub fn frame(&self, mut ids: Vec<u32>) -> Vec<u32> {
        let [before, after] = &self.frame;
        if !ids.ends_with(after) {
            ids.extend(after);
        }
        if ids.starts_with(before) {
            ids
        } else {
            [before, &ids[..]].concat()
        }
    }

    pub fn name(&self, token: u32) -> Option<String> {
        self.tokenizer.id_to_token(token)
    }

    /// `lead` is the added token that it starts with, and that token's length. A plain stretch has no other.
    fn encode_stretch(
        &self,
        stretch: &str,
        lead: Option<(u32, usize)>,
        is_plain: bool,
        tenant: &str,
        tokens: &mut Tokens,
    ) -> Result<(), Unencoded> {
        let (key, start) = (StretchCache::key(tenant, stretch), tokens.ids.len());
        if let Some(ids) = key.and_then(|key| self.cache.get(key)) {
            return tokens.extend(&ids);
        }
        tokens.ids.extend(lead.map(|(id, _)| id));
        let rest = &stretch[lead.map_or(0, |(_, length)| length)..];
        let is_done = match &self.words {
            Some(words) if is_plain => words.encode(rest, self.tokenizer.get_model(), tokens)?,
            _ => false,
        };
        if !is_done {
            tokens.ids.truncate(start);
            tokens.extend_with(stretch, |text| {
                Ok(self.tokenizer.encode_fast(text, false)?.get_ids().to_vec())
            })?;
        }
        key.inspect(|key| self.cache.insert(*key, tokens.ids[start..].into()));
        tokens.extend(&[])
    }
}

struct Tokens {
    ids: Vec<u32>,
    limit: usize,
}

impl Tokens {
    fn extend(&mut self, ids: &[u32]) -> Result<(), Unencoded> {
        self.ids.extend(ids);
        if self.ids.len() > self.limit {
            Err(Unencoded::TooLong(self.ids.len()))
        } else {
            Ok(())
        }
    }

    /// For an encoding that cannot be stopped midway.
    fn extend_with(
        &mut self,
        text: &str,
        encode: impl Fn(&str) -> tokenizers::Result<Vec<u32>>,
    ) -> Result<(), Unencoded> {
        let encode = |text| encode(text).map_err(|error| Unencoded::Failed(error.to_string()));
        let room = self
            .limit
            .saturating_sub(self.ids.len())
            .saturating_add(CUT_ALLOWANCE);
        let mut part = room.saturating_mul(AMPLE_BYTES_A_TOKEN);
        while part < text.len() / 2 {
            if encode(&text[..text.floor_char_boundary(part)])?.len() > room {
                return Err(Unencoded::TooLong(self.limit + 1));
            }
            part *= 2;
        }
        self.extend(&encode(text)?)
    }
}
