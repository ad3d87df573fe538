//! The serving port: OpenAI's API.

mod answer;
mod error;
mod keys;
mod prompt;
mod request;

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use baton_protocol::wire::{CacheScope, Decode};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tracing::Instrument;

use self::answer::{Answer, Form};
pub use self::error::ApiError;
pub use self::keys::ApiKeys;
use self::request::{Body, Route};
use crate::App;
use crate::fleet::{Absent, Order};
use crate::generation::Generation;

/// About four million tokens of English.
const MAX_BODY_BYTES: usize = 16 << 20;

pub fn routes(app: Arc<App>) -> Router {
    let completions = |route| post(async move |State(app), request| complete(app, route, request).await);
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*model}", get(get_model))
        .route("/v1/completions", completions(Route::Completion))
        .route("/v1/chat/completions", completions(Route::Chat))
        .fallback(async |uri: Uri| ApiError::not_found(format!("There is no route {}.", uri.path()), "unknown_url"))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}.", uri.path()))
        })
        .with_state(app)
}

/// The tenant's name, which is empty when keys are off.
fn authenticate(app: &App, headers: &HeaderMap) -> Result<String, ApiError> {
    let Some(keys) = &app.keys else { return Ok(String::new()) };
    let tenant = headers.get(header::AUTHORIZATION).and_then(|header| keys.tenant(header.as_bytes()));
    tenant.ok_or_else(|| {
        ApiError::unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
    })
}

async fn models(app: &App, headers: &HeaderMap) -> Result<Vec<Value>, ApiError> {
    authenticate(app, headers)?;
    app.fleet.first_sync().await;
    let describe = |(id, context)| json!({"id": id, "object": "model", "created": 0, "owned_by": "baton", "max_model_len": context});
    Ok(app.fleet.models().into_iter().map(describe).collect())
}

async fn list_models(State(app): State<Arc<App>>, headers: HeaderMap) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"object": "list", "data": models(&app, &headers).await?})))
}

async fn get_model(
    State(app): State<Arc<App>>,
    Path(model): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let found = models(&app, &headers).await?.into_iter().find(|listed| listed["id"] == model);
    found.map(Json).ok_or_else(|| unknown_model(&app, &model))
}

fn unknown_model(app: &App, model: &str) -> ApiError {
    let served: Vec<_> = app.fleet.models().into_keys().collect();
    let message = format!("The model {model:?} does not exist. This router serves {served:?}.");
    ApiError { param: Some("model".into()), ..ApiError::not_found(message, "model_not_found") }
}

async fn complete(app: Arc<App>, route: Route, request: Request) -> Response {
    let request_id = crate::explain::new_request_id(&app.replica);
    let span = tracing::info_span!("request", request_id);
    let mut response = answer(&app, route, &request_id, request).instrument(span).await.into_response();
    set_header(&mut response, "x-request-id", &request_id);
    app.metrics.count_response(response.status());
    response
}

async fn answer(app: &Arc<App>, route: Route, request_id: &str, request: Request) -> Result<Response, ApiError> {
    let (order, form, streamed) = prepare(app, route, request_id, request).await?;
    let (mut generation, opening) = Generation::start(app.clone(), order).await?;
    let mut answer = Answer::new(form, opening.output);
    let mut response = if streamed {
        event_stream(generation, answer)
    } else {
        while !answer.is_finished() {
            answer.absorb(generation.next().await?);
        }
        ([(header::CONTENT_TYPE, "application/json")], answer.body()).into_response()
    };
    set_header(&mut response, "x-baton-decode-worker", &opening.decode_worker);
    if let Some(worker) = &opening.prefill_worker {
        set_header(&mut response, "x-baton-prefill-worker", worker);
    }
    Ok(response)
}

/// Validates, pins the request to a revision and tokenises. Also says whether the answer is streamed.
async fn prepare(app: &App, route: Route, request_id: &str, request: Request) -> Result<(Order, Form, bool), ApiError> {
    let tenant = authenticate(app, request.headers())?;
    let bytes = axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES).await.map_err(|_| {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("The body is cut short, or is larger than {} MiB.", MAX_BODY_BYTES >> 20),
        )
    })?;
    let mut body = Body::parse(&bytes)?;
    let (prompt, stops, asked) = (body.take_prompt(route)?, body.take_stops()?, body.max_tokens()?);
    let model = body
        .model
        .take()
        .ok_or_else(|| ApiError::invalid("model", "`model` is required. GET /v1/models lists the choices."))?;

    app.fleet.first_sync().await;
    let (revision, context) = app.fleet.pin(&model).map_err(|absent| match absent {
        Absent::UnknownModel => unknown_model(app, &model),
        Absent::NoWorker(reason) => ApiError::unavailable(reason),
    })?;
    let sampling = body.sampling(&revision.text.defaults)?;
    let tokens = prompt::tokenise(prompt, route, &revision, context, bytes.len()).await?;
    let mut end_tokens = body.stop_token_ids.unwrap_or_default();
    end_tokens.sort_unstable();
    end_tokens.dedup();
    end_tokens.retain(|token| *token < revision.vocab_size);
    if body.ignore_eos != Some(true) {
        end_tokens.extend(&revision.text.end_tokens);
    }
    let max_tokens = prompt::output_allowance(route, tokens.len(), asked, context)?;
    let form = Form {
        route,
        id: format!("{}-{request_id}", if route == Route::Chat { "chatcmpl" } else { "cmpl" }),
        revision: revision.clone(),
        stops,
        prompt_tokens: tokens.len() as u32,
        prompt_token_ids: (body.return_token_ids == Some(true)).then(|| tokens.clone()),
        include_usage: body.stream_options.is_some_and(|options| options.include_usage == Some(true)),
    };
    let order = Order {
        request_id: request_id.to_owned(),
        revision,
        prompt: tokens,
        scope: CacheScope { adapter: String::new(), tenant, salt: body.cache_salt.unwrap_or_default() },
        decode: Decode { max_tokens, sampling: Some(sampling), end_tokens, ..Decode::default() },
        excluded: Vec::new(),
    };
    Ok((order, form, body.stream == Some(true)))
}

/// When the client hangs up, the stream is dropped, and with it the work on the workers.
fn event_stream(generation: Generation, mut answer: Answer) -> Response {
    let (first, span) = (answer.take_events(), tracing::Span::current());
    let unfinished = |generation, answer: Answer| (!answer.is_finished()).then_some((generation, answer));
    let rest = stream::unfold(unfinished(generation, answer), move |state| {
        let next_events = async move {
            let (mut generation, mut answer) = state?;
            Some(match generation.next().await {
                Ok(output) => {
                    answer.absorb(output);
                    (answer.take_events(), unfinished(generation, answer))
                }
                Err(unserved) => {
                    (format!("data: {}\n\ndata: [DONE]\n\n", ApiError::from(unserved).body()).into_bytes(), None)
                }
            })
        };
        next_events.instrument(span.clone())
    });
    let events = stream::iter([first]).chain(rest).map(Ok::<_, Infallible>);
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, axum::body::Body::from_stream(events)).into_response()
}

fn set_header(response: &mut Response, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}
