//! Anthropic's keys, and errors in its shape.

use axum::http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::{Value, json};

use crate::api::dialect::{Conventions, bearer_token};
use crate::api::status::status_of;
use crate::pipeline::{Error, ErrorKind};

pub struct Anthropic;

impl Conventions for Anthropic {
    const KEY_ADVICE: &str = "Send it as `x-api-key: KEY`.";

    /// Coding agents that are set up for a gateway send a bearer token.
    fn api_key(headers: &HeaderMap) -> Option<&[u8]> {
        let own = headers.get("x-api-key").filter(|key| !key.is_empty());
        own.map(HeaderValue::as_bytes).or(bearer_token(headers))
    }

    fn error_body(error: Error) -> Value {
        json!({"type": "error", "error": describe(error)})
    }
}

/// For an error that is not the pipeline's.
pub fn error_json(status: StatusCode, message: &str) -> Value {
    json!({"type": "error", "error": {"type": kind_of(status), "message": message}})
}

pub(super) fn describe(error: Error) -> Value {
    let message = match error.kind {
        // Coding agents shorten their conversation when they read these words.
        ErrorKind::ContextExceeded => format!("prompt is too long: {}", error.message),
        _ => error.message,
    };
    json!({"type": kind_of(status_of(error.kind)), "message": message})
}

fn kind_of(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        _ if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    }
}
