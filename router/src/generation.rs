//! One request's tokens. The router keeps them, so that another worker can go on from any of them.

use std::sync::Arc;

use baton_protocol::wire::{Finish, Output};
use prometheus_client::metrics::counter::Counter;

use crate::App;
use crate::explain::{Explanation, Outcomes};
use crate::fleet::{Dispatch, Order, Unplaced};

/// Bounded, so that a request that kills its worker cannot go on to kill them all.
const MAX_ATTEMPTS: usize = 3;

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
    dispatch: Dispatch,
    output_tokens: Counter,
}

/// What is known once the first token has come.
pub struct Opening {
    pub output: Output,
    pub decode_worker: String,
    pub prefill_worker: Option<String>,
}

impl Generation {
    /// Waits for the first token, so that a failure can still be answered with a status.
    pub async fn start(app: Arc<App>, mut order: Order) -> Result<(Self, Opening), Unserved> {
        let prompt_tokens = order.prompt.len() as u32;
        let dispatch = dispatch(&app, &mut order, "every worker that fits it has just left".into())?;
        let mut generation =
            Self { output_tokens: app.metrics.output_tokens(&order.revision.model), app, order, dispatch };
        let output = generation.receive().await?;

        let Self { app, order, dispatch, .. } = &mut generation;
        let prefill = dispatch
            .prefill
            .take()
            .filter(|prefill| prefill.call.try_next().is_none_or(|said| said.finish() == Finish::Prefilled));
        let tokens = Outcomes::of(prompt_tokens, &dispatch.decision, &output);
        app.metrics.count_prompt(&order.revision.model, &tokens);
        app.explanations.keep(Explanation {
            request_id: order.request_id.clone(),
            model: order.revision.model.clone(),
            prompt_tokens,
            basis: dispatch.decision.basis.to_owned(),
            placement_microseconds: dispatch.decision.took.as_secs_f64() * 1e6,
            candidates: std::mem::take(&mut dispatch.decision.considered),
            tokens,
        });
        let decode_worker = dispatch.decode.call.session.worker_id.clone();
        let prefill_worker = prefill.map(|prefill| prefill.call.session.worker_id.clone());
        tracing::debug!(decode_worker, prefill_worker, prompt_tokens, "first token");
        Ok((generation, Opening { output, decode_worker, prefill_worker }))
    }

    /// At least one more token. Not to be called after an output that has a finish.
    pub async fn next(&mut self) -> Result<Output, Unserved> {
        let output = self.receive().await?;
        // Its blocks have been handed over by now.
        self.dispatch.prefill = None;
        Ok(output)
    }

    async fn receive(&mut self) -> Result<Output, Unserved> {
        loop {
            let mut output = self.dispatch.decode.call.next().await;
            self.order.prompt.extend(&output.tokens);
            self.order.decode.max_tokens = self.order.decode.max_tokens.saturating_sub(output.tokens.len() as u32);
            self.output_tokens.inc_by(output.tokens.len() as u64);
            self.order.decode.resumed_tokens += output.tokens.len() as u32;
            if output.finish() == Finish::Invalid {
                return Err(Unserved::Invalid(format!("The engine refused the request: {}", output.error)));
            }
            if output.finish() == Finish::Refused {
                let session = self.dispatch.decode.call.session.clone();
                tracing::warn!(worker = session.worker_id, cause = output.error, "trying another worker");
                let cause =
                    format!("{} failed ({}), and no other worker can take over", session.worker_id, output.error);
                self.order.excluded.push(session);
                self.dispatch = dispatch(&self.app, &mut self.order, cause)?;
                output.set_finish(Finish::None);
            }
            if !output.tokens.is_empty() {
                return Ok(output);
            }
        }
    }
}

fn dispatch(app: &App, order: &mut Order, mut cause: String) -> Result<Dispatch, Unserved> {
    while order.excluded.len() < MAX_ATTEMPTS {
        match app.fleet.dispatch(order) {
            Ok(dispatch) => return Ok(dispatch),
            Err(Unplaced::NoWorker) => break,
            Err(Unplaced::Full(session)) => {
                cause = format!("{} has too many requests", session.worker_id);
                order.excluded.push(session);
            }
        }
    }
    Err(Unserved::NoWorker(format!("The request cannot be served now: {cause}.")))
}
