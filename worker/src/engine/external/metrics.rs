//! An engine's own figures for its load, and the rates that follow from them.

use baton_protocol::wire::Rates;

/// How far one reading moves a rate.
const LEARNING_RATE: f64 = 0.2;
/// Engines do not report what context costs. This share of a prompt token's time suits a GPU.
const CONTEXT_SHARE: f64 = 1e-3;
/// However short a prompt, at least this share of its time is put down to its tokens.
const MIN_TOKEN_SHARE: f64 = 0.1;

/// One reading. All but the first three fields count from the engine's start.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Metrics {
    pub waiting_requests: f64,
    pub capacity_blocks: f64,
    /// The share of blocks that are held.
    pub held_share: f64,
    pub preemptions: f64,
    /// Prompt tokens that were computed, not found.
    pub prefilled_tokens: f64,
    pub generated_tokens: f64,
    /// Between two tokens of one answer.
    pub token_gaps: Timings,
    pub prefills: Timings,
    /// The tokens that `prefills` computed.
    pub timed_prefill_tokens: f64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Timings {
    pub count: f64,
    pub total_seconds: f64,
}

impl Timings {
    fn since(self, before: Self) -> Self {
        Self {
            count: self.count - before.count,
            total_seconds: self.total_seconds - before.total_seconds,
        }
    }
}

impl Metrics {
    /// Moves the rates toward what has been measured since `before`.
    pub fn update_rates(&self, before: &Self, rates: &mut Rates) {
        let gaps = self.token_gaps.since(before.token_gaps);
        if gaps.count > 0.0 {
            blend(
                &mut rates.step_seconds,
                gaps.total_seconds / gaps.count,
                1.0,
            );
        }

        let prefills = self.prefills.since(before.prefills);
        let tokens = self.timed_prefill_tokens - before.timed_prefill_tokens;
        if tokens > 0.0 && prefills.total_seconds > 0.0 {
            // A short prompt is mostly the fixed cost of its step, and says little of a token's.
            let fixed_share = prefills.count * rates.step_seconds / prefills.total_seconds;
            let token_share = (1.0 - fixed_share).max(MIN_TOKEN_SHARE);
            let measured = prefills.total_seconds * token_share / tokens;
            blend(&mut rates.token_seconds, measured, token_share.powi(2));
            rates.context_token_seconds = rates.token_seconds * CONTEXT_SHARE;
        }
    }
}

/// A rate that has not been measured yet is 0, and takes the first measurement as it is.
fn blend(rate: &mut f64, measured: f64, confidence: f64) {
    if *rate > 0.0 {
        *rate += (measured - *rate) * LEARNING_RATE * confidence;
    } else {
        *rate = measured;
    }
}

/// One line of a Prometheus page.
pub struct Sample<'a> {
    pub name: &'a str,
    labels: &'a str,
    pub value: f64,
}

impl<'a> Sample<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        Some(Self {
            name,
            labels,
            value: value.parse().ok()?,
        })
    }

    /// Without a data-parallel `rank`, every sample is.
    pub fn is_of_rank(&self, label: &str, rank: Option<usize>) -> bool {
        rank.is_none() || self.label(label).and_then(|text| text.parse().ok()) == rank
    }

    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.split(',').find_map(|pair| {
            let quoted = pair.strip_prefix(name)?.strip_prefix("=\"")?;
            quoted.split('"').next()
        })
    }
}
