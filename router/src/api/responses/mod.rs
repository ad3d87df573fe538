//! OpenAI's Responses. Routers keep no state, so each request brings its whole conversation.

mod answer;
mod input;
mod request;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::response::Response;
use axum::routing::{any, post};

use self::answer::ResponseWriter;
use super::dialect::{Dialect, Streaming};
use super::openai::{ApiError, OpenAi};
use super::{Edge, exchange, json};
use crate::pipeline::{Error, Event, Request, Summary};

const NO_STATE: &str = "Baton stores no responses. Send the earlier items themselves in `input`.";

pub(super) fn routes() -> Router<Arc<Edge>> {
    Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/{*stored}", any(refuse_stored))
}

async fn create(State(edge): State<Arc<Edge>>, http: HttpRequest) -> Response {
    exchange::serve::<ResponseWriter>(edge, (), http).await
}

async fn refuse_stored() -> ApiError {
    ApiError::not_found(NO_STATE.into(), "unknown_url")
}

impl Dialect for ResponseWriter {
    type Conventions = OpenAi;
    type Route = ();

    fn parse((): (), body: &[u8]) -> Result<(Request, Self), Error> {
        let (request, settings) = request::parse(body)?;
        Ok((request, Self::new(settings)))
    }

    fn whole_body(self, summary: &Summary, mut choices: Vec<Event>) -> Result<Vec<u8>, Error> {
        Ok(json::to_bytes(&self.whole(summary, choices.remove(0))))
    }
}

impl Streaming for ResponseWriter {
    fn write_event(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>) {
        self.add(summary, event, stream);
    }

    fn write_end(&mut self, summary: &Summary, stream: &mut Vec<u8>) {
        self.end(summary, stream);
    }

    fn write_failure(&mut self, error: Error, stream: &mut Vec<u8>) {
        self.fail(error, stream);
    }
}
