//! `cargo bench --bench engine -- [llama-cpp] [split] [vllm]`: the engines through HTTP. The method is in
//! docs/performance.md.

mod split;
mod vllm;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use baton_e2e::{Api, TinyModel, Up, Usage, merged, pool, router, smollm2_folder, wanted};
use futures::future::join_all;
use serde_json::{Value, json};

const ROUNDS: usize = 5;
const OUTPUT_TOKENS: usize = 128;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let model = smollm2_folder().await;
    if wanted("llama-cpp") {
        beside_llama_cpp(&model).await;
    }
    if wanted("split") {
        split::compare(&model).await;
    }
    if wanted("vllm") {
        vllm::compare(&model).await;
    }
}

async fn beside_llama_cpp(model: &Path) {
    let llama = LlamaCpp::build(model);
    let stack = Up::start(&[
        router(json!({})),
        pool("w", model, json!({"engine": {"threads": 2}})),
    ])
    .await;
    compare(
        "Prefill, 2,048 tokens",
        async || prefill(&stack, 2048).await,
        || llama.bench("-p 2048 -n 0"),
    )
    .await;
    compare(
        "Decode, one stream",
        async || decode(&stack, 1).await,
        || llama.bench("-p 0 -n 128"),
    )
    .await;
    compare(
        "Decode, 16 streams",
        async || decode(&stack, 16).await,
        || llama.batched(),
    )
    .await;
    idle(&stack).await;
}

/// The two take turns, so that both meet the same noise. Each figure is a median.
async fn compare(what: &str, ours: impl AsyncFn() -> f64, theirs: impl Fn() -> f64) {
    let mut speeds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        speeds[0].push(ours().await);
        speeds[1].push(theirs());
    }
    let [ours, theirs] = speeds.map(baton_e2e::median);
    println!(
        "{what}: Baton {ours:.0} tokens/s, llama.cpp {theirs:.0}, {:.2}×",
        ours / theirs
    );
}

/// A prompt that no cache holds.
fn request(prompt_tokens: usize, output_tokens: usize) -> Value {
    TinyModel::request(fastrand::u64(..), prompt_tokens, output_tokens)
}

async fn prefill(api: &Api, tokens: usize) -> f64 {
    let started = Instant::now();
    api.ask(request(tokens, 1)).await;
    tokens as f64 / started.elapsed().as_secs_f64()
}

/// From the last stream's first token to the end of all, counting only the tokens that arrive in that time.
async fn decode(api: &Api, streams: usize) -> f64 {
    let stream = async |_| {
        api.token_times(merged(
            request(16, OUTPUT_TOKENS + 1),
            json!({"stream": true}),
        ))
        .await
    };
    let times = join_all((0..streams).map(stream)).await;
    let start = times.iter().map(|times| times[0]).max().unwrap();
    let later: Vec<_> = times
        .into_iter()
        .flatten()
        .filter(|time| *time > start + Duration::from_millis(1))
        .collect();
    later.len() as f64 / (*later.iter().max().unwrap() - start).as_secs_f64()
}

async fn idle(api: &Api) {
    const WAIT: Duration = Duration::from_secs(10);
    let pid = api.workers().await[0]["pid"].as_u64().unwrap();
    let busy = || Usage::of(pid).cpu;
    let before = busy();
    tokio::time::sleep(WAIT).await;
    println!(
        "An idle worker uses {:.3}% of a core",
        100.0 * busy().saturating_sub(before).div_duration_f64(WAIT)
    );
}

struct LlamaCpp(PathBuf);

impl LlamaCpp {
    fn build(model: &Path) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("llama-cpp");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/engine/llama-cpp.sh");
        assert!(
            Command::new(script)
                .arg(&folder)
                .arg(model)
                .status()
                .unwrap()
                .success()
        );
        Self(folder)
    }

    fn run(&self, program: &str, flags: &str, figure: &str) -> f64 {
        let mut command = Command::new(self.0.join("build/bin").join(program));
        let output = command
            .arg("-m")
            .arg(self.0.join("model.gguf"))
            .args(["-t", "2"])
            .args(flags.split(' '))
            .output();
        let output = output.unwrap();
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let found = printed
            .lines()
            .find_map(|line| serde_json::from_str::<Value>(line).ok()?[figure].as_f64());
        found.unwrap_or_else(|| panic!("{program} printed no {figure}: {printed}"))
    }

    fn bench(&self, flags: &str) -> f64 {
        self.run(
            "llama-bench",
            &format!("{flags} -fa 1 -r 1 -o jsonl"),
            "avg_ts",
        )
    }

    fn batched(&self) -> f64 {
        self.run(
            "llama-batched-bench",
            "-c 8192 -npp 16 -ntg 128 -npl 16 --output-format jsonl",
            "speed_tg",
        )
    }
}
