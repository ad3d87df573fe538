//! Sets up the OTLP exporter from OpenTelemetry's own environment variables.

use anyhow::{Result, bail};
use opentelemetry::KeyValue;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tonic::transport::ClientTlsConfig;

/// `None` if no collector is named.
pub fn provider(process: &str) -> Result<Option<SdkTracerProvider>> {
    let Some(endpoint) = exporter_setting("ENDPOINT") else {
        return Ok(None);
    };
    let mut resource = Resource::builder()
        .with_attribute(KeyValue::new("service.instance.id", process.to_owned()));
    if variable("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name("baton");
    }
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter(&endpoint)?)
        .with_resource(resource.build())
        .build();
    Ok(Some(provider))
}

fn exporter(endpoint: &str) -> Result<SpanExporter> {
    let builder = SpanExporter::builder();
    let exporter = match exporter_setting("PROTOCOL").as_deref() {
        None | Some("grpc") if endpoint.starts_with("http://") => builder.with_tonic().build(),
        None | Some("grpc") => {
            let tls = ClientTlsConfig::new().with_native_roots();
            builder.with_tonic().with_tls_config(tls).build()
        }
        Some("http/protobuf") => builder
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .build(),
        Some(other) => bail!("the protocol is {other:?}, but must be grpc or http/protobuf"),
    };
    Ok(exporter?)
}

fn exporter_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
