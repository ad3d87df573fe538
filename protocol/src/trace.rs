//! Carries a trace from one process to the next, as W3C's `traceparent`. Both do nothing while
//! tracing is off.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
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
