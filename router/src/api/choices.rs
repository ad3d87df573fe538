//! Brings each of a request's choices to its first token, one at a time as admission allows.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_protocol::Tokens;
use futures::stream::{self, BoxStream, FuturesUnordered, SelectAll, StreamExt};

use super::ApiError;
use super::answer::{Choice, Piece};
use super::prompt::Encoded;
use super::request::Request;
use crate::App;
use crate::admission::{NextChoice, Pass, Permit};
use crate::fleet::{Order, SharedOrder};
use crate::generation::{CrashRecord, Generation, Opening, Unserved};

pub type Pieces = BoxStream<'static, Result<Piece, Unserved>>;

/// A request's choices, on one revision. They are numbered by prompt, and then from 0 to `n`.
pub struct Choices<'a> {
    pub app: &'a Arc<App>,
    pub request: &'a Request,
    pub prompts: &'a [Encoded],
    pub order: Arc<SharedOrder>,
    pub pass: &'a Pass,
    pub crashes: &'a Arc<CrashRecord>,
}

pub struct StartedChoices {
    /// In the order of the choices.
    pub openings: Vec<Opening>,
    pub pieces: Pieces,
}

struct AdmittedChoice {
    index: usize,
    permit: Permit,
}

struct StartedChoice {
    index: usize,
    opening: Opening,
    pieces: Pieces,
}

impl Choices<'_> {
    pub async fn start(&self) -> Result<StartedChoices, ApiError> {
        // The first goes alone. If the request crashes workers, it then meets one at a time.
        let count = self.request.choices();
        let first = self.start_one(self.admit(0, count).await?).await?;
        if count == 1 {
            return Ok(StartedChoices {
                openings: vec![first.opening],
                pieces: first.pieces,
            });
        }
        // Boxed, since most requests have one choice.
        Box::pin(self.start_others(first)).await
    }

    async fn start_others(&self, first: StartedChoice) -> Result<StartedChoices, ApiError> {
        let count = self.request.choices();
        let n = self.request.n as usize;
        // A prompt's other choices join once its first has started, so that they find it cached.
        let mut ready: VecDeque<usize> = (1..n).chain((n..count).step_by(n)).collect();
        let mut unadmitted = count - 1;
        let mut admitting = FuturesUnordered::new();
        let mut starting = FuturesUnordered::new();
        let mut openings = vec![(first.index, first.opening)];
        // These are read meanwhile, so that a stop string ends a choice and a lost worker is
        // replaced.
        let mut running = SelectAll::from_iter([first.pieces]);
        let mut early_pieces: Vec<Option<Piece>> = (0..count).map(|_| None).collect();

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
                    let StartedChoice { index, opening, pieces } = started?;
                    if index.is_multiple_of(n) {
                        for sibling in (index + 1..index + n).rev() {
                            ready.push_front(sibling);
                        }
                    }
                    openings.push((index, opening));
                    running.push(pieces);
                }
                Some(piece) = running.next() => {
                    let piece = piece?;
                    match &mut early_pieces[piece.index] {
                        Some(earlier) => earlier.extend(piece),
                        nothing => *nothing = Some(piece),
                    }
                }
            }
        }

        openings.sort_by_key(|(index, _)| *index);
        let early_pieces = stream::iter(early_pieces.into_iter().flatten().map(Ok));
        Ok(StartedChoices {
            openings: openings.into_iter().map(|(_, opening)| opening).collect(),
            pieces: early_pieces.chain(running).boxed(),
        })
    }

    async fn admit(&self, index: usize, choices_left: usize) -> Result<AdmittedChoice, ApiError> {
        let n = self.request.n as usize;
        let prompt = &self.prompts[index / n];
        let prompt_tokens = Tokens(prompt.tokens.len());
        let is_cached = !index.is_multiple_of(n);
        let choice = NextChoice {
            eligible: self
                .app
                .fleet
                .eligible(&self.order, prompt_tokens, prompt.max_tokens),
            tokens_to_compute: if is_cached { Tokens(1) } else { prompt_tokens },
            choices_left,
        };
        let permit = self.pass.admit(choice).await;
        Ok(AdmittedChoice {
            index,
            permit: permit.map_err(ApiError::overloaded)?,
        })
    }

    async fn start_one(&self, admitted: AdmittedChoice) -> Result<StartedChoice, Unserved> {
        let AdmittedChoice { index, permit } = admitted;
        let n = self.request.n as usize;
        let prompt = &self.prompts[index / n];
        let order = Order {
            request: self.order.clone(),
            nth: (index % n) as u32,
            prompt: prompt.tokens.clone(),
            max_tokens: prompt.max_tokens,
            resumed_tokens: 0,
        };
        let mut generation = Generation::new(self.app.clone(), order, self.crashes.clone());
        let is_explained = index == 0;
        let opening = generation.start(permit, is_explained).await?;
        let choice = Choice::new(
            index,
            self.order.revision.text.clone(),
            self.request.stops.clone(),
            prompt.expectation.clone(),
        );
        Ok(StartedChoice {
            index,
            opening,
            pieces: RunningChoice { generation, choice }.into_pieces(),
        })
    }
}

struct RunningChoice {
    generation: Generation,
    choice: Choice,
}

impl RunningChoice {
    /// Drops the generation with the last piece, which stops the work after a stop string.
    fn into_pieces(self) -> Pieces {
        let next = async |running: Option<Box<Self>>| {
            let mut running = running?;
            let output = running.generation.next().await;
            let piece = output.map(|output| running.choice.absorb(output));
            let goes_on = matches!(&piece, Ok(piece) if piece.finish_reason.is_none());
            Some((piece, goes_on.then_some(running)))
        };
        stream::unfold(Some(Box::new(self)), next).boxed()
    }
}
