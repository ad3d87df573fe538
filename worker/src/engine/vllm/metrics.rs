//! vLLM's load and speed, from its Prometheus text.

use baton_protocol::wire::Rates;

/// How far one reading moves a rate.
const LEARNING_RATE: f64 = 0.2;
/// vLLM does not tell what context costs. This share of a prompt token's time is typical of a GPU.
const CONTEXT_SHARE: f64 = 1e-3;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Metrics {
    pub running: f64,
    pub waiting: f64,
    /// The share of blocks that are held.
    pub usage: f64,
    pub blocks: f64,
    pub preemptions: f64,
    pub computed_tokens: f64,
    pub generated_tokens: f64,
    /// Each is a sum and a count.
    gaps: [f64; 2],
    prefill_seconds: [f64; 2],
    prefilled_tokens: f64,
}

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let mut metrics = Self::default();
        for line in text.lines().filter_map(|line| line.strip_prefix("vllm:")) {
            let Some((series, Ok(value))) = line
                .rsplit_once(' ')
                .map(|(series, value)| (series, value.parse::<f64>()))
            else {
                continue;
            };
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            *match name {
                "num_requests_running" => &mut metrics.running,
                "num_requests_waiting" => &mut metrics.waiting,
                "kv_cache_usage_perc" => &mut metrics.usage,
                "num_preemptions_total" => &mut metrics.preemptions,
                "prompt_tokens_by_source_total"
                    if label(labels, "source") == Some("local_compute") =>
                {
                    &mut metrics.computed_tokens
                }
                "generation_tokens_total" => &mut metrics.generated_tokens,
                "inter_token_latency_seconds_sum" => &mut metrics.gaps[0],
                "inter_token_latency_seconds_count" => &mut metrics.gaps[1],
                "request_prefill_time_seconds_sum" => &mut metrics.prefill_seconds[0],
                "request_prefill_time_seconds_count" => &mut metrics.prefill_seconds[1],
                "request_prefill_kv_computed_tokens_sum" => &mut metrics.prefilled_tokens,
                "cache_config_info" => {
                    metrics.blocks = label(labels, "num_gpu_blocks")
                        .and_then(|blocks| blocks.parse().ok())
                        .unwrap_or(0.0);
                    continue;
                }
                _ => continue,
            } += value;
        }
        metrics
    }

    /// Moves the rates toward what has been measured since `before`. A rate of 0 takes the first measurement.
    pub fn learn(&self, before: &Self, rates: &mut Rates) {
        let blend = |rate: &mut f64, seconds: f64, weight: f64| {
            *rate += (seconds - *rate)
                * if *rate > 0.0 {
                    LEARNING_RATE * weight
                } else {
                    1.0
                };
        };
        let [gap_seconds, gaps] = [0, 1].map(|part| self.gaps[part] - before.gaps[part]);
        if gaps > 0.0 {
            blend(&mut rates.step_seconds, gap_seconds / gaps, 1.0);
        }
        let [seconds, prompts] =
            [0, 1].map(|part| self.prefill_seconds[part] - before.prefill_seconds[part]);
        let tokens = self.prefilled_tokens - before.prefilled_tokens;
        if tokens > 0.0 && seconds > 0.0 {
            // A short prompt is mostly the fixed cost of its step, and says little of a token's.
            let own = (seconds - prompts * rates.step_seconds).max(seconds / 10.0);
            blend(
                &mut rates.token_seconds,
                own / tokens,
                (own / seconds).powi(2),
            );
            rates.context_token_seconds = rates.token_seconds * CONTEXT_SHARE;
        }
    }
}

fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    labels.split(',').find_map(|pair| {
        pair.strip_prefix(name)?
            .strip_prefix("=\"")?
            .split('"')
            .next()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_page_gives_the_load_and_the_rates() {
        let metrics = Metrics::parse(include_str!("captures/metrics.txt"));
        assert_eq!(
            [
                metrics.running,
                metrics.waiting,
                metrics.blocks,
                metrics.computed_tokens
            ],
            [1.0, 0.0, 136.0, 2634.0]
        );
        let mut rates = Rates::default();
        metrics.learn(&Metrics::default(), &mut rates);
        assert_eq!(
            [rates.step_seconds * 1e3, rates.token_seconds * 1e4].map(f64::round),
            [138.0, 43.0]
        );
        let learned = rates;
        metrics.learn(&metrics, &mut rates);
        assert_eq!(rates, learned);
    }
}
