//! Lets web pages of the Router's `allowedOrigins` call it.

use std::time::Duration;

use axum::http::{HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

/// The longest that Chrome keeps the answer to a preflight request.
const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(7200);

pub fn layer(origins: Vec<String>) -> CorsLayer {
    let is_allowed = move |origin: &HeaderValue, _: &_| {
        let is_it = |allowed: &String| origin.as_bytes().eq_ignore_ascii_case(allowed.as_bytes());
        origins
            .iter()
            .any(|allowed| allowed == "*" || is_it(allowed))
    };
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_allowed))
        .allow_methods([Method::GET, Method::POST])
        // Clients send many of their own, and a wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
        .max_age(PREFLIGHT_LIFETIME)
}
