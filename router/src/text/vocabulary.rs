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

/// How a tokenizer writes bytes in the names of its tokens.
enum Spelling {
    /// One character per byte.
    ByteLevel(HashMap<char, u8>),
    /// As text, and a byte that is no character as `<0xF0>`.
    ByteFallback,
    Text,
}

impl Spelling {
    fn of(tokenizer: &Tokenizer) -> Self {
        let decoders = match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(sequence)) => sequence.get_decoders(),
            Some(single) => std::slice::from_ref(single),
            None => &[],
        };
        let has = |wanted: fn(&DecoderWrapper) -> bool| decoders.iter().any(wanted);
        if has(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_))) {
            Self::ByteLevel(byte_level_alphabet().zip(0..=u8::MAX).collect())
        } else if has(|decoder| matches!(decoder, DecoderWrapper::ByteFallback(_))) {
            Self::ByteFallback
        } else {
            Self::Text
        }
    }
}

impl Vocabulary {
    /// Special tokens stand for nothing.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let spelling = Spelling::of(tokenizer);
        let added = tokenizer.get_added_tokens_decoder();
        let last_id = tokenizer.get_vocab(true).into_values().max();
        let mut vocabulary = Self {
            bytes: Vec::new(),
            offsets: vec![0],
            longest_token: 1,
        };
        for id in 0..last_id.map_or(0, |last| last + 1) {
            let name = tokenizer.id_to_token(id).unwrap_or_default();
            let bytes = match (added.get(&id), &spelling) {
                (Some(token), _) if token.special => Vec::new(),
                (Some(_), Spelling::ByteLevel(_)) => name.as_bytes().to_vec(),
                (None, Spelling::ByteLevel(alphabet)) => name
                    .chars()
                    .filter_map(|character| alphabet.get(&character).copied())
                    .collect(),
                (_, Spelling::ByteFallback) => match fallback_byte(&name) {
                    Some(byte) => vec![byte],
                    None => decode_mid_text(tokenizer, id),
                },
                (_, Spelling::Text) => decode_mid_text(tokenizer, id),
            };
            // In a prompt, a token that stands for nothing is spelt by its name.
            let covered = if bytes.is_empty() {
                name.len()
            } else {
                bytes.len()
            };
            vocabulary.longest_token = vocabulary.longest_token.max(covered);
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

fn fallback_byte(name: &str) -> Option<u8> {
    let hex = name.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(hex, 16).ok()
}

/// Decoders drop the space before a text's first word, so the token is decoded in second place.
fn decode_mid_text(tokenizer: &Tokenizer, id: u32) -> Vec<u8> {
    let once = tokenizer.decode(&[id], false).unwrap_or_default();
    let twice = tokenizer.decode(&[id, id], false).unwrap_or_default();
    twice.strip_prefix(&once).unwrap_or(&once).into()
}

/// `tokenizer_config.json` gives a special token as a string or as an object.
pub fn configured_token(token: &serde_json::Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// The character for each byte. Byte-level BPE writes printable bytes as themselves, and the others
/// as the characters from U+0100 on.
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
    use serde_json::{Map, Value, json};

    use super::*;

    /// The bytes of a special token, of each of `names`, and of an id beyond the vocabulary.
    fn bytes_by_id(names: &[&str], decoder: Value) -> Vec<Vec<u8>> {
        let mut vocab = Map::new();
        for (id, name) in ["<s>"].iter().chain(names).enumerate() {
            vocab.insert(name.to_string(), id.into());
        }
        let special = json!({
            "id": 0, "content": "<s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let file = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "added_tokens": [special],
            "decoder": decoder,
        });
        let vocabulary = Vocabulary::new(&Tokenizer::from_bytes(file.to_string()).unwrap());
        (0..=vocab.len() as u32)
            .map(|token| vocabulary.bytes(token).to_vec())
            .collect()
    }

    #[test]
    fn byte_level_tokens_become_their_bytes() {
        let decoder =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        assert_eq!(
            bytes_by_id(&["Ġhi", "Ċ", "ðŁ"], decoder),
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
            bytes_by_id(&["▁hi", "ya", "▁", "<0xF0>"], decoder),
            [&b""[..], b" hi", b"ya", b" ", b"\xf0", b""]
        );
    }
}
