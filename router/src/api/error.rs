//! Errors in OpenAI's shape.

use std::fmt::Display;
use std::io::Write;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::generation::Unserved;

const NO_WORKER: &str = "no_worker";
const WORKER_CRASHES: &str = "worker_crashes";

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

const MAX_MESSAGE_BYTES: usize = 4096;

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: shortened(message.into()),
            param: None,
            code: None,
        }
    }

    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self {
            param: Some(shortened(param)),
            ..Self::new(StatusCode::BAD_REQUEST, message)
        }
    }

    pub fn unsupported(param: &str, what: &str) -> Self {
        Self {
            code: Some("unsupported_parameter"),
            ..Self::invalid(param, format!("{what} is not supported."))
        }
    }

    pub fn unauthorized(message: &str) -> Self {
        Self {
            code: Some("invalid_api_key"),
            ..Self::new(StatusCode::UNAUTHORIZED, message)
        }
    }

    pub fn not_found(message: String, code: &'static str) -> Self {
        Self {
            code: Some(code),
            ..Self::new(StatusCode::NOT_FOUND, message)
        }
    }

    pub fn unavailable(message: String) -> Self {
        Self {
            code: Some(NO_WORKER),
            ..Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
        }
    }

    pub fn is_no_worker(&self) -> bool {
        self.code == Some(NO_WORKER)
    }

    pub fn overloaded(message: &str) -> Self {
        Self {
            code: Some("rate_limit_exceeded"),
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, message)
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status.as_u16() {
            500.. => "server_error",
            429 => "rate_limit_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// A message may quote the request, and so be as long as a body or longer.
pub fn shortened(text: impl Display) -> String {
    let mut bytes = [0; MAX_MESSAGE_BYTES];
    let mut free = &mut bytes[..];
    let is_whole = write!(free, "{text}").is_ok();
    let length = MAX_MESSAGE_BYTES - free.len();
    let mut text = String::from_utf8_lossy(&bytes[..length]).into_owned();
    if !is_whole {
        text.push('…');
    }
    text
}

impl From<Unserved> for ApiError {
    fn from(unserved: Unserved) -> Self {
        match unserved {
            Unserved::NoWorker(message) => Self::unavailable(message),
            Unserved::Crashes(message) => Self {
                code: Some(WORKER_CRASHES),
                ..Self::unavailable(message)
            },
            Unserved::Invalid(message) => Self::new(StatusCode::BAD_REQUEST, message),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let advice = match self.status {
            // OpenAI's clients would otherwise send it again, and it would crash more workers.
            _ if self.code == Some(WORKER_CRASHES) => Some((
                header::HeaderName::from_static("x-should-retry"),
                HeaderValue::from_static("false"),
            )),
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                Some((header::RETRY_AFTER, HeaderValue::from_static("1")))
            }
            StatusCode::UNAUTHORIZED => {
                Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
            }
            _ => None,
        };
        response.headers_mut().extend(advice);
        response
    }
}
