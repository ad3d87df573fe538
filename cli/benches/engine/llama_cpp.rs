//! The native engine's speed on a CPU, beside llama.cpp's.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use baton_e2e::{Api, Up, Usage, median, pool, router};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::requests::{request, streamed_request};

const ROUNDS: usize = 5;
const THREADS: usize = 2;
const LONG_PROMPT_TOKENS: usize = 2048;
const SHORT_PROMPT_TOKENS: usize = 16;
const OUTPUT_TOKENS: usize = 128;
const STREAMS: usize = 16;

pub async fn compare(model: &Path) {
    let llama = LlamaCpp::build(model);
    let worker = pool("w", model, json!({"engine": {"threads": THREADS}}));
    let stack = Up::start(&[router(json!({})), worker]).await;
    compare_speeds(
        "Prefill, 2,048 tokens",
        async || prefill_speed(&stack).await,
        || llama.speed(LONG_PROMPT_TOKENS, 0),
    )
    .await;
    compare_speeds(
        "Decode, one stream",
        async || decode_speed(&stack, 1).await,
        || llama.speed(0, OUTPUT_TOKENS),
    )
    .await;
    compare_speeds(
        "Decode, 16 streams",
        async || decode_speed(&stack, STREAMS).await,
        || llama.batched_decode_speed(),
    )
    .await;
    measure_idle_worker(&stack).await;
}

/// The two take turns, so that both meet the same noise. Speeds are in tokens per second.
async fn compare_speeds(what: &str, baton: impl AsyncFn() -> f64, llama: impl Fn() -> f64) {
    let mut baton_speeds = Vec::new();
    let mut llama_speeds = Vec::new();
    for _ in 0..ROUNDS {
        baton_speeds.push(baton().await);
        llama_speeds.push(llama());
    }
    let baton_speed = median(baton_speeds);
    let llama_speed = median(llama_speeds);
    let ratio = baton_speed / llama_speed;
    println!("{what}: Baton {baton_speed:.0} tokens/s, llama.cpp {llama_speed:.0}, {ratio:.2}×");
}

async fn prefill_speed(api: &Api) -> f64 {
    let started = Instant::now();
    api.ask(request(LONG_PROMPT_TOKENS, 1)).await;
    LONG_PROMPT_TOKENS as f64 / started.elapsed().as_secs_f64()
}

/// Timed from when every stream has its first token, so that no prefill is counted.
async fn decode_speed(api: &Api, streams: usize) -> f64 {
    // Tokens that arrive this close together come from the same step.
    const SAME_STEP: Duration = Duration::from_millis(1);
    let stream = |_| api.token_times(streamed_request(SHORT_PROMPT_TOKENS, OUTPUT_TOKENS + 1));
    let times = join_all((0..streams).map(stream)).await;
    let start = times.iter().map(|times| times[0]).max().unwrap();
    let mut counted = times.concat();
    counted.retain(|time| *time > start + SAME_STEP);
    let end = *counted.iter().max().unwrap();
    counted.len() as f64 / (end - start).as_secs_f64()
}

async fn measure_idle_worker(api: &Api) {
    const WAIT: Duration = Duration::from_secs(10);
    let pid = api.workers().await[0]["pid"].as_u64().unwrap();
    let before = Usage::of(pid).cpu;
    tokio::time::sleep(WAIT).await;
    let used = Usage::of(pid).cpu.saturating_sub(before);
    let percent = 100.0 * used.div_duration_f64(WAIT);
    println!("An idle worker uses {percent:.3}% of a core");
}

struct LlamaCpp {
    folder: PathBuf,
}

impl LlamaCpp {
    fn build(model: &Path) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("llama-cpp");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/engine/llama-cpp.sh");
        let status = Command::new(script).arg(&folder).arg(model).status();
        assert!(status.unwrap().success());
        Self { folder }
    }

    /// Of one stream. One of the two counts must be 0.
    fn speed(&self, prompt_tokens: usize, output_tokens: usize) -> f64 {
        let flags = format!("-p {prompt_tokens} -n {output_tokens} -fa 1 -r 1 -o jsonl");
        self.run("llama-bench", &flags, "avg_ts")
    }

    fn batched_decode_speed(&self) -> f64 {
        let work = format!("-npp {SHORT_PROMPT_TOKENS} -ntg {OUTPUT_TOKENS} -npl {STREAMS}");
        let flags = format!("-c 8192 {work} --output-format jsonl");
        self.run("llama-batched-bench", &flags, "speed_tg")
    }

    /// Gives `figure` from the line of JSON that the program prints.
    fn run(&self, program: &str, flags: &str, figure: &str) -> f64 {
        let output = Command::new(self.folder.join("build/bin").join(program))
            .arg("-m")
            .arg(self.folder.join("model.gguf"))
            .args(["-t", &THREADS.to_string()])
            .args(flags.split(' '))
            .output()
            .unwrap();
        let printed = [output.stdout, output.stderr].concat();
        let printed = String::from_utf8_lossy(&printed);
        printed
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .find_map(|figures| figures[figure].as_f64())
            .unwrap_or_else(|| panic!("{program} printed no {figure}: {printed}"))
    }
}
