//! Turns one choice's tokens into text, reasoning and tool calls.

use std::sync::Arc;

use baton_protocol::wire::{Finish, Logprobs, Output};

use super::echo::{PromptToken, starts_character};
use super::plan::ReplyPlan;
use crate::text::{Reply, ReplyReader, StopFinder, Stops, TextDecoder, TextModel};

/// What a choice has gained. A whole choice is the sum of its events.
#[derive(Debug, Default, PartialEq)]
pub struct Event {
    /// Choices are numbered by prompt, and then within each prompt.
    pub choice: usize,
    pub is_first: bool,
    pub reply: Reply,
    /// In the first event of a choice that echoes its prompt with log-probabilities.
    pub prompt: Vec<PromptToken>,
    pub tokens: Vec<u32>,
    /// How many of them are reasoning.
    pub reasoning_tokens: usize,
    /// One per token, if they were asked for.
    pub logprobs: Vec<TokenLogprobs>,
    /// In the only event of a prompt that is embedded.
    pub embedding: Vec<f32>,
    /// In a choice's last event.
    pub finish: Option<FinishReason>,
    /// The one that has ended the choice, if any has.
    pub stop_string: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct TokenLogprobs {
    pub logprobs: Logprobs,
    /// Where the token is in the choice's text, in characters.
    pub text_offset: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// The same, after calls.
    ToolCalls,
    Length,
}

impl Event {
    /// A first event with nothing in it.
    pub fn opening(choice: usize) -> Self {
        Self {
            choice,
            is_first: true,
            ..Self::default()
        }
    }

    /// Of an answer that shows it.
    pub fn least_bytes(&self) -> usize {
        self.tokens.len().max(self.reply.content.len()) + self.prompt.len() + self.embedding.len()
    }

    pub fn extend(&mut self, later: Self) {
        self.reply.extend(later.reply);
        self.prompt.extend(later.prompt);
        self.reasoning_tokens += later.reasoning_tokens;
        self.tokens.extend(later.tokens);
        self.logprobs.extend(later.logprobs);
        self.embedding.extend(later.embedding);
        self.finish = later.finish;
        self.stop_string = later.stop_string;
    }
}

pub struct ChoiceReader {
    index: usize,
    model: Arc<TextModel>,
    plan: ReplyPlan,
    decoder: TextDecoder,
    reader: ReplyReader,
    stop_finder: StopFinder,
    has_begun: bool,
    /// Whether a stop string has ended it.
    has_stopped: bool,
    tokens: u32,
    characters: usize,
    /// How much more text it may have.
    bytes_left: usize,
    /// Between the decoder and the reader. It is kept for its capacity.
    text: String,
}

impl ChoiceReader {
    pub fn new(index: usize, model: Arc<TextModel>, stops: &Stops, plan: &ReplyPlan) -> Self {
        Self {
            index,
            model,
            plan: plan.clone(),
            decoder: TextDecoder::default(),
            reader: ReplyReader::new(plan.reading.clone()),
            stop_finder: StopFinder::new(stops),
            has_begun: false,
            has_stopped: false,
            tokens: 0,
            characters: 0,
            bytes_left: stops.max_text_bytes,
            text: String::new(),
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

        // An end token is counted, but not shown.
        let shown = match finish {
            Finish::EndToken => event.tokens.len().saturating_sub(1),
            _ => event.tokens.len(),
        };
        // A token at a time, so that usage does not depend on how outputs were batched.
        let mut logprobs = output.logprobs.into_iter();
        for position in 0..event.tokens.len() {
            if let Some(logprobs) = logprobs.next() {
                event.logprobs.push(TokenLogprobs {
                    logprobs,
                    text_offset: self.characters,
                });
            }
            if position < shown
                && let Some(early_finish) = self.read_token(event.tokens[position], &mut event)
            {
                finish = early_finish;
                event.tokens.truncate(position + 1);
                break;
            }
        }

        if finish != Finish::None {
            event.finish = Some(self.finish(finish == Finish::Length, &mut event.reply));
            event.stop_string = self.stop_finder.found();
        }
        if self.plan.hides_reasoning {
            event.reply.reasoning.clear();
        }
        event
    }

    /// Returns a finish if the token's text ends the choice.
    fn read_token(&mut self, token: u32, event: &mut Event) -> Option<Finish> {
        self.tokens += 1;
        let was_in_reasoning = self.reader.is_in_reasoning();
        let reply = &mut event.reply;
        let earlier_content = reply.content.len();

        let mut bytes = self.model.vocabulary.bytes(token);
        let mut marker_token = None;
        let name;
        if bytes.is_empty() && self.plan.skips_special_tokens {
            marker_token = self.plan.reading.special_token(token);
            bytes = marker_token.unwrap_or_default().as_bytes();
        } else if bytes.is_empty() {
            name = self.model.encoder.token_name(token).unwrap_or_default();
            bytes = name.as_bytes();
        }
        self.characters += bytes.iter().filter(|byte| starts_character(**byte)).count();
        self.bytes_left = self.bytes_left.saturating_sub(bytes.len());
        self.decoder.push(bytes, &mut self.text);
        if marker_token.is_some() {
            self.reader.push_special_token(&self.text, reply);
        } else {
            self.reader.push(&self.text, reply);
        }
        self.text.clear();

        if was_in_reasoning && self.reader.is_in_reasoning() {
            event.reasoning_tokens += 1;
        }
        self.find_stop(&mut reply.content, earlier_content);
        if self.has_stopped {
            Some(Finish::EndToken)
        } else if self.bytes_left == 0 {
            Some(Finish::Length)
        } else {
            None
        }
    }

    fn find_stop(&mut self, content: &mut String, from: usize) {
        self.has_stopped =
            self.tokens > self.plan.min_tokens && self.stop_finder.filter(content, from);
    }

    /// `is_cut` says that a limit has ended the choice.
    fn finish(&mut self, is_cut: bool, reply: &mut Reply) -> FinishReason {
        if !self.has_stopped {
            let earlier_content = reply.content.len();
            self.decoder.finish(&mut self.text);
            self.reader.push(&self.text, reply);
            self.reader.finish(is_cut, reply);
            self.find_stop(&mut reply.content, earlier_content);
            self.stop_finder.finish(&mut reply.content);
        }
        if is_cut && !self.has_stopped {
            FinishReason::Length
        } else if self.reader.has_calls() {
            FinishReason::ToolCalls
        } else {
            FinishReason::Stop
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_protocol::wire::TextFiles;
    use serde_json::{Map, Value, json};

    use super::*;
    use crate::text::{CallDelta, CallHead, ExpectedCalls, Functions, Reading, Start};

    /// An answer, and in the same order the whole vocabulary. One character takes two tokens.
    const WORDS: [&str; 13] = [
        "[THINK]",
        "hm",
        "[/THINK]",
        "<0xC3>",
        "<0xA9>",
        "[TOOL_CALLS]",
        "f",
        "[ARGS]",
        "{}",
        "<other>",
        "ST",
        "OP",
        "!",
    ];
    const SPECIAL: [&str; 5] = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<other>"];

    fn model() -> Arc<TextModel> {
        let mut vocab = Map::new();
        let mut added = Vec::new();
        for (id, word) in WORDS.into_iter().enumerate() {
            vocab.insert(word.into(), id.into());
            if SPECIAL.contains(&word) {
                added.push(json!({
                    "id": id, "content": word, "special": true,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            }
        }
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "added_tokens": added,
            "decoder": {"type": "ByteFallback"},
        });
        let files = TextFiles {
            tokenizer_json: tokenizer.to_string(),
            reply_format: "mistral".into(),
            ..TextFiles::default()
        };
        Arc::new(TextModel::new(&files).unwrap())
    }

    fn plan(model: &TextModel) -> ReplyPlan {
        let replies = &model.replies;
        let syntax = replies.calls.unwrap();
        let calls = ExpectedCalls {
            syntax,
            functions: Functions::new([("f", &Value::Null)], syntax),
            parallel: true,
        };
        let tokens = replies.marker_tokens();
        ReplyPlan {
            reading: Arc::new(Reading::new(
                replies.framing,
                Start::Open,
                Some(calls),
                tokens,
            )),
            ..ReplyPlan::default()
        }
    }

    /// These words and an end token, in one output.
    fn read(words: &[&str], stop: &str, change: impl FnOnce(&mut ReplyPlan)) -> Event {
        let model = model();
        let mut plan = plan(&model);
        change(&mut plan);
        let id = |word| WORDS.iter().position(|known| known == word).unwrap() as u32;
        let output = Output {
            tokens: words.iter().map(id).chain([0]).collect(),
            finish: Finish::EndToken.into(),
            ..Output::default()
        };
        ChoiceReader::new(0, model, &Stops::new(&[stop.into()], 1000), &plan).read(output)
    }

    #[test]
    fn a_stop_string_ends_the_content_but_not_the_reasoning() {
        let words = ["[THINK]", "ST", "OP", "[/THINK]", "hm", "ST", "OP", "!"];
        let whole = read(&words, "STOP", |_| {});
        assert_eq!(whole.reply.reasoning, "STOP");
        assert_eq!(whole.reply.content, "hm");
        assert_eq!((whole.tokens.len(), whole.reasoning_tokens), (7, 2));

        let hidden = read(&words, "STOP", |plan| plan.hides_reasoning = true);
        assert_eq!(hidden.reply.reasoning, "");
        assert_eq!(hidden.reply.content, "hm");
        assert_eq!(hidden.reasoning_tokens, 2);
    }

    #[test]
    fn no_stop_string_counts_within_the_least_number_of_tokens() {
        let whole = read(&["hm", "!", "!", "hm"], "!", |plan| plan.min_tokens = 2);
        assert_eq!(whole.reply.content, "hm!");
        assert_eq!(whole.tokens.len(), 3);
    }

    #[test]
    fn special_tokens_that_mark_nothing_are_shown_only_on_request() {
        let words = ["[THINK]", "f", "[/THINK]", "hm", "<other>", "[ARGS]", "!"];
        assert_eq!(read(&words, "", |_| {}).reply.content, "hm!");
        let shown = read(&words, "", |plan| plan.skips_special_tokens = false);
        assert_eq!(shown.reply.reasoning, "f");
        assert_eq!(shown.reply.content, "hm<other>[ARGS]!");
    }

    #[test]
    fn every_way_of_batching_tokens_gives_the_same_answer() {
        let model = model();
        let plan = plan(&model);
        let stops = Stops::new(&["STOP".into()], 1000);
        let expected = Reply {
            reasoning: "hm".into(),
            content: "é".into(),
            calls: vec![CallDelta {
                index: 0,
                head: Some(CallHead {
                    id: None,
                    name: "f".into(),
                }),
                arguments: "{}".into(),
            }],
        };
        let tokens = Vec::from_iter(0..WORDS.len() as u32);
        // Bit `n` says whether a batch ends with token `n`.
        for cuts in 0..1u32 << (WORDS.len() - 1) {
            let mut reader = ChoiceReader::new(0, model.clone(), &stops, &plan);
            let mut batches = tokens.split_inclusive(|token| cuts & (1 << token) != 0);
            let mut whole = Event::default();
            while whole.finish.is_none() {
                whole.extend(reader.read(Output {
                    tokens: batches.next().unwrap().to_vec(),
                    ..Output::default()
                }));
            }
            assert_eq!(whole.reply, expected);
            assert_eq!(whole.tokens.len(), 12);
            assert_eq!(whole.finish, Some(FinishReason::ToolCalls));
        }
    }
}
