//! The admin port.

mod clear;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::App;
use crate::api::ApiError;
use crate::explain::Explanation;

/// Does the job of `authorization` behind the API server's pod proxy, which keeps that header for itself.
pub const TOKEN_HEADER: &str = "x-baton-authorization";

pub fn routes(app: Arc<App>) -> Router {
    Router::new()
        .route(
            "/topology",
            get(async |State(app): State<Arc<App>>| Json(app.fleet.topology(&app.replica))),
        )
        .route("/explain/{request_id}", get(explain))
        .route("/clear_kv_blocks", post(clear::clear))
        .route_layer(middleware::from_fn_with_state(app.clone(), require_token))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(app)
}

async fn require_token(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let shown = request
        .headers()
        .get(TOKEN_HEADER)
        .or(request.headers().get(header::AUTHORIZATION));
    if app
        .admin_token
        .as_ref()
        .is_none_or(|token| shown.is_some_and(|header| token.accepts_header(header.as_bytes())))
    {
        next.run(request).await
    } else {
        ApiError::unauthorized(
            "This route needs the fleet token, from the Secret baton-fleet-token, as a bearer token.",
        )
        .into_response()
    }
}

async fn ready(State(app): State<Arc<App>>) -> (StatusCode, &'static str) {
    if app.fleet.is_ready() {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "waiting for workers\n")
    }
}

async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    (
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        crate::metrics::render(&app),
    )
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
