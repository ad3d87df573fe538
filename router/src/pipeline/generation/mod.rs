//! One choice's tokens. The router keeps them, so that another worker can go on from any of them.

mod crashes;
mod setbacks;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::Tokens;
use baton_protocol::wire::{Finish, Output};
use tracing::Span;

use self::crashes::Crash;
pub use self::crashes::CrashRecord;
use self::setbacks::Setbacks;
use super::admission::Permit;
use super::error::{Error, ErrorKind};
use super::meter::Meter;
use super::services::Services;
use crate::explain::{Explanation, Outcomes};
use crate::fleet::{Assignment, Attempt, Dispatch, Order, Session, Unplaced};
use crate::metrics::{StreamMetrics, TakeoverCause};

/// How long a request that has lost its worker waits for another.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(10);
pub const WORKER_POLL: Duration = Duration::from_millis(50);

pub struct Generation {
    services: Arc<Services>,
    /// Its prompt grows, and its allowance shrinks, with every token.
    order: Order,
    /// `None` between two workers.
    dispatch: Option<Dispatch>,
    /// Outputs as the client should see them.
    unread: VecDeque<Output>,
    setbacks: Setbacks,
    /// The answer has filled its last worker's context, and needs a worker with a longer one.
    has_outgrown_worker: bool,
    crashes: Arc<CrashRecord>,
    /// A worker has crashed under it, and it has had no token yet.
    is_suspect: bool,
    /// What the first worker to fail had been expected to find. A later one also finds what was
    /// computed meanwhile.
    reuse_limit: Option<u32>,
    meter: Arc<Meter>,
    /// Those of its present worker's pool, once it has had a worker.
    metrics: Option<StreamMetrics>,
    span: Span,
}

/// What is known once the first token has come.
pub struct Opening {
    pub cached_tokens: u32,
    pub decode_worker: String,
    pub pool: String,
    pub prefill_worker: Option<String>,
}

impl Generation {
    pub fn new(
        services: Arc<Services>,
        order: Order,
        crashes: Arc<CrashRecord>,
        meter: Arc<Meter>,
    ) -> Self {
        if !order.request.standing.is_batch {
            meter.hold_to_targets();
        }
        Self {
            meter,
            metrics: None,
            services,
            order,
            dispatch: None,
            unread: VecDeque::new(),
            setbacks: Setbacks::default(),
            has_outgrown_worker: false,
            crashes,
            is_suspect: false,
            reuse_limit: None,
            span: Span::current(),
        }
    }

    /// Waits for the first token, so that a failure can still be answered with a status.
    pub async fn start(
        &mut self,
        mut permit: Permit,
        is_explained: bool,
    ) -> Result<Opening, Error> {
        loop {
            let mut dispatch = self.place().await?;
            let reused = dispatch.decision.expected_reuse() as usize;
            permit.reduce_to(Tokens(self.order.prompt.len() - reused));
            let output = self.first_output(&mut dispatch).await?;
            let has_ended = matches!(output.finish(), Finish::EndToken | Finish::Length);
            if has_ended || !output.tokens.is_empty() {
                let opening = self.open(&output, &mut dispatch, is_explained);
                self.dispatch = Some(dispatch);
                self.record(output)?;
                return Ok(opening);
            }
            let session = dispatch.decode.session().clone();
            self.dispatch = Some(dispatch);
            self.record(output)?;
            self.note_if_crashed(&session)?;
        }
    }

    /// More tokens, a finish or both. Not to be called after an output that has a finish.
    pub async fn next(&mut self) -> Result<Output, Error> {
        loop {
            if let Some(output) = self.unread.pop_front() {
                return Ok(output);
            }
            match &self.dispatch {
                Some(dispatch) => {
                    let output = dispatch.decode.next().await;
                    self.record(output)?;
                }
                // Boxed, since few streams ever need it.
                None => match Box::pin(self.place()).await {
                    Ok(dispatch) => self.dispatch = Some(dispatch),
                    Err(_) if self.has_outgrown_worker => return Ok(bare_finish(Finish::Length)),
                    Err(error) => return Err(error),
                },
            }
        }
    }

    /// The decode worker's first output that has a token or a finish. Meanwhile it watches for
    /// crashes.
    async fn first_output(&mut self, dispatch: &mut Dispatch) -> Result<Output, Error> {
        let mut is_prefilled = false;
        let mut probed_for = None;
        loop {
            let prefill = dispatch.prefill.as_ref().filter(|_| !is_prefilled);
            tokio::select! {
                biased;
                output = dispatch.decode.next() => {
                    if !output.tokens.is_empty() || output.finish() != Finish::None {
                        return Ok(output);
                    }
                }
                Some(finish) = next_finish(prefill) => {
                    if finish == Finish::Prefilled {
                        is_prefilled = true;
                    } else if let Some(failed) = dispatch.prefill.take() {
                        // The decode worker computes the rest of the prompt by itself.
                        self.note_if_crashed(failed.session())?;
                    }
                }
                noticed = self.crashes.suspected_after(probed_for) => {
                    // From now on, these workers cannot have died together with that one.
                    probed_for = Some(noticed);
                    dispatch.decode.session().probe(noticed).await;
                    if let Some(prefill) = prefill {
                        prefill.session().probe(noticed).await;
                    }
                }
            }
        }
    }

    fn note_if_crashed(&mut self, session: &Session) -> Result<(), Error> {
        if !session.has_crashed() {
            return Ok(());
        }
        let crash = Crash {
            worker_id: &session.worker_id,
            last_seen_alive: session.last_seen_alive(),
            noticed: Instant::now(),
            makes_a_suspect: !self.is_suspect,
        };
        self.is_suspect = true;
        self.crashes.add(&crash).map_err(|message| {
            tracing::warn!(parent: &self.span, "{message}");
            Error::new(ErrorKind::CrashesWorkers, message)
        })
    }

    /// Accounts for the prompt, once the first output has come.
    fn open(&mut self, first: &Output, dispatch: &mut Dispatch, is_explained: bool) -> Opening {
        if self.is_suspect {
            self.is_suspect = false;
            self.crashes.clear_suspect();
        }
        let request = &self.order.request;
        let prompt_tokens = self.order.prompt.len() as u32;
        let pool = dispatch.decode.session().pool.clone();
        let decision = &mut dispatch.decision;
        let tokens = Outcomes::of(prompt_tokens, decision, first);
        self.services
            .metrics
            .count_prompt(&request.revision.model, &pool, &tokens);
        if is_explained {
            let explanation = Explanation {
                request_id: request.request_id.clone(),
                model: request.revision.model.clone(),
                prompt_tokens,
                basis: decision.basis.to_owned(),
                placement_microseconds: decision.took.as_secs_f64() * 1e6,
                candidates: std::mem::take(&mut decision.considered),
                tokens,
                tenant: request.scope.tenant.clone(),
                pool: pool.clone(),
                revision: request.revision.name.clone(),
                reasons: request.steering.reasons.clone(),
                usage: None,
            };
            self.services
                .explanations
                .keep(explanation, self.meter.usage.clone());
        }

        // Its blocks have been handed over by now, so this releases its lease.
        let prefill_worker = dispatch
            .prefill
            .take()
            .filter(|prefill| !prefill.has_failed())
            .map(|prefill| prefill.session().worker_id.clone());
        let decode_worker = dispatch.decode.session().worker_id.clone();
        tracing::debug!(decode_worker, prefill_worker, prompt_tokens, "first token");
        let reused = first.reuse.unwrap_or_default().total();
        Opening {
            cached_tokens: self.reuse_limit.map_or(reused, |limit| reused.min(limit)),
            decode_worker,
            pool,
            prefill_worker,
        }
    }

    /// Takes in an output of the present worker, and leaves that worker if it cannot go on.
    fn record(&mut self, mut output: Output) -> Result<(), Error> {
        if !output.tokens.is_empty() {
            let is_unscored = output.prompt_logprobs.len() + 1 != self.order.prompt.len();
            if self.order.scores_prompt() && is_unscored {
                let message = "The engine did not score every token of the prompt.";
                return Err(Error::new(ErrorKind::Internal, message));
            }
            self.order.advance(&output);
            if let Some(metrics) = &mut self.metrics {
                metrics.count_tokens(output.tokens.len() as u32);
            }
            self.setbacks.note_token();
            self.has_outgrown_worker = false;
            if let Some(dispatch) = &mut self.dispatch {
                dispatch.prefill = None;
            }
        }
        let finish = match output.finish() {
            Finish::None => Finish::None,
            Finish::EndToken => Finish::EndToken,
            Finish::Invalid => {
                let message = format!("The engine refused the request: {}.", output.error);
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            _ if self.order.max_tokens == 0 && self.order.resumed_tokens > 0 => Finish::Length,
            Finish::Length if self.has_filled_shorter_context() => {
                self.dispatch = None;
                self.has_outgrown_worker = true;
                Finish::None
            }
            Finish::Length => Finish::Length,
            Finish::Refused | Finish::Leaving | Finish::Prefilled => {
                self.leave_worker(&output);
                Finish::None
            }
        };

        // An end token is not shown. A finish that came with no token may have been merged into an
        // earlier output, whose last token must still be.
        let end_tokens = &self.order.request.decode.end_tokens;
        let is_merged = finish == Finish::EndToken
            && output
                .tokens
                .last()
                .is_some_and(|last| !end_tokens.contains(last));
        if is_merged {
            output.set_finish(Finish::None);
            self.unread.extend([output, bare_finish(finish)]);
        } else if finish != Finish::None || !output.is_empty() {
            output.set_finish(finish);
            self.unread.push_back(output);
        }
        Ok(())
    }

    fn has_filled_shorter_context(&self) -> bool {
        let is_full = |dispatch: &Dispatch| self.order.prompt.len() >= dispatch.context as usize;
        // An engine's parser has given out all that it held, and another's would do so again.
        let is_read_by_engine = self.order.request.decode.engine_reading.is_some();
        !is_read_by_engine && self.dispatch.as_ref().is_some_and(is_full)
    }

    fn leave_worker(&mut self, last: &Output) {
        let Some(dispatch) = self.dispatch.take() else {
            return;
        };
        let session = dispatch.decode.session().clone();
        tracing::warn!(
            parent: &self.span,
            worker = session.worker_id,
            cause = last.error,
            "trying another worker"
        );
        let pool = session.pool.clone();
        let cause = if last.finish() == Finish::Leaving {
            self.setbacks.note_leaving(session, &last.error);
            TakeoverCause::Leaving
        } else {
            self.setbacks
                .note_failure(session, &last.error, Instant::now());
            TakeoverCause::Failed
        };
        let model = &self.order.request.revision.model;
        self.services.metrics.count_takeover(model, &pool, cause);
        self.reuse_limit
            .get_or_insert(dispatch.decision.longest_held);
    }

    /// Finds workers for what is left of the choice, and starts it on them.
    async fn place(&mut self) -> Result<Dispatch, Error> {
        if let Some(reason) = self.setbacks.reason_to_give_up() {
            return Err(no_worker(&reason));
        }
        let deadline = Instant::now() + TAKEOVER_PATIENCE;
        let has_begun = self.order.resumed_tokens > 0;
        loop {
            let suspected_since = self.crashes.suspected_since().filter(|_| !has_begun);
            let attempt = Attempt {
                avoided: self.setbacks.avoided(),
                // A suspect gets one worker, so that it can crash only one more.
                may_split: suspected_since.is_none(),
                is_first: !has_begun && self.setbacks.last_cause().is_none(),
            };
            match self.services.fleet.book(&self.order, &attempt) {
                Ok(mut dispatch) => {
                    let session = dispatch.decode.session().clone();
                    if let Some(noticed) = suspected_since {
                        session.probe(noticed).await;
                    }
                    if !session.has_ended() {
                        dispatch.start(&self.order);
                        self.count_towards(&session.pool);
                        return Ok(dispatch);
                    }
                }
                Err(Unplaced::Full(session)) => self.setbacks.note_full(session, Instant::now()),
                Err(Unplaced::NoWorker) if attempt.is_first => {
                    return Err(no_worker("every worker that fits it has just left"));
                }
                Err(Unplaced::NoWorker) => self.wait_for_worker(deadline).await?,
            }
        }
    }

    fn count_towards(&mut self, pool: &str) {
        self.meter.set_pool(pool);
        let mut metrics = self
            .services
            .metrics
            .stream(&self.order.request.revision.model, pool);
        if let Some(earlier) = &self.metrics {
            metrics.follow(earlier);
        }
        self.metrics = Some(metrics);
    }

    async fn wait_for_worker(&mut self, deadline: Instant) -> Result<(), Error> {
        // Without a token yet, it is better off starting again on a revision that has replaced
        // its own.
        let should_start_again =
            self.order.resumed_tokens == 0 && self.services.fleet.has_replaced(&self.order.request);
        let now = Instant::now();
        if now >= deadline || should_start_again {
            let cause = self.setbacks.last_cause().unwrap_or("its worker has left");
            return Err(no_worker(&format!(
                "{cause}, and no other worker can take over"
            )));
        }
        if !self.setbacks.forgive(now) {
            tokio::time::sleep(WORKER_POLL).await;
        }
        Ok(())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if let Some(time) = self
            .metrics
            .as_ref()
            .and_then(StreamMetrics::since_first_token)
        {
            self.meter
                .note_answer(time, self.order.resumed_tokens.saturating_sub(1));
        }
    }
}

/// How a prefill ends, if there is one.
async fn next_finish(prefill: Option<&Assignment>) -> Option<Finish> {
    loop {
        let finish = prefill?.next().await.finish();
        if finish != Finish::None {
            return Some(finish);
        }
    }
}

fn bare_finish(finish: Finish) -> Output {
    Output {
        finish: finish.into(),
        ..Output::default()
    }
}

fn no_worker(reason: &str) -> Error {
    Error::new(
        ErrorKind::NoWorker,
        format!("The request cannot be served now: {reason}."),
    )
}
