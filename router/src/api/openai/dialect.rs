//! Joins OpenAI's requests, answers and errors to the pipeline.

use axum::http::{HeaderMap, header};

use super::answer::{AnswerWriter, write_data};
use super::error::ApiError;
use super::options::{AnswerOptions, Route};
use super::request;
use crate::api::dialect::Dialect;
use crate::pipeline::{Error, Event, Request, Summary};

const BEARER: &[u8] = b"Bearer ";
const DONE: &[u8] = b"data: [DONE]\n\n";

pub struct OpenAi {
    options: AnswerOptions,
}

impl OpenAi {
    fn writer<'a>(&'a self, summary: &'a Summary) -> AnswerWriter<'a> {
        AnswerWriter {
            options: &self.options,
            summary,
        }
    }
}

impl Dialect for OpenAi {
    type Route = Route;

    const KEY_ADVICE: &str = "Send it as `Authorization: Bearer KEY`.";

    fn api_key(headers: &HeaderMap) -> Option<&[u8]> {
        let header = headers.get(header::AUTHORIZATION)?.as_bytes();
        let (scheme, key) = header.split_at_checked(BEARER.len())?;
        scheme.eq_ignore_ascii_case(BEARER).then_some(key)
    }

    fn parse(route: Route, body: &[u8]) -> Result<(Request, Self), Error> {
        let (request, options) = request::parse(route, body)?;
        Ok((request, Self { options }))
    }

    fn whole_body(&self, summary: &Summary, choices: &[Event]) -> Vec<u8> {
        self.writer(summary).whole_body(choices)
    }

    fn write_event(&mut self, summary: &Summary, event: Event, stream: &mut Vec<u8>) {
        self.writer(summary).write_event(event, stream);
    }

    fn write_end(&mut self, summary: &Summary, stream: &mut Vec<u8>) {
        if self.options.include_usage {
            self.writer(summary).write_usage(stream);
        }
        stream.extend(DONE);
    }

    fn write_failure(&mut self, error: Error, stream: &mut Vec<u8>) {
        write_data(stream, &Self::error_body(error));
        stream.extend(DONE);
    }

    fn error_body(error: Error) -> serde_json::Value {
        ApiError::from(error).body()
    }
}
