//! Reads vLLM's Prometheus page.

use crate::engine::external::metrics::{Metrics, Sample};

/// With a data-parallel `rank`, only that rank's figures count.
pub fn parse(page: &str, rank: Option<usize>) -> Metrics {
    let mut metrics = Metrics::default();
    let own_lines = page.lines().filter_map(|line| line.strip_prefix("vllm:"));
    for sample in own_lines.filter_map(Sample::parse) {
        if !sample.is_of_rank("engine", rank) {
            continue;
        }
        if sample.name == "cache_config_info" {
            let blocks = sample
                .label("num_gpu_blocks")
                .and_then(|text| text.parse().ok());
            metrics.capacity_blocks = blocks.unwrap_or(0.0);
        } else if let Some(sum) = field_for(&sample, &mut metrics) {
            *sum += sample.value;
        }
    }
    metrics
}

fn field_for<'a>(sample: &Sample, metrics: &'a mut Metrics) -> Option<&'a mut f64> {
    let field = match sample.name {
        "num_requests_waiting" => &mut metrics.waiting_requests,
        "kv_cache_usage_perc" => &mut metrics.held_share,
        "num_preemptions_total" => &mut metrics.preemptions,
        "prompt_tokens_by_source_total" if sample.label("source") == Some("local_compute") => {
            &mut metrics.prefilled_tokens
        }
        "generation_tokens_total" => &mut metrics.generated_tokens,
        "inter_token_latency_seconds_sum" => &mut metrics.token_gaps.total_seconds,
        "inter_token_latency_seconds_count" => &mut metrics.token_gaps.count,
        "request_prefill_time_seconds_sum" => &mut metrics.prefills.total_seconds,
        "request_prefill_time_seconds_count" => &mut metrics.prefills.count,
        "request_prefill_kv_computed_tokens_sum" => &mut metrics.timed_prefill_tokens,
        _ => return None,
    };
    Some(field)
}

#[cfg(test)]
mod tests {
    use baton_protocol::wire::Rates;

    use super::*;

    #[test]
    fn a_real_page_gives_the_load_and_the_rates() {
        let metrics = parse(include_str!("captures/metrics.txt"), None);
        assert_eq!(metrics.waiting_requests, 0.0);
        assert_eq!(metrics.capacity_blocks, 136.0);
        assert_eq!(metrics.prefilled_tokens, 2634.0);

        let mut rates = Rates::default();
        metrics.update_rates(&Metrics::default(), &mut rates);
        assert_eq!((rates.step_seconds * 1e3).round(), 138.0);
        assert_eq!((rates.token_seconds * 1e4).round(), 43.0);

        let learned = rates;
        metrics.update_rates(&metrics, &mut rates);
        assert_eq!(rates, learned);
    }
}
