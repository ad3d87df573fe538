//! Reads request traces in Mooncake's format.

use std::collections::HashMap;
use std::f64::consts::TAU;

use anyhow::{Context, Result, anyhow, ensure};
use baton_protocol::{BlockHash, BlockSize, Tokens};
use serde::Deserialize;
use serde_json::Value;

/// The parent of every prompt's first block.
pub const ROOT_HASH: BlockHash = BlockHash([0; 16]);
/// The multiplier of the PCG64 generator.
const MIXER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;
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

    /// Moves the arrivals, so that their rate rises smoothly to `factor` times what it is at the
    /// start, and falls again. The trace keeps its length.
    pub fn swing(&mut self, factor: f64) {
        let length = self
            .requests
            .last()
            .map_or(0.0, |last| last.arrival_seconds);
        if length == 0.0 {
            return;
        }
        self.spread_ties();
        let depth = (factor - 1.0) / (factor + 1.0);
        // The share of the requests that have arrived by each share of the time.
        let arrived_by = |time: f64| time - depth * (TAU * time).sin() / TAU;
        for request in &mut self.requests {
            let mut bounds = 0.0..1.0_f64;
            while bounds.end - bounds.start > 1e-9 {
                let middle = bounds.start.midpoint(bounds.end);
                if arrived_by(middle) < request.arrival_seconds / length {
                    bounds.start = middle;
                } else {
                    bounds.end = middle;
                }
            }
            request.arrival_seconds = bounds.start * length;
        }
    }

    /// A coarse clock gives many requests one timestamp. Left together, they would come in bursts
    /// of the same size however light the load.
    fn spread_ties(&mut self) {
        let mut ties = self
            .requests
            .chunk_by_mut(|a, b| a.arrival_seconds == b.arrival_seconds)
            .peekable();
        while let Some(tied) = ties.next()
            && let Some(next) = ties.peek()
        {
            let pause = (next[0].arrival_seconds - tied[0].arrival_seconds) / tied.len() as f64;
            for (index, request) in tied.iter_mut().enumerate() {
                request.arrival_seconds += pause * index as f64;
            }
        }
    }

    pub fn dropped_requests(&self) -> usize {
        self.dropped_requests
    }

    pub(crate) fn tokens_per_id(&self) -> usize {
        self.tokens_per_id
    }

    /// Prompt and output together.
    pub(crate) fn longest(&self) -> Tokens {
        let lengths = self
            .requests
            .iter()
            .map(|request| request.prompt_tokens + request.output_tokens as usize);
        Tokens(lengths.max().unwrap_or(0))
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// For the prompt's complete blocks. Like real hashes, each depends on all tokens up to its
    /// end, but they take far less time than hashing every token.
    pub(crate) fn hashes(&self, request: &Request, block_size: BlockSize) -> Vec<BlockHash> {
        let token_at = |position: usize| {
            let id = request.ids.get(position / self.tokens_per_id);
            id.copied().unwrap_or(request.own_token)
        };
        let mut state = 0_u128;
        let blocks = block_size.complete_blocks(Tokens(request.prompt_tokens));
        let hash_block = |block: usize| {
            let mut position = block * block_size.get();
            while position < (block + 1) * block_size.get() {
                state = (state + 1 + u128::from(token_at(position))).wrapping_mul(MIXER);
                state = (state ^ state >> 64) >> 1;
                position = (position + 1).next_multiple_of(self.tokens_per_id);
            }
            BlockHash(state.to_le_bytes())
        };
        (0..blocks.0).map(hash_block).collect()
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

    #[test]
    fn blocks_have_one_name_exactly_where_prompts_agree() {
        let lines = [
            line(0, 12, "[1, 2, 3, 4]"),
            line(1, 12, "[1, 2, 5, 4]"),
            line(2, 11, "[1, 2, 3]"),
        ];
        let trace = Trace::parse(&lines.join("\n"), 3).unwrap();
        for size in 1..8 {
            let named = |request| trace.hashes(request, BlockSize::new(size).unwrap());
            let real = |request| ROOT_HASH.chain(&trace.prompt(request), size);
            let agree =
                |a: Vec<BlockHash>, b| Vec::from_iter(a.into_iter().zip(b).map(|(a, b)| a == b));
            let first = &trace.requests[0];
            for other in &trace.requests {
                assert_eq!(
                    agree(named(first), named(other)),
                    agree(real(first), real(other))
                );
            }
        }
    }

    #[test]
    fn a_swing_makes_the_middle_that_many_times_as_busy_as_the_ends() {
        let lines = Vec::from_iter((0..=1000).map(|second| line(second * 1000, 2, "[1]")));
        let mut trace = Trace::parse(&lines.join("\n"), 2).unwrap();
        trace.swing(4.0);
        let at = |index: usize| trace.requests[index].arrival_seconds;
        assert!((at(1) / (at(501) - at(500)) - 4.0).abs() < 0.01);
        assert!((at(1000) - 1000.0).abs() < 0.01);
    }
}
