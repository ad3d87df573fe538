//! The admin port.

mod clear;
mod metrics;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use baton_protocol::topology::Topology;

use crate::App;
use crate::api::ApiError;
use crate::explain::Explanation;

/// Stands in for `authorization` behind the API server's pod proxy, which keeps that header.
pub const TOKEN_HEADER: &str = "x-baton-authorization";

pub fn routes(app: Arc<App>) -> Router {
    Router::new()
        .route("/topology", get(topology))
        .route("/explain/{request_id}", get(explain))
        .route("/clear_kv_blocks", post(clear::clear))
        .route_layer(middleware::from_fn_with_state(app.clone(), require_token))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics::metrics))
        .with_state(app)
}

async fn require_token(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let shown = headers
        .get(TOKEN_HEADER)
        .or(headers.get(header::AUTHORIZATION));
    let is_allowed = match &app.admin_token {
        Some(token) => shown.is_some_and(|header| token.accepts_header(header.as_bytes())),
        None => true,
    };
    if is_allowed {
        return next.run(request).await;
    }
    let message =
        "This route needs the fleet token, from the Secret baton-fleet-token, as a bearer token.";
    ApiError::unauthorized(message).into_response()
}

async fn topology(State(app): State<Arc<App>>) -> Json<Topology> {
    Json(app.fleet.topology(&app.replica))
}

async fn ready(State(app): State<Arc<App>>) -> (StatusCode, &'static str) {
    if app.fleet.is_ready() {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "waiting for workers\n")
    }
}

async fn explain(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
) -> Result<Json<Explanation>, ApiError> {
    app.explanations
        .find(&id)
        .map(Json)
        .map_err(|message| ApiError::not_found(message, "request_not_found"))
}
