//! Arranges a reply as a list of sections, each of which is reasoning, text or one call. Responses
//! calls them items, and Messages calls them blocks.

use std::ops::Range;

use crate::text::{CallDelta, CallHead, Reply};

/// Mistral's templates refuse a call whose id has any other length.
const CALL_ID_LENGTH: usize = 9;

#[derive(Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Debug)]
pub struct Section {
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
}

/// Each names a section by its index.
#[derive(Debug, PartialEq)]
pub enum Change {
    Opened(usize),
    Grew(usize, Range<usize>),
    Closed(usize),
}

#[derive(Default)]
pub struct Sections {
    pub all: Vec<Section>,
    /// The section of each call.
    of_calls: Vec<usize>,
    changes: Vec<Change>,
}

impl Sections {
    /// The last section stays open.
    pub fn add(&mut self, reply: Reply) -> Vec<Change> {
        let mut calls = reply.calls.into_iter().peekable();
        // The end of a call comes before any text that has arrived with it.
        while let Some(rest) = calls.next_if(|call| call.head.is_none()) {
            self.add_call(rest);
        }
        for (kind, text) in [
            (Kind::Reasoning, reply.reasoning),
            (Kind::Text, reply.content),
        ] {
            if text.is_empty() {
                continue;
            }
            if self.all.last().is_none_or(|last| last.kind != kind) {
                self.open(kind);
            }
            self.grow(self.all.len() - 1, &text);
        }
        for call in calls {
            self.add_call(call);
        }
        std::mem::take(&mut self.changes)
    }

    /// Closes the last section, if there is any.
    pub fn end(&self) -> Option<Change> {
        self.all.len().checked_sub(1).map(Change::Closed)
    }

    fn add_call(&mut self, call: CallDelta) {
        if let Some(head) = call.head {
            self.of_calls.push(self.all.len());
            self.open(Kind::Call {
                id: call_id(&head),
                name: head.name,
            });
        }
        if !call.arguments.is_empty() {
            self.grow(self.of_calls[call.index], &call.arguments);
        }
    }

    fn open(&mut self, kind: Kind) {
        self.changes.extend(self.end());
        self.changes.push(Change::Opened(self.all.len()));
        let text = String::new();
        self.all.push(Section { kind, text });
    }

    fn grow(&mut self, index: usize, more: &str) {
        let text = &mut self.all[index].text;
        let start = text.len();
        text.push_str(more);
        self.changes.push(Change::Grew(index, start..text.len()));
    }
}

pub fn call_id(head: &CallHead) -> String {
    let letters = std::iter::repeat_with(fastrand::alphanumeric);
    let draw = || letters.take(CALL_ID_LENGTH).collect();
    head.id.clone().unwrap_or_else(draw)
}

#[cfg(test)]
mod tests {
    use super::Change::{Closed, Grew, Opened};
    use super::*;

    fn call(index: usize, name: Option<&str>, arguments: &str) -> CallDelta {
        let head = name.map(|name| CallHead {
            id: None,
            name: name.into(),
        });
        CallDelta {
            index,
            head,
            arguments: arguments.into(),
        }
    }

    #[test]
    fn a_call_is_whole_before_what_follows_it_opens() {
        let mut sections = Sections::default();
        let first = sections.add(Reply {
            reasoning: "so".into(),
            calls: vec![call(0, Some("f"), "{")],
            ..Reply::default()
        });
        let expected = [
            Opened(0),
            Grew(0, 0..2),
            Closed(0),
            Opened(1),
            Grew(1, 0..1),
        ];
        assert_eq!(first, expected);
        let second = sections.add(Reply {
            content: "and".into(),
            calls: vec![call(0, None, "}"), call(1, Some("g"), "")],
            ..Reply::default()
        });
        let expected = [
            Grew(1, 1..2),
            Closed(1),
            Opened(2),
            Grew(2, 0..3),
            Closed(2),
            Opened(3),
        ];
        assert_eq!(second, expected);
        assert_eq!(sections.all[1].text, "{}");
        assert_eq!(sections.end(), Some(Closed(3)));
    }
}
