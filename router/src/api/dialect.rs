//! What an API must supply to be served by the pipeline.

use axum::http::HeaderMap;

use crate::pipeline::{Error, Event, Request, Summary};

/// A value of this type is one request's wishes for the form of its answer.
pub trait Dialect: Sized + Send + 'static {
    /// Tells apart the routes that share this dialect.
    type Route: Send + 'static;

    /// How to send a key, for a client that has sent none or a wrong one.
    const KEY_ADVICE: &str;

    fn api_key(headers: &HeaderMap) -> Option<&[u8]>;

    /// It must check the body's [`Shape`](super::shape::Shape) first. The pipeline checks its own
    /// limits afterwards.
    fn parse(route: Self::Route, body: &[u8]) -> Result<(Request, Self), Error>;

    /// The JSON of an unstreamed answer. Each event is a whole choice.
    fn whole_body(&self, summary: &Summary, choices: &[Event]) -> Vec<u8>;

    /// Appends the server-sent events that stand for this one, if any.
    fn write_event(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>);

    /// Appends the end of a stream whose choices have all finished.
    fn write_end(&mut self, summary: &Summary, stream: &mut Vec<u8>);

    /// Appends the end of a stream that has failed.
    fn write_failure(&mut self, error: Error, stream: &mut Vec<u8>);

    /// The JSON of an error that comes before the answer has begun.
    fn error_body(error: Error) -> serde_json::Value;
}
