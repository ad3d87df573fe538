//! One choice's tokens. The router keeps them, so that another worker can go on from any of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::wire::{Finish, Output};
use tracing::Span;

use crate::App;
use crate::explain::{Explanation, Outcomes};
use crate::fleet::{Dispatch, Order, Unplaced};
use crate::metrics::StreamMetrics;

/// Bounded, so that a request that kills its worker cannot go on to kill them all.
const MAX_FAILURES: u32 = 6;
const MAX_FAILURES_WITHOUT_A_TOKEN: u32 = 3;
/// How long a request that has lost its worker waits for another.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(10);
pub const WORKER_POLL: Duration = Duration::from_millis(50);

/// No worker can go on with the request.
pub enum Unserved {
    NoWorker(String),
    /// A worker found fault with the request itself.
    Invalid(String),
}

pub struct Generation {
    app: Arc<App>,
    /// Its prompt grows, and its allowance shrinks, with every token.
    order: Order,
    /// Or why it has no worker.
    dispatch: Result<Dispatch, String>,
    first: Option<Output>,
    /// What the first worker to fail had been expected to find. A later one also finds what was computed meanwhile.
    reuse_limit: Option<u32>,
    failures: u32,
    failures_without_a_token: u32,
    metrics: StreamMetrics,
    span: Span,
}

/// What is known once the first token has come.
pub struct Opening {
    pub cached_tokens: u32,
    pub decode_worker: String,
    pub prefill_worker: Option<String>,
}

impl Generation {
    /// Waits for the first token, so that a failure can still be answered with a status.
    pub async fn start(
        app: Arc<App>,
        order: Order,
        is_explained: bool,
    ) -> Result<(Self, Opening), Unserved> {
        let prompt_tokens = order.prompt.len() as u32;
        let mut generation = Self {
            metrics: app.metrics.stream(&order.revision.model),
            dispatch: Err("every worker that fits it has just left".into()),
            first: None,
            reuse_limit: None,
            failures: 0,
            failures_without_a_token: 0,
            span: Span::current(),
            app,
            order,
        };
        let (output, mut dispatch) = generation.receive().await?;
        let Self { app, order, .. } = &generation;
        let prefill = dispatch.prefill.take();
        let prefill = prefill.filter(|prefill| {
            prefill
                .call
                .try_next()
                .is_none_or(|said| said.finish() == Finish::Prefilled)
        });
        let tokens = Outcomes::of(prompt_tokens, &dispatch.decision, &output);
        app.metrics.count_prompt(&order.revision.model, &tokens);
        if is_explained {
            app.explanations.keep(Explanation {
                request_id: order.request_id.clone(),
                model: order.revision.model.clone(),
                prompt_tokens,
                basis: dispatch.decision.basis.to_owned(),
                placement_microseconds: dispatch.decision.took.as_secs_f64() * 1e6,
                candidates: std::mem::take(&mut dispatch.decision.considered),
                tokens,
            });
        }
        let decode_worker = dispatch.decode.call.session.worker_id.clone();
        let prefill_worker = prefill.map(|prefill| prefill.call.session.worker_id.clone());
        tracing::debug!(decode_worker, prefill_worker, prompt_tokens, "first token");
        let cached_tokens = output
            .reuse
            .unwrap_or_default()
            .total()
            .min(generation.reuse_limit.unwrap_or(u32::MAX));
        generation.first = Some(generation.settle(output, dispatch));
        Ok((
            generation,
            Opening {
                cached_tokens,
                decode_worker,
                prefill_worker,
            },
        ))
    }

    /// At least one more token. Not to be called after an output that has a finish.
    pub async fn next(&mut self) -> Result<Output, Unserved> {
        if let Some(first) = self.first.take() {
            return Ok(first);
        }
        let (output, dispatch) = self.receive().await?;
        Ok(self.settle(output, dispatch))
    }

    /// Tokens, and the dispatch that they came from. Both go to [`Self::settle`].
    async fn receive(&mut self) -> Result<(Output, Dispatch), Unserved> {
        loop {
            let dispatch = match std::mem::replace(&mut self.dispatch, Err(String::new())) {
                Ok(dispatch) => dispatch,
                Err(cause) => self.place(cause).await?,
            };
            let output = dispatch.decode.call.next().await;
            if output.finish() == Finish::Invalid {
                return Err(Unserved::Invalid(format!(
                    "The engine refused the request: {}.",
                    output.error
                )));
            } else if !output.tokens.is_empty() {
                return Ok((output, dispatch));
            }
            self.settle(output, dispatch);
        }
    }

    /// Records an output, and gives it as a client should see it.
    fn settle(&mut self, mut output: Output, mut dispatch: Dispatch) -> Output {
        let count = output.tokens.len() as u32;
        if count > 0 {
            self.order.prompt.extend(&output.tokens);
            self.order.decode.max_tokens = self.order.decode.max_tokens.saturating_sub(count);
            self.order.decode.resumed_tokens += count;
            self.metrics.count_tokens(count);
            // Its blocks have been handed over by now.
            (dispatch.prefill, self.failures_without_a_token) = (None, 0);
        }
        if !matches!(output.finish(), Finish::Refused | Finish::Leaving) {
            self.dispatch = Ok(dispatch);
            return output;
        }
        let (session, has_failed) = (
            dispatch.decode.call.session.clone(),
            output.finish() == Finish::Refused,
        );
        tracing::warn!(parent: &self.span, worker = session.worker_id, cause = output.error, "trying another worker");
        self.app
            .metrics
            .count_takeover(&self.order.revision.model, has_failed);
        self.reuse_limit
            .get_or_insert(dispatch.decision.longest_held);
        self.failures += u32::from(has_failed);
        self.failures_without_a_token += u32::from(has_failed);
        self.dispatch = Err(format!(
            "{} could not go on ({})",
            session.worker_id, output.error
        ));
        self.order.excluded.push(session);
        output.set_finish(Finish::None);
        output
    }

    async fn place(&mut self, mut cause: String) -> Result<Dispatch, Unserved> {
        let unserved = |cause: &str, rest: &str| {
            Unserved::NoWorker(format!("The request cannot be served now: {cause}{rest}."))
        };
        if self.failures >= MAX_FAILURES
            || self.failures_without_a_token >= MAX_FAILURES_WITHOUT_A_TOKEN
        {
            return Err(unserved(
                &cause,
                &format!(", and it has been tried on {} workers", self.failures),
            ));
        }
        let (started, has_lost_one) = (Instant::now(), !self.order.excluded.is_empty());
        // Without a token yet, it is better off starting again on the revision that has replaced its own.
        let is_worth_waiting = |order: &Order| {
            order.decode.resumed_tokens > 0 || !self.app.fleet.has_replaced(&order.revision)
        };
        loop {
            match self.app.fleet.dispatch(&self.order) {
                Ok(dispatch) => return Ok(dispatch),
                Err(Unplaced::Full(session)) => {
                    cause = format!("{} has too many requests", session.worker_id);
                    self.order.excluded.push(session);
                }
                Err(Unplaced::NoWorker)
                    if has_lost_one
                        && started.elapsed() < TAKEOVER_PATIENCE
                        && is_worth_waiting(&self.order) =>
                {
                    tokio::time::sleep(WORKER_POLL).await
                }
                Err(Unplaced::NoWorker) if self.order.excluded.is_empty() => {
                    return Err(unserved(&cause, ""));
                }
                Err(Unplaced::NoWorker) => {
                    return Err(unserved(&cause, ", and no other worker can take over"));
                }
            }
        }
    }
}
