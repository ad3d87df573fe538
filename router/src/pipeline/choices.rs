//! Brings each of a request's choices to its first token, one at a time as admission allows.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_protocol::Tokens;
use baton_protocol::wire::{Finish, Output};
use futures::stream::{self, BoxStream, FuturesUnordered, SelectAll, StreamExt};

use super::admission::{NextChoice, Pass, Permit};
use super::choice::{ChoiceReader, Event};
use super::echo::Echo;
use super::error::Error;
use super::generation::{CrashRecord, Generation, Opening};
use super::meter::Meter;
use super::piece_reader::PieceReader;
use super::render::RenderedPrompt;
use super::services::Services;
use crate::fleet::{Order, SharedOrder};
use crate::text::Stops;

pub type Events = BoxStream<'static, Result<Event, Error>>;

/// A request's choices, on one revision. They are numbered by prompt, and then within each.
pub struct Choices<'a> {
    pub services: &'a Arc<Services>,
    pub per_prompt: usize,
    pub prompts: &'a [RenderedPrompt],
    pub stops: &'a Stops,
    pub order: Arc<SharedOrder>,
    pub pass: &'a Pass,
    pub crashes: &'a Arc<CrashRecord>,
    pub meter: &'a Arc<Meter>,
}

pub struct StartedChoices {
    /// In the order of the choices.
    pub openings: Vec<Opening>,
    pub events: Events,
}

struct AdmittedChoice {
    index: usize,
    permit: Permit,
}

struct StartedChoice {
    index: usize,
    opening: Opening,
    events: Events,
}

impl Choices<'_> {
    fn count(&self) -> usize {
        self.prompts.len() * self.per_prompt
    }

    pub async fn start(&self) -> Result<StartedChoices, Error> {
        // The first goes alone. If the request crashes workers, it then meets one at a time.
        let count = self.count();
        let first = self.start_one(self.admit(0, count).await?).await?;
        if count == 1 {
            return Ok(StartedChoices {
                openings: vec![first.opening],
                events: first.events,
            });
        }
        // Boxed, since most requests have one choice.
        Box::pin(self.start_others(first)).await
    }

    async fn start_others(&self, first: StartedChoice) -> Result<StartedChoices, Error> {
        let count = self.count();
        let n = self.per_prompt;
        // A prompt's other choices join once its first has started, so that they find it cached.
        let mut ready: VecDeque<usize> = (1..n).chain((n..count).step_by(n)).collect();
        let mut unadmitted = count - 1;
        let mut admitting = FuturesUnordered::new();
        let mut starting = FuturesUnordered::new();
        let mut openings = vec![(first.index, first.opening)];
        // These are read meanwhile, so that a stop string ends a choice and a lost worker is
        // replaced.
        let mut running = SelectAll::from_iter([first.events]);
        let mut early_events: Vec<Option<Event>> = (0..count).map(|_| None).collect();

        while openings.len() < count {
            if admitting.is_empty()
                && let Some(index) = ready.pop_front()
            {
                admitting.push(self.admit(index, unadmitted));
                unadmitted -= 1;
            }
            tokio::select! {
                Some(admitted) = admitting.next() => starting.push(self.start_one(admitted?)),
                Some(started) = starting.next() => {
                    let StartedChoice { index, opening, events } = started?;
                    if index.is_multiple_of(n) {
                        for sibling in (index + 1..index + n).rev() {
                            ready.push_front(sibling);
                        }
                    }
                    openings.push((index, opening));
                    running.push(events);
                }
                Some(event) = running.next() => {
                    let event = event?;
                    match &mut early_events[event.choice] {
                        Some(earlier) => earlier.extend(event),
                        nothing => *nothing = Some(event),
                    }
                }
            }
        }

        openings.sort_by_key(|(index, _)| *index);
        let early_events = stream::iter(early_events.into_iter().flatten().map(Ok));
        Ok(StartedChoices {
            openings: openings.into_iter().map(|(_, opening)| opening).collect(),
            events: early_events.chain(running).boxed(),
        })
    }

    /// No engine that generates computes a prompt without drawing a token.
    fn tokens_to_draw(&self, prompt: &RenderedPrompt) -> u32 {
        if self.order.decode.embeds {
            0
        } else {
            prompt.max_tokens.max(1)
        }
    }

    async fn admit(&self, index: usize, choices_left: usize) -> Result<AdmittedChoice, Error> {
        let n = self.per_prompt;
        let prompt = &self.prompts[index / n];
        let prompt_tokens = Tokens(prompt.tokens.len());
        let is_cached = !index.is_multiple_of(n) && !self.order.decode.scores_prompt;
        let choice = NextChoice {
            eligible: self.services.fleet.eligible(
                &self.order,
                prompt_tokens,
                self.tokens_to_draw(prompt),
            ),
            tokens_to_compute: if is_cached { Tokens(1) } else { prompt_tokens },
            choices_left,
        };
        let permit = self.pass.admit(choice).await;
        Ok(AdmittedChoice {
            index,
            permit: permit.map_err(Error::overloaded)?,
        })
    }

    async fn start_one(&self, admitted: AdmittedChoice) -> Result<StartedChoice, Error> {
        let AdmittedChoice { index, permit } = admitted;
        let n = self.per_prompt;
        let prompt = &self.prompts[index / n];
        let order = Order {
            request: self.order.clone(),
            nth: (index % n) as u32,
            prompt: prompt.tokens.clone(),
            max_tokens: self.tokens_to_draw(prompt),
            resumed_tokens: 0,
            piece_lengths: Vec::new(),
        };
        let mut generation = Generation::new(
            self.services.clone(),
            order,
            self.crashes.clone(),
            self.meter.clone(),
        );
        let is_explained = index == 0;
        let opening = generation.start(permit, is_explained).await?;
        if index.is_multiple_of(n) {
            self.meter
                .count_prompt(prompt.tokens.len(), opening.cached_tokens as usize);
        }
        let reader = if self.order.decode.engine_reading.is_some() {
            Reader::OfPieces(PieceReader::new(index, self.stops, &prompt.reply))
        } else {
            let model = self.order.revision.text.clone();
            Reader::OfTokens(ChoiceReader::new(index, model, self.stops, &prompt.reply))
        };
        let running = RunningChoice {
            generation,
            reader,
            meter: self.meter.clone(),
            echo: prompt.echo.clone(),
            wants_tokens: prompt.max_tokens > 0,
        };
        Ok(StartedChoice {
            index,
            opening,
            events: running.into_events(),
        })
    }
}

enum Reader {
    OfTokens(ChoiceReader),
    /// The engine has read the tokens already.
    OfPieces(PieceReader),
}

impl Reader {
    fn read(&mut self, output: Output) -> Event {
        match self {
            Self::OfTokens(reader) => reader.read(output),
            Self::OfPieces(reader) => reader.read(output),
        }
    }
}

struct RunningChoice {
    generation: Generation,
    reader: Reader,
    meter: Arc<Meter>,
    echo: Option<Arc<Echo>>,
    wants_tokens: bool,
}

impl RunningChoice {
    fn read(&mut self, mut output: Output) -> Event {
        let scores = std::mem::take(&mut output.prompt_logprobs);
        let embedding = std::mem::take(&mut output.embedding);
        if !self.wants_tokens {
            output = Output::default();
            output.set_finish(Finish::Length);
        }
        let mut event = self.reader.read(output);
        self.meter.count_output(event.tokens.len());
        event.embedding = embedding;
        if let Some(echo) = &self.echo {
            echo.add_to(&mut event, scores);
        }
        event
    }

    /// Drops the generation with the last event, which stops the work after a stop string.
    fn into_events(self) -> Events {
        let next = async |running: Option<Box<Self>>| {
            let mut running = running?;
            let output = running.generation.next().await;
            let event = output.map(|output| running.read(output));
            let goes_on = matches!(&event, Ok(event) if event.finish.is_none());
            Some((event, goes_on.then_some(running)))
        };
        stream::unfold(Some(Box::new(self)), next).boxed()
    }
}
