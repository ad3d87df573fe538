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
use baton_protocol::{FleetToken, PREVIOUS_TOKEN_HEADER};

use crate::api::ApiError;
use crate::explain::Explanation;
use crate::pipeline::Services;

/// Stands in for `authorization` behind the API server's pod proxy, which keeps that header.
pub const TOKEN_HEADER: &str = "x-baton-authorization";

/// Without a `token`, every route is open.
pub fn routes(services: Arc<Services>, token: Option<FleetToken>) -> Router {
    Router::new()
        .route("/topology", get(topology))
        .route("/explain/{request_id}", get(explain))
        .route("/clear_kv_blocks", post(clear::clear))
        .route_layer(middleware::from_fn_with_state(token, require_token))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics::metrics))
        .with_state(services)
}

async fn require_token(
    State(token): State<Option<FleetToken>>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let shown = headers
        .get(TOKEN_HEADER)
        .or(headers.get(header::AUTHORIZATION));
    let is_allowed = match token {
        Some(token) => {
            let mut both = shown.into_iter().chain(headers.get(PREVIOUS_TOKEN_HEADER));
            both.any(|header| token.accepts_header(header.as_bytes()))
        }
        None => true,
    };
    if is_allowed {
        return next.run(request).await;
    }
    let message =
        "This route needs the fleet token, from the Secret baton-fleet-token, as a bearer token.";
    ApiError::unauthorized(message).into_response()
}

async fn topology(State(services): State<Arc<Services>>) -> Json<Topology> {
    Json(services.topology())
}

async fn ready(State(services): State<Arc<Services>>) -> (StatusCode, &'static str) {
    if services.fleet.is_ready() {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "waiting for workers\n")
    }
}

async fn explain(
    State(services): State<Arc<Services>>,
    Path(id): Path<String>,
) -> Result<Json<Explanation>, ApiError> {
    services
        .explanations
        .find(&id)
        .map(Json)
        .map_err(|message| ApiError::not_found(message, "request_not_found"))
}
