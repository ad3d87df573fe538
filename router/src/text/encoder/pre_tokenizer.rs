//! A byte-level tokenizer's pre-tokenisation, without the offsets and copies that `tokenizers` keeps for every byte.

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use serde_json::Value;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// How the patterns of GPT-2, Llama 3, Qwen and Mistral end.
const WHITESPACE: &str = r"|\s+(?!\S)|\s+";
/// Of the patterns that stand for it without a look-ahead, the one that takes a character too many.
const OVERSHOOTS: usize = 2;

pub enum Stage {
    EachDigit,
    Pattern(Regex, Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>),
}

/// `None` for a pre-tokenizer that does anything else.
pub fn stages(pre_tokenizer: &Value) -> Option<Vec<Stage>> {
    let steps = pre_tokenizer["pretokenizers"]
        .as_array()
        .map_or(std::slice::from_ref(pre_tokenizer), Vec::as_slice);
    let (last, others) = steps.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
        return None;
    }
    let stage = |step: &Value| match step["type"].as_str()? {
        "Digits" if step["individual_digits"] == true => Some(Stage::EachDigit),
        "Split" if step["behavior"] == "Isolated" && step["invert"] == false => {
            pattern(step["pattern"]["Regex"].as_str()?)
        }
        _ => None,
    };
    others
        .iter()
        .map(stage)
        .chain((last["use_regex"] == true).then(|| pattern(GPT2)))
        .collect()
}

fn pattern(source: &str) -> Option<Stage> {
    // These are possessive there, and would be nested repetitions here.
    let head = source
        .strip_suffix(WHITESPACE)
        .filter(|head| ["++", "?+", "*+"].iter().all(|sign| !head.contains(sign)))?;
    if head
        .match_indices("}+")
        .any(|(at, _)| head[..at].ends_with(|c: char| c.is_ascii_digit() || c == ','))
    {
        return None;
    }
    let regex = Regex::new_many(&[head, r"\s+\z", r"\s+\s", r"\s+"]).ok()?;
    Some(Stage::Pattern(
        regex.clone(),
        Pool::new(Box::new(move || regex.create_cache())),
    ))
}

/// Gives `take` each piece in turn. Returns false at a place where no pattern matches.
pub fn split<E>(
    stages: &[Stage],
    text: &str,
    take: &mut impl FnMut(&str) -> Result<(), E>,
) -> Result<bool, E> {
    let Some((stage, later)) = stages.split_first() else {
        return take(text).map(|()| true);
    };
    let mut cache = None;
    let mut start = 0;
    while let Some(first) = text[start..].chars().next() {
        let end = match stage {
            Stage::EachDigit if first.is_numeric() => start + first.len_utf8(),
            Stage::EachDigit => text[start..]
                .find(char::is_numeric)
                .map_or(text.len(), |digit| start + digit),
            Stage::Pattern(regex, caches) => {
                let input = Input::new(text).range(start..).anchored(Anchored::Yes);
                match regex.search_half_with(cache.get_or_insert_with(|| caches.get()), &input) {
                    Some(found) if found.pattern().as_usize() == OVERSHOOTS => {
                        text.floor_char_boundary(found.offset() - 1)
                    }
                    found => found.map_or(start, |found| found.offset()),
                }
            }
        };
        if end == start || !split(later, &text[start..end], take)? {
            return Ok(false);
        }
        start = end;
    }
    Ok(true)
}
