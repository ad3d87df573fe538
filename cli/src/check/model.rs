//! The forward pass, on models with seeded random weights.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_blocks::{BlockCache, OpenBlock};
use baton_cuda::{Gpu, Memory};
use baton_model::{
    Checkpoint, Config, CpuModel, CudaModel, GpuChunk, Isa, KvLayout, Limits, Sampling,
    SequenceChunk,
};
use serde_json::{Value, json};

/// The logits have a spread of about 1, and another order of sums and roundings moves them by about 0.01.
const TOLERANCE: f32 = 0.1;
/// The tokens that each of three sequences adds in each step. The first passes a tile of the attention kernel, and
/// the last steps only decode, first to record a graph and then to replay it.
const STEPS: [[usize; 3]; 5] = [[131, 1, 0], [9, 17, 3], [1, 1, 1], [1, 1, 1], [1, 0, 0]];
const BLOCKS_A_SEQUENCE: usize = 24;
const LIMITS: Limits = Limits {
    tokens: 160,
    sequences: 4,
};

fn config(
    architecture: &str,
    [
        hidden,
        intermediate,
        layers,
        heads,
        kv_heads,
        head_size,
        vocab,
    ]: [usize; 7],
    more: Value,
) -> Result<Config> {
    let mut fields = json!({
        "architectures": [architecture], "hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size, "vocab_size": vocab,
        "max_position_embeddings": 4096,
    });
    more.as_object()
        .into_iter()
        .flatten()
        .for_each(|(name, value)| fields[name] = value.clone());
    Config::parse(&fields.to_string())
}

/// Ragged sizes and every feature, each with a block size.
fn small_models() -> Result<[(Config, usize); 3]> {
    let yarn =
        json!({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048});
    Ok([
        (
            config(
                "LlamaForCausalLM",
                [70, 138, 2, 10, 1, 6, 301],
                json!({"attention_bias": true, "mlp_bias": true}),
            )?,
            6,
        ),
        (
            config(
                "Qwen3ForCausalLM",
                [136, 96, 2, 4, 2, 160, 1100],
                json!({"rope_scaling": yarn}),
            )?,
            16,
        ),
        (
            config(
                "MistralForCausalLM",
                [64, 96, 2, 3, 3, 64, 99],
                json!({"sliding_window": 21, "tie_word_embeddings": true}),
            )?,
            64,
        ),
    ])
}

/// A sequence's number, its new tokens and their position.
type Chunk = (usize, Vec<u32>, usize);

fn steps() -> impl Iterator<Item = Vec<Chunk>> {
    let mut positions = [0; 3];
    STEPS.into_iter().map(move |lengths| {
        let chunk = |(sequence, length): (usize, usize)| {
            positions[sequence] += length;
            let start = positions[sequence] - length;
            (
                sequence,
                (start..start + length)
                    .map(|at| ((at * 31 + sequence * 7) % 97) as u32)
                    .collect(),
                start,
            )
        };
        lengths
            .into_iter()
            .enumerate()
            .filter(|(_, length)| *length > 0)
            .map(chunk)
            .collect()
    })
}

fn cpu_logits(config: &Config, block_size: usize, isa: Isa) -> Result<Vec<f32>> {
    let (model, layout) = (
        CpuModel::load(Checkpoint::random(), config.clone(), isa, 1)?,
        KvLayout::new(config, block_size)?,
    );
    let pool = BlockCache::new(3 * BLOCKS_A_SEQUENCE, layout.block_bytes(), |_| {})?;
    let mut blocks = pool.allocate(pool.capacity()).expect("the pool is new");
    let alone = |(sequence, tokens, position): Chunk| {
        let open = blocks[sequence * BLOCKS_A_SEQUENCE..][..BLOCKS_A_SEQUENCE]
            .iter_mut()
            .map(OpenBlock::bytes_mut)
            .collect();
        model.forward(
            layout,
            &mut [SequenceChunk {
                tokens: &tokens,
                position,
                sealed: Vec::new(),
                open,
                wants_logits: true,
            }],
            &|| {},
        )
    };
    Ok(steps().flatten().flat_map(alone).collect())
}

fn largest_difference(found: &[f32], expected: &[f32]) -> Result<f32> {
    let differences = || {
        found
            .iter()
            .zip(expected)
            .map(|(found, expected)| (found - expected).abs())
    };
    let largest = differences().max_by(f32::total_cmp).unwrap_or(f32::NAN);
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
        for (config, block_size) in small_models()? {
            let (found, expected) = (
                cpu_logits(&config, block_size, *isa)?,
                cpu_logits(&config, block_size, *portable)?,
            );
            largest = largest.max(largest_difference(&found, &expected)?);
        }
        println!("ok    {isa} kernels give the portable ones' logits, within {largest:.4}");
    }
    Ok(())
}

pub fn compare_gpu(gpu: &Arc<Gpu>) -> Result<()> {
    let mut largest = 0f32;
    for (config, block_size) in small_models()? {
        let layout = KvLayout::new(&config, block_size)?;
        let mut model = CudaModel::load(gpu, Checkpoint::random(), config.clone(), layout, LIMITS)?;
        model.attach_cache(Arc::new(Memory::new(
            gpu,
            3 * BLOCKS_A_SEQUENCE * layout.block_bytes(),
        )?));
        let mut found = Vec::new();
        for step in steps() {
            let chunks = step.iter().map(|(sequence, tokens, position)| {
                // The sequences' blocks are interleaved, and run backwards.
                let slots = (0..BLOCKS_A_SEQUENCE)
                    .rev()
                    .map(|block| (block * 3 + sequence) as u32)
                    .collect();
                GpuChunk {
                    tokens,
                    position: *position,
                    slots,
                    wants_logits: true,
                }
            });
            model.forward(&chunks.collect::<Vec<_>>())?;
            let rows = (0..step.len())
                .map(|row| model.logits(row))
                .collect::<Result<Vec<_>>>()?;
            check_sampling(&mut model, &rows, found.len() as u64)?;
            found.extend(rows.concat());
        }
        largest = largest.max(largest_difference(
            &found,
            &cpu_logits(&config, block_size, Isa::best())?,
        )?);
    }
    println!(
        "ok    the GPU gives the CPU's logits, within {largest:.4}, and samples from the right tokens"
    );
    Ok(())
}

fn check_sampling(model: &mut CudaModel, rows: &[Vec<f32>], seed: u64) -> Result<()> {
    let open = Sampling {
        temperature: 2.0,
        top_p: 1.0,
        top_k: 0,
        min_p: 0.0,
        seed,
    };
    let draws = [
        Sampling { top_k: 3, ..open },
        Sampling {
            temperature: 0.0,
            ..open
        },
        Sampling {
            top_p: 0.05,
            min_p: 0.3,
            ..open
        },
    ];
    let tokens = model.sample(&draws.map(|draw| (draw, 0))[..rows.len()])?;
    for ((token, logits), draw) in tokens.into_iter().zip(rows).zip(draws) {
        let is_possible = (0..2000).any(|position| draw.pick(logits, position) == token);
        ensure!(
            is_possible,
            "it drew token {token}, which {draw:?} rules out"
        );
    }
    Ok(())
}

/// Decoding reads every weight once a token, so its limit is the speed of memory.
pub fn decode_speed(gpu: Option<&Arc<Gpu>>) -> Result<()> {
    const CONTEXT: usize = 128;
    const TOKENS: usize = 64;
    let tied = json!({"tie_word_embeddings": true});
    let shape = if gpu.is_some() {
        [3072, 8192, 28, 24, 8, 128, 128_256]
    } else {
        [576, 1536, 30, 9, 3, 64, 49_152]
    };
    let config = config("LlamaForCausalLM", shape, tied)?;
    let (layout, blocks, weight_bytes) = (
        KvLayout::new(&config, 16)?,
        (CONTEXT + TOKENS + 16) / 16,
        2 * config.parameters(),
    );
    let time = |step: &mut dyn FnMut(&[u32], usize) -> Result<()>| {
        step(&[1; CONTEXT], 0).and(step(&[1], CONTEXT))?;
        let started = Instant::now();
        (1..=TOKENS).try_for_each(|token| step(&[1], CONTEXT + token))?;
        anyhow::Ok(TOKENS as f64 / started.elapsed().as_secs_f64())
    };
    let what = format!("{:.2} billion parameters", config.parameters() as f64 / 1e9);
    let (speed, limit) = if let Some(gpu) = gpu {
        let mut model = CudaModel::load(gpu, Checkpoint::random(), config, layout, LIMITS)?;
        model.attach_cache(Arc::new(Memory::new(gpu, blocks * layout.block_bytes())?));
        let greedy = Sampling {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            seed: 0,
        };
        let speed = time(&mut |tokens, position| {
            model.forward(&[GpuChunk {
                tokens,
                position,
                slots: (0..blocks as u32).collect(),
                wants_logits: true,
            }])?;
            model.sample(&[(greedy, position)]).map(drop)
        })?;
        (speed, gpu.facts()?.memory_bytes_a_second)
    } else {
        let threads = std::thread::available_parallelism()?.get();
        let model = CpuModel::load(Checkpoint::random(), config, Isa::best(), threads)?;
        let mut blocks = BlockCache::scratch(blocks * layout.block_bytes(), layout.block_bytes())?;
        let speed = time(&mut |tokens, position| {
            let open = blocks.iter_mut().map(OpenBlock::bytes_mut).collect();
            model.forward(
                layout,
                &mut [SequenceChunk {
                    tokens,
                    position,
                    sealed: Vec::new(),
                    open,
                    wants_logits: true,
                }],
                &|| {},
            );
            Ok(())
        })?;
        (speed, read_speed(weight_bytes, threads))
    };
    let what = format!("decoding {what} at {speed:.0} tokens/s");
    super::report_speed(
        &what,
        speed * weight_bytes as f64,
        "the speed of memory",
        limit,
    );
    Ok(())
}

fn read_speed(bytes: usize, threads: usize) -> f64 {
    let words = vec![1u64; bytes / 8];
    let once = |_| {
        let started = Instant::now();
        std::thread::scope(|scope| {
            for part in words.chunks(words.len().div_ceil(threads)) {
                scope.spawn(|| std::hint::black_box(part.iter().fold(0, |all, word| all | word)));
            }
        });
        bytes as f64 / started.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(0.0, f64::max)
}
