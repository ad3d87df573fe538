//! Text to token ids, id for id as `tokenizers` gives them. A text is cut into segments before each
//! added token. A segment's ids come from the cache, from the fast path, or failing both from
//! `tokenizers` itself.

mod budget;
mod cache;
mod fallback;
mod fast_path;
mod pre_tokenizer;
#[cfg(test)]
mod tests;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Result, anyhow};
use tokenizers::{AddedToken, Tokenizer};

pub use self::budget::{Budget, EncodeError};
use self::budget::{PromptIds, Work};
use self::cache::SegmentCache;
use self::fast_path::FastPath;
use super::vocabulary::Vocabulary;

pub struct Encoder {
    tokenizer: Tokenizer,
    /// Finds the tokens of `added`, as `tokenizers` finds them.
    finder: AhoCorasick,
    /// The added tokens that are matched before normalising, with their ids.
    added: Vec<(u32, AddedToken)>,
    fast_path: Option<FastPath>,
    cache: SegmentCache,
    longest_token: usize,
    /// What the tokenizer puts before a text.
    leading_ids: Vec<u32>,
    /// What the tokenizer puts after a text.
    trailing_ids: Vec<u32>,
}

/// The text from one added token up to the next.
struct Segment<'a> {
    text: &'a str,
    /// The added token that it starts with. A text's first segment has none.
    lead: Option<Lead>,
    /// Whether it has no other added token, and none that takes the whitespace beside it.
    is_plain: bool,
}

#[derive(Clone, Copy)]
struct Lead {
    id: u32,
    bytes: usize,
}

impl Encoder {
    pub fn new(tokenizer: Tokenizer, vocabulary: &Vocabulary) -> Result<Self> {
        let mut added: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        // Whether such a token matches depends on its neighbours, so no cut is safe.
        let may_cut = added.iter().all(|(_, token)| !token.single_word);
        added.retain(|(_, token)| may_cut && !token.normalized && !token.content.is_empty());
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|(_, token)| &token.content))?;
        let fast_path = if may_cut {
            FastPath::new(&tokenizer, vocabulary)
        } else {
            None
        };

        let sample = tokenizer
            .encode("a", true)
            .map_err(|error| anyhow!(error))?;
        let ids = sample.get_ids();
        let mask = sample.get_special_tokens_mask();
        let is_special = |flag: &&u32| **flag == 1;
        let leading = mask.iter().take_while(is_special).count();
        let trailing = mask[leading..].iter().rev().take_while(is_special).count();
        Ok(Self {
            finder,
            added,
            fast_path,
            cache: SegmentCache::default(),
            longest_token: vocabulary.longest_token,
            leading_ids: ids[..leading].to_vec(),
            trailing_ids: ids[ids.len() - trailing..].to_vec(),
            tokenizer,
        })
    }

    /// Gives up as soon as the text is known not to fit the budget. An added token that has
    /// `marker` inside it is encoded as text, without the marker.
    ///
    /// Tenants share no cached segment, so that one cannot time another's prompts.
    pub fn encode(
        &self,
        text: &str,
        marker: Option<&str>,
        tenant: &str,
        budget: &mut Budget,
    ) -> Result<Vec<u32>, EncodeError> {
        let marker_bytes = marker.map_or(0, |marker| text.matches(marker).count() * marker.len());
        self.check_length(text.len() - marker_bytes, budget)?;
        let mut prompt = PromptIds {
            ids: Vec::with_capacity(budget.tokens_per_prompt.min(text.len() / 3)),
            budget,
        };
        let mut start = 0;
        let mut lead = None;
        let mut is_plain = true;
        for found in self.finder.find_iter(text) {
            let (id, token) = &self.added[found.pattern()];
            // A token that takes or is whitespace depends on what is before it.
            if token.lstrip || token.content.starts_with(char::is_whitespace) {
                is_plain = false;
                continue;
            }
            let segment = Segment {
                text: &text[start..found.start()],
                lead,
                is_plain,
            };
            self.encode_segment(&segment, marker, tenant, &mut prompt)?;
            start = found.start();
            lead = Some(Lead {
                id: *id,
                bytes: found.len(),
            });
            is_plain = !token.rstrip;
        }
        let last = Segment {
            text: &text[start..],
            lead,
            is_plain,
        };
        self.encode_segment(&last, marker, tenant, &mut prompt)?;
        Ok(prompt.ids)
    }

    /// Refuses a text that has too many bytes for even the longest tokens to cover.
    pub fn check_length(&self, bytes: usize, budget: &Budget) -> Result<(), EncodeError> {
        let fewest_tokens = bytes / self.longest_token;
        if fewest_tokens > budget.tokens_per_prompt {
            return Err(EncodeError::TooManyTokens(fewest_tokens));
        }
        Ok(())
    }

    /// Adds the tokens that a completion's text starts and ends with, unless it has them already.
    pub fn add_special_tokens(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if !ids.ends_with(&self.trailing_ids) {
            ids.extend(&self.trailing_ids);
        }
        if ids.starts_with(&self.leading_ids) {
            return ids;
        }
        [&self.leading_ids[..], &ids[..]].concat()
    }

    /// As transformers decodes a whole text, with special tokens by their names.
    pub fn decode(&self, tokens: &[u32]) -> String {
        // One of its decoders would subtract from a length of 0.
        if tokens.is_empty() {
            return String::new();
        }
        let text = self.tokenizer.decode(tokens, false);
        text.expect("the decoders of `tokenizers` take any tokens")
    }

    pub fn token_name(&self, token: u32) -> Option<String> {
        self.tokenizer.id_to_token(token)
    }

    fn encode_segment(
        &self,
        segment: &Segment,
        marker: Option<&str>,
        tenant: &str,
        prompt: &mut PromptIds,
    ) -> Result<(), EncodeError> {
        let marker = marker.filter(|marker| segment.text.contains(marker));
        // A marker is never used again, so neither would the entry be.
        let key = match marker {
            Some(_) => None,
            None => SegmentCache::key(tenant, segment.text),
        };
        if let Some(ids) = key.and_then(|key| self.cache.get(key)) {
            return prompt.extend(&ids);
        }

        let start = prompt.ids.len();
        if !self.try_fast_path(segment, marker, prompt)? {
            prompt.ids.truncate(start);
            prompt.pay(Work::Fallback(segment.text.len()))?;
            prompt.extend_with(segment.text, |text| {
                fallback::encode(&self.tokenizer, text, marker)
            })?;
        }
        if let Some(key) = key {
            self.cache.insert(key, prompt.ids[start..].into());
        }
        Ok(())
    }

    /// Returns false, perhaps midway, if the segment is not one for the fast path.
    fn try_fast_path(
        &self,
        segment: &Segment,
        marker: Option<&str>,
        prompt: &mut PromptIds,
    ) -> Result<bool, EncodeError> {
        let Some(fast_path) = self.fast_path.as_ref().filter(|_| segment.is_plain) else {
            return Ok(false);
        };
        let mut text = segment.text;
        if let Some(lead) = segment.lead {
            prompt.pay(Work::Tokens(1))?;
            prompt.extend(&[lead.id])?;
            text = &text[lead.bytes..];
        }
        let model = self.tokenizer.get_model();
        match marker {
            Some(marker) => fast_path.encode(&text.replace(marker, ""), model, prompt),
            None => fast_path.encode(text, model, prompt),
        }
    }
}
