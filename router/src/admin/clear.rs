//! `POST /clear_kv_blocks`. Its filters come in the query or as a JSON object. A misspelt one would
//! clear everything, so whatever is not understood is refused.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use baton_protocol::wire::ClearRequest;
use serde_json::{Map, Value, json};

use crate::api::ApiError;
use crate::fleet::Selection;
use crate::pipeline::Services;

const TIERS: [&str; 4] = ["device", "host", "disk", "pool"];

pub async fn clear(
    State(services): State<Arc<Services>>,
    Query(mut filters): Query<Vec<(String, String)>>,
    body: Bytes,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    filters.extend(filters_in(&body)?);
    let (selection, request) = parse(filters)?;
    let synced = services.fleet.first_sync().await;
    synced.map_err(|cause| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause))?;
    let workers = services
        .fleet
        .clear(&selection, request)
        .await
        .map_err(|cause| ApiError::not_found(cause, "no_match"))?;
    let failures: Vec<_> = workers
        .iter()
        .filter_map(|worker| Some(format!("{} ({})", worker.id, worker.error.as_ref()?)))
        .collect();
    if failures.is_empty() {
        return Ok((StatusCode::OK, Json(json!({"workers": workers}))));
    }
    let failure = ApiError::new(
        StatusCode::BAD_GATEWAY,
        format!("Could not clear {}.", failures.join(", ")),
    );
    Ok((
        failure.status,
        Json(json!({"error": failure.body()["error"], "workers": workers})),
    ))
}

fn filters_in(body: &[u8]) -> Result<Vec<(String, String)>, ApiError> {
    let fields: Map<String, Value> = match body.trim_ascii() {
        [] => Map::new(),
        json => serde_json::from_slice(json).map_err(|error| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("The body is not a JSON object: {error}."),
            )
        })?,
    };
    let mut filters = Vec::new();
    for (field, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        let list = if value.is_array() {
            value
        } else {
            json!([value])
        };
        let names: Vec<String> = serde_json::from_value(list).unwrap_or_default();
        if names.is_empty() {
            let message = format!("`{field}` must be one or more names.");
            return Err(ApiError::invalid(&field, message));
        }
        filters.extend(names.into_iter().map(|name| (field.clone(), name)));
    }
    Ok(filters)
}

fn parse(filters: Vec<(String, String)>) -> Result<(Selection, ClearRequest), ApiError> {
    let mut selection = Selection::default();
    let mut tiers = Vec::new();
    for (field, value) in filters {
        match field.as_str() {
            "pool" => selection.pools.extend(value.split(',').map(str::to_owned)),
            "model" => selection.models.push(value),
            "tier" => tiers.extend(value.split(',').map(str::to_ascii_lowercase)),
            _ => {
                return Err(ApiError::invalid(
                    &field,
                    format!("There is no filter `{field}`: use pool, model or tier."),
                ));
            }
        }
    }
    if let Some(unknown) = tiers.iter().find(|tier| !TIERS.contains(&tier.as_str())) {
        return Err(ApiError::invalid(
            "tier",
            format!("There is no tier {unknown:?}: use one of {TIERS:?}."),
        ));
    }
    let is_chosen = |name: &str| tiers.is_empty() || tiers.iter().any(|tier| tier == name);
    let request = ClearRequest {
        device: is_chosen("device"),
        host: is_chosen("host"),
        disk: is_chosen("disk"),
        pool: is_chosen("pool"),
    };
    Ok((selection, request))
}
