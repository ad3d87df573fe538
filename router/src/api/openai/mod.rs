//! OpenAI's dialect: chat completions and completions.

mod answer;
mod dialect;
mod error;
mod options;
mod request;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::post;

use self::dialect::Completions;
pub use self::error::{ApiError, OpenAi};
use self::options::Route;
pub use self::request::parse_for_tokenizing;
use super::{Edge, exchange};

pub(super) fn routes() -> Router<Arc<Edge>> {
    Router::new()
        .route("/v1/completions", post(complete))
        .route("/v1/chat/completions", post(chat))
}

async fn complete(State(edge): State<Arc<Edge>>, http: Request) -> Response {
    exchange::serve::<Completions>(edge, Route::Completion, http).await
}

async fn chat(State(edge): State<Arc<Edge>>, http: Request) -> Response {
    exchange::serve::<Completions>(edge, Route::Chat, http).await
}
