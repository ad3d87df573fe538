//! The metrics that the router counts as it serves. A label's value is a model, pool or worker of
//! the fleet, or a tenant, and never a client's word.

use std::time::{Duration, Instant};

use baton_protocol::open_metrics::escape_label;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::explain::{Outcomes, TokenUsage};

pub type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    responses: Family<Labels, Counter>,
    prompt_tokens: Family<Labels, Counter>,
    output_tokens: Family<Labels, Counter>,
    takeovers: Family<Labels, Counter>,
    tenant_tokens: Family<Labels, Counter>,
    first_token: Histograms,
    inter_token: Histograms,
}

/// Saves a stream from looking its metrics up for every token.
pub struct StreamMetrics {
    tokens: Counter,
    gaps: Histogram,
    first_token: Option<Instant>,
    last_token: Option<Instant>,
}

/// One tenant's, for one model.
pub struct TenantCounters {
    computed: Counter,
    cached: Counter,
    output: Counter,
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

pub fn register<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// To Prometheus an empty label is an absent one, so it is left out.
pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    let known = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    known
        .map(|(name, value)| (name, escape_label(value)))
        .collect()
}

/// From 1 ms to about two minutes.
fn latency_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 18))
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("baton");
        let mut counter = |name, help| register(&mut registry, name, help, Family::default());
        let responses = counter(
            "responses",
            "Responses to completion requests, by HTTP status or that of a stream's error",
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
        let tenant_tokens = counter("tenant_tokens", "Tokens that each tenant has used");
        let mut histogram = |name, help| {
            let family = Histograms::new_with_constructor(latency_histogram);
            register(&mut registry, name, help, family)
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
            tenant_tokens,
            first_token,
            inter_token,
        }
    }
}

impl Metrics {
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The `model` and the `pool` are empty for a request that got none.
    pub fn count_response(&self, status: u16, model: &str, pool: &str) {
        self.response_counter(status, model, pool).inc();
    }

    fn response_counter(&self, status: u16, model: &str, pool: &str) -> Counter {
        let labels = labels([
            ("code", &status.to_string()),
            ("model", model),
            ("pool", pool),
        ]);
        self.responses.get_or_create_owned(&labels)
    }

    pub fn count_prompt(&self, model: &str, pool: &str, outcomes: &Outcomes) {
        for (outcome, tokens) in outcomes.by_name() {
            if tokens > 0 {
                self.prompt_counter(model, pool, outcome)
                    .inc_by(tokens.into());
            }
        }
    }

    fn prompt_counter(&self, model: &str, pool: &str, outcome: &str) -> Counter {
        let labels = labels([("model", model), ("outcome", outcome), ("pool", pool)]);
        self.prompt_tokens.get_or_create_owned(&labels)
    }

    /// The `pool` is that of the worker which the request has left.
    pub fn count_takeover(&self, model: &str, pool: &str, cause: TakeoverCause) {
        self.takeover_counter(model, pool, cause).inc();
    }

    fn takeover_counter(&self, model: &str, pool: &str, cause: TakeoverCause) -> Counter {
        let labels = labels([("model", model), ("cause", cause.label()), ("pool", pool)]);
        self.takeovers.get_or_create_owned(&labels)
    }

    pub fn first_token(&self, model: &str, pool: &str, took: Duration) {
        self.first_token
            .get_or_create(&labels([("model", model), ("pool", pool)]))
            .observe(took.as_secs_f64());
    }

    pub fn stream(&self, model: &str, pool: &str) -> StreamMetrics {
        let labels = labels([("model", model), ("pool", pool)]);
        StreamMetrics {
            tokens: self.output_tokens.get_or_create_owned(&labels),
            gaps: self.inter_token.get_or_create_owned(&labels),
            first_token: None,
            last_token: None,
        }
    }

    pub fn tenant(&self, tenant: &str, model: &str) -> TenantCounters {
        let counter = |kind| {
            let labels = labels([("tenant", tenant), ("model", model), ("kind", kind)]);
            self.tenant_tokens.get_or_create_owned(&labels)
        };
        TenantCounters {
            computed: counter("computed"),
            cached: counter("cached"),
            output: counter("output"),
        }
    }

    /// A rate needs its counter to have been seen at zero.
    pub fn declare(&self, model: &str, pool: &str) {
        self.response_counter(200, model, pool);
        self.response_counter(503, model, "");
        for (outcome, _) in Outcomes::default().by_name() {
            self.prompt_counter(model, pool, outcome);
        }
        for cause in [TakeoverCause::Failed, TakeoverCause::Leaving] {
            self.takeover_counter(model, pool, cause);
        }
    }
}

impl TenantCounters {
    pub fn add(&self, more: TokenUsage) {
        for (counter, tokens) in [
            (&self.computed, more.computed),
            (&self.cached, more.cached),
            (&self.output, more.output),
        ] {
            if tokens > 0 {
                counter.inc_by(tokens);
            }
        }
    }
}

impl StreamMetrics {
    /// After a takeover, the next gap includes the time that it took.
    pub fn follow(&mut self, earlier: &Self) {
        self.first_token = earlier.first_token;
        self.last_token = earlier.last_token;
    }

    /// Up to the last token.
    pub fn since_first_token(&self) -> Option<Duration> {
        Some(self.last_token? - self.first_token?)
    }

    pub fn count_tokens(&mut self, count: u32) {
        let now = Instant::now();
        self.tokens.inc_by(count.into());
        if let Some(last) = self.last_token {
            let mean_gap = (now - last).as_secs_f64() / f64::from(count);
            self.gaps.observe(mean_gap);
        }
        self.first_token.get_or_insert(now);
        self.last_token = Some(now);
    }
}
