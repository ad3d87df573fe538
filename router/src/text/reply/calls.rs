//! The ways in which models write tool calls.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Reply, ExpectedCalls};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, as Qwen writes them too.
    Hermes,
    /// `{"name": …, "parameters": {…}}`, perhaps after `<|python_tag|>`, with semicolons between calls.
    Llama3,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`, or `[TOOL_CALLS]name[ARGS]{…}`.
    Mistral,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    pub name: String,
    /// JSON, as the model wrote it.
    pub arguments: String,
}

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(alias = "parameters", borrow)]
    arguments: Option<&'a RawValue>,
}

impl CallFormat {
    pub fn of_template(source: &str) -> Self {
        match () {
            () if source.contains("[TOOL_CALLS]") => Self::Mistral,
            () if source.contains("ipython") && !source.contains("<tool_call>") => Self::Llama3,
            () => Self::Hermes,
        }
    }

    /// The first opens a call.
    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>", "</tool_call>"],
            Self::Llama3 => &["<|python_tag|>"],
            Self::Mistral => &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        }
    }

    /// Whether an answer that starts so may be calls without a marker.
    pub(super) fn opens_bare(self, start: &str) -> bool {
        self == Self::Llama3 && start.starts_with(['{', '['])
    }
}

/// Whatever is not a call stays content.
pub(super) fn read(text: &str, tools: &ExpectedCalls, reply: &mut Reply) {
    let (opener, mut rest, mut others) = (tools.format.markers()[0], text.trim_start(), Vec::new());
    while !rest.is_empty() {
        let body = rest
            .strip_prefix(opener)
            .or(tools.format.opens_bare(rest).then_some(rest));
        match body.and_then(|body| read_group(body.trim_start(), tools)) {
            Some((calls, after)) => {
                reply.calls.extend(calls);
                let after = after.trim_start();
                rest = after
                    .strip_prefix("</tool_call>")
                    .or(after.strip_prefix(';'))
                    .unwrap_or(after)
                    .trim_start();
            }
            None => {
                let next = rest
                    .match_indices(opener)
                    .map(|(at, _)| at)
                    .find(|at| *at > 0);
                let (other, later) = rest.split_at(next.unwrap_or(rest.len()));
                others.push(other);
                rest = later;
            }
        }
    }
    if reply.calls.is_empty() {
        reply.content.push_str(text);
    } else {
        reply.content.push_str(others.concat().trim_end());
        reply
            .calls
            .truncate(if tools.parallel { usize::MAX } else { 1 });
    }
}

/// One call or a list of them, and the text after it.
fn read_group<'a>(text: &'a str, tools: &ExpectedCalls) -> Option<(Vec<Call>, &'a str)> {
    let (written, after) = match text.chars().next()? {
        '[' => leading_json::<Vec<Written>>(text).filter(|(list, _)| !list.is_empty())?,
        '{' => leading_json(text).map(|(one, after)| (vec![one], after))?,
        _ if tools.format == CallFormat::Mistral => {
            // Only as far as the next call, or a run of openers would take quadratic time.
            let this_call = text.split(tools.format.markers()[0]).next()?;
            let (head, arguments) = text.split_at(this_call.find('{')?);
            let name = head.split('[').next()?.trim().to_owned();
            let (arguments, after) = leading_json(arguments)?;
            (
                vec![Written {
                    name,
                    arguments: Some(arguments),
                }],
                after,
            )
        }
        _ => return None,
    };
    let call = |Written { name, arguments }| {
        let arguments = arguments.map_or("{}", RawValue::get);
        // Some models quote the arguments, as the API does.
        let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
        tools
            .names
            .contains(&name)
            .then_some(Call { name, arguments })
    };
    Some((written.into_iter().map(call).collect::<Option<_>>()?, after))
}

fn leading_json<'a, T: Deserialize<'a>>(text: &'a str) -> Option<(T, &'a str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}
