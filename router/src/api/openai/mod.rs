//! OpenAI's dialect: chat completions, completions and the list of models.

mod answer;
mod dialect;
mod error;
mod options;
mod request;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use self::dialect::OpenAi;
pub use self::error::ApiError;
use self::options::Route;
use super::exchange;
use crate::pipeline::Pipeline;

pub fn routes() -> Router<Arc<Pipeline>> {
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*model}", get(get_model))
        .route("/v1/completions", post(complete))
        .route("/v1/chat/completions", post(chat))
}

async fn complete(State(pipeline): State<Arc<Pipeline>>, http: Request) -> Response {
    exchange::serve::<OpenAi>(pipeline, Route::Completion, http).await
}

async fn chat(State(pipeline): State<Arc<Pipeline>>, http: Request) -> Response {
    exchange::serve::<OpenAi>(pipeline, Route::Chat, http).await
}

async fn list_models(
    State(pipeline): State<Arc<Pipeline>>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    exchange::authenticate::<OpenAi>(&pipeline, &headers)?;
    let models = pipeline.models().await;
    let data: Value = models
        .iter()
        .map(|(model, context)| describe_model(model, *context))
        .collect();
    Ok(Json(json!({"object": "list", "data": data})))
}

async fn get_model(
    State(pipeline): State<Arc<Pipeline>>,
    Path(model): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    exchange::authenticate::<OpenAi>(&pipeline, &headers)?;
    match pipeline.models().await.get(&model) {
        Some(context) => Ok(Json(describe_model(&model, *context))),
        None => Err(pipeline.unknown_model(&model).into()),
    }
}

fn describe_model(model: &str, context: Option<u32>) -> Value {
    json!({
        "id": model,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "max_model_len": context,
    })
}
