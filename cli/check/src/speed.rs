//! Copies and decoding, each beside its limit. Speeds are for the reader to judge, and never fail a
//! check.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_blocks::tiers::Level;
use baton_cuda::{Gpu, HostBuffer, Memory, Stream};
use baton_model::{Draw, GpuChunk, Isa, Sampling};
use serde_json::json;

use crate::copies::{CopyTimes, Prompt, Shape};
use crate::random_model::RandomModel;

/// The blocks of a model with eight billion parameters.
const LARGE: Shape = Shape {
    blocks: 256,
    block_bytes: 2 << 20,
};
const BLOCK_SIZE: usize = 16;
const PROMPT_TOKENS: usize = 128;
const TIMED_TOKENS: usize = 64;
/// With room for the one token that warms up.
const BLOCKS: usize = (PROMPT_TOKENS + 1 + TIMED_TOKENS).div_ceil(BLOCK_SIZE);

fn report(what: &str, bytes_per_second: f64, limit: &str, limit_bytes_per_second: f64) {
    let ours = bytes_per_second / 1e9;
    let theirs = limit_bytes_per_second / 1e9;
    let ratio = ours / theirs;
    println!("      {what}: {ours:.1} GB/s, {ratio:.2}× {limit} ({theirs:.1} GB/s)");
}

fn fastest(tries: usize, mut work: impl FnMut() -> std::io::Result<()>) -> Result<Duration> {
    let mut best = Duration::MAX;
    for _ in 0..tries {
        let started = Instant::now();
        work()?;
        best = best.min(started.elapsed());
    }
    Ok(best)
}

pub async fn report_copies(gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let bytes = LARGE.blocks * LARGE.block_bytes;
    let (limit_name, limit) = match gpu {
        Some(gpu) => ("one large pinned copy", time_gpu_copies(gpu, bytes)?),
        None => ("one large memcpy", time_memcpy(bytes)?),
    };
    let ours = Prompt::new(gpu, LARGE)?.round_trip(Level::Host).await?;
    let speed = |time: Duration| bytes as f64 / time.as_secs_f64();
    report(
        "offload to the host tier",
        speed(ours.offload),
        limit_name,
        speed(limit.offload),
    );
    report(
        "load from the host tier",
        speed(ours.load),
        limit_name,
        speed(limit.load),
    );
    Ok(())
}

pub fn time_gpu_copies(gpu: &Arc<Gpu>, bytes: usize) -> Result<CopyTimes> {
    let stream = Stream::new(gpu)?;
    let mut host = HostBuffer::new(gpu, bytes)?;
    // The buffer is whole pages.
    let memory = Memory::new(gpu, host.len())?;
    Ok(CopyTimes {
        offload: fastest(3, || stream.download(&memory, 0, &mut host))?,
        load: fastest(3, || stream.upload(&memory, 0, &host))?,
    })
}

fn time_memcpy(bytes: usize) -> Result<CopyTimes> {
    let source = vec![1u8; bytes];
    let mut target = vec![0; bytes];
    let time = fastest(3, || {
        black_box(&mut target).copy_from_slice(&source);
        Ok(())
    })?;
    Ok(CopyTimes {
        offload: time,
        load: time,
    })
}

struct Decoding {
    parameters: usize,
    tokens_per_second: f64,
    memory_bytes_per_second: f64,
}

/// Decoding reads every weight once per token, so its limit is the speed of memory.
pub fn report_decoding(gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let decoding = match gpu {
        Some(gpu) => decode_on_gpu(gpu)?,
        None => decode_on_cpu()?,
    };
    let billions = decoding.parameters as f64 / 1e9;
    let speed = decoding.tokens_per_second;
    report(
        &format!("decoding {billions:.2} billion parameters at {speed:.0} tokens/s"),
        speed * weight_bytes(decoding.parameters) as f64,
        "the speed of memory",
        decoding.memory_bytes_per_second,
    );
    Ok(())
}

/// They are bf16.
fn weight_bytes(parameters: usize) -> usize {
    parameters * size_of::<u16>()
}

/// `step` computes tokens at a position.
fn tokens_per_second(mut step: impl FnMut(&[u32], usize) -> Result<()>) -> Result<f64> {
    step(&[1; PROMPT_TOKENS], 0)?;
    step(&[1], PROMPT_TOKENS)?;
    let started = Instant::now();
    for token in 1..=TIMED_TOKENS {
        step(&[1], PROMPT_TOKENS + token)?;
    }
    Ok(TIMED_TOKENS as f64 / started.elapsed().as_secs_f64())
}

fn decode_on_gpu(gpu: &Arc<Gpu>) -> Result<Decoding> {
    let fields = json!({
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128_256,
        "tie_word_embeddings": true,
    });
    let random = RandomModel::new(fields, BLOCK_SIZE)?;
    let mut model = random.on_gpu(gpu, BLOCKS)?;
    let tokens_per_second = tokens_per_second(|tokens, position| {
        let chunk = GpuChunk {
            tokens,
            position,
            slots: (0..BLOCKS as u32).collect(),
            logit_rows: 1,
        };
        model.forward(&[chunk], &|| {})?;
        model.pick(&[Draw::plain(Sampling::GREEDY, position)])?;
        Ok(())
    })?;
    Ok(Decoding {
        parameters: random.config.parameters(),
        tokens_per_second,
        memory_bytes_per_second: gpu.facts()?.memory_bytes_per_second,
    })
}

fn decode_on_cpu() -> Result<Decoding> {
    let fields = json!({
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "vocab_size": 49_152,
        "tie_word_embeddings": true,
    });
    let random = RandomModel::new(fields, BLOCK_SIZE)?;
    let threads = std::thread::available_parallelism()?.get();
    let model = random.on_cpu(Isa::best(), threads)?;
    let mut sequence = random.cpu_sequence(BLOCKS)?;
    let tokens_per_second = tokens_per_second(|tokens, position| {
        sequence.step(&model, tokens, position);
        Ok(())
    })?;
    let parameters = random.config.parameters();
    Ok(Decoding {
        parameters,
        tokens_per_second,
        memory_bytes_per_second: read_speed(weight_bytes(parameters), threads)?,
    })
}

/// In bytes per second.
fn read_speed(bytes: usize, threads: usize) -> Result<f64> {
    let words = vec![1u64; bytes / size_of::<u64>()];
    let time = fastest(5, || {
        std::thread::scope(|scope| {
            for part in words.chunks(words.len().div_ceil(threads)) {
                scope.spawn(|| black_box(part.iter().fold(0, |all, word| all | word)));
            }
        });
        Ok(())
    })?;
    Ok(bytes as f64 / time.as_secs_f64())
}
