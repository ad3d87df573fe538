//! An engine with timing only: no weights and no KV memory. Its tokens mean nothing.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_blocks::BlockCache;
use baton_crds::{DEFAULT_CACHE_IN_RAM, WorkerPoolSpec};
use baton_protocol::Tokens;
use baton_protocol::wire::{CacheIdentity, Logprobs};

use super::executor::{Executor, LoadedModel};
use super::picking::Pick;
use crate::engine::gpus::GpuShare;
use crate::engine::setup::block_size_of;
use crate::model_config::ModelConfig;
use crate::scheduler::{Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use crate::store::tiers::BlockBytes;

/// A long step reports progress this often, as a real engine would.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// The most oversleeping that later steps make up for.
const MAX_CATCH_UP: Duration = Duration::from_millis(1);

/// A model of about eight billion parameters on one current data-centre GPU.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub step_time: StepTime,
    pub transfer_token_seconds: f64,
}

impl Timing {
    pub const CHUNK_TOKENS: Tokens = Tokens(8192);

    pub fn new(speedup: f64) -> Self {
        Self {
            step_time: StepTime {
                step: 0.009 / speedup,
                token: 1.0 / 46_000.0 / speedup,
                context_token: 20e-9 / speedup,
            },
            transfer_token_seconds: 1.0 / 400_000.0 / speedup,
        }
    }
}

struct SimulatedExecutor {
    step_time: StepTime,
    vocab_size: usize,
    /// How much longer than asked the last sleeps took, which later steps make up for.
    overslept: Duration,
}

pub fn load(spec: &WorkerPoolSpec, folder: &Path, _: GpuShare) -> Result<LoadedModel> {
    let config = ModelConfig::read(folder)?;
    let token_bytes = config.kv_values_per_token(1)? * size_of::<u16>();
    let block_size = block_size_of(spec)?.get();
    let vocab_size = config.size("vocab_size")?;
    let timing = Timing::new(spec.engine.speedup.unwrap_or(1.0));
    // There are no weights to digest. The name keeps models that share a config apart.
    let description = format!("{:?}", (&config.text, &spec.model.name));
    Ok(LoadedModel {
        weights_digest: blake3::hash(description.as_bytes()).into(),
        cache_identity: CacheIdentity {
            dtype: "none".into(),
            layout: format!("simulated/{block_size}"),
            ..CacheIdentity::default()
        },
        vocab_size,
        context_length: Tokens(config.size("max_position_embeddings")?),
        executor: Box::new(SimulatedExecutor {
            step_time: timing.step_time,
            vocab_size,
            overslept: Duration::ZERO,
        }),
        block_bytes: BlockBytes {
            counted: token_bytes * block_size,
            stored: 0,
        },
        chunk_tokens: Timing::CHUNK_TOKENS,
        default_cache: DEFAULT_CACHE_IN_RAM,
        gpu: None,
        devices: Vec::new(),
        transfer_token_seconds: timing.transfer_token_seconds,
    })
}

impl SimulatedExecutor {
    fn sleep_for(&mut self, wanted: Duration, stall_detector: &StallDetector) {
        let started = Instant::now();
        while let Some(left) = wanted.checked_sub(self.overslept + started.elapsed()) {
            std::thread::sleep(left.min(LONGEST_SLEEP));
            stall_detector.record_progress();
        }
        let slept = self.overslept + started.elapsed();
        self.overslept = slept.saturating_sub(wanted).min(MAX_CATCH_UP);
    }

    /// It depends only on the position and the last token, so a takeover continues the same answer.
    fn next_token(&self, tokens: &[u32]) -> u32 {
        let position = tokens.len() as u64;
        let last = u64::from(tokens[tokens.len() - 1]);
        // Vocabularies keep their special and single-byte tokens at the ends, and words in between.
        let words = self.vocab_size / 4..self.vocab_size / 2 + 1;
        fastrand::Rng::with_seed(position << 32 | last).usize(words) as u32
    }
}

impl Executor for SimulatedExecutor {
    fn prepare(&mut self, _: &BlockCache) -> Result<StepTime> {
        Ok(self.step_time)
    }

    fn execute(
        &mut self,
        mut batch: Vec<&mut Sequence>,
        shape: StepShape,
        stall_detector: &StallDetector,
    ) -> Result<Vec<Pick>> {
        let duration = Duration::from_secs_f64(self.step_time.seconds(shape));
        self.sleep_for(duration, stall_detector);
        // Every token is as likely as any other.
        let uniform = Logprobs {
            chosen: -(self.vocab_size as f32).ln(),
            ..Logprobs::default()
        };
        for sequence in batch
            .iter_mut()
            .filter(|sequence| sequence.scoring().is_some())
        {
            let scored = sequence.unscored_positions().start;
            sequence.scores.resize(scored, uniform.clone());
        }
        let picks = batch.iter().filter_map(|sequence| {
            Some(Pick::Token {
                logprobs: sequence.sampling()?.logprobs.map(|_| uniform.clone()),
                token: self.next_token(&sequence.tokens),
            })
        });
        Ok(picks.collect())
    }
}
