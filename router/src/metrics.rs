//! Prometheus metrics. A label's value is a model, pool or worker of the fleet, never a client's word.

use std::time::{Duration, Instant};

use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use serde_json::Value;

use crate::App;
use crate::explain::Outcomes;

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    responses: Family<Labels, Counter>,
    prompt_tokens: Family<Labels, Counter>,
    output_tokens: Family<Labels, Counter>,
    takeovers: Family<Labels, Counter>,
    first_token: Histograms,
    inter_token: Histograms,
}

/// Saves a stream from looking its metrics up for every token.
pub struct StreamMetrics {
    tokens: Counter,
    gaps: Histogram,
    last: Option<Instant>,
}

#[derive(Clone, Copy)]
pub enum TakeoverCause {
    Failed,
    Leaving,
}

impl TakeoverCause {
    fn label(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Leaving => "leaving",
        }
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs
        .map(|(name, value)| {
            (
                name,
                value
                    .replace('\\', r"\\")
                    .replace('"', "\\\"")
                    .replace('\n', r"\n"),
            )
        })
        .into()
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("baton");
        let mut counter = |name, help| add(&mut registry, name, help, Family::default());
        let responses = counter(
            "responses",
            "Responses to completion requests, by HTTP status or that of the error in their stream",
        );
        let prompt_tokens = counter(
            "prompt_tokens",
            "Prompt tokens, by where they were reused from or why they were not",
        );
        let output_tokens = counter("output_tokens", "Generated tokens");
        let takeovers = counter(
            "takeovers",
            "Requests moved from a worker that failed or was leaving",
        );
        let mut histogram = |name, help| {
            add(
                &mut registry,
                name,
                help,
                Histograms::new_with_constructor(|| {
                    Histogram::new(exponential_buckets(0.001, 2.0, 18))
                }),
            )
        };
        let first_token = histogram(
            "time_to_first_token_seconds",
            "From a request's last byte to its first token",
        );
        let inter_token = histogram("inter_token_latency_seconds", "Between an answer's tokens");
        Self {
            registry,
            responses,
            prompt_tokens,
            output_tokens,
            takeovers,
            first_token,
            inter_token,
        }
    }
}

impl Metrics {
    pub fn count_response(&self, status: axum::http::StatusCode) {
        self.responses
            .get_or_create(&labels([("code", status.as_str())]))
            .inc();
    }

    pub fn count_prompt(&self, model: &str, outcomes: &Outcomes) {
        for (outcome, tokens) in outcomes
            .by_name()
            .into_iter()
            .filter(|(_, tokens)| *tokens > 0)
        {
            self.prompt_tokens
                .get_or_create(&labels([("model", model), ("outcome", outcome)]))
                .inc_by(tokens.into());
        }
    }

    pub fn count_takeover(&self, model: &str, cause: TakeoverCause) {
        self.takeovers
            .get_or_create(&labels([("model", model), ("cause", cause.label())]))
            .inc();
    }

    pub fn first_token(&self, model: &str, took: Duration) {
        self.first_token
            .get_or_create(&labels([("model", model)]))
            .observe(took.as_secs_f64());
    }

    pub fn stream(&self, model: &str) -> StreamMetrics {
        let model = labels([("model", model)]);
        StreamMetrics {
            tokens: self.output_tokens.get_or_create_owned(&model),
            gaps: self.inter_token.get_or_create_owned(&model),
            last: None,
        }
    }

    /// A rate needs its counter to have been seen at zero.
    fn declare(&self, model: &str) {
        for (outcome, _) in Outcomes::default().by_name() {
            self.prompt_tokens
                .get_or_create_owned(&labels([("model", model), ("outcome", outcome)]));
        }
        for cause in [TakeoverCause::Failed, TakeoverCause::Leaving] {
            self.takeovers
                .get_or_create_owned(&labels([("model", model), ("cause", cause.label())]));
        }
    }
}

impl StreamMetrics {
    pub fn count_tokens(&mut self, count: u32) {
        let now = Instant::now();
        self.tokens.inc_by(count.into());
        self.last.replace(now).inspect(|last| {
            self.gaps
                .observe((now - *last).as_secs_f64() / f64::from(count))
        });
    }
}

pub(crate) fn render(app: &App) -> String {
    let mut present = Registry::with_prefix("baton");
    let mut gauge = |name, help| add(&mut present, name, help, Family::<Labels, Gauge>::default());
    let queued = gauge("queued_requests", "Requests that wait in the router");
    let demand = gauge(
        "demand_requests",
        "Requests that need a role now, those that wait included",
    );
    for model in app.fleet.models().keys() {
        app.metrics.declare(model);
        let found = app.admission.queue(model).demand();
        queued
            .get_or_create(&labels([("model", model)]))
            .set(found.queued as i64);
        for (role, requests) in [("prefill", found.prefill), ("decode", found.decode)] {
            demand
                .get_or_create(&labels([("model", model), ("role", role)]))
                .set(requests as i64);
        }
    }
    add_workers(&mut present, &app.fleet.topology(&app.replica));
    let mut text = String::new();
    let written = [&app.metrics.registry, &present]
        .into_iter()
        .try_for_each(|registry| encode_registry(&mut text, registry));
    written
        .and_then(|()| encode_eof(&mut text))
        .expect("writing to a string cannot fail");
    text
}

/// What the workers have reported. Every replica of a Router gives the same figures.
fn add_workers(registry: &mut Registry, topology: &Value) {
    let workers = || {
        let labelled = |worker| {
            (
                labels(["pool", "id"].map(|field| {
                    (
                        if field == "id" { "worker" } else { field },
                        text(worker, field),
                    )
                })),
                worker,
            )
        };
        topology["workers"]
            .as_array()
            .into_iter()
            .flatten()
            .map(labelled)
    };
    for (total, help) in [
        ("received_blocks", "Blocks that came from another worker"),
        ("offloaded_blocks", "Blocks copied to a lower tier"),
        ("rejected_blocks", "Blocks that failed verification"),
        (
            "preemptions",
            "Requests that gave up their blocks to others",
        ),
        (
            "abandoned_leases",
            "Leases that a worker gave up because nothing made progress",
        ),
    ] {
        let family = add(
            registry,
            &format!("worker_{total}"),
            help,
            Family::<Labels, Counter>::default(),
        );
        workers().for_each(|(labels, worker)| {
            _ = family
                .get_or_create(&labels)
                .inc_by(worker["totals"][total].as_u64().unwrap_or(0))
        });
    }
    let mut gauge = |name, help| add(registry, name, help, Family::<Labels, Gauge>::default());
    let requests = gauge(
        "worker_requests",
        "Requests that a worker runs, and that wait in it",
    );
    let cached = gauge("worker_cached_blocks", "Blocks in a tier");
    let capacity = gauge("worker_capacity_blocks", "Blocks that a tier can hold");
    let degraded = gauge("worker_degraded_tiers", "Tiers that are being skipped");
    for (labels, worker) in workers() {
        let set = |family: &Family<Labels, Gauge>, name, value: &str, figure: &Value| {
            figure.as_i64().inspect(|figure| {
                _ = family
                    .get_or_create(&[&labels[..], &[(name, value.into())]].concat())
                    .set(*figure)
            });
        };
        ["running", "waiting"]
            .into_iter()
            .for_each(|state| set(&requests, "state", state, &worker[state]));
        for (tier, holder) in [
            ("device", worker),
            ("host", &worker["tiers"]["host"]),
            ("disk", &worker["tiers"]["disk"]),
        ] {
            set(&cached, "tier", tier, &worker["cached_blocks"][tier]);
            set(&capacity, "tier", tier, &holder["capacity_blocks"]);
        }
        let tiers = worker["tiers"].as_object().into_iter().flatten();
        degraded.get_or_create(&labels).set(
            tiers
                .filter(|(_, tier)| tier["state"] == "Degraded")
                .count() as i64,
        );
    }
}

fn text<'a>(worker: &'a Value, field: &str) -> &'a str {
    worker[field].as_str().unwrap_or_default()
}
