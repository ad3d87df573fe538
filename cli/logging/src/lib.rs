//! Logs go to standard error, filtered by `RUST_LOG`. Traces go to the OTLP collector that the
//! environment names.

mod traces;

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, bail};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

const FLUSH_LIMIT: Duration = Duration::from_secs(2);

static TRACES: OnceLock<SdkTracerProvider> = OnceLock::new();

/// Under `baton up` several processes share a terminal, so each line names its own.
struct TimeAndName(String);

impl FormatTime for TimeAndName {
    fn format_time(&self, writer: &mut Writer) -> std::fmt::Result {
        SystemTime.format_time(writer)?;
        write!(writer, " {}", self.0)
    }
}

/// The process must have chosen its TLS provider.
pub fn start(process: &str) -> Result<()> {
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(std::io::stderr);
    let format = std::env::var("BATON_LOG_FORMAT").unwrap_or_default();
    let lines = match format.as_str() {
        "" | "text" => lines
            .with_timer(TimeAndName(process.to_owned()))
            .with_ansi(std::io::stderr().is_terminal())
            .boxed(),
        "json" => lines
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .boxed(),
        other => bail!("BATON_LOG_FORMAT is {other:?}, but must be text or json"),
    };
    let wanted = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .parse_lossy(limit_to_baton(
            &std::env::var("RUST_LOG").unwrap_or_default(),
        ));
    // At its finest level, `tokenizers` would log prompts.
    let wanted = wanted.add_directive("tokenizers=off".parse()?);
    let (provider, failure) = match traces::provider(process) {
        Ok(provider) => (provider, None),
        Err(failure) => (None, Some(failure)),
    };
    let traces = provider.map(|provider| {
        let layer = tracing_opentelemetry::layer()
            .with_tracer(TRACES.get_or_init(|| provider).tracer("baton"));
        layer.with_filter(Targets::new().with_targets([
            ("baton_router", Level::DEBUG),
            ("baton_worker", Level::DEBUG),
        ]))
    });
    tracing_subscriber::registry()
        .with(lines.with_filter(wanted))
        .with(traces)
        .init();
    if let Some(failure) = failure {
        tracing::warn!(
            "no traces will be sent, since the OTEL_ variables cannot be used: {failure:#}"
        );
    }
    Ok(())
}

/// A bare `debug` or `trace` is for Baton's own code. The libraries would write a hundred lines
/// for each request.
fn limit_to_baton(filter: &str) -> String {
    let directives =
        filter
            .split(',')
            .map(str::trim)
            .map(|directive| match directive.parse::<Level>() {
                Ok(level) if level > Level::INFO => format!("info,baton={level}"),
                _ => directive.to_owned(),
            });
    Vec::from_iter(directives).join(",")
}

/// Sends the spans that have not been exported yet.
pub fn finish() {
    if let Some(provider) = TRACES.get() {
        let _ = provider.shutdown_with_timeout(FLUSH_LIMIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_say_more_only_when_they_are_named() {
        assert_eq!(
            limit_to_baton("debug,h2=trace"),
            "info,baton=DEBUG,h2=trace"
        );
        assert_eq!(limit_to_baton("warn"), "warn");
    }
}
