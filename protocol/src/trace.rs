//! Carries a trace from one process to the next, as W3C's `traceparent`, and describes its spans
//! by OpenTelemetry's `gen_ai` conventions. All of it does nothing while tracing is off.

use std::collections::HashMap;

use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";

/// Makes `span`, which has not been entered yet, a child of `parent`. That may be empty.
pub fn join(span: &Span, parent: &str) {
    if !parent.is_empty() {
        let _ = span.set_parent(
            TraceContextPropagator::new()
                .extract(&HashMap::from([(HEADER.to_owned(), parent.to_owned())])),
        );
    }
}

pub fn parent_for_others(span: &Span) -> String {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.remove(HEADER).unwrap_or_default()
}

/// A client's request, once it is over. No field holds a client's own text.
pub struct Inference<'a> {
    pub operation: &'static str,
    pub route: &'a str,
    /// Empty if the request named none that is served.
    pub model: &'a str,
    pub status: u16,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

pub fn describe(span: &Span, inference: &Inference) {
    let context = span.context();
    let span = context.span();
    if !span.is_recording() {
        return;
    }
    let Inference {
        operation, model, ..
    } = *inference;
    span.update_name(format!("{operation} {model}").trim_end().to_owned());
    span.set_attributes([
        KeyValue::new("gen_ai.operation.name", operation),
        KeyValue::new("gen_ai.provider.name", "baton"),
        KeyValue::new("gen_ai.usage.input_tokens", inference.input_tokens as i64),
        KeyValue::new(
            "gen_ai.usage.cache_read.input_tokens",
            inference.cached_tokens as i64,
        ),
        KeyValue::new("gen_ai.usage.output_tokens", inference.output_tokens as i64),
        KeyValue::new("http.route", inference.route.to_owned()),
        KeyValue::new("http.response.status_code", i64::from(inference.status)),
    ]);
    if !model.is_empty() {
        span.set_attribute(KeyValue::new("gen_ai.request.model", model.to_owned()));
        span.set_attribute(KeyValue::new("gen_ai.response.model", model.to_owned()));
    }
}

/// `kind` is one of a few values, such as an HTTP status.
pub fn mark_failed(span: &Span, kind: &str) {
    span.set_attribute("error.type", kind.to_owned());
    span.set_status(Status::error(kind.to_owned()));
}
