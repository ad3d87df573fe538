//! The fleet whose index is measured. Dynamo's side of the benchmark includes this file too.

pub const WORKERS: usize = 1000;
pub const PROMPTS_PER_WORKER: usize = 20;
pub const BLOCK_SIZE: usize = 16;
pub const PROMPT_TOKENS: usize = 8000;
pub const BLOCKS: usize = WORKERS * PROMPTS_PER_WORKER * PROMPT_TOKENS / BLOCK_SIZE;
pub const QUERIES: usize = 2000;

/// A worker's prompts open with different system prompts, and a fifth of the fleet holds each of
/// those.
const SYSTEM_PROMPTS: usize = 5 * PROMPTS_PER_WORKER;
const SYSTEM_TOKENS: usize = 512;

pub fn prompt(worker: usize, number: usize) -> Vec<u32> {
    let own = worker * PROMPTS_PER_WORKER + number;
    let token = |position: usize| {
        let family = if position < SYSTEM_TOKENS {
            own % SYSTEM_PROMPTS
        } else {
            SYSTEM_PROMPTS + own
        };
        u32::from((family as u32).to_le_bytes()[position % 4])
    };
    (0..PROMPT_TOKENS).map(token).collect()
}

/// Each is indexed whole, which is the most work for a lookup, and none is asked twice.
pub fn queries() -> impl Iterator<Item = Vec<u32>> {
    (0..QUERIES).map(|query| {
        prompt(
            query * 7 % WORKERS,
            (query + query / WORKERS) % PROMPTS_PER_WORKER,
        )
    })
}

pub fn resident_bytes(pid: u64) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .unwrap();
    kib.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}

pub fn report(what: &str, mut microseconds: Vec<f64>, bytes: f64) {
    microseconds.sort_by(f64::total_cmp);
    let percentile = |percent: usize| microseconds[microseconds.len() * percent / 100];
    let median = percentile(50);
    let p99 = percentile(99);
    println!(
        "{what}: median {median:.1} µs, p99 {p99:.1} µs, {:.0} bytes per block",
        bytes / BLOCKS as f64
    );
}
