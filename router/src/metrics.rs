//! Prometheus metrics. A `model` label is always one that a worker serves, never a client's word.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use crate::explain::Outcomes;

type Labelled<const N: usize> = Family<[(&'static str, String); N], Counter>;

pub struct Metrics {
    registry: Registry,
    responses: Labelled<1>,
    prompt_tokens: Labelled<2>,
    output_tokens: Labelled<1>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("baton");
        let (responses, prompt_tokens, output_tokens) = (Labelled::default(), Labelled::default(), Labelled::default());
        registry.register("responses", "Responses to completion requests, by HTTP status", responses.clone());
        registry.register(
            "prompt_tokens",
            "Prompt tokens, by where they were reused from or why they were not",
            prompt_tokens.clone(),
        );
        registry.register("output_tokens", "Generated tokens", output_tokens.clone());
        Self { registry, responses, prompt_tokens, output_tokens }
    }
}

impl Metrics {
    pub fn count_response(&self, status: axum::http::StatusCode) {
        self.responses.get_or_create(&[("code", status.as_str().to_owned())]).inc();
    }

    pub fn count_prompt(&self, model: &str, outcomes: &Outcomes) {
        for (outcome, tokens) in outcomes.by_name() {
            self.prompt_tokens
                .get_or_create(&[("model", model.to_owned()), ("outcome", outcome.to_owned())])
                .inc_by(tokens.into());
        }
    }

    pub fn output_tokens(&self, model: &str) -> Counter {
        self.output_tokens.get_or_create_owned(&[("model", model.to_owned())])
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}
