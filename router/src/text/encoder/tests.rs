use serde_json::{Value, json};

use super::*;
use crate::text::control_tokens::{ControlTokens, Marks};
use crate::text::vocabulary::byte_level_alphabet;

const ANY_LENGTH: usize = 1 << 30;
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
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
    "a long stretch of plain words, which is enough to be worth caching when it has come twice in a row, ",
];

fn generated_text(random: &mut fastrand::Rng) -> String {
    let fragment = |_| match random.u8(..20) {
        0 => random.char(..).to_string(),
        _ => random.choice(FRAGMENTS).unwrap().to_owned(),
    };
    (0..40).map(fragment).collect()
}

/// Random merges over the text's own bytes, so that pieces which are cut wrongly get other ids.
fn tokenizer(normalizer: Value, pre_tokenizer: Value) -> Tokenizer {
    let (letters, mut random): (Vec<_>, _) =
        (byte_level_alphabet().collect(), fastrand::Rng::with_seed(1));
    let mut names: Vec<String> = letters.iter().map(char::to_string).collect();
    let mut merges = Vec::new();
    for _ in 0..3000 {
        let spelt: Vec<_> = generated_text(&mut random)
            .bytes()
            .map(|byte| letters[usize::from(byte)])
            .collect();
        let cut = random.usize(3..spelt.len() - 3);
        let [left, right] = [
            &spelt[cut - random.usize(1..=3)..cut],
            &spelt[cut..][..random.usize(1..=2)],
        ]
        .map(String::from_iter);
        if left != "<"
            && names.contains(&left)
            && names.contains(&right)
            && !names.contains(&format!("{left}{right}"))
        {
            names.push(format!("{left}{right}"));
            merges.push([left, right]);
        }
    }
    let added = ["<s>", "<s>x", "<|end|>", "<late>", "<l>", "<r>", "\t\t"].into_iter().zip(names.len()..).map(
        |(content, id)| {
            json!({"id": id, "content": content, "special": content.len() % 2 == 1, "single_word": false,
               "lstrip": content == "<l>", "rstrip": content == "<r>", "normalized": content == "<late>"})
        },
    );
    let vocab: serde_json::Map<_, _> = names
        .iter()
        .zip(0..)
        .map(|(name, id)| (name.clone(), json!(id)))
        .collect();
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": merges}, "added_tokens": added.collect::<Value>(),
        "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": byte_level(false),
        "post_processor": {"type": "TemplateProcessing", "single": [start, text], "pair": [text],
                           "special_tokens": {"<s>": {"id": "<s>", "ids": [names.len()], "tokens": ["<s>"]}}},
    });
    Tokenizer::from_bytes(file.to_string()).unwrap()
}

fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex})
}

fn after(first: Value, use_regex: bool) -> Value {
    json!({"type": "Sequence", "pretokenizers": [first, byte_level(use_regex)]})
}

fn encoder(tokenizer: &Tokenizer) -> Encoder {
    Encoder::new(tokenizer.clone(), &Vocabulary::new(tokenizer)).unwrap()
}

fn encode(encoder: &Encoder, text: &str, context: usize) -> Result<Vec<u32>, EncodeError> {
    encoder.encode(text, None, "", &mut Budget::for_context(context))
}

fn assert_agrees(tokenizer: &Tokenizer, is_fast: bool, texts: usize) {
    let (encoder, mut random) = (encoder(tokenizer), fastrand::Rng::with_seed(2));
    assert_eq!(encoder.fast_path.is_some(), is_fast);
    for text in (0..texts).map(|_| generated_text(&mut random)) {
        let expected = tokenizer.encode_fast(text.as_str(), false).unwrap();
        for _cached in [false, true] {
            assert_eq!(
                encode(&encoder, &text, ANY_LENGTH).unwrap(),
                expected.get_ids(),
                "{text:?}"
            );
        }
    }
}

#[test]
fn generated_text_gets_the_ids_that_tokenizers_gives() {
    let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let spaces =
        json!({"type": "Metaspace", "replacement": "a", "prepend_scheme": "first", "split": false});
    for (normalizer, pre_tokenizer, is_fast) in [
        (Value::Null, byte_level(true), true),
        (
            Value::Null,
            after(json!({"type": "Digits", "individual_digits": true}), true),
            true,
        ),
        (Value::Null, after(split(LLAMA3), false), true),
        (
            json!({"type": "NFC"}),
            after(split(&LLAMA3.replace("{1,3}", "")), false),
            true,
        ),
        (
            Value::Null,
            after(split(r"\p{L}+|\s+(?!\S)|\s+"), false),
            true,
        ),
        (
            Value::Null,
            after(split(&LLAMA3.replace("{1,3}", "{1,3}+")), false),
            false,
        ),
        (Value::Null, spaces, false),
        (
            json!({"type": "Prepend", "prepend": "a"}),
            Value::Null,
            false,
        ),
    ] {
        assert_agrees(&tokenizer(normalizer, pre_tokenizer), is_fast, 300);
    }
}

#[test]
#[ignore = "it needs a model's folder in BATON_E2E_MODEL, which `e2e/run model` provides"]
fn a_published_tokenizer_agrees_too() {
    let path =
        std::path::Path::new(&std::env::var("BATON_E2E_MODEL").unwrap()).join("tokenizer.json");
    assert_agrees(&Tokenizer::from_file(path).unwrap(), true, 5000);
}

/// One for the fast path, and one for the fallback.
fn both_paths() -> [Tokenizer; 2] {
    [byte_level(true), Value::Null].map(|pre_tokenizer| tokenizer(Value::Null, pre_tokenizer))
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
    let tokenizer = tokenizer(Value::Null, byte_level(true));
    let (encoder, expected) = (encoder(&tokenizer), tokenizer.encode("b", true).unwrap());
    assert_eq!(expected.len(), 2);
    for text in ["b", "<s>b"] {
        assert_eq!(
            encoder.add_special_tokens(encode(&encoder, text, 100).unwrap()),
            expected.get_ids()
        );
    }
}
