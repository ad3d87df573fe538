//! Sorts a chat answer's text into reasoning, content and tool calls. The result does not depend on how the text is cut.

mod calls;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::calls::{Call, CallFormat};

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// What an answer may hold besides content. The default is nothing.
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
    pub names: Arc<[String]>,
    pub parallel: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Nothing but whitespace yet, and reasoning may open.
    Opening,
    Reasoning {
        has_text: bool,
    },
    /// Before the content's first character.
    Lead {
        follows_reasoning: bool,
    },
    Content,
    /// From the first call on, all is kept to the end, so that one that turns out broken can be given as content.
    Calls,
}

pub struct ReplyReader {
    tools: Option<ExpectedCalls>,
    stage: Stage,
    held: String,
}

impl Reasoning {
    pub fn after(prompt: &str) -> Self {
        if prompt.trim_end().ends_with(THINK_OPEN) {
            Self::Begun
        } else {
            Self::Possible
        }
    }
}

impl ReplyFormat {
    /// Whether the reader must be shown this special token, which would otherwise stand for no text.
    pub fn has_marker(&self, name: &str) -> bool {
        (self.reasoning != Reasoning::Never && [THINK_OPEN, THINK_CLOSE].contains(&name))
            || self
                .calls
                .as_ref()
                .is_some_and(|tools| tools.format.markers().contains(&name))
    }
}

impl ReplyReader {
    pub fn new(reply_format: &ReplyFormat) -> Self {
        let stage = match reply_format.reasoning {
            Reasoning::Never => Stage::Lead {
                follows_reasoning: false,
            },
            Reasoning::Possible => Stage::Opening,
            Reasoning::Begun => Stage::Reasoning { has_text: false },
        };
        Self {
            tools: reply_format.calls.clone(),
            stage,
            held: String::new(),
        }
    }

    /// Adds what is now certain to `reply`.
    pub fn push(&mut self, text: &str, reply: &mut Reply) {
        // More whitespace after held whitespace decides nothing, and to search all of it again at
        // every token would take quadratic time.
        let is_undecided = self.held.ends_with(char::is_whitespace) && text.trim().is_empty();
        self.held.push_str(text);
        if is_undecided {
            return;
        }
        while let Some(next) = self.advance(reply) {
            self.stage = next;
        }
    }

    pub fn finish(&mut self, reply: &mut Reply) {
        let held = std::mem::take(&mut self.held);
        match (self.stage, &self.tools) {
            (Stage::Reasoning { .. }, _) => reply.reasoning.push_str(held.trim_end()),
            (Stage::Calls, Some(tools)) => calls::read(&held, tools, reply),
            _ => reply.content.push_str(&held),
        }
    }

    /// The next stage, or `None` if it needs more text.
    fn advance(&mut self, reply: &mut Reply) -> Option<Stage> {
        if matches!(
            self.stage,
            Stage::Reasoning { has_text: false }
                | Stage::Lead {
                    follows_reasoning: true
                }
        ) {
            self.held
                .drain(..self.held.len() - self.held.trim_start().len());
        }
        let start = self.held.trim_start();
        match (self.stage, &self.tools) {
            (Stage::Opening, _) if start.starts_with(THINK_OPEN) => {
                self.held = start[THINK_OPEN.len()..].to_owned();
                Some(Stage::Reasoning { has_text: false })
            }
            (Stage::Opening, _) => (!THINK_OPEN.starts_with(start)).then_some(Stage::Lead {
                follows_reasoning: false,
            }),
            (Stage::Reasoning { has_text: false }, _) => {
                (!start.is_empty()).then_some(Stage::Reasoning { has_text: true })
            }
            (Stage::Reasoning { .. }, _) => {
                release_before(&mut self.held, THINK_CLOSE, &mut reply.reasoning).then(|| {
                    self.held = self.held.trim_start()[THINK_CLOSE.len()..].to_owned();
                    Stage::Lead {
                        follows_reasoning: true,
                    }
                })
            }
            (
                Stage::Lead {
                    follows_reasoning: false,
                },
                None,
            ) => Some(Stage::Content),
            (Stage::Lead { .. }, _) if start.is_empty() => None,
            (Stage::Lead { .. }, Some(tools)) if tools.format.opens_bare(start) => {
                Some(Stage::Calls)
            }
            (Stage::Lead { .. }, _) => Some(Stage::Content),
            (Stage::Content, Some(tools)) => release_before(
                &mut self.held,
                tools.format.markers()[0],
                &mut reply.content,
            )
            .then_some(Stage::Calls),
            (Stage::Content, None) => {
                reply.content.push_str(self.held.drain(..).as_str());
                None
            }
            (Stage::Calls, _) => None,
        }
    }
}

/// Moves text to `out`, short of the marker, of what may be its start, and of the whitespace before either. Returns
/// whether the marker is there.
fn release_before(held: &mut String, marker: &str, out: &mut String) -> bool {
    let found = held.find(marker);
    let begun = || {
        (1..marker.len())
            .rev()
            .find(|length| held.ends_with(&marker[..*length]))
            .unwrap_or(0)
    };
    let certain = held[..found.unwrap_or_else(|| held.len() - begun())]
        .trim_end()
        .len();
    out.push_str(held.drain(..certain).as_str());
    found.is_some()
}
