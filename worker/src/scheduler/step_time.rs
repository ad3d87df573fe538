//! Learns how long steps take, so that routers can estimate in seconds.

/// How far one step moves the estimate.
const LEARNING_RATE: f64 = 0.1;

/// The work in one step.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct StepShape {
    /// Tokens computed: prompt chunks, and one for each decode.
    pub tokens: usize,
    /// The earlier tokens that decodes read.
    pub context_tokens: usize,
}

/// A step's seconds: so many for the step itself, per token, and per token of context.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StepTime {
    pub step: f64,
    pub token: f64,
    pub context_token: f64,
}

impl StepTime {
    pub fn seconds(&self, shape: StepShape) -> f64 {
        self.step
            + self.token * shape.tokens as f64
            + self.context_token * shape.context_tokens as f64
    }

    /// Scales each term by the error, in proportion to its share of the estimate. Unlike least
    /// squares, this keeps every term positive when all steps are alike, and one stall cannot wreck
    /// it.
    pub(super) fn learn(&mut self, shape: StepShape, seconds: f64) {
        let estimate = self.seconds(shape);
        let error = (seconds / estimate).clamp(0.25, 4.0) - 1.0;
        let factor = |term: f64| 1.0 + LEARNING_RATE * error * term / estimate;
        self.step *= factor(self.step);
        self.token *= factor(self.token * shape.tokens as f64);
        self.context_token *= factor(self.context_token * shape.context_tokens as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_first_guesses_converge_on_the_true_rates() {
        let truth = StepTime {
            step: 0.009,
            token: 25e-6,
            context_token: 20e-9,
        };
        let mut learned = StepTime {
            step: 0.05,
            token: 5e-6,
            context_token: 200e-9,
        };
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let tokens = if random.u8(..5) == 0 {
                random.usize(..8192)
            } else {
                random.usize(1..20)
            };
            let shape = StepShape {
                tokens,
                context_tokens: random.usize(..500_000),
            };
            learned.learn(shape, truth.seconds(shape) * (0.9 + 0.2 * random.f64()));
        }
        for (found, want) in [
            (learned.step, truth.step),
            (learned.token, truth.token),
            (learned.context_token, truth.context_token),
        ] {
            assert!((found / want - 1.0).abs() < 0.1, "{learned:?}");
        }
    }
}
