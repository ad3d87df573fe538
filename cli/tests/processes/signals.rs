//! What operators see: metrics, traces and logs.

use std::sync::Arc;

use baton_e2e::eventually;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value::{
    self as Attribute, IntValue, StringValue,
};
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use parking_lot::Mutex;
use prost::Message;
use tonic::transport::server::{Server, TcpIncoming};

use super::*;

#[tokio::test]
async fn every_metric_that_the_chart_the_examples_or_the_manual_name_exists() {
    let stack = split(&TinyModel::new(1), json!({"kvCache": {"host": "1Mi"}})).await;
    stack.ask(streamed(TinyModel::request(1, 40, 500))).await;
    stack.at_rest(2).await;
    let exposed = stack.admin("/metrics").await.raw;
    for text in [
        include_str!("../../../charts/baton/files/monitoring/alerts.yaml"),
        include_str!("../../../charts/baton/files/monitoring/dashboard.json"),
        include_str!("../../../examples/autoscaling.yaml"),
        include_str!("../../../docs/operations.md"),
    ] {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        // The cluster test looks for the operator's.
        let is_a_routers =
            |word: &&str| word.starts_with("baton_") && !word.starts_with("baton_operator_");
        let names: Vec<_> = words.filter(is_a_routers).collect();
        assert!(!names.is_empty());
        for name in names {
            assert!(
                exposed.contains(&format!("\n{name}{{"))
                    || exposed.contains(&format!("# TYPE {name} ")),
                "{name}"
            );
        }
    }
    for (metric, value) in [
        ("baton_output_tokens_total", 500.0),
        (
            "baton_workers{model=\"m\",pool=\"decode\",role=\"decode\",state=\"ready\"}",
            1.0,
        ),
        (
            "baton_responses_total{code=\"200\",model=\"m\",pool=\"decode\"}",
            1.0,
        ),
        ("baton_worker_abandoned_leases_total", 0.0),
        ("baton_time_to_first_token_seconds_count", 1.0),
        ("baton_worker_received_blocks_total{pool=\"decode\"", 3.0),
        (
            "baton_worker_capacity_blocks{pool=\"decode\",worker=\"decode-0\",tier=\"host\"}",
            256.0,
        ),
    ] {
        assert_eq!(stack.metric(metric).await, value, "{metric}");
    }
}

#[tokio::test]
async fn a_request_for_a_pool_at_zero_raises_demand_whether_or_not_it_waits() {
    let model = TinyModel::new(1);
    for seconds in [0, 600] {
        let stack = Up::start(&[
            router(json!({"waitForWorkerSeconds": seconds})),
            pool("w", &model, json!({"replicas": 0})),
        ])
        .await;
        let demand = async || {
            stack
                .metric("baton_demand_requests{model=\"m\",role=\"decode\"}")
                .await
        };
        assert_eq!(demand().await, 0.0);
        let asking = stack.try_ask(chat(json!({})));
        if seconds == 0 {
            assert_eq!(asking.await.status, 503);
            assert_eq!(demand().await, 1.0);
        } else {
            let raised = async || (demand().await == 1.0).then_some(());
            tokio::select! {
                reply = asking => panic!("it did not wait: {}", reply.raw),
                () = eventually("there is demand", raised) => {}
            }
        }
    }
}

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        let scopes = request
            .into_inner()
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        self.0.lock().extend(scopes.flat_map(|scope| scope.spans));
        Ok(tonic::Response::new(ExportTraceServiceResponse::default()))
    }
}

fn attribute(span: &Span, key: &str) -> Attribute {
    let found = span
        .attributes
        .iter()
        .find(|attribute| attribute.key == key);
    found.and_then(|found| found.value.clone()?.value).unwrap()
}

fn has_failed(span: &Span) -> bool {
    span.status
        .as_ref()
        .is_some_and(|status| status.code() == StatusCode::Error)
}

#[tokio::test]
async fn one_trace_spans_router_prefill_and_decode_and_logs_can_be_json() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let collector = Collector::default();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(Server::builder().serve_with_incoming(
        TraceServiceServer::new(collector.clone()),
        TcpIncoming::from(listener),
    ));
    let model = TinyModel::new(1);
    let settings = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint),
        ("OTEL_BSP_SCHEDULE_DELAY", "50"),
        ("BATON_LOG_FORMAT", "json"),
        ("RUST_LOG", "debug"),
    ];
    let stack = Up::start_with(&split_manifests(&model, json!({})), |command| {
        command.envs(settings);
    })
    .await;
    let request = baton_worker::local_http_client()
        .build()
        .unwrap()
        .post(format!("{}/v1/completions", stack.url));
    let request = request.header(
        "traceparent",
        format!("00-{}-{}-01", "07".repeat(16), "09".repeat(8)),
    );
    let reply = baton_e2e::Reply::read(
        request
            .json(&json!({"model": "m", "prompt": "x".repeat(40)}))
            .send()
            .await
            .unwrap(),
    )
    .await;

    let mut spans = eventually("three spans have come", async || {
        Some(collector.0.lock().clone()).filter(|spans| spans.len() >= 3)
    })
    .await;
    spans.sort_by(|a, b| a.name.cmp(&b.name));
    let [decode, prefill, router] = &spans[..] else {
        panic!("there are {} spans", spans.len());
    };
    assert_eq!(router.name, "text_completion m");
    assert_eq!(
        attribute(router, "gen_ai.request.model"),
        StringValue("m".into())
    );
    let usage = reply.usage();
    for (name, tokens) in [
        ("input", &usage["prompt_tokens"]),
        ("output", &usage["completion_tokens"]),
    ] {
        let counted = attribute(router, &format!("gen_ai.usage.{name}_tokens"));
        assert_eq!(counted, IntValue(tokens.as_i64().unwrap()));
    }
    assert!(
        spans
            .iter()
            .all(|span| span.kind() == SpanKind::Server && !has_failed(span))
    );
    assert_eq!(router.parent_span_id, [9; 8]);
    for (span, name) in [(decode, "decode"), (prefill, "prefill")] {
        assert_eq!(span.name, name);
        assert_eq!(span.parent_span_id, router.span_id);
    }
    assert!(spans.iter().all(|span| span.trace_id == [7; 16]));

    let lines: Vec<Value> = stack
        .process
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let is_of_a_library = |line: &Value| line["level"] == "DEBUG" && line["frame"].is_string();
    assert!(!lines.iter().any(is_of_a_library));
    assert!(lines.iter().any(|line| line["message"] == "accepted"
        && line["span"]["request_id"] == reply.header("x-request-id").unwrap()));
}

#[tokio::test]
async fn a_failed_request_is_an_error_in_a_trace_sent_over_http() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let collector = Collector::default();
    let receiver = collector.clone();
    let receive = async move |body: axum::body::Bytes| {
        let request = ExportTraceServiceRequest::decode(body).unwrap();
        receiver.export(tonic::Request::new(request)).await.unwrap();
    };
    let routes = axum::Router::new().route("/v1/traces", axum::routing::post(receive));
    tokio::spawn(axum::serve(listener, routes).into_future());
    let stack = Up::start_with(&[router(json!({}))], |command| {
        command.envs([
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
            ("OTEL_BSP_SCHEDULE_DELAY", "50"),
        ]);
    })
    .await;
    assert_eq!(stack.try_ask(chat(json!({}))).await.status, 404);
    let span = eventually("a span has come", async || collector.0.lock().pop()).await;
    assert_eq!(span.name, "chat");
    assert!(has_failed(&span));
    assert_eq!(attribute(&span, "error.type"), StringValue("404".into()));
}

#[tokio::test]
async fn no_telemetry_setting_ends_a_process() {
    let model = TinyModel::new(1);
    for (endpoint, protocol, warning) in [
        ("https://127.0.0.1:1", "grpc", None),
        ("127.0.0.1:1", "grpc", None),
        ("https://127.0.0.1:1", "http/protobuf", None),
        ("not a URL", "grpc", Some("not a URL")),
        (
            "http://127.0.0.1:1",
            "smoke",
            Some("must be grpc or http/protobuf"),
        ),
    ] {
        let stack = Up::start_with(
            &[router(json!({})), pool("w", &model, json!({}))],
            |command| {
                command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
                command.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
            },
        )
        .await;
        stack.ask(TinyModel::request(1, 10, 2)).await;
        let log = stack.process.log();
        assert!(warning.is_none_or(|warning| log.contains(warning)), "{log}");
    }
}

#[tokio::test]
async fn status_shows_the_hit_rate_and_the_latencies() {
    let model = TinyModel::new(1);
    let stack = Up::start(&[router(json!({})), pool("w", &model, json!({}))]).await;
    for _ in 0..2 {
        stack.ask(TinyModel::request(1, 161, 50)).await;
    }
    let mut status = baton_e2e::baton();
    status.args(["status", "--url", &stack.admin_url]);
    let printed = baton_e2e::run(status.env("HTTPS_PROXY", "http://127.0.0.1:1"))
        .await
        .unwrap();
    let mut lines = printed
        .lines()
        .skip_while(|line| !line.contains("HIT RATE"));
    let row = Vec::from_iter(lines.nth(1).unwrap().split_whitespace());
    assert!(
        matches!(row[..], ["w", "2", "50%", _, "ms", _, "ms"]),
        "{printed}"
    );
}
