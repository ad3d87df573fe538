//! Logs go to standard error, filtered by `RUST_LOG`. Traces go to the OTLP collector that the
//! environment names.

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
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
        .from_env_lossy();
    // At its finest level, `tokenizers` would log prompts.
    let wanted = wanted.add_directive("tokenizers=off".parse()?);
    let traces = provider(process)?.map(|provider| {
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
    Ok(())
}

fn provider(process: &str) -> Result<Option<SdkTracerProvider>> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if !is_set("OTEL_EXPORTER_OTLP_ENDPOINT") && !is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
        return Ok(None);
    }
    let exporter = SpanExporter::builder()
        .with_tonic()
        .build()
        .context("cannot use OTEL_EXPORTER_OTLP_ENDPOINT")?;
    let mut resource = Resource::builder()
        .with_attribute(KeyValue::new("service.instance.id", process.to_owned()));
    if !is_set("OTEL_SERVICE_NAME") {
        resource = resource.with_service_name("baton");
    }
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_resource(resource.build())
        .build();
    Ok(Some(provider))
}

/// Sends the spans that have not been exported yet.
pub fn finish() {
    if let Some(provider) = TRACES.get() {
        let _ = provider.shutdown_with_timeout(FLUSH_LIMIT);
    }
}
