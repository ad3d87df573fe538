//! How long a worker takes for each thing that it does. `baton calibrate` writes it as JSON.

use anyhow::{Result, ensure};
use baton_protocol::Tokens;
use baton_worker::Timing;
use baton_worker::scheduler::StepTime;
use serde::{Deserialize, Serialize};

/// Guesses at a GPU's link to host memory and at a local SSD, for tokens of 128 KiB.
const HOST_TOKENS_PER_SECOND: f64 = 400_000.0;
const DISK_TOKENS_PER_SECOND: f64 = 50_000.0;
const MAX_SECONDS: f64 = 100.0;

/// A field that a file leaves out has the value of the `Simulated` engine.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TimingModel {
    pub step_seconds: f64,
    pub prompt_token_seconds: f64,
    /// For each prompt token, and each token before it.
    pub attention_seconds: f64,
    pub decode_token_seconds: f64,
    /// For each token that a decode reads.
    pub context_token_seconds: f64,
    /// These three bring one token's KV to the device.
    pub transfer_token_seconds: f64,
    pub host_token_seconds: f64,
    pub disk_token_seconds: f64,
    /// The most prompt tokens in a step.
    pub chunk_tokens: u32,
}

/// The work in one step.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepWork {
    pub prompt_tokens: usize,
    /// Pairs of a prompt token and a token before it.
    pub attention_pairs: usize,
    pub decodes: usize,
    pub context_tokens: usize,
}

impl StepWork {
    /// Adds `tokens` of a prompt, of which `computed` were done before.
    pub fn add_chunk(&mut self, computed: usize, tokens: usize) {
        self.prompt_tokens += tokens;
        self.attention_pairs += tokens * (computed + tokens / 2);
    }
}

impl Default for TimingModel {
    fn default() -> Self {
        let engine = Timing::new(1.0);
        Self {
            step_seconds: engine.step_time.step,
            prompt_token_seconds: engine.step_time.token,
            attention_seconds: 0.0,
            decode_token_seconds: engine.step_time.token,
            context_token_seconds: engine.step_time.context_token,
            transfer_token_seconds: engine.transfer_token_seconds,
            host_token_seconds: 1.0 / HOST_TOKENS_PER_SECOND,
            disk_token_seconds: 1.0 / DISK_TOKENS_PER_SECOND,
            chunk_tokens: Timing::CHUNK_TOKENS.0 as u32,
        }
    }
}

impl TimingModel {
    fn times(&mut self) -> [&mut f64; 8] {
        [
            &mut self.step_seconds,
            &mut self.prompt_token_seconds,
            &mut self.attention_seconds,
            &mut self.decode_token_seconds,
            &mut self.context_token_seconds,
            &mut self.transfer_token_seconds,
            &mut self.host_token_seconds,
            &mut self.disk_token_seconds,
        ]
    }

    pub fn validated(mut self) -> Result<Self> {
        for seconds in self.times() {
            ensure!(
                (0.0..=MAX_SECONDS).contains(seconds),
                "it has the time {seconds}, and each must be from 0 to {MAX_SECONDS} seconds"
            );
        }
        ensure!(self.step_seconds > 0.0, "step_seconds must be above 0");
        ensure!(
            self.prompt_token_seconds > 0.0,
            "prompt_token_seconds must be above 0"
        );
        ensure!(self.chunk_tokens > 0, "chunk_tokens must be at least 1");
        Ok(self)
    }

    pub fn sped_up(mut self, speedup: f64) -> Self {
        for seconds in self.times() {
            *seconds /= speedup;
        }
        self
    }

    pub fn seconds(&self, work: StepWork) -> f64 {
        self.step_seconds
            + self.prompt_token_seconds * work.prompt_tokens as f64
            + self.attention_seconds * work.attention_pairs as f64
            + self.decode_token_seconds * work.decodes as f64
            + self.context_token_seconds * work.context_tokens as f64
    }

    /// The time to a prompt's first token on an idle worker.
    pub fn prefill_seconds(&self, cached: Tokens, prompt: Tokens) -> f64 {
        let tokens = prompt.0 - cached.0;
        let mut work = StepWork::default();
        work.add_chunk(cached.0, tokens);
        let further_steps = tokens.saturating_sub(1) / self.chunk_tokens as usize;
        self.seconds(work) + further_steps as f64 * self.step_seconds
    }

    /// What a worker's own estimate starts from.
    pub(crate) fn first_estimate(&self) -> StepTime {
        StepTime {
            step: self.step_seconds,
            token: self.prompt_token_seconds,
            context_token: self.context_token_seconds,
        }
    }

    /// Whether that estimate is exact, so that a worker has nothing to learn.
    pub(crate) fn is_estimated_exactly(&self) -> bool {
        self.attention_seconds == 0.0 && self.decode_token_seconds == self.prompt_token_seconds
    }
}
