//! An engine with timing only: no weights and no KV memory. Its tokens mean nothing.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_crds::WorkerPoolSpec;
use baton_protocol::wire::CacheIdentity;

use super::picking::Pick;
use super::step_loop::{DEFAULT_CACHE, Executor, Model};
use super::{BlockBytes, ModelConfig};
use crate::scheduler::{Sequence, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use baton_blocks::BlockCache;

/// A model of about eight billion parameters on one current data-centre GPU.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub step_time: StepTime,
    pub transfer_token_seconds: f64,
}

impl Timing {
    pub const CHUNK_TOKENS: usize = 8192;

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

struct Simulated {
    step_time: StepTime,
    vocab_size: usize,
    /// How much longer than asked the last sleeps took, which later steps make up for.
    overslept: Duration,
}

pub(super) fn load(spec: &WorkerPoolSpec, folder: &Path) -> Result<Model> {
    let config = ModelConfig::read(folder)?;
    let size = |key| config.size(key);
    let heads = size("num_attention_heads")?;
    let head_size = size("head_dim").or(size("hidden_size").map(|hidden| hidden.div_ceil(heads)))?;
    let token_bytes = size("num_hidden_layers")?
        * size("num_key_value_heads").unwrap_or(heads)
        * head_size
        * 2
        * size_of::<u16>();
    let (block_size, vocab_size) = (spec.kv_cache.block_size as usize, size("vocab_size")?);
    let timing = Timing::new(spec.engine.speedup.unwrap_or(1.0));
    Ok(Model {
        // There are no weights to digest. The name keeps models that share a config apart.
        weights_digest: blake3::hash(format!("{:?}", (&config.text, &spec.model.name)).as_bytes())
            .into(),
        cache_identity: CacheIdentity {
            dtype: "none".into(),
            layout: format!("simulated/{block_size}"),
        },
        vocab_size,
        context_length: size("max_position_embeddings")?,
        executor: Box::new(Simulated {
            step_time: timing.step_time,
            vocab_size,
            overslept: Duration::ZERO,
        }),
        block_bytes: BlockBytes {
            counted: token_bytes * block_size,
            stored: 0,
        },
        chunk_tokens: Timing::CHUNK_TOKENS,
        default_cache: DEFAULT_CACHE,
        gpu: None,
        transfer_token_seconds: timing.transfer_token_seconds,
    })
}

impl Executor for Simulated {
    fn prepare(&mut self, _: &BlockCache) -> Result<StepTime> {
        Ok(self.step_time)
    }

    fn execute(
        &mut self,
        batch: Vec<&mut Sequence>,
        shape: StepShape,
        stall_detector: &StallDetector,
    ) -> Result<Vec<Pick>> {
        let (started, wanted) = (
            Instant::now(),
            Duration::from_secs_f64(self.step_time.seconds(shape)),
        );
        while let Some(left) = wanted.checked_sub(self.overslept + started.elapsed()) {
            std::thread::sleep(left.min(Duration::from_secs(1)));
            stall_detector.beat();
        }
        self.overslept = (self.overslept + started.elapsed())
            .saturating_sub(wanted)
            .min(Duration::from_millis(1));
        // Vocabularies keep their special and single-byte tokens at the ends, and words in between.
        let words = self.vocab_size / 4..self.vocab_size / 2 + 1;
        let sampling = batch
            .into_iter()
            .filter(|sequence| sequence.sampling().is_some());
        let pick = |sequence: &mut Sequence| {
            let (position, last) = (
                sequence.tokens.len() as u64,
                sequence.tokens[sequence.tokens.len() - 1],
            );
            let token = fastrand::Rng::with_seed(position << 32 | u64::from(last))
                .usize(words.clone()) as u32;
            Pick {
                token,
                ..Pick::default()
            }
        };
        Ok(sampling.map(pick).collect())
    }
}
