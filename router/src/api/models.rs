//! The list of models. OpenAI and Anthropic have it at the same path.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use baton_crds::Tenant;
use serde_json::{Value, json};

use super::anthropic::{self, Anthropic};
use super::dialect::Conventions;
use super::openai::OpenAi;
use super::status::error_response;
use super::{Edge, exchange};
use crate::fleet::ServedModel;
use crate::pipeline::Error;

pub(super) fn routes() -> Router<Arc<Edge>> {
    Router::new()
        .route("/v1/models", get(list))
        .route("/v1/models/{*model}", get(one))
}

async fn list(State(edge): State<Arc<Edge>>, headers: HeaderMap) -> Response {
    if anthropic::is_its_client(&headers) {
        let write = |tenant: &Tenant| Ok(anthropic::list_models(&edge.pipeline.models(tenant)));
        return respond::<Anthropic>(&edge, &headers, write).await;
    }
    let write = |tenant: &Tenant| {
        let models = edge.pipeline.models(tenant);
        let each = models.iter().map(|(name, model)| describe(name, model));
        Ok(json!({"object": "list", "data": Value::from_iter(each)}))
    };
    respond::<OpenAi>(&edge, &headers, write).await
}

async fn one(
    State(edge): State<Arc<Edge>>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Response {
    let find = |tenant: &Tenant| {
        let found = edge.pipeline.models(tenant).remove(&name);
        found.ok_or_else(|| edge.pipeline.unknown_model(tenant, &name))
    };
    if anthropic::is_its_client(&headers) {
        let write = |tenant: &Tenant| Ok(anthropic::describe_model(&name, &find(tenant)?));
        return respond::<Anthropic>(&edge, &headers, write).await;
    }
    let write = |tenant: &Tenant| Ok(describe(&name, &find(tenant)?));
    respond::<OpenAi>(&edge, &headers, write).await
}

async fn respond<C: Conventions>(
    edge: &Edge,
    headers: &HeaderMap,
    write: impl FnOnce(&Tenant) -> Result<Value, Error>,
) -> Response {
    let tenant = exchange::authenticate::<C>(&edge.pipeline, headers).await;
    let outcome = tenant.and_then(|tenant| write(&tenant));
    outcome.map_or_else(error_response::<C>, |body| Json(body).into_response())
}

fn describe(name: &str, model: &ServedModel) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "parent": model.parent,
        "max_model_len": model.context,
    })
}
