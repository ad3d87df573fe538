//! The serving port: OpenAI's API.

mod allowance;
mod answer;
mod body;
mod choices;
mod complete;
mod error;
mod keys;
mod prompt;
mod request;
mod shape;

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use self::complete::complete;
pub use self::error::ApiError;
pub use self::keys::ApiKeys;
use self::request::Route;
use crate::App;

pub fn routes(app: Arc<App>) -> Router {
    let completions =
        |route| post(async move |State(app), request| complete(app, route, request).await);
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*model}", get(get_model))
        .route("/v1/completions", completions(Route::Completion))
        .route("/v1/chat/completions", completions(Route::Chat))
        .fallback(async |uri: Uri| {
            ApiError::not_found(format!("There is no route {}.", uri.path()), "unknown_url")
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}.", uri.path()),
            )
        })
        .with_state(app)
}

/// The tenant's name, which is empty when keys are off.
fn authenticate(app: &App, headers: &HeaderMap) -> Result<String, ApiError> {
    let Some(keys) = &app.keys else {
        return Ok(String::new());
    };
    let tenant = headers
        .get(header::AUTHORIZATION)
        .and_then(|header| keys.tenant(header.as_bytes()));
    tenant.ok_or_else(|| {
        ApiError::unauthorized(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
        )
    })
}

async fn models(app: &App, headers: &HeaderMap) -> Result<Vec<Value>, ApiError> {
    authenticate(app, headers)?;
    app.fleet.first_sync().await;
    let describe = |(id, context)| json!({"id": id, "object": "model", "created": 0, "owned_by": "baton", "max_model_len": context});
    Ok(app.fleet.models().into_iter().map(describe).collect())
}

async fn list_models(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(
        json!({"object": "list", "data": models(&app, &headers).await?}),
    ))
}

async fn get_model(
    State(app): State<Arc<App>>,
    Path(model): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let found = models(&app, &headers)
        .await?
        .into_iter()
        .find(|listed| listed["id"] == model);
    found.map(Json).ok_or_else(|| unknown_model(&app, &model))
}

fn unknown_model(app: &App, model: &str) -> ApiError {
    let served: Vec<_> = app.fleet.models().into_keys().collect();
    let model: String = model.chars().take(200).collect();
    let message = format!("The model {model:?} does not exist. This router serves {served:?}.");
    ApiError {
        param: Some("model".into()),
        ..ApiError::not_found(message, "model_not_found")
    }
}
