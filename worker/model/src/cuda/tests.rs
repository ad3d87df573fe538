//! The GPU's attention and picks against the CPU's.

use std::cell::RefCell;

use serde_json::{Value, json};

use super::*;
use crate::{CpuModel, Isa, LogitBias, Penalties, Sampling, SequenceChunk};

const VOCAB_SIZE: usize = 1101;
const SMALL_TILES: Tiling = Tiling {
    tokens: 24,
    keys: 32,
    min_scores: 0,
};
const NO_TILES: Tiling = Tiling {
    min_scores: usize::MAX,
    ..SMALL_TILES
};

/// A random model on the GPU, with a cache for one sequence.
struct Rig {
    model: CudaModel,
    config: Config,
    layout: KvLayout,
    cache: Arc<Memory>,
    blocks: usize,
}

impl Rig {
    fn new(changes: &Value, block_size: usize, tiling: Tiling) -> Self {
        let mut fields = json!({
            "architectures": ["MistralForCausalLM"],
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": 4608,
            "sliding_window": null,
        });
        for (name, value) in changes.as_object().unwrap() {
            fields[name] = value.clone();
        }
        let config = Config::parse(&fields.to_string()).unwrap();
        let layout = KvLayout::new(&config, block_size).unwrap();
        let limits = Limits {
            tokens: 2048,
            sequences: 4,
            tiling,
        };
        let gpu = Gpu::open(0).unwrap();
        let mut model =
            CudaModel::load(&gpu, Checkpoint::random(), config.clone(), layout, limits).unwrap();
        let blocks = config.context_length.div_ceil(block_size);
        let cache = Arc::new(Memory::new(&gpu, blocks * layout.block_bytes()).unwrap());
        model.attach_cache(cache.clone());
        Self {
            model,
            config,
            layout,
            cache,
            blocks,
        }
    }

    fn step(&mut self, tokens: &[u32], position: usize, on_layer: &dyn Fn()) -> Vec<f32> {
        let chunk = GpuChunk {
            tokens,
            position,
            slots: (0..self.blocks as u32).rev().collect(),
            logit_rows: 1,
        };
        self.model.forward(&[chunk], on_layer).unwrap();
        self.model.logits(0).unwrap()
    }

    /// Runs one sequence in chunks of these lengths on both devices.
    fn assert_agrees_with_the_cpu(&mut self, lengths: &[usize], case: &str) {
        let cpu =
            CpuModel::load(Checkpoint::random(), self.config.clone(), Isa::best(), 1).unwrap();
        let mut blocks = vec![vec![0u32; self.layout.block_pairs()]; self.blocks];
        let mut random = fastrand::Rng::with_seed(1);
        let mut position = 0;
        for &length in lengths {
            // Each part of the context has its own few tokens, so that a lost part shows.
            let tokens: Vec<u32> = (position..position + length)
                .map(|at| (at + 1).ilog2() * 3 + random.u32(..3))
                .collect();
            let chunk = SequenceChunk {
                tokens: &tokens,
                position,
                sealed: Vec::new(),
                open: blocks
                    .iter_mut()
                    .map(|block| cast_slice_mut(block))
                    .collect(),
                logit_rows: 1,
            };
            let expected = cpu.forward(self.layout, &mut [chunk], &|| {});
            let found = self.step(&tokens, position, &|| {});
            for (found, expected) in found.into_iter().zip(expected) {
                assert!(
                    (found - expected).abs() < 0.05,
                    "{case}, {length} tokens at {position}: {found} is not {expected}"
                );
            }
            position += length;
        }
    }
}

#[test]
#[ignore = "it needs a GPU, or the emulator that `e2e/run cuda` provides"]
fn attention_on_a_gpu_is_the_cpus_with_and_without_tiles() {
    let shapes = [
        json!({"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 6}),
        json!({"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 21}),
        json!({"num_attention_heads": 9, "sliding_window": 70}),
        json!({"head_dim": 256, "sliding_window": 1}),
    ];
    for (shape, block_size) in shapes.iter().zip([2, 6, 16, 64]) {
        for tiling in [SMALL_TILES, NO_TILES] {
            let case = format!("{shape} with {tiling:?}");
            let mut rig = Rig::new(shape, block_size, tiling);
            rig.assert_agrees_with_the_cpu(&[3, 53, 9, 1, 31, 1], &case);
        }
    }
}

#[test]
#[ignore = "it needs a GPU, or the emulator that `e2e/run cuda` provides"]
fn a_context_on_a_gpu_may_be_longer_than_the_largest_tile() {
    let shape = json!({"num_attention_heads": 1, "num_hidden_layers": 1});
    let mut rig = Rig::new(&shape, 16, Tiling::DEFAULT);
    rig.assert_agrees_with_the_cpu(&[2048, 2040, 301, 1], "the default tiles");
}

#[test]
#[ignore = "it needs a GPU, or the emulator that `e2e/run cuda` provides"]
fn a_prefill_on_a_gpu_reports_each_layer_once_it_is_complete() {
    const LAYERS: usize = 3;
    let mut rig = Rig::new(&json!({"num_hidden_layers": LAYERS}), 16, SMALL_TILES);
    let layout = rig.layout;
    let cache = rig.cache.clone();
    let first_block = (rig.blocks - 1) * layout.block_bytes();
    let stream = Stream::new(&cache.gpu).unwrap();
    stream
        .upload(&cache, first_block, &vec![0; layout.block_bytes()])
        .unwrap();

    let blocks_seen = RefCell::new(Vec::new());
    rig.step(&[7; 16], 0, &|| {
        let mut block = vec![0u32; layout.block_pairs()];
        stream
            .download(&cache, first_block, cast_slice_mut(&mut block))
            .unwrap();
        blocks_seen.borrow_mut().push(block);
    });
    let blocks_seen = blocks_seen.into_inner();
    assert_eq!(blocks_seen.len(), LAYERS);
    for (layer, block) in blocks_seen.iter().enumerate() {
        let keys_and_values = &block[layout.head_range(layer, 0)];
        assert!(keys_and_values.iter().all(|pair| *pair != 0), "{layer}");
    }
}

#[test]
#[ignore = "it needs a GPU, or the emulator that `e2e/run cuda` provides"]
fn picks_on_a_gpu_are_the_cpus() {
    let mut rig = Rig::new(&json!({}), 16, SMALL_TILES);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let mut logits = rig.step(&[round], 0, &|| {});
        let mut tokens = |count| -> Vec<u32> {
            let token = |_| random.u32(..VOCAB_SIZE as u32);
            (0..count).map(token).collect()
        };
        let prompt = tokens(600);
        let answer = tokens(1500);
        let mut biases = Vec::new();
        for token in tokens(300) {
            // Some are outside the vocabulary, and some come twice.
            let token = token + 20;
            let bias = random.f32() * 4.0 - 2.0;
            biases.push(LogitBias { token, bias });
        }
        let mut allowed = vec![0; VOCAB_SIZE.div_ceil(8)];
        random.fill(&mut allowed);
        let penalties = Penalties {
            presence: random.f32() * 2.0 - 1.0,
            frequency: random.f32() * 2.0 - 1.0,
            repetition: random.choice([1.0, 0.5, 2.0]).unwrap(),
            prompt: &prompt,
            answer: &answer,
        };
        // It keeps one token, so it goes through the sampler and still has one right answer.
        let top_one = Sampling {
            temperature: 1.0,
            top_k: 1,
            ..Sampling::GREEDY
        };
        let draw = Draw {
            sampling: random.choice([Sampling::GREEDY, top_one]).unwrap(),
            position: 1,
            biases: if random.bool() { &biases } else { &[] },
            penalties: random.bool().then_some(penalties),
            allowed: random.bool().then_some(&allowed),
            logprobs: random.choice([None, Some(0), Some(20)]).unwrap(),
        };

        let found = rig.model.pick(&[draw]).unwrap().remove(0);
        let expected = draw.pick(&mut logits);
        assert_eq!(found.token, expected.token, "round {round}");
        assert_eq!(found.logprobs.is_some(), expected.logprobs.is_some());
        if let Some((found, expected)) = found.logprobs.zip(expected.logprobs) {
            assert_eq!(found.top_tokens, expected.top_tokens);
            assert!((found.chosen - expected.chosen).abs() < 1e-4);
            for (found, expected) in found.top_values.into_iter().zip(expected.top_values) {
                assert!((found - expected).abs() < 1e-4);
            }
        }
    }
}

#[test]
#[ignore = "it needs a GPU, or the emulator that `e2e/run cuda` provides"]
fn draws_on_a_gpu_follow_the_adjusted_distribution() {
    const DRAWS: usize = 300;
    let mut rig = Rig::new(&json!({}), 16, SMALL_TILES);
    let logits = rig.step(&[1], 0, &|| {});
    // Only tokens 3 and 1,030 are allowed, and the bias makes the first four times as likely.
    let mut allowed = vec![0; VOCAB_SIZE.div_ceil(8)];
    for token in [3, 1030] {
        allowed[token / 8] |= 1 << (token % 8);
    }
    let bias = logits[1030] - logits[3] + 4f32.ln();
    let sampling = Sampling {
        temperature: 1.0,
        ..Sampling::GREEDY
    };
    let mut times_first = 0usize;
    for position in 0..DRAWS {
        let draw = Draw {
            biases: &[LogitBias { token: 3, bias }],
            allowed: Some(&allowed),
            ..Draw::plain(sampling, position)
        };
        match rig.model.pick(&[draw]).unwrap()[0].token {
            3 => times_first += 1,
            other => assert_eq!(other, 1030),
        }
    }
    assert!(times_first.abs_diff(DRAWS * 4 / 5) < 21, "{times_first}");

    let nothing = vec![0; allowed.len()];
    let hopeless = Draw {
        allowed: Some(&nothing),
        ..Draw::plain(sampling, 0)
    };
    let token = rig.model.pick(&[hopeless]).unwrap()[0].token;
    assert!(!hopeless.allows(token));
}
