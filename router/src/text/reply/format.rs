//! What an answer may hold besides content, and how a model marks it.

use std::sync::Arc;

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub(super) const HERMES_CLOSE: &str = "</tool_call>";

/// By default, an answer is all content.
#[derive(Clone, Default)]
pub struct ReplyFormat {
    pub reasoning: Reasoning,
    pub calls: Option<ExpectedCalls>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reasoning {
    #[default]
    Never,
    /// If the answer opens with the tag.
    Possible,
    /// The prompt has opened it.
    Begun,
}

#[derive(Clone)]
pub struct ExpectedCalls {
    pub format: CallFormat,
    /// Of the functions that were offered.
    pub names: Arc<[String]>,
    /// Whether an answer may have more than one call.
    pub parallel: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, as Qwen writes them too.
    Hermes,
    /// `{"name": …, "parameters": {…}}`, perhaps after `<|python_tag|>`, with semicolons between
    /// calls.
    Llama3,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`, or `[TOOL_CALLS]name[ARGS]{…}`.
    Mistral,
}

impl ReplyFormat {
    /// Whether the reader must be shown this special token, which otherwise stands for no text.
    pub fn has_marker(&self, token: &str) -> bool {
        if self.reasoning != Reasoning::Never && (token == THINK_OPEN || token == THINK_CLOSE) {
            return true;
        }
        self.calls.as_ref().is_some_and(|calls| {
            token == calls.format.opener() || calls.format.other_markers().contains(&token)
        })
    }
}

impl Reasoning {
    /// For a model that may reason.
    pub fn after(prompt: &str) -> Self {
        if prompt.trim_end().ends_with(THINK_OPEN) {
            Self::Begun
        } else {
            Self::Possible
        }
    }
}

impl CallFormat {
    pub fn of_template(source: &str) -> Self {
        if source.contains(Self::Mistral.opener()) {
            Self::Mistral
        } else if source.contains("ipython") && !source.contains(Self::Hermes.opener()) {
            Self::Llama3
        } else {
            Self::Hermes
        }
    }

    /// The marker that opens a call.
    pub(super) fn opener(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Llama3 => "<|python_tag|>",
            Self::Mistral => "[TOOL_CALLS]",
        }
    }

    fn other_markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &[HERMES_CLOSE],
            Self::Llama3 => &[],
            Self::Mistral => &["[ARGS]", "[CALL_ID]"],
        }
    }

    /// Whether `text` may be calls that have no opener.
    pub(super) fn may_be_unmarked_calls(self, text: &str) -> bool {
        self == Self::Llama3 && text.starts_with(['{', '['])
    }
}
