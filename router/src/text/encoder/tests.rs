use serde_json::{Value, json};

use super::*;
use crate::text::vocabulary::byte_letters;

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
        (byte_letters().collect(), fastrand::Rng::with_seed(1));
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

fn assert_agrees(tokenizer: &Tokenizer, is_fast: bool, texts: usize) {
    let (encoder, mut random) = (encoder(tokenizer), fastrand::Rng::with_seed(2));
    assert_eq!(encoder.words.is_some(), is_fast);
    for text in (0..texts).map(|_| generated_text(&mut random)) {
        let expected = tokenizer.encode_fast(text.as_str(), false).unwrap();
        for _cached in [false, true] {
            assert_eq!(
                encoder.encode(&text, "", usize::MAX).unwrap(),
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

#[test]
fn a_text_that_cannot_fit_is_given_up_on_and_one_that_just_fits_is_not() {
    for pre_tokenizer in [byte_level(true), Value::Null] {
        let encoder = encoder(&tokenizer(Value::Null, pre_tokenizer));
        let text = "the b ".repeat(2000);
        let length = encoder.encode(&text, "", usize::MAX).unwrap().len();
        assert_eq!(
            encoder.encode(&text, "other", length).unwrap().len(),
            length
        );
        assert_eq!(
            encoder.encode(&text, "", length - 1),
            Err(Unencoded::TooLong(length))
        );
        let mut tokens = Tokens {
            ids: Vec::new(),
            limit: 100,
        };
        let refused = tokens.extend_with(&text, |part| {
            assert!(part.len() < text.len() / 4);
            Ok(vec![0; part.len()])
        });
        assert_eq!(refused, Err(Unencoded::TooLong(101)));
    }
}

#[test]
fn the_start_token_is_added_but_never_doubled() {
    let tokenizer = tokenizer(Value::Null, byte_level(true));
    let (encoder, expected) = (encoder(&tokenizer), tokenizer.encode("b", true).unwrap());
    assert_eq!(expected.len(), 2);
    for text in ["b", "<s>b"] {
        assert_eq!(
            encoder.frame(encoder.encode(text, "", 100).unwrap()),
            expected.get_ids()
        );
    }
}
