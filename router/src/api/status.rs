//! The pipeline's errors in HTTP's terms, which are the same for every dialect.

use axum::Json;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::dialect::Dialect;
use crate::pipeline::{Error, ErrorKind};

const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

pub fn status_of(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::ContextExceeded => {
            StatusCode::BAD_REQUEST
        }
        ErrorKind::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::BodyTooSlow => StatusCode::REQUEST_TIMEOUT,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::UnknownModel => StatusCode::NOT_FOUND,
        ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::NoWorker | ErrorKind::CrashesWorkers => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

pub fn error_response<C: Conventions>(error: Error) -> Response {
    let kind = error.kind;
    let mut response = json_error(status_of(kind), C::error_body(error));
    // Clients would otherwise send it again, and it would crash more workers.
    if kind == ErrorKind::CrashesWorkers {
        let headers = response.headers_mut();
        headers.remove(header::RETRY_AFTER);
        headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    response
}

/// With the header that tells a client what to do about this status.
pub fn json_error(status: StatusCode, body: serde_json::Value) -> Response {
    let mut response = (status, Json(body)).into_response();
    let headers = response.headers_mut();
    match status {
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        StatusCode::UNAUTHORIZED => {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        _ => {}
    }
    response
}
