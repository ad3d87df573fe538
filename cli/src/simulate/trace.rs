//! Reads request traces in Mooncake's format.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;

/// About thirty years, in milliseconds. The virtual clock holds a thousand times this.
const LONGEST_TRACE: f64 = 1e12;

pub struct Trace {
    /// In order of arrival.
    pub requests: Vec<Request>,
    tokens_an_id: usize,
}

pub struct Request {
    /// Since the first request.
    pub arrival_seconds: f64,
    pub prompt_tokens: usize,
    pub output_tokens: u32,
    /// A token for each of its `hash_ids`.
    ids: Vec<u32>,
    /// A token that no other request has, for its output and for prompt tokens that have no id.
    pub own_token: u32,
}

#[derive(Deserialize)]
struct Line {
    timestamp: f64,
    #[serde(deserialize_with = "whole_number")]
    input_length: u32,
    #[serde(deserialize_with = "whole_number")]
    output_length: u32,
    hash_ids: Vec<Value>,
}

/// pandas writes 12 as 12.0 in a column that has had a gap.
fn whole_number<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    let number = f64::deserialize(deserializer)?;
    let whole = Some(number as u32).filter(|whole| f64::from(*whole) == number);
    whole.ok_or_else(|| serde::de::Error::custom(format!("{number} is not a count of tokens")))
}

impl Trace {
    pub fn read(path: &Path, tokens_an_id: usize) -> Result<Self> {
        let trace = crate::input::read_text(path).and_then(|text| Self::parse(&text, tokens_an_id));
        trace.with_context(|| format!("cannot use the trace {}", path.display()))
    }

    fn parse(text: &str, tokens_an_id: usize) -> Result<Self> {
        let mut tokens = HashMap::new();
        let mut requests = Vec::new();
        for (number, line) in (1u32..)
            .zip(text.lines())
            .filter(|(_, line)| !line.trim().is_empty())
        {
            let line = parse_line(line, tokens_an_id).with_context(|| format!("line {number}"))?;
            let mut token_for = |id: &Value| {
                let next = tokens.len() as u32;
                *tokens
                    .entry(id.as_str().map_or_else(|| id.to_string(), str::to_owned))
                    .or_insert(next)
            };
            requests.push(Request {
                arrival_seconds: line.timestamp / 1e3,
                prompt_tokens: line.input_length as usize,
                // Even a request for no output gets its first token.
                output_tokens: line.output_length.max(1),
                ids: line.hash_ids.iter().map(&mut token_for).collect(),
                own_token: u32::MAX - number,
            });
        }
        requests.sort_by(|a, b| a.arrival_seconds.total_cmp(&b.arrival_seconds));
        let start = requests
            .first()
            .context("it has no requests")?
            .arrival_seconds;
        requests
            .iter_mut()
            .for_each(|request| request.arrival_seconds -= start);
        ensure!(
            requests
                .iter()
                .all(|request| request.arrival_seconds * 1e3 <= LONGEST_TRACE),
            "its timestamps span decades; they must be in milliseconds"
        );
        Ok(Self {
            requests,
            tokens_an_id,
        })
    }

    /// Returns how many were dropped.
    pub fn drop_longer_than(&mut self, tokens: usize) -> usize {
        let too_long =
            |request: &mut Request| request.prompt_tokens + request.output_tokens as usize > tokens;
        self.requests.extract_if(.., too_long).count()
    }

    /// Prompts agree for exactly as long as their ids do.
    pub fn prompt(&self, request: &Request) -> Vec<u32> {
        let mut prompt = Vec::with_capacity(request.prompt_tokens + request.output_tokens as usize);
        for id in &request.ids {
            prompt.resize(
                (prompt.len() + self.tokens_an_id).min(request.prompt_tokens),
                *id,
            );
        }
        prompt.resize(request.prompt_tokens, request.own_token);
        prompt
    }
}

fn parse_line(text: &str, tokens_an_id: usize) -> Result<Line> {
    let value: Value = serde_json::from_str(text).map_err(|error| {
        anyhow!(
            "it is not one JSON object (the trouble is at column {})",
            error.column()
        )
    })?;
    ensure!(value.is_object(), "it is not one JSON object");
    let line: Line = serde_path_to_error::deserialize(value)?;
    let (length, ids) = (line.input_length as usize, line.hash_ids.len());
    ensure!(length > 0, "input_length must be at least 1");
    ensure!(
        line.hash_ids
            .iter()
            .all(|id| id.is_i64() || id.is_u64() || id.is_string()),
        "hash_ids must be integers or strings"
    );
    // Traces differ on whether a partial last block has an id.
    ensure!(
        ids == 0 || (length / tokens_an_id..=length.div_ceil(tokens_an_id)).contains(&ids),
        "input_length {length} needs {} hash_ids of {tokens_an_id} tokens, but there are {ids}; \
         if an id stands for another number of tokens, set --trace-block-size",
        length.div_ceil(tokens_an_id)
    );
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(timestamp: u64, length: i32, ids: &str) -> String {
        format!(
            r#"{{"timestamp": {timestamp}, "input_length": {length}, "output_length": 2, "hash_ids": {ids}}}"#
        )
    }

    #[test]
    fn requests_are_sorted_and_share_what_their_ids_share() {
        let lines = [
            line(1_700_000_002_000, 5, r#"["7", "x"]"#),
            String::new(),
            line(1_700_000_000_000, 3, "[7, 8]"),
        ];
        let trace = Trace::parse(&lines.join("\r\n").replace(": 5,", ": 5.0,"), 2).unwrap();
        let [first, second] = &trace.requests[..] else {
            panic!("not two requests")
        };
        assert_eq!([first.arrival_seconds, second.arrival_seconds], [0.0, 2.0]);
        assert_eq!(
            (trace.prompt(first), trace.prompt(second)),
            (vec![0, 0, 2], vec![0, 0, 1, 1, second.own_token])
        );
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (bad, cause) in [
            (
                line(0, 9, "[1]"),
                "line 2: input_length 9 needs 5 hash_ids of 2 tokens, but there are 1",
            ),
            (
                line(0, -1, "[]"),
                "line 2: input_length: -1 is not a count of tokens",
            ),
            (
                line(0, 1, "[1]").replace(": 2,", ": 2.5,"),
                "line 2: output_length: 2.5 is not a count of tokens",
            ),
            (line(0, 0, "[]"), "line 2: input_length must be at least 1"),
            (line(0, 2, "[null]"), "line 2: hash_ids must be"),
            (
                r#"{"timestamp": 0}"#.to_owned(),
                "line 2: missing field `input_length`",
            ),
            ("0,1,2".to_owned(), "line 2: it is not one JSON object"),
            (line(1 << 60, 2, "[1]"), "must be in milliseconds"),
        ] {
            let error = format!(
                "{:#}",
                Trace::parse(&[line(0, 2, "[1]"), bad].join("\n"), 2)
                    .err()
                    .unwrap()
            );
            assert!(error.contains(cause), "{error:?} lacks {cause:?}");
        }
    }
}
