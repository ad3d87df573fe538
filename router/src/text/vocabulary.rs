//! The bytes that each token stands for, so that decoding is a table lookup.

use hashbrown::HashMap;
use tokenizers::{DecoderWrapper, Tokenizer};

pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `n` is `bytes[offsets[n]..offsets[n + 1]]`.
    offsets: Vec<u32>,
    /// The most bytes of text that one token covers.
    pub longest_token: usize,
}

impl Vocabulary {
    /// Special tokens stand for nothing.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let decoders = match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(sequence)) => sequence.get_decoders(),
            single => single.map_or(&[][..], std::slice::from_ref),
        };
        let is_byte_level = decoders
            .iter()
            .any(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_)));
        let byte_level = is_byte_level.then(|| {
            byte_level_alphabet()
                .zip(0..=u8::MAX)
                .collect::<HashMap<_, _>>()
        });
        let byte_fallback = decoders
            .iter()
            .any(|decoder| matches!(decoder, DecoderWrapper::ByteFallback(_)));
        let added = tokenizer.get_added_tokens_decoder();
        let size = tokenizer
            .get_vocab(true)
            .into_values()
            .max()
            .map_or(0, |last| last + 1);

        let mut vocabulary = Self {
            bytes: Vec::new(),
            offsets: vec![0],
            longest_token: 1,
        };
        for id in 0..size {
            let name = tokenizer.id_to_token(id).unwrap_or_default();
            let raw_byte = name
                .strip_prefix("<0x")
                .and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
            let bytes = match (added.get(&id), &byte_level, raw_byte) {
                (Some(token), ..) if token.special => Vec::new(),
                (Some(_), Some(_), _) => name.as_bytes().to_vec(),
                (_, Some(alphabet), _) => name
                    .chars()
                    .filter_map(|letter| alphabet.get(&letter).copied())
                    .collect(),
                (_, _, Some(byte)) if byte_fallback => vec![byte],
                _ => text_after_itself(tokenizer, id).into_bytes(),
            };
            vocabulary.longest_token = vocabulary.longest_token.max(if bytes.is_empty() {
                name.len()
            } else {
                bytes.len()
            });
            vocabulary.bytes.extend(bytes);
            vocabulary.offsets.push(vocabulary.bytes.len() as u32);
        }
        vocabulary
    }

    /// Empty for an id that the tokenizer lacks: models pad their vocabularies.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..) {
            Some([start, end, ..]) => &self.bytes[*start as usize..*end as usize],
            _ => &[],
        }
    }
}

/// `tokenizer_config.json` gives a special token as a string or as an object.
pub fn configured_token(token: &serde_json::Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// Decoders drop the space before a text's first word, so a token is decoded in second place.
fn text_after_itself(tokenizer: &Tokenizer, id: u32) -> String {
    let [once, twice] =
        [&[id][..], &[id, id]].map(|ids| tokenizer.decode(ids, false).unwrap_or_default());
    twice.strip_prefix(&once).unwrap_or(&once).to_owned()
}

/// Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
pub fn byte_level_alphabet() -> impl Iterator<Item = char> {
    let mut substitutes = '\u{100}'..;
    (0..=u8::MAX).map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
        _ => substitutes
            .next()
            .expect("there are more characters than bytes"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn texts(tokens: &[&str], decoder: serde_json::Value) -> Vec<Vec<u8>> {
        let vocab: serde_json::Map<_, _> = (1..)
            .zip(tokens)
            .map(|(id, token)| (token.to_string(), json!(id)))
            .chain([("<s>".into(), json!(0))])
            .collect();
        let special = json!({"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let file = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "added_tokens": [special], "decoder": decoder});
        let vocabulary = Vocabulary::new(&Tokenizer::from_bytes(file.to_string()).unwrap());
        (0..tokens.len() as u32 + 2)
            .map(|token| vocabulary.bytes(token).to_vec())
            .collect()
    }

    #[test]
    fn byte_level_tokens_become_their_bytes() {
        let decoder =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        assert_eq!(
            texts(&["Ġhi", "Ċ", "ðŁ"], decoder),
            [&b""[..], b" hi", b"\n", b"\xf0\x9f", b""]
        );
    }

    #[test]
    fn sentencepiece_tokens_keep_their_spaces_and_raw_bytes() {
        let decoder = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]});
        assert_eq!(
            texts(&["▁hi", "ya", "▁", "<0xF0>"], decoder),
            [&b""[..], b" hi", b"ya", b" ", b"\xf0", b""]
        );
    }
}
