//! The flags of `vllm serve` that the scripted engine obeys.

use std::str::FromStr;

use serde_json::Value;

#[derive(Clone)]
pub struct Settings {
    pub port: u16,
    pub cache_bytes: usize,
    pub context_tokens: usize,
    pub max_running: usize,
    pub tokens_per_step: usize,
    pub uses_priority: bool,
    pub tensor_ranks: usize,
    /// The tensor ranks are divided among them.
    pub nodes: usize,
    pub node_rank: usize,
    /// It tells one group's files from another's.
    pub master_port: Option<u16>,
    /// `--scripted-window`: the tokens of a sliding-window group, beside the full one. A prefix
    /// that was loaded has its window only at its end, which the prefix cache does not know.
    pub window: Option<usize>,
    /// `--scripted-longest-window-prefix`: the window of a longer prefix is not reported.
    pub longest_window_prefix: usize,
    /// `--scripted-block-span`: a block holds this many times the tokens that the engine admits
    /// to, as under vLLM's decode context parallelism.
    pub block_span: usize,
    pub events_endpoint: String,
    pub replay_endpoint: String,
}

impl Settings {
    /// `arguments` has one per line.
    pub fn parse(arguments: &str) -> Self {
        let events: Value = flag(arguments, "--kv-events-config").unwrap();
        let policy: Option<String> = flag(arguments, "--scheduling-policy");
        Self {
            port: flag(arguments, "--port").unwrap(),
            cache_bytes: flag(arguments, "--kv-cache-memory-bytes").unwrap_or(1 << 20),
            context_tokens: flag(arguments, "--max-model-len").unwrap_or(1024),
            max_running: flag(arguments, "--max-num-seqs").unwrap_or(8),
            tokens_per_step: flag(arguments, "--max-num-batched-tokens").unwrap_or(256),
            uses_priority: policy.as_deref() == Some("priority"),
            tensor_ranks: flag(arguments, "--tensor-parallel-size").unwrap_or(1),
            nodes: flag(arguments, "--nnodes").unwrap_or(1),
            node_rank: flag(arguments, "--node-rank").unwrap_or(0),
            master_port: flag(arguments, "--master-port"),
            window: flag(arguments, "--scripted-window"),
            longest_window_prefix: flag(arguments, "--scripted-longest-window-prefix")
                .unwrap_or(usize::MAX),
            block_span: flag(arguments, "--scripted-block-span").unwrap_or(1),
            events_endpoint: events["endpoint"].as_str().unwrap().into(),
            replay_endpoint: events["replay_endpoint"].as_str().unwrap().into(),
        }
    }
}

/// As in vLLM, the last mention of a flag wins.
fn flag<T: FromStr>(arguments: &str, name: &str) -> Option<T> {
    let arguments: Vec<&str> = arguments.lines().collect();
    let position = arguments.iter().rposition(|argument| *argument == name)?;
    arguments[position + 1].parse().ok()
}
