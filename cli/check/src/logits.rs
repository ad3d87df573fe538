//! Compares the forward pass of each instruction set, or of the GPU, with another.

use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_cuda::Gpu;
use baton_model::{CudaModel, Draw, GpuChunk, Isa, LogitBias, Penalties, Sampling};
use serde_json::json;

use crate::random_model::RandomModel;

/// The logits have a spread of about 1, and another order of sums and roundings moves them by about
/// 0.01.
const TOLERANCE: f32 = 0.1;
const SEQUENCES: usize = 3;
/// The tokens that each sequence adds in each step. A GPU tiles the first sequence's two
/// long chunks and no others. The last steps only decode, to record a graph and then to replay it.
const STEPS: [[usize; SEQUENCES]; 5] = [[131, 1, 0], [9, 17, 3], [1, 1, 1], [1, 1, 1], [1, 0, 0]];
const BLOCKS_PER_SEQUENCE: usize = 24;

/// Between them they have ragged sizes, every feature, and several block sizes.
fn small_models() -> Result<[RandomModel; 3]> {
    let llama = json!({
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 70,
        "intermediate_size": 138,
        "num_hidden_layers": 2,
        "num_attention_heads": 10,
        "num_key_value_heads": 1,
        "head_dim": 6,
        "vocab_size": 301,
        "attention_bias": true,
        "mlp_bias": true,
    });
    let qwen = json!({
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": 136,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 160,
        "vocab_size": 1100,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": 2048,
        },
    });
    let mistral = json!({
        "architectures": ["MistralForCausalLM"],
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "vocab_size": 99,
        "sliding_window": 21,
        "tie_word_embeddings": true,
    });
    Ok([
        RandomModel::new(llama, 6)?,
        RandomModel::new(qwen, 16)?,
        RandomModel::new(mistral, 64)?,
    ])
}

/// One sequence's new tokens in one step.
struct Chunk {
    sequence: usize,
    tokens: Vec<u32>,
    position: usize,
}

fn steps() -> Vec<Vec<Chunk>> {
    let mut positions = [0; SEQUENCES];
    let mut steps = Vec::new();
    for lengths in STEPS {
        let mut chunks = Vec::new();
        for (sequence, length) in lengths.into_iter().enumerate() {
            if length == 0 {
                continue;
            }
            let position = positions[sequence];
            let token_at = |at: usize| ((at * 31 + sequence * 7) % 97) as u32;
            let tokens = (position..position + length).map(token_at).collect();
            chunks.push(Chunk {
                sequence,
                tokens,
                position,
            });
            positions[sequence] += length;
        }
        steps.push(chunks);
    }
    steps
}

/// Of every chunk of every step, each computed alone.
fn cpu_logits(random: &RandomModel, isa: Isa) -> Result<Vec<f32>> {
    let model = random.on_cpu(isa, 1)?;
    let mut sequences = Vec::new();
    for _ in 0..SEQUENCES {
        sequences.push(random.cpu_sequence(BLOCKS_PER_SEQUENCE)?);
    }
    let mut logits = Vec::new();
    for chunk in steps().iter().flatten() {
        logits.extend(sequences[chunk.sequence].step(&model, &chunk.tokens, chunk.position));
    }
    Ok(logits)
}

/// As [`cpu_logits`], but a step is one batch. It checks each step's sampling on the way.
fn gpu_logits(random: &RandomModel, gpu: &Arc<Gpu>) -> Result<Vec<f32>> {
    let mut model = random.on_gpu(gpu, SEQUENCES * BLOCKS_PER_SEQUENCE)?;
    let mut logits = Vec::new();
    for step in steps() {
        let mut chunks = Vec::new();
        for chunk in &step {
            // The sequences' blocks are interleaved, and run backwards.
            let slot_of = |block| (block * SEQUENCES + chunk.sequence) as u32;
            chunks.push(GpuChunk {
                tokens: &chunk.tokens,
                position: chunk.position,
                slots: (0..BLOCKS_PER_SEQUENCE).rev().map(slot_of).collect(),
                logit_rows: 1,
            });
        }
        model.forward(&chunks, &|| {})?;
        let mut rows = Vec::new();
        for row in 0..step.len() {
            rows.push(model.logits(row)?);
        }
        check_sampling(&mut model, &rows, logits.len() as u64)?;
        check_adjustments(&mut model, &rows)?;
        logits.extend(rows.concat());
    }
    Ok(logits)
}

/// It is an error if that is above the tolerance.
fn largest_difference(found: &[f32], expected: &[f32]) -> Result<f32> {
    let pairs = found.iter().zip(expected);
    let differences = pairs.map(|(found, expected)| (found - expected).abs());
    let largest = differences.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    ensure!(
        found.len() == expected.len() && largest < TOLERANCE,
        "logits differ by {largest}"
    );
    Ok(largest)
}

pub fn compare_instruction_sets() -> Result<()> {
    let sets = Isa::available();
    let (portable, others) = sets
        .split_last()
        .expect("the portable kernels run anywhere");
    for isa in others {
        let mut largest = 0f32;
        for model in small_models()? {
            let found = cpu_logits(&model, *isa)?;
            let expected = cpu_logits(&model, *portable)?;
            largest = largest.max(largest_difference(&found, &expected)?);
        }
        println!("ok    {isa} kernels give the portable ones' logits, within {largest:.4}");
    }
    Ok(())
}

pub fn compare_gpu(gpu: &Arc<Gpu>) -> Result<()> {
    let mut largest = 0f32;
    for model in small_models()? {
        let found = gpu_logits(&model, gpu)?;
        let expected = cpu_logits(&model, Isa::best())?;
        largest = largest.max(largest_difference(&found, &expected)?);
    }
    println!(
        "ok    the GPU gives the CPU's logits, within {largest:.4}, and samples from the right \
         tokens"
    );
    Ok(())
}

/// Each row is drawn with other settings, and must give a token that the CPU could have drawn.
fn check_sampling(model: &mut CudaModel, rows: &[Vec<f32>], seed: u64) -> Result<()> {
    let unfiltered = Sampling {
        temperature: 2.0,
        top_p: 1.0,
        top_k: 0,
        min_p: 0.0,
        seed,
    };
    let draws = [
        Sampling {
            top_k: 3,
            ..unfiltered
        },
        Sampling {
            temperature: 0.0,
            ..unfiltered
        },
        Sampling {
            top_p: 0.05,
            min_p: 0.3,
            ..unfiltered
        },
    ];
    let at_position_zero = draws.map(|sampling| Draw::plain(sampling, 0));
    let all_drawn = model.pick(&at_position_zero[..rows.len()])?;
    for ((drawn, logits), draw) in all_drawn.into_iter().zip(rows).zip(draws) {
        let token = drawn.token;
        let is_possible = (0..2000).any(|position| draw.pick(logits, position) == token);
        ensure!(
            is_possible,
            "it drew token {token}, which {draw:?} rules out"
        );
    }
    Ok(())
}

/// With biases, penalties and a mask, a greedy draw must give the CPU's token and log-probabilities.
fn check_adjustments(model: &mut CudaModel, rows: &[Vec<f32>]) -> Result<()> {
    let vocab_size = rows[0].len();
    let tokens_by = |step| -> Vec<u32> { (0..vocab_size as u32).step_by(step).collect() };
    let prompt = tokens_by(2);
    let answer = [tokens_by(3), tokens_by(5)].concat();
    let biases: Vec<_> = tokens_by(7)
        .into_iter()
        .map(|token| LogitBias { token, bias: 1.0 })
        .collect();
    let allowed = vec![0b0110_1101; vocab_size.div_ceil(8)];
    let draw = Draw {
        biases: &biases,
        penalties: Some(Penalties {
            presence: 0.25,
            frequency: 0.5,
            repetition: 1.5,
            prompt: &prompt,
            answer: &answer,
        }),
        allowed: Some(&allowed),
        logprobs: Some(3),
        ..Draw::plain(Sampling::GREEDY, 0)
    };
    for (found, logits) in model.pick(&vec![draw; rows.len()])?.into_iter().zip(rows) {
        let expected = draw.pick(&mut logits.clone());
        let are_alike = match (&found.logprobs, &expected.logprobs) {
            (Some(found), Some(expected)) => {
                found.top_tokens == expected.top_tokens
                    && (found.chosen - expected.chosen).abs() < 1e-3
            }
            _ => false,
        };
        ensure!(
            found.token == expected.token && are_alike,
            "it picked {found:?}, and the CPU {expected:?}"
        );
    }
    Ok(())
}
