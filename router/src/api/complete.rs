//! A completion or a chat, from its body to its last token.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use baton_protocol::wire::{CacheScope, Decode};
use futures::stream::StreamExt;
use tracing::{Instrument, Span};

use super::answer::{Answer, Piece, Usage, write_event};
use super::choices::{Choices, Pieces, StartedChoices};
use super::prompt::{self, Encoded};
use super::request::{Request, Route};
use super::{ApiError, authenticate, body, unknown_model};
use crate::App;
use crate::admission::Pass;
use crate::fleet::{Absent, PinnedRevision, SharedOrder};
use crate::generation::{CrashRecord, Opening, WORKER_POLL};

/// Larger bodies are parsed and tokenised on another thread, so that they delay no stream.
const INLINE_BYTES: usize = 4096;

pub async fn complete(app: Arc<App>, route: Route, http: axum::extract::Request) -> Response {
    let request_id = crate::explain::new_request_id(&app.replica);
    let span = tracing::info_span!("request", request_id);
    let parent = http
        .headers()
        .get("traceparent")
        .and_then(|header| header.to_str().ok());
    baton_protocol::trace::join(&span, parent.unwrap_or_default());
    let outcome = respond(&app, route, &request_id, http)
        .instrument(span)
        .await;
    let mut response = outcome.unwrap_or_else(|error| {
        app.metrics.count_response(error.status);
        error.into_response()
    });
    set_header(&mut response, "x-request-id", &request_id);
    response
}

/// Counts a stream when it ends, since an error in it does not show in its status.
struct StreamOutcome {
    app: Arc<App>,
    status: StatusCode,
}

impl StreamOutcome {
    fn count_at_end(app: Arc<App>, pieces: Pieces) -> Pieces {
        let mut outcome = Self {
            app,
            status: StatusCode::OK,
        };
        pieces
            .map(move |piece| {
                if let Err(unserved) = &piece {
                    outcome.note_error(&ApiError::from(unserved.clone()));
                }
                piece
            })
            .boxed()
    }

    fn note_error(&mut self, error: &ApiError) {
        self.status = error.status;
    }
}

impl Drop for StreamOutcome {
    fn drop(&mut self) {
        self.app.metrics.count_response(self.status);
    }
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
    choices: StartedChoices,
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
    let is_large = body.bytes.len() > INLINE_BYTES;
    let arrived = Instant::now();
    let parsed = body.clone();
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

    let StartedChoices { openings, pieces } = choices;
    let mut response = if exchange.request.stream {
        let pieces = StreamOutcome::count_at_end(app.clone(), pieces);
        event_stream(answer, pieces, openings.len(), pass)
    } else {
        let response = whole_body(answer, pieces, openings.len()).await?;
        app.metrics.count_response(response.status());
        response
    };
    let Opening {
        decode_worker,
        prefill_worker,
        ..
    } = &openings[0];
    set_header(&mut response, "x-baton-decode-worker", decode_worker);
    if let Some(prefill_worker) = prefill_worker {
        set_header(&mut response, "x-baton-prefill-worker", prefill_worker);
    }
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
    let outcome = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    })
    .await;
    outcome.unwrap_or_else(|_| {
        Err(ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "Reading this request failed.",
        ))
    })
}

impl Exchange<'_> {
    async fn start(&self) -> Result<Started, ApiError> {
        let mut pinned = self.pin().await?;
        let mut prompts = self.encode(&pinned).await?;
        let queue = self.app.admission.queue(&self.request.model);
        let mut pass = queue.enter(&self.tenant, self.request.choices());
        let crashes = Arc::<CrashRecord>::default();
        let mut may_pin_again = true;
        let choices = loop {
            let choices = Choices {
                app: self.app,
                request: &self.request,
                prompts: &prompts,
                order: Arc::new(self.shared_order(&pinned)?),
                pass: &pass,
                crashes: &crashes,
            };
            let error = match choices.start().await {
                Ok(started) => break started,
                Err(error) => error,
            };
            // A rollout may have replaced the revision since the request was pinned to it.
            let is_replaced = error.is_no_worker() && self.app.fleet.has_replaced(&pinned.revision);
            if !(is_replaced && may_pin_again) {
                return Err(error);
            }
            may_pin_again = false;
            pinned = self.pin().await?;
            prompts = self.encode(&pinned).await?;
        };
        pass.note_started();
        self.app
            .metrics
            .first_token(&self.request.model, self.arrived.elapsed());

        let request = &self.request;
        let mut usage = Usage::default();
        let first_of_each_prompt = choices.openings.iter().step_by(request.n as usize);
        for (prompt, opening) in prompts.iter().zip(first_of_each_prompt) {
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
        let model = &self.request.model;
        let mut waiting = None;
        loop {
            match self.app.fleet.pin(model) {
                Ok(pinned) => return Ok(pinned),
                Err(Absent::UnknownModel) => return Err(unknown_model(self.app, model)),
                Err(Absent::NoWorker(reason)) => {
                    let queue = self.app.admission.queue(model);
                    if self.arrived.elapsed() >= self.app.worker_wait {
                        queue.note_unserved();
                        return Err(ApiError::unavailable(reason));
                    } else if waiting.is_none() {
                        waiting = Some(queue.await_worker().map_err(ApiError::overloaded)?);
                    }
                    tokio::time::sleep(WORKER_POLL).await;
                }
            }
        }
    }

    async fn encode(&self, pinned: &PinnedRevision) -> Result<Vec<Encoded>, ApiError> {
        let (request, pinned, tenant) = (self.request.clone(), pinned.clone(), self.tenant.clone());
        let control_tokens = self.app.control_tokens;
        compute(self.app, self.is_large, move || {
            prompt::encode_all(&request, &pinned, &tenant, control_tokens)
        })
        .await
    }

    fn shared_order(&self, pinned: &PinnedRevision) -> Result<SharedOrder, ApiError> {
        let request = &self.request;
        let revision = &pinned.revision;
        let mut end_tokens = request.stop_token_ids.clone();
        // After a schema's last character, only an end token can follow.
        if !request.ignore_eos || !request.guidance.schema.is_empty() {
            end_tokens.extend(&revision.text.end_tokens);
        }
        end_tokens.retain(|token| *token < revision.vocab_size);
        let sampling = request
            .sampling
            .resolve(&revision.text.defaults, revision.vocab_size, 0)?;
        Ok(SharedOrder {
            request_id: self.request_id.to_owned(),
            trace_parent: baton_protocol::trace::parent_for_others(&Span::current()),
            revision: revision.clone(),
            scope: CacheScope {
                adapter: String::new(),
                tenant: self.tenant.clone(),
                salt: request.cache_salt.clone(),
            },
            decode: Decode {
                sampling: Some(sampling),
                end_tokens,
                logprobs: request.logprobs,
                json_schema: request.guidance.schema.clone(),
                ..Decode::default()
            },
            is_allowance_defaulted: request.max_tokens.is_none(),
        })
    }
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
