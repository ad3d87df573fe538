//! Anthropic's Messages.

mod answer;
mod conversation;
mod error;
mod request;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use serde_json::{Value, json};

use self::answer::MessageWriter;
pub use self::error::{Anthropic, error_json};
use super::dialect::{Dialect, Streaming};
use super::exchange::{self, Arrival};
use super::{Edge, json};
use crate::fleet::ServedModel;
use crate::pipeline::{Error, Event, Request, Summary};

pub const PATH: &str = "/v1/messages";

pub(super) fn routes() -> Router<Arc<Edge>> {
    Router::new()
        .route(PATH, post(create))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

/// Tells its clients from OpenAI's, on the routes that both have.
pub fn is_its_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

async fn create(State(edge): State<Arc<Edge>>, http: HttpRequest) -> Response {
    with_request_id(exchange::serve::<MessageWriter>(edge, (), http).await)
}

async fn count_tokens(State(edge): State<Arc<Edge>>, http: HttpRequest) -> Response {
    let pipeline = &edge.pipeline;
    let parse = |body: &[u8]| Ok((request::parse_for_counting(body)?, ()));
    let respond = async |arrival: Arrival, ()| {
        let tokenized = pipeline.tokenize(arrival.caller, arrival.request).await?;
        let count = json!({"input_tokens": tokenized.tokens.len()});
        Ok(exchange::json_response(json::to_bytes(&count)))
    };
    with_request_id(exchange::handle::<Anthropic, _, _>(pipeline, http, parse, respond).await)
}

/// Its clients look for the id under another name.
fn with_request_id(mut response: Response) -> Response {
    if let Some(id) = response.headers().get("x-request-id").cloned() {
        response.headers_mut().insert("request-id", id);
    }
    response
}

pub fn list_models(models: &BTreeMap<String, ServedModel>) -> Value {
    let each = models
        .iter()
        .map(|(name, model)| describe_model(name, model));
    json!({
        "data": Value::from_iter(each),
        "has_more": false,
        "first_id": models.keys().next(),
        "last_id": models.keys().next_back(),
    })
}

pub fn describe_model(name: &str, model: &ServedModel) -> Value {
    json!({
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": model.context,
    })
}

impl Dialect for MessageWriter {
    type Conventions = Anthropic;
    type Route = ();

    fn parse((): (), body: &[u8]) -> Result<(Request, Self), Error> {
        let (request, max_tokens) = request::parse(body)?;
        Ok((request, Self::new(max_tokens)))
    }

    fn whole_body(self, summary: &Summary, mut choices: Vec<Event>) -> Result<Vec<u8>, Error> {
        Ok(json::to_bytes(&self.whole(summary, choices.remove(0))))
    }
}

impl Streaming for MessageWriter {
    fn write_event(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>) {
        self.add(summary, event, stream);
    }

    fn write_end(&mut self, _: &Summary, stream: &mut Vec<u8>) {
        json::write_typed(stream, "message_stop", json!({}));
    }

    fn write_failure(&mut self, error: Error, stream: &mut Vec<u8>) {
        json::write_typed(stream, "error", json!({"error": error::describe(error)}));
    }
}
