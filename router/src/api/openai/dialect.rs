//! Joins chat completions and completions to the pipeline.

use super::answer::AnswerWriter;
use super::error::{ApiError, OpenAi};
use super::options::{AnswerOptions, Route};
use super::request;
use crate::api::dialect::{Dialect, Streaming};
use crate::api::json::write_data;
use crate::pipeline::{Error, Event, Request, Summary};

const DONE: &[u8] = b"data: [DONE]\n\n";

pub struct Completions {
    options: AnswerOptions,
}

impl Completions {
    fn writer<'a>(&'a self, summary: &'a Summary) -> AnswerWriter<'a> {
        AnswerWriter {
            options: &self.options,
            summary,
        }
    }
}

impl Dialect for Completions {
    type Conventions = OpenAi;
    type Route = Route;

    fn parse(route: Route, body: &[u8]) -> Result<(Request, Self), Error> {
        let (request, options) = request::parse(route, body)?;
        Ok((request, Self { options }))
    }

    fn whole_body(self, summary: &Summary, choices: Vec<Event>) -> Result<Vec<u8>, Error> {
        Ok(self.writer(summary).whole_body(&choices))
    }
}

impl Streaming for Completions {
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
        write_data(stream, &ApiError::from(error).body());
        stream.extend(DONE);
    }
}
