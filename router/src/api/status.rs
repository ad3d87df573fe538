//! The pipeline's errors in HTTP's terms, which are the same for every dialect.

use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::dialect::Conventions;
use crate::pipeline::{Error, ErrorKind};
use crate::tenants::{QuotaState, Refusal};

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
        forbid_retries(response.headers_mut());
    }
    response
}

fn forbid_retries(headers: &mut HeaderMap) {
    headers.remove(header::RETRY_AFTER);
    headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
}

/// OpenAI's.
pub fn add_quota_headers(headers: &mut HeaderMap, quota: QuotaState) {
    let seconds = |time: Duration| time.as_secs_f64().ceil() as u64;
    let reset = HeaderValue::try_from(format!("{}s", seconds(quota.reset)));
    headers.insert("x-ratelimit-limit-tokens", quota.limit.into());
    headers.insert("x-ratelimit-remaining-tokens", quota.remaining.into());
    headers.insert("x-ratelimit-reset-tokens", reset.expect("it is ASCII"));
    match quota.refusal {
        Some(Refusal::NoRoom { retry_after, .. }) => {
            headers.insert(header::RETRY_AFTER, seconds(retry_after).max(1).into());
        }
        Some(Refusal::LargerThanTheQuota) => forbid_retries(headers),
        None => {}
    }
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
