//! Turns what an engine has read from one choice's tokens into events.

use baton_protocol::wire::{CallPiece, Finish, Output, Piece};

use super::choice::{Event, FinishReason, TokenLogprobs};
use super::plan::ReplyPlan;
use crate::text::{CallDelta, CallHead, Reply, StopFinder, Stops};

pub struct PieceReader {
    index: usize,
    min_tokens: usize,
    hides_reasoning: bool,
    stop_finder: StopFinder,
    /// How much more text it may have.
    bytes_left: usize,
    has_begun: bool,
    tokens: usize,
    /// Tokens that have given no text yet. They count as the kind of text that comes next.
    held_tokens: usize,
    /// The engine's numbers for the calls that have begun, in order.
    calls: Vec<u32>,
    /// What has come of a call before its name.
    unnamed: Option<CallPiece>,
}

impl PieceReader {
    pub fn new(index: usize, stops: &Stops, plan: &ReplyPlan) -> Self {
        Self {
            index,
            min_tokens: plan.min_tokens as usize,
            hides_reasoning: plan.hides_reasoning,
            stop_finder: StopFinder::new(stops),
            bytes_left: stops.max_text_bytes,
            has_begun: false,
            tokens: 0,
            held_tokens: 0,
            calls: Vec::new(),
            unnamed: None,
        }
    }

    pub fn read(&mut self, output: Output) -> Event {
        let mut finish = output.finish();
        let mut event = Event {
            choice: self.index,
            is_first: !self.has_begun,
            tokens: output.tokens,
            ..Event::default()
        };
        self.has_begun = true;

        let tokens_before = self.tokens;
        for piece in output.pieces {
            if let Some(early_finish) = self.read_piece(piece, &mut event) {
                finish = early_finish;
                event.tokens.truncate(self.tokens - tokens_before);
                break;
            }
        }
        for logprobs in output.logprobs.into_iter().take(event.tokens.len()) {
            // Only completions show an offset, and those that an engine reads have no logprobs.
            event.logprobs.push(TokenLogprobs {
                logprobs,
                text_offset: 0,
            });
        }

        if finish != Finish::None {
            self.stop_finder.finish(&mut event.reply.content);
            event.stop_string = self.stop_finder.found();
            event.finish = Some(match finish {
                Finish::Length => FinishReason::Length,
                _ if self.calls.is_empty() => FinishReason::Stop,
                _ => FinishReason::ToolCalls,
            });
        }
        event
    }

    /// Returns a finish if the piece's text ends the choice.
    fn read_piece(&mut self, piece: Piece, event: &mut Event) -> Option<Finish> {
        self.tokens += piece.tokens as usize;
        self.held_tokens += piece.tokens as usize;
        let arguments = piece.calls.iter().map(|call| call.arguments.len());
        let bytes = piece.reasoning.len() + piece.content.len() + arguments.sum::<usize>();
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
        if !piece.reasoning.is_empty() {
            event.reasoning_tokens += self.held_tokens;
        }
        if bytes > 0 {
            self.held_tokens = 0;
        }

        let mut reply = Reply {
            content: piece.content,
            ..Reply::default()
        };
        if !self.hides_reasoning {
            reply.reasoning = piece.reasoning;
        }
        let has_stopped =
            self.tokens > self.min_tokens && self.stop_finder.filter(&mut reply.content, 0);
        if !has_stopped {
            let calls = piece.calls.into_iter();
            reply.calls = calls.filter_map(|call| self.read_call(call)).collect();
        }
        event.reply.extend(reply);
        if has_stopped {
            Some(Finish::EndToken)
        } else if self.bytes_left == 0 {
            Some(Finish::Length)
        } else {
            None
        }
    }

    /// Clients number calls from 0, and need the name in the first delta.
    fn read_call(&mut self, mut piece: CallPiece) -> Option<CallDelta> {
        if let Some(index) = self.calls.iter().rposition(|call| *call == piece.index) {
            return (!piece.arguments.is_empty()).then_some(CallDelta {
                index,
                head: None,
                arguments: piece.arguments,
            });
        }
        if let Some(earlier) = self.unnamed.take_if(|earlier| earlier.index == piece.index) {
            piece.arguments.insert_str(0, &earlier.arguments);
            if piece.id.is_empty() {
                piece.id = earlier.id;
            }
        }
        if piece.name.is_empty() {
            self.unnamed = Some(piece);
            return None;
        }
        self.calls.push(piece.index);
        Some(CallDelta {
            index: self.calls.len() - 1,
            head: Some(CallHead {
                id: Some(piece.id).filter(|id| !id.is_empty()),
                name: piece.name,
            }),
            arguments: piece.arguments,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(reasoning: &str, content: &str) -> Piece {
        Piece {
            tokens: 1,
            reasoning: reasoning.into(),
            content: content.into(),
            calls: Vec::new(),
        }
    }

    fn call(id: &str, name: &str, arguments: &str) -> Piece {
        let call = CallPiece {
            index: 3,
            id: id.into(),
            name: name.into(),
            arguments: arguments.into(),
        };
        Piece {
            calls: vec![call],
            ..text("", "")
        }
    }

    /// The same for every way of batching the pieces.
    fn read(pieces: &[Piece], stop: &str) -> Event {
        let stops = Stops::new(&[stop.into()], 1000);
        let read_in_batches = |size| {
            let mut reader = PieceReader::new(0, &stops, &ReplyPlan::default());
            let mut batches = pieces.chunks(size);
            let mut whole = Event::default();
            while whole.finish.is_none() {
                let batch = batches.next().unwrap_or_default();
                let mut output = Output {
                    tokens: vec![7; batch.len()],
                    pieces: batch.to_vec(),
                    ..Output::default()
                };
                if batch.is_empty() {
                    output.set_finish(Finish::EndToken);
                }
                whole.extend(reader.read(output));
            }
            whole
        };
        let whole = read_in_batches(1);
        for size in 2..=pieces.len() {
            assert_eq!(read_in_batches(size), whole);
        }
        whole
    }

    #[test]
    fn a_stop_string_ends_the_answer_but_not_the_reasoning() {
        let pieces = [
            text("", ""),
            text("STOP", ""),
            text("", "Go S"),
            text("", "TOP"),
            text("", "more"),
        ];
        let whole = read(&pieces, "STOP");
        assert_eq!(whole.reply.reasoning, "STOP");
        assert_eq!(whole.reply.content, "Go ");
        assert_eq!((whole.tokens.len(), whole.reasoning_tokens), (4, 2));
        assert_eq!(whole.finish, Some(FinishReason::Stop));
    }

    #[test]
    fn a_call_begins_with_its_name_whatever_came_before() {
        let pieces = [
            call("a", "", "{"),
            call("", "f", "\""),
            call("", "f", "\"}"),
        ];
        let whole = read(&pieces, "");
        let expected = CallDelta {
            index: 0,
            head: Some(CallHead {
                id: Some("a".into()),
                name: "f".into(),
            }),
            arguments: "{\"\"}".into(),
        };
        assert_eq!(whole.reply.calls, [expected]);
        assert_eq!(whole.finish, Some(FinishReason::ToolCalls));
    }
}
