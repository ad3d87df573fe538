use serde_json::{Value, json};

use super::*;
use crate::text::control_tokens::{ControlTokens, Marks};
use crate::text::vocabulary::byte_level_alphabet;

const ANY_LENGTH: usize = 1 << 30;
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const FRAGMENTS: [&str; 36] = [
    "the",
    "The",
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u{a0}",
    "\u{2003}",
    "'s",
    "'LL",
    "'",
    "1",
    "2024",
    "½",
    "٣",
    "é",
    "e\u{301}",
    "日本",
    "🙂",
    "!",
    "...",
    "<",
    "|>",
    "<s>",
    "<s>x",
    "<|end|>",
    "<late>",
    "<l>",
    "<r>",
    "ſ",
    "\u{0}",
    "a",
    "b",
    "a long stretch of plain words, which is enough to be worth caching when it has come \
     twice in a row, ",
];

fn generated_text(random: &mut fastrand::Rng) -> String {
    let fragment = |_| match random.u8(..20) {
        0 => random.char(..).to_string(),
        _ => random.choice(FRAGMENTS).unwrap().to_owned(),
    };
    (0..40).map(fragment).collect()
}

struct Merges {
    /// Of the tokens, by id.
    names: Vec<String>,
    pairs: Vec<[String; 2]>,
}

/// Random merges over the text's own bytes, so that words which are cut wrongly get other ids.
fn random_merges() -> Merges {
    let alphabet: Vec<char> = byte_level_alphabet().collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut names: Vec<String> = alphabet.iter().map(char::to_string).collect();
    let mut pairs = Vec::new();
    for _ in 0..3000 {
        let spelt: Vec<char> = generated_text(&mut random)
            .bytes()
            .map(|byte| alphabet[usize::from(byte)])
            .collect();
        let cut = random.usize(3..spelt.len() - 3);
        let left = String::from_iter(&spelt[cut - random.usize(1..=3)..cut]);
        let right = String::from_iter(&spelt[cut..cut + random.usize(1..=2)]);
        let merged = format!("{left}{right}");
        let is_new = names.contains(&left) && names.contains(&right) && !names.contains(&merged);
        // No merge may spell an added token.
        if is_new && left != "<" {
            names.push(merged);
            pairs.push([left, right]);
        }
    }
    Merges { names, pairs }
}

/// One of each kind, of which the first is the start token.
fn added_tokens(first_id: usize) -> Vec<Value> {
    let contents = ["<s>", "<s>x", "<|end|>", "<late>", "<l>", "<r>", "\t\t"];
    let token = |(id, content): (usize, &str)| {
        json!({
            "id": id,
            "content": content,
            "special": matches!(content, "<s>" | "<|end|>" | "<l>" | "<r>"),
            "single_word": false,
            "lstrip": content == "<l>",
            "rstrip": content == "<r>",
            "normalized": content == "<late>",
        })
    };
    (first_id..).zip(contents).map(token).collect()
}

fn tokenizer(normalizer: Value, pre_tokenizer: Value) -> Tokenizer {
    let Merges { names, pairs } = random_merges();
    let start_id = names.len();
    let vocab: Value = names.into_iter().zip(0..).collect();
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
        "added_tokens": added_tokens(start_id),
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": byte_level_without_regex(),
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [start_id], "tokens": ["<s>"]}},
        },
    });
    Tokenizer::from_bytes(file.to_string()).unwrap()
}

/// With GPT-2's pattern.
fn byte_level() -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true})
}

fn byte_level_without_regex() -> Value {
    let mut step = byte_level();
    step["use_regex"] = false.into();
    step
}

fn split_by(pattern: &str) -> Value {
    let split = json!({
        "type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false,
    });
    json!({"type": "Sequence", "pretokenizers": [split, byte_level_without_regex()]})
}

fn encoder(tokenizer: &Tokenizer) -> Encoder {
    Encoder::new(tokenizer.clone(), &Vocabulary::new(tokenizer)).unwrap()
}

fn encode(encoder: &Encoder, text: &str, context: usize) -> Result<Vec<u32>, EncodeError> {
    encoder.encode(text, None, "", &mut Budget::for_context(context))
}

/// Checks this many generated texts, and returns the encoder.
fn assert_agrees(tokenizer: &Tokenizer, texts: usize) -> Encoder {
    let encoder = encoder(tokenizer);
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..texts {
        let text = generated_text(&mut random);
        let expected = tokenizer.encode_fast(text.as_str(), false).unwrap();
        for attempt in ["first", "cached"] {
            let ids = encode(&encoder, &text, ANY_LENGTH).unwrap();
            assert_eq!(ids, expected.get_ids(), "{attempt}: {text:?}");
        }
    }
    encoder
}

#[test]
fn the_fast_path_gives_the_ids_that_tokenizers_gives() {
    let digits = json!({"type": "Digits", "individual_digits": true});
    let digits_first = json!({"type": "Sequence", "pretokenizers": [digits, byte_level()]});
    let qwen = LLAMA3.replace("{1,3}", "");
    let with_gaps = r"\p{L}+|\s+(?!\S)|\s+";
    for tokenizer in [
        tokenizer(Value::Null, byte_level()),
        tokenizer(Value::Null, digits_first),
        tokenizer(Value::Null, split_by(LLAMA3)),
        tokenizer(json!({"type": "NFC"}), split_by(&qwen)),
        tokenizer(Value::Null, split_by(with_gaps)),
    ] {
        assert!(assert_agrees(&tokenizer, 300).fast_path.is_some());
    }
}

#[test]
fn the_fallback_gives_the_ids_that_tokenizers_gives() {
    let possessive = LLAMA3.replace("{1,3}", "{1,3}+");
    let metaspace =
        json!({"type": "Metaspace", "replacement": "a", "prepend_scheme": "first", "split": false});
    for tokenizer in [
        tokenizer(Value::Null, split_by(&possessive)),
        tokenizer(Value::Null, metaspace),
        tokenizer(json!({"type": "Prepend", "prepend": "a"}), Value::Null),
    ] {
        assert!(assert_agrees(&tokenizer, 300).fast_path.is_none());
    }
}

#[test]
#[ignore = "it needs a model's folder in BATON_E2E_MODEL, which `e2e/run model` provides"]
fn a_published_tokenizer_agrees_too() {
    let folder = std::path::PathBuf::from(std::env::var("BATON_E2E_MODEL").unwrap());
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
    assert!(assert_agrees(&tokenizer, 5000).fast_path.is_some());
}

/// One for the fast path, and one for the fallback.
fn both_paths() -> [Tokenizer; 2] {
    [byte_level(), Value::Null].map(|pre_tokenizer| tokenizer(Value::Null, pre_tokenizer))
}

#[test]
fn a_text_that_cannot_fit_is_given_up_on_and_one_that_just_fits_is_not() {
    for tokenizer in both_paths() {
        let text = "the b ".repeat(10_000);
        let length = encode(&encoder(&tokenizer), &text, ANY_LENGTH)
            .unwrap()
            .len();
        let encoder = encoder(&tokenizer);
        let one_short = Err(EncodeError::TooManyTokens(length));
        assert_eq!(encode(&encoder, &text, length - 1), one_short);
        assert_eq!(encode(&encoder, &text, length).unwrap().len(), length);
        assert_eq!(
            encode(&encoder, &text, length - 1),
            one_short,
            "from the cache"
        );
    }
}

#[test]
fn an_encoder_that_cannot_stop_is_given_little_more_than_fits() {
    let context = 100_000;
    let mut prompt = PromptIds {
        ids: Vec::new(),
        budget: &mut Budget::for_context(context),
    };
    let bytes_encoded = std::cell::Cell::new(0);
    let refused = prompt.extend_with(&"a".repeat(9 * context), |part| {
        bytes_encoded.set(bytes_encoded.get() + part.len());
        Ok(vec![0; part.len()])
    });
    assert_eq!(refused, Err(EncodeError::TooManyTokens(context + 1)));
    assert!(bytes_encoded.get() < context * 5 / 4);
}

#[test]
fn a_word_of_megabytes_is_refused_before_it_is_merged() {
    for tokenizer in both_paths() {
        let mut encoder = encoder(&tokenizer);
        // As with a vocabulary that has a token of 128 spaces.
        encoder.longest_token = 128;
        let refused = encode(&encoder, &" ".repeat(8 << 20), 128 << 10);
        assert_eq!(refused, Err(EncodeError::TooMuchWork));
    }
}

#[test]
fn the_prompts_of_a_request_share_its_budget() {
    for tokenizer in both_paths() {
        let encoder = encoder(&tokenizer);
        let mut budget = Budget::for_context(100);
        budget.steps_left = 2000;
        let mut encode = || encoder.encode("the b the b", None, "", &mut budget);
        assert!(encode().is_ok());
        let refusal = (0..2000).find_map(|_| encode().err());
        assert_eq!(refusal, Some(EncodeError::TooMuchWork));
    }
}

#[test]
fn marked_text_gets_the_ids_that_tokenizers_gives_when_it_splits_special_tokens() {
    for mut tokenizer in both_paths() {
        let encoder = encoder(&tokenizer);
        let control_tokens = ControlTokens::new(&tokenizer, "").unwrap();
        let end = tokenizer.token_to_id("<|end|>").unwrap();
        tokenizer.set_encode_special_tokens(true);
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            // `<s>x` is no special token, but it starts with one.
            let text = generated_text(&mut random).replace("<s>x", "<s>");
            let mut marks = Marks::default();
            let marked = marks.mark(&text, &control_tokens.all).unwrap() + "<|end|>";
            let marker = marks.into_marker();
            let budget = &mut Budget::for_context(ANY_LENGTH);
            let ids = encoder
                .encode(&marked, marker.as_deref(), "", budget)
                .unwrap();
            let as_text = tokenizer.encode_fast(text.as_str(), false).unwrap();
            assert_eq!(ids, [as_text.get_ids(), &[end]].concat(), "{text:?}");
        }
    }
}

#[test]
fn a_marked_token_stays_text_where_the_model_itself_has_it() {
    let added = json!({
        "id": 0, "content": "<s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": true,
    });
    let vocab = json!([["<s>", 0.0], ["<", -1.0], ["s", -1.0], [">", -1.0]]);
    let file = json!({
        "model": {"type": "Unigram", "unk_id": 2, "vocab": vocab},
        "added_tokens": [added],
    });
    let encoder = encoder(&Tokenizer::from_bytes(file.to_string()).unwrap());
    let ids = encoder.encode("<s><77s>", Some("77"), "", &mut Budget::for_context(100));
    assert_eq!(ids.unwrap(), [0, 1, 2, 3]);
}

#[test]
fn the_start_token_is_added_but_never_doubled() {
    let tokenizer = tokenizer(Value::Null, byte_level());
    let encoder = encoder(&tokenizer);
    let expected = tokenizer.encode("b", true).unwrap();
    assert_eq!(expected.len(), 2);
    for text in ["b", "<s>b"] {
        assert_eq!(
            encoder.add_special_tokens(encode(&encoder, text, 100).unwrap()),
            expected.get_ids()
        );
    }
}
