//! Reads request traces in Mooncake's format.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use baton_protocol::{BlockHash, Tokens};
use serde::Deserialize;
use serde_json::Value;

/// The parent of every prompt's first block.
pub const ROOT_HASH: BlockHash = BlockHash([0; 16]);
/// About thirty years. The virtual clock holds a thousand times this.
const LONGEST_TRACE_MS: f64 = 1e12;

pub struct Trace {
    /// In order of arrival.
    pub(crate) requests: Vec<Request>,
    dropped_requests: usize,
    tokens_per_id: usize,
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
    let whole = number as u32;
    if f64::from(whole) != number {
        let message = format!("{number} is not a count of tokens");
        return Err(serde::de::Error::custom(message));
    }
    Ok(whole)
}

impl Trace {
    /// `tokens_per_id` is how many tokens each of the `hash_ids` stands for.
    pub fn parse(text: &str, tokens_per_id: usize) -> Result<Self> {
        let mut tokens = HashMap::new();
        let mut requests = Vec::new();
        for (number, line) in (1u32..)
            .zip(text.lines())
            .filter(|(_, line)| !line.trim().is_empty())
        {
            let line = parse_line(line, tokens_per_id).with_context(|| format!("line {number}"))?;
            let mut token_for = |id: &Value| {
                // 7 and "7" are the same id.
                let id = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
                let unused = tokens.len() as u32;
                *tokens.entry(id).or_insert(unused)
            };
            requests.push(Request {
                arrival_seconds: line.timestamp / 1e3,
                prompt_tokens: line.input_length as usize,
                // Even a request for no output gets its first token.
                output_tokens: line.output_length.max(1),
                ids: line.hash_ids.iter().map(&mut token_for).collect(),
                // The tokens for ids count up from 0, so these count down.
                own_token: u32::MAX - number,
            });
        }
        requests.sort_by(|a, b| a.arrival_seconds.total_cmp(&b.arrival_seconds));
        let start = requests
            .first()
            .context("it has no requests")?
            .arrival_seconds;
        for request in &mut requests {
            request.arrival_seconds -= start;
        }
        ensure!(
            requests
                .iter()
                .all(|request| request.arrival_seconds * 1e3 <= LONGEST_TRACE_MS),
            "its timestamps span decades; they must be in milliseconds"
        );
        Ok(Self {
            requests,
            dropped_requests: 0,
            tokens_per_id,
        })
    }

    /// Leaves out the requests whose prompt and output together are longer than `limit`.
    pub fn drop_longer_than(&mut self, limit: Tokens) {
        let before = self.requests.len();
        self.requests
            .retain(|request| request.prompt_tokens + request.output_tokens as usize <= limit.0);
        self.dropped_requests += before - self.requests.len();
    }

    pub fn dropped_requests(&self) -> usize {
        self.dropped_requests
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Prompts agree for exactly as long as their ids do.
    pub(crate) fn prompt(&self, request: &Request) -> Vec<u32> {
        let mut prompt = Vec::with_capacity(request.prompt_tokens + request.output_tokens as usize);
        for id in &request.ids {
            let end = (prompt.len() + self.tokens_per_id).min(request.prompt_tokens);
            prompt.resize(end, *id);
        }
        prompt.resize(request.prompt_tokens, request.own_token);
        prompt
    }
}

fn parse_line(text: &str, tokens_per_id: usize) -> Result<Line> {
    let value: Value = serde_json::from_str(text).map_err(|error| {
        anyhow!(
            "it is not one JSON object (the trouble is at column {})",
            error.column()
        )
    })?;
    ensure!(value.is_object(), "it is not one JSON object");
    let line: Line = serde_path_to_error::deserialize(value)?;
    let length = line.input_length as usize;
    let ids = line.hash_ids.len();
    ensure!(length > 0, "input_length must be at least 1");
    ensure!(
        line.hash_ids
            .iter()
            .all(|id| id.is_i64() || id.is_u64() || id.is_string()),
        "hash_ids must be integers or strings"
    );
    // Traces differ on whether a partial last block has an id.
    let fewest_ids = length / tokens_per_id;
    let most_ids = length.div_ceil(tokens_per_id);
    ensure!(
        ids == 0 || (fewest_ids..=most_ids).contains(&ids),
        "input_length {length} needs {most_ids} hash_ids of {tokens_per_id} tokens, but there are \
         {ids}; if an id stands for another number of tokens, set --trace-block-size"
    );
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(timestamp: u64, length: i32, ids: &str) -> String {
        let lengths = format!(r#""input_length": {length}, "output_length": 2"#);
        format!(r#"{{"timestamp": {timestamp}, {lengths}, "hash_ids": {ids}}}"#)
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
        assert_eq!(trace.prompt(first), [0, 0, 2]);
        assert_eq!(trace.prompt(second), [0, 0, 1, 1, second.own_token]);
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
