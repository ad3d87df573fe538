//! The serving port. Each dialect reads its own JSON into the pipeline's request, and writes the
//! pipeline's events and errors as its own JSON. The rest is common to all of them.

mod anthropic;
mod body;
mod conversation;
mod cors;
mod dialect;
mod embeddings;
mod exchange;
mod json;
mod models;
mod openai;
mod prompts;
mod responses;
mod sections;
mod shape;
mod status;
mod stream;
mod surrogates;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use baton_crds::RouterSpec;

pub use self::openai::ApiError;
use crate::pipeline::Pipeline;

/// What every route has.
struct Edge {
    pipeline: Pipeline,
    /// How long a stream's headers wait for its first token. `None` is for ever.
    send_headers_after: Option<Duration>,
}

pub fn routes(pipeline: Pipeline, spec: &RouterSpec) -> Router {
    let seconds = spec.send_headers_after_seconds;
    let edge = Edge {
        pipeline,
        send_headers_after: seconds.map(|seconds| Duration::from_secs(seconds.into())),
    };
    let routes = openai::routes()
        .merge(responses::routes())
        .merge(anthropic::routes())
        .merge(embeddings::routes())
        .merge(models::routes())
        .merge(tokens::routes())
        .route("/health", get(health))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(Arc::new(edge));
    if spec.allowed_origins.is_empty() {
        return routes;
    }
    routes.layer(cors::layer(spec.allowed_origins.clone()))
}

/// As vLLM's, it needs no key and has no body.
async fn health(State(edge): State<Arc<Edge>>) -> StatusCode {
    if edge.pipeline.is_ready() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn unknown_route(uri: Uri) -> Response {
    let message = format!("There is no route {}.", uri.path());
    in_dialect_of(&uri, ApiError::not_found(message, "unknown_url"))
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("{} does not take {method}.", uri.path());
    in_dialect_of(&uri, ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message))
}

fn in_dialect_of(uri: &Uri, error: ApiError) -> Response {
    if uri.path().starts_with(anthropic::PATH) {
        let body = anthropic::error_json(error.status, &error.message);
        return status::json_error(error.status, body);
    }
    error.into_response()
}
