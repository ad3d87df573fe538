//! Fits a timing model to a few requests that were timed on an idle pool.

use baton_protocol::Tokens;

use crate::timing::TimingModel;

/// The largest share of the longer prompt's time that is put down to attention.
const MOST_ATTENTION: f64 = 0.95;

/// All times are in seconds, as a client sees them.
#[derive(Debug, Clone, Copy)]
pub struct Timed {
    pub tokens: Tokens,
    pub seconds: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct Measurements {
    /// To the first token of a prompt of one token.
    pub least_first_token: f64,
    /// To the first token of two new prompts, the shorter one first.
    pub first_tokens: [Timed; 2],
    /// Between the tokens of a lone answer, after a short context and after a long one.
    pub lone_gaps: [Timed; 2],
    /// Between tokens while each worker has `batch` answers, with the short context.
    pub batch_gap: f64,
    pub batch: usize,
}

impl Measurements {
    /// What they do not tell is taken from `known`. Noise can make no time negative.
    pub fn fit(&self, known: TimingModel) -> TimingModel {
        let [short, long] = self.lone_gaps;
        let context_token_seconds =
            ((long.seconds - short.seconds) / (long.tokens.0 - short.tokens.0) as f64).max(0.0);
        let reading = context_token_seconds * short.tokens.0 as f64;
        let per_answer = ((self.batch_gap - short.seconds) / (self.batch - 1) as f64).max(reading);
        let step_seconds = (short.seconds - per_answer).max(short.seconds / 100.0);

        // The network and the router add the same to every request.
        let overhead = (self.least_first_token - (short.seconds - reading)).max(0.0);
        let [shorter, longer] = self.first_tokens.map(|Timed { tokens, seconds }| {
            let steps = tokens.0.div_ceil(known.chunk_tokens as usize) as f64;
            let computing = (seconds - overhead - steps * step_seconds).max(seconds / 100.0);
            Timed {
                tokens,
                seconds: computing / tokens.0 as f64,
            }
        });
        // On average, a prompt's token attends to half of the prompt.
        let further_pairs = (longer.tokens.0 - shorter.tokens.0) as f64 / 2.0;
        let most = MOST_ATTENTION * longer.seconds / (longer.tokens.0 as f64 / 2.0);
        let attention_seconds =
            ((longer.seconds - shorter.seconds) / further_pairs).clamp(0.0, most);
        TimingModel {
            step_seconds,
            prompt_token_seconds: longer.seconds - attention_seconds * longer.tokens.0 as f64 / 2.0,
            attention_seconds,
            decode_token_seconds: per_answer - reading,
            context_token_seconds,
            ..known
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timing::StepWork;

    fn measure(truth: &TimingModel) -> Measurements {
        const OVERHEAD: f64 = 0.02;
        let gap = |decodes: usize, context: usize| {
            truth.seconds(StepWork {
                decodes,
                context_tokens: decodes * context,
                ..StepWork::default()
            })
        };
        let timed = |tokens, seconds| Timed {
            tokens: Tokens(tokens),
            seconds,
        };
        let first_token = |tokens| {
            timed(
                tokens,
                OVERHEAD + truth.prefill_seconds(Tokens(0), Tokens(tokens)),
            )
        };
        Measurements {
            least_first_token: OVERHEAD + gap(1, 0),
            first_tokens: [500, 2000].map(first_token),
            lone_gaps: [50, 2000].map(|context| timed(context, gap(1, context))),
            batch_gap: gap(8, 50),
            batch: 8,
        }
    }

    #[test]
    fn exact_measurements_give_the_model_back_and_absurd_ones_a_valid_model() {
        let known = TimingModel {
            chunk_tokens: 128,
            ..TimingModel::default()
        };
        let truth = TimingModel {
            step_seconds: 0.01,
            prompt_token_seconds: 1e-3,
            attention_seconds: 4e-7,
            decode_token_seconds: 2e-3,
            context_token_seconds: 1e-6,
            ..known
        };
        let fitted = measure(&truth).fit(known);
        let work = StepWork {
            prompt_tokens: 100,
            attention_pairs: 90_000,
            decodes: 30,
            context_tokens: 70_000,
        };
        assert!(
            (fitted.seconds(work) / truth.seconds(work) - 1.0).abs() < 1e-9,
            "{fitted:?}"
        );

        let mut noisy = measure(&truth);
        noisy.batch_gap = 1e-4;
        noisy.lone_gaps[1].seconds = 1e-4;
        noisy.least_first_token = 50.0;
        noisy.fit(known).validated().unwrap();
    }
}
