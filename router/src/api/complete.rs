//! A completion or a chat, from its body to its last token.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use baton_protocol::wire::{CacheScope, Decode};
use futures::future::try_join_all;
use futures::stream::{self, BoxStream, StreamExt};
use tracing::{Instrument, Span};

use super::answer::{Answer, Choice, Piece, Usage, write_event};
use super::prompt::{self, Encoded};
use super::request::{Request, Route};
use super::{ApiError, authenticate, body, unknown_model};
use crate::App;
use crate::admission::Pass;
use crate::fleet::{Absent, Order, PinnedRevision};
use crate::generation::{Generation, Opening, Unserved, WORKER_POLL};

/// Larger bodies are parsed and tokenised on another thread, so that they delay no stream.
const INLINE_BYTES: usize = 4096;

type Pieces = BoxStream<'static, Result<Piece, Unserved>>;

pub async fn complete(app: Arc<App>, route: Route, http: axum::extract::Request) -> Response {
    let request_id = crate::explain::new_request_id(&app.replica);
    let span = tracing::info_span!("request", request_id);
    let parent = http
        .headers()
        .get("traceparent")
        .and_then(|header| header.to_str().ok());
    baton_protocol::trace::join(&span, parent.unwrap_or_default());
    let mut response = respond(&app, route, &request_id, http)
        .instrument(span)
        .await
        .into_response();
    set_header(&mut response, "x-request-id", &request_id);
    app.metrics.count_response(response.status());
    response
}

struct Exchange<'a> {
    app: &'a Arc<App>,
    request_id: &'a str,
    tenant: String,
    request: Arc<Request>,
    arrived: Instant,
    is_large: bool,
}

/// Every choice has its first token by now, so an error has had its status.
struct Started {
    answer: Answer,
    choices: Vec<(Opening, Pieces)>,
    pass: Pass,
}

async fn respond(
    app: &Arc<App>,
    route: Route,
    request_id: &str,
    http: axum::extract::Request,
) -> Result<Response, ApiError> {
    let tenant = authenticate(app, http.headers())?;
    let body = Arc::new(body::read(http.into_body()).await?);
    let (is_large, arrived, parsed) = (
        body.bytes.len() > INLINE_BYTES,
        Instant::now(),
        body.clone(),
    );
    let request =
        Arc::new(compute(app, is_large, move || Request::parse(route, &parsed.bytes)).await?);
    app.fleet.first_sync().await;
    let exchange = Exchange {
        app,
        request_id,
        tenant,
        request,
        arrived,
        is_large,
    };
    let Started {
        answer,
        choices,
        pass,
    } = exchange.start().await?;

    let (openings, pieces): (Vec<_>, Vec<_>) = choices.into_iter().unzip();
    let pieces = match <[Pieces; 1]>::try_from(pieces) {
        Ok([only]) => only,
        Err(several) => stream::select_all(several).boxed(),
    };
    let mut response = match exchange.request.stream {
        true => event_stream(answer, pieces, openings.len(), pass),
        false => whole_body(answer, pieces, openings.len()).await?,
    };
    set_header(
        &mut response,
        "x-baton-decode-worker",
        &openings[0].decode_worker,
    );
    openings[0]
        .prefill_worker
        .iter()
        .for_each(|worker| set_header(&mut response, "x-baton-prefill-worker", worker));
    Ok(response)
}

async fn compute<T: Send + 'static>(
    app: &App,
    is_large: bool,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if !is_large {
        return work();
    }
    let turn = app.heavy_work.clone().acquire_owned().await;
    let outcome = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    outcome.unwrap_or_else(|_| {
        Err(ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "Reading this request failed.",
        ))
    })
}

impl Exchange<'_> {
    async fn start(&self) -> Result<Started, ApiError> {
        let (mut pinned, mut may_pin_again) = (self.pin().await?, true);
        let mut prompts = self.encode(&pinned).await?;
        let line = self.app.admission.line(&self.request.model);
        let mut pass = line
            .enter(&self.tenant, self.request.choices(), pinned.workers)
            .await
            .map_err(ApiError::overloaded)?;
        let choices: Vec<_> = loop {
            let starts = prompts
                .iter()
                .enumerate()
                .map(|(index, prompt)| self.start_choices(&pinned, index, prompt));
            let outcome = try_join_all(starts).await;
            let is_unplaced = outcome
                .as_ref()
                .is_err_and(|error| error.status == StatusCode::SERVICE_UNAVAILABLE);
            // A rollout may have replaced the revision since the request was pinned to it.
            if !(is_unplaced && may_pin_again && self.app.fleet.has_replaced(&pinned.revision)) {
                break outcome?.into_iter().flatten().collect();
            }
            (pinned, may_pin_again) = (self.pin().await?, false);
            prompts = self.encode(&pinned).await?;
        };
        pass.note_started();
        self.app
            .metrics
            .first_token(&self.request.model, self.arrived.elapsed());

        let (request, mut usage) = (&self.request, Usage::default());
        for (prompt, (opening, _)) in prompts
            .iter()
            .zip(choices.iter().step_by(request.n as usize))
        {
            usage.count_prompt(prompt.tokens.len(), opening.cached_tokens as usize);
        }
        let answer = Answer {
            route: request.route,
            id: format!(
                "{}-{}",
                if request.route == Route::Chat {
                    "chatcmpl"
                } else {
                    "cmpl"
                },
                self.request_id
            ),
            created: jiff::Timestamp::now().as_second(),
            revision: pinned.revision,
            n: request.n as usize,
            logprobs: request.logprobs,
            prompt_token_ids: request
                .return_token_ids
                .then(|| prompts.into_iter().map(|prompt| prompt.tokens).collect()),
            include_usage: request.include_usage,
            usage,
        };
        Ok(Started {
            answer,
            choices,
            pass,
        })
    }

    /// Waits for a worker for as long as the Router says, and counts as demand meanwhile.
    async fn pin(&self) -> Result<PinnedRevision, ApiError> {
        let (model, mut waiting) = (&self.request.model, None);
        loop {
            match self.app.fleet.pin(model) {
                Ok(pinned) => return Ok(pinned),
                Err(Absent::UnknownModel) => return Err(unknown_model(self.app, model)),
                Err(Absent::NoWorker(reason)) => {
                    let line = self.app.admission.line(model);
                    if self.arrived.elapsed() >= self.app.worker_wait {
                        line.note_unserved();
                        return Err(ApiError::unavailable(reason));
                    } else if waiting.is_none() {
                        waiting = Some(line.await_worker().map_err(ApiError::overloaded)?);
                    }
                    tokio::time::sleep(WORKER_POLL).await;
                }
            }
        }
    }

    async fn encode(&self, pinned: &PinnedRevision) -> Result<Vec<Encoded>, ApiError> {
        let (request, pinned, tenant) = (self.request.clone(), pinned.clone(), self.tenant.clone());
        compute(self.app, self.is_large, move || {
            prompt::encode_all(&request, &pinned, &tenant)
        })
        .await
    }

    /// The first goes ahead, so that the others find its prompt cached.
    async fn start_choices(
        &self,
        pinned: &PinnedRevision,
        index: usize,
        prompt: &Encoded,
    ) -> Result<Vec<(Opening, Pieces)>, ApiError> {
        let start = |nth| {
            self.start_choice(
                pinned,
                index * self.request.n as usize + nth as usize,
                nth,
                prompt,
            )
        };
        let mut choices = vec![start(0).await?];
        choices.extend(try_join_all((1..self.request.n).map(start)).await?);
        Ok(choices)
    }

    async fn start_choice(
        &self,
        pinned: &PinnedRevision,
        index: usize,
        nth: u32,
        prompt: &Encoded,
    ) -> Result<(Opening, Pieces), ApiError> {
        let (request, revision) = (&self.request, &pinned.revision);
        // After a schema's last character, only an end token can follow.
        let ends_itself = !request.ignore_eos || !request.guidance.schema.is_empty();
        let end_tokens = request
            .stop_token_ids
            .iter()
            .chain(revision.text.end_tokens.iter().filter(|_| ends_itself));
        let decode = Decode {
            max_tokens: prompt.max_tokens,
            sampling: Some(request.sampling.resolve(
                &revision.text.defaults,
                revision.vocab_size,
                nth,
            )?),
            end_tokens: end_tokens
                .copied()
                .filter(|token| *token < revision.vocab_size)
                .collect(),
            logprobs: request.logprobs,
            json_schema: request.guidance.schema.clone(),
            ..Decode::default()
        };
        let order = Order {
            request_id: self.request_id.to_owned(),
            trace_parent: baton_protocol::trace::parent_for_others(&Span::current()),
            revision: revision.clone(),
            prompt: prompt.tokens.clone(),
            scope: CacheScope {
                adapter: String::new(),
                tenant: self.tenant.clone(),
                salt: request.cache_salt.clone(),
            },
            decode,
            excluded: Vec::new(),
        };
        let (generation, opening) = Generation::start(self.app.clone(), order, index == 0).await?;
        let choice = Choice::new(
            index,
            revision.text.clone(),
            request.stops.clone(),
            prompt.expectation.clone(),
        );
        Ok((opening, pieces(generation, choice)))
    }
}

/// Ends with the choice, and drops the generation then, which stops the work after a stop string.
fn pieces(generation: Generation, choice: Choice) -> Pieces {
    let next = async |state: Option<Box<(Generation, Choice)>>| {
        let mut state = state?;
        let piece = state.0.next().await.map(|output| state.1.absorb(output));
        let goes_on = piece
            .as_ref()
            .is_ok_and(|piece| piece.finish_reason.is_none());
        Some((piece, goes_on.then_some(state)))
    };
    stream::unfold(Some(Box::new((generation, choice))), next).boxed()
}

async fn whole_body(
    answer: Answer,
    mut pieces: Pieces,
    choices: usize,
) -> Result<Response, ApiError> {
    let mut wholes: Vec<_> = (0..choices)
        .map(|index| Piece {
            index,
            is_first: true,
            ..Piece::default()
        })
        .collect();
    while let Some(piece) = pieces.next().await.transpose()? {
        wholes[piece.index].extend(piece);
    }
    Ok((
        [(header::CONTENT_TYPE, "application/json")],
        answer.body(&wholes),
    )
        .into_response())
}

/// When the client hangs up, the stream is dropped, and with it the work on the workers.
fn event_stream(mut answer: Answer, pieces: Pieces, mut unfinished: usize, pass: Pass) -> Response {
    let mut held = Some((pass, Span::current()));
    let events = pieces.scan((), move |(), piece| {
        let mut events = Vec::with_capacity(256);
        let is_open = held.is_some();
        match piece {
            Ok(piece) => {
                unfinished -= usize::from(piece.finish_reason.is_some());
                answer.add_event(piece, &mut events);
                if unfinished == 0 {
                    answer.add_usage(&mut events);
                    held = None;
                }
            }
            Err(unserved) => {
                write_event(&mut events, &ApiError::from(unserved).body());
                held = None;
            }
        }
        events.extend(if held.is_none() {
            &b"data: [DONE]\n\n"[..]
        } else {
            &[]
        });
        std::future::ready(is_open.then_some(Ok::<_, Infallible>(events)))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, axum::body::Body::from_stream(events)).into_response()
}

fn set_header(response: &mut Response, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}
