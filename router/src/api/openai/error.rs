//! OpenAI's keys, and errors in its shape. The admin port and unknown routes use it too.

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::api::dialect::{Conventions, bearer_token};
use crate::api::status::{json_error, status_of};
use crate::pipeline::{Error, ErrorKind};

pub struct OpenAi;

impl Conventions for OpenAi {
    const KEY_ADVICE: &str = "Send it as `Authorization: Bearer KEY`.";

    fn api_key(headers: &HeaderMap) -> Option<&[u8]> {
        bearer_token(headers)
    }

    fn error_body(error: Error) -> Value {
        ApiError::from(error).body()
    }
}

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            param: None,
            code: None,
        }
    }

    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Error::invalid(param, message.into()).into()
    }

    pub fn unauthorized(message: &str) -> Self {
        Error::new(ErrorKind::Unauthenticated, message).into()
    }

    pub fn not_found(message: String, code: &'static str) -> Self {
        Self {
            code: Some(code),
            ..Self::new(StatusCode::NOT_FOUND, message)
        }
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() {
            "server_error"
        } else if self.status == StatusCode::TOO_MANY_REQUESTS {
            "rate_limit_error"
        } else {
            "invalid_request_error"
        };
        json!({
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        })
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::Unsupported => Some("unsupported_parameter"),
            ErrorKind::ContextExceeded => Some("context_length_exceeded"),
            ErrorKind::Unauthenticated => Some("invalid_api_key"),
            ErrorKind::UnknownModel => Some("model_not_found"),
            ErrorKind::Overloaded => Some("rate_limit_exceeded"),
            ErrorKind::NoWorker => Some("no_worker"),
            ErrorKind::CrashesWorkers => Some("worker_crashes"),
            ErrorKind::Invalid
            | ErrorKind::BodyTooLarge
            | ErrorKind::BodyTooSlow
            | ErrorKind::Internal => None,
        };
        Self {
            status: status_of(error.kind),
            message: error.message,
            param: error.field,
            code,
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        json_error(self.status, self.body())
    }
}
