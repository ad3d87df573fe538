//! What an API must supply to be served by the pipeline.

use axum::http::{HeaderMap, header};

use crate::pipeline::{Error, Event, Request, Summary};

const BEARER: &[u8] = b"Bearer ";

/// How all of one vendor's routes take keys and give errors.
pub trait Conventions {
    /// How to send a key, for a client that has sent none or a wrong one.
    const KEY_ADVICE: &str;

    fn api_key(headers: &HeaderMap) -> Option<&[u8]>;

    /// The JSON of an error that comes before the answer has begun.
    fn error_body(error: Error) -> serde_json::Value;
}

/// A value of this type is one request's wishes for the form of its answer.
pub trait Dialect: Sized + Send + 'static {
    type Conventions: Conventions;

    /// Tells apart the routes that share this dialect.
    type Route: Send + 'static;

    /// It must check the body's [`Shape`](super::shape::Shape) first. The pipeline checks its own
    /// limits afterwards.
    fn parse(route: Self::Route, body: &[u8]) -> Result<(Request, Self), Error>;

    /// The JSON of an unstreamed answer. Each event is a whole choice.
    fn whole_body(self, summary: &Summary, choices: Vec<Event>) -> Result<Vec<u8>, Error>;
}

/// A dialect whose answers may be server-sent events.
pub trait Streaming: Dialect {
    /// Appends the server-sent events that stand for this one, if any.
    fn write_event(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>);

    /// Appends the end of a stream whose choices have all finished.
    fn write_end(&mut self, summary: &Summary, stream: &mut Vec<u8>);

    /// Appends the end of a stream that has failed, which may be before its first event.
    fn write_failure(&mut self, error: Error, stream: &mut Vec<u8>);
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let header = headers.get(header::AUTHORIZATION)?.as_bytes();
    let (scheme, key) = header.split_at_checked(BEARER.len())?;
    scheme.eq_ignore_ascii_case(BEARER).then_some(key)
}
