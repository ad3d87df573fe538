//! Splits text into words as a byte-level tokenizer does, without the offsets and copies that
//! `tokenizers` keeps for every byte.

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use serde_json::Value;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// How the patterns of GPT-2, Llama 3, Qwen and Mistral end: a run of whitespace, without its last
/// character if a word follows. Our regex engine has no look-ahead, so the three below replace it.
const WHITESPACE: &str = r"|\s+(?!\S)|\s+";
const WHITESPACE_AT_THE_END: &str = r"\s+\z";
/// Its last character belongs to the next word, and is given back.
const WHITESPACE_BEFORE_A_WORD: &str = r"\s+\s";
const OTHER_WHITESPACE: &str = r"\s+";
/// The place of [`WHITESPACE_BEFORE_A_WORD`] among a regex's patterns.
const BEFORE_A_WORD_PATTERN: usize = 2;

/// One way of splitting. Each stage splits the words of the one before.
pub enum Stage {
    EachDigit,
    Pattern {
        regex: Regex,
        /// Taken once per text, where the regex would take one of its own per word.
        caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>,
    },
}

/// `None` for a pre-tokenizer that does anything else.
pub fn stages(pre_tokenizer: &Value) -> Option<Vec<Stage>> {
    let steps = match &pre_tokenizer["pretokenizers"] {
        Value::Array(steps) => steps,
        _ => std::slice::from_ref(pre_tokenizer),
    };
    let (last, others) = steps.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
        return None;
    }
    let mut stages = Vec::new();
    for step in others {
        stages.push(match step["type"].as_str()? {
            "Digits" if step["individual_digits"] == true => Stage::EachDigit,
            "Split" if step["behavior"] == "Isolated" && step["invert"] == false => {
                pattern_stage(step["pattern"]["Regex"].as_str()?)?
            }
            _ => return None,
        });
    }
    if last["use_regex"] == true {
        stages.push(pattern_stage(GPT2)?);
    }
    Some(stages)
}

fn pattern_stage(source: &str) -> Option<Stage> {
    let words = source.strip_suffix(WHITESPACE)?;
    if has_possessive_quantifier(words) {
        return None;
    }
    let patterns = [
        words,
        WHITESPACE_AT_THE_END,
        WHITESPACE_BEFORE_A_WORD,
        OTHER_WHITESPACE,
    ];
    let regex = Regex::new_many(&patterns).ok()?;
    Some(Stage::Pattern {
        regex: regex.clone(),
        caches: Pool::new(Box::new(move || regex.create_cache())),
    })
}

/// Such as `a++` or `a{1,3}+`. Our regex engine would read it as one repetition inside another.
fn has_possessive_quantifier(pattern: &str) -> bool {
    let ends_a_count = |before: &str| before.ends_with(|c: char| c.is_ascii_digit() || c == ',');
    ["++", "?+", "*+"].iter().any(|sign| pattern.contains(sign))
        || pattern
            .match_indices("}+")
            .any(|(start, _)| ends_a_count(&pattern[..start]))
}

/// Gives `take` each word in turn. Returns false at a place where no pattern matches.
pub fn split<E>(
    stages: &[Stage],
    text: &str,
    take: &mut impl FnMut(&str) -> Result<(), E>,
) -> Result<bool, E> {
    let Some((stage, later_stages)) = stages.split_first() else {
        take(text)?;
        return Ok(true);
    };
    let mut cache = None;
    let mut start = 0;
    while start < text.len() {
        let end = match stage {
            Stage::EachDigit => Some(start + digit_or_run_of_others(&text[start..])),
            Stage::Pattern { regex, caches } => {
                let cache = cache.get_or_insert_with(|| caches.get());
                end_of_match(regex, cache, text, start)
            }
        };
        let Some(end) = end.filter(|end| *end > start) else {
            return Ok(false);
        };
        if !split(later_stages, &text[start..end], take)? {
            return Ok(false);
        }
        start = end;
    }
    Ok(true)
}

/// The length of the digit that `text` starts with, or else of all that is before its first digit.
fn digit_or_run_of_others(text: &str) -> usize {
    match text.find(char::is_numeric) {
        Some(0) => text.ceil_char_boundary(1),
        Some(first_digit) => first_digit,
        None => text.len(),
    }
}

fn end_of_match(regex: &Regex, cache: &mut Cache, text: &str, start: usize) -> Option<usize> {
    let input = Input::new(text).range(start..).anchored(Anchored::Yes);
    let found = regex.search_half_with(cache, &input)?;
    if found.pattern().as_usize() == BEFORE_A_WORD_PATTERN {
        Some(text.floor_char_boundary(found.offset() - 1))
    } else {
        Some(found.offset())
    }
}
