//! An answer under way, as a dialect reads it.

use std::sync::Arc;

use futures::StreamExt;
use tracing::Span;

use super::admission::Pass;
use super::choice::Event;
use super::choices::{Events, StartedChoices};
use super::error::Error;
use super::render::RenderedPrompt;
use crate::fleet::Revision;

/// Every choice has its first token by now. Dropping it ends the work on the workers.
pub struct Answer {
    pub summary: Summary,
    /// `None` once every choice has finished, or one has failed.
    running: Option<Running>,
}

/// What is known of an answer apart from its choices.
pub struct Summary {
    pub request_id: String,
    /// As the client named it, which may be an adapter.
    pub model: String,
    /// When it began, in seconds since 1970.
    pub created: i64,
    pub revision: Arc<Revision>,
    /// The token ids of each prompt.
    pub prompts: Vec<Vec<u32>>,
    /// The worker that gave the first choice its first token.
    pub decode_worker: String,
    /// That worker's.
    pub pool: String,
    /// The worker that computed that choice's prompt, if it was another.
    pub prefill_worker: Option<String>,
    /// Up to the last event that has been read.
    pub usage: Usage,
}

/// In tokens. A prompt counts once, however many choices it has.
#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    /// The part of `prompt` that no worker computed for this request.
    pub cached: usize,
    pub output: usize,
    /// The part of `output` that is reasoning.
    pub reasoning: usize,
}

struct Running {
    events: Events,
    unfinished_choices: usize,
    /// The request counts as demand, and its span lasts, until its answer ends.
    _pass: Pass,
    _span: Span,
}

impl Answer {
    pub(super) fn new(
        request_id: String,
        model: String,
        revision: Arc<Revision>,
        prompts: Vec<RenderedPrompt>,
        started: StartedChoices,
        pass: Pass,
    ) -> Self {
        let StartedChoices {
            mut openings,
            events,
        } = started;
        let choices = openings.len();
        let mut usage = Usage::default();
        let first_of_each_prompt = openings.iter().step_by(choices / prompts.len());
        for (prompt, opening) in prompts.iter().zip(first_of_each_prompt) {
            usage.prompt += prompt.tokens.len();
            usage.cached += prompt.tokens.len().min(opening.cached_tokens as usize);
        }
        let first = openings.swap_remove(0);
        Self {
            summary: Summary {
                request_id,
                model,
                created: jiff::Timestamp::now().as_second(),
                revision,
                prompts: prompts.into_iter().map(|prompt| prompt.tokens).collect(),
                decode_worker: first.decode_worker,
                pool: first.pool,
                prefill_worker: first.prefill_worker,
                usage,
            },
            running: Some(Running {
                events,
                unfinished_choices: choices,
                _pass: pass,
                _span: Span::current(),
            }),
        }
    }

    /// The next event of any choice. `None` follows the last one, and follows an error.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        let running = self.running.as_mut()?;
        let next = running.events.next().await;
        if let Some(Ok(event)) = &next {
            self.summary.usage.output += event.tokens.len();
            self.summary.usage.reasoning += event.reasoning_tokens;
            if event.finish.is_some() {
                running.unfinished_choices -= 1;
            }
            if running.unfinished_choices > 0 {
                return next;
            }
        }
        self.running = None;
        next
    }

    /// Whether [`Self::next`] has no more to give.
    pub fn has_ended(&self) -> bool {
        self.running.is_none()
    }

    /// In the place of [`Self::next`]: waits for the end, and gives each choice as one event.
    pub async fn whole_choices(&mut self) -> Result<Vec<Event>, Error> {
        let choices = self
            .running
            .as_ref()
            .map_or(0, |running| running.unfinished_choices);
        let mut wholes: Vec<_> = (0..choices).map(Event::opening).collect();
        while let Some(event) = self.next().await.transpose()? {
            wholes[event.choice].extend(event);
        }
        Ok(wholes)
    }
}
