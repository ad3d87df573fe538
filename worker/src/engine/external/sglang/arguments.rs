//! SGLang's command line.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use baton_crds::WorkerPoolSpec;
use serde_json::json;

use crate::engine::external::adapter::Launch;
use crate::engine::external::shares::QueueOrder;
use crate::engine::external::split::{AskedSplit, Split};
use crate::engine_args::{Reserved, count_of, find_flag, value_of};
use crate::model_config::ModelConfig;

pub const RESERVED: &[Reserved] = &[
    Reserved {
        flags: &[
            "--host",
            "--port",
            "--api-key",
            "--admin-api-key",
            "--grpc-mode",
        ],
        advice: "only the worker talks to SGLang",
    },
    Reserved {
        flags: &["--model", "--model-path", "--served-model-name"],
        advice: "set model.name or model.path",
    },
    Reserved {
        flags: &["--page-size"],
        advice: "set kvCache.blockSize",
    },
    Reserved {
        flags: &[
            "--disaggregation-mode",
            "--enable-unified-cache-external-linker",
        ],
        advice: "set role and kvCache",
    },
    Reserved {
        flags: &["--kv-events-config"],
        advice: "the worker needs SGLang's events",
    },
    Reserved {
        flags: &["--nnodes", "--node-rank", "--dist-init-addr"],
        advice: "set nodes",
    },
    Reserved {
        flags: &["--grammar-backend", "--skip-tokenizer-init"],
        advice: "schemas need llguidance and the tokenizer",
    },
    Reserved {
        flags: &["--allow-auto-truncate", "--preferred-sampling-params"],
        advice: "it would change answers without telling the client",
    },
    Reserved {
        flags: &[
            "--tool-call-parser",
            "--reasoning-parser",
            "--chat-template",
        ],
        advice: "the router renders and reads for SGLang; set model.replyFormat or model.chatTemplate",
    },
];

const TENSOR_FLAGS: &[&str] = &["--tp", "--tp-size", "--tensor-parallel-size"];
const PIPELINE_FLAGS: &[&str] = &["--pp", "--pp-size", "--pipeline-parallel-size"];
const DATA_FLAGS: &[&str] = &["--dp", "--dp-size", "--data-parallel-size"];
const ATTENTION_DATA_FLAGS: &[&str] = &["--attn-dp-size", "--attention-data-parallel-size"];

/// SGLang refuses to start with a linker beside any of these.
const CACHE_FLAGS: &[&str] = &[
    "--disable-radix-cache",
    "--enable-hierarchical-cache",
    "--enable-kv-cache-sharding",
    "--enable-lmcache",
    "--hicache-storage-backend",
    "--radix-cache-backend",
];
/// With any of these, the order of SGLang's queue is the user's choice.
const SCHEDULING_FLAGS: &[&str] = &[
    "--schedule-policy",
    "--enable-priority-scheduling",
    "--config",
];

/// Whether SGLang is given Baton's external linker, through which blocks are moved.
#[derive(Debug, Clone, PartialEq)]
pub enum Linker {
    Used,
    Unneeded,
    /// With the cause, as a clause.
    Unusable(String),
}

impl Linker {
    pub fn of(spec: &WorkerPoolSpec, split: Split) -> Self {
        if !spec.moves_blocks() {
            Self::Unneeded
        } else if let Some(flag) = find_flag(spec, CACHE_FLAGS) {
            Self::Unusable(format!("SGLang takes no external linker beside {flag}"))
        } else if split.pipeline > 1 {
            Self::Unusable("SGLang's linker does not prefetch under pipeline parallelism".into())
        } else {
            Self::Used
        }
    }
}

pub fn queue_order(spec: &WorkerPoolSpec) -> QueueOrder {
    match find_flag(spec, SCHEDULING_FLAGS) {
        Some(_) => QueueOrder::Arrival,
        None => QueueOrder::Priority,
    }
}

/// Into how many caches SGLang divides the ranks of `--tp-size`.
fn attention_ranks(spec: &WorkerPoolSpec) -> Result<usize> {
    Ok(count_of(spec, ATTENTION_DATA_FLAGS)?.unwrap_or(1))
}

pub fn split(spec: &WorkerPoolSpec) -> Result<Split> {
    let attention = attention_ranks(spec)?;
    let copies = count_of(spec, DATA_FLAGS)?.unwrap_or(1);
    ensure!(
        copies == 1 || spec.pods_per_worker() == 1,
        "engine.args: SGLang's --dp-size cannot span nodes; use --attn-dp-size, or set replicas"
    );
    let tensor = count_of(spec, TENSOR_FLAGS)?;
    ensure!(
        tensor.is_none_or(|tensor| tensor.is_multiple_of(attention)),
        "engine.args: --tp-size must be a multiple of the {attention} data-parallel ranks"
    );
    let asked = AskedSplit {
        tensor: tensor.map(|tensor| tensor / attention),
        pipeline: count_of(spec, PIPELINE_FLAGS)?,
        context: None,
        data: Some(copies * attention),
    };
    Split::plan(asked, spec.gpus.into(), spec.pods_per_worker())
}

/// SGLang takes its cache's size only in tokens.
fn tokens_in(bytes: u64, spec: &WorkerPoolSpec, split: Split, config: &ModelConfig) -> Result<u64> {
    let cache_dtype = value_of(spec, "--kv-cache-dtype").filter(|dtype| *dtype != "auto");
    let value_bytes = match cache_dtype.or(value_of(spec, "--dtype")) {
        Some("float" | "float32") => 4,
        Some(dtype) if dtype.contains("fp8") || dtype.contains("fp4") => 1,
        _ => 2,
    };
    let values = config.kv_values_per_token(split.tensor)?;
    Ok(bytes / (values as u64 * value_bytes))
}

pub fn build(
    spec: &WorkerPoolSpec,
    linker: &Linker,
    launch: &Launch,
    server: SocketAddr,
) -> Result<Vec<String>> {
    let split = launch.split;
    let mut switches = vec![
        "serve",
        "--incremental-streaming-output",
        "--enable-metrics",
        "--sleep-on-idle",
        // The worker sends requests of its own.
        "--skip-server-warmup",
    ];
    if queue_order(spec) == QueueOrder::Priority {
        switches.push("--enable-priority-scheduling");
        switches.push("--schedule-low-priority-values-first");
        // The worker knows the tenants, and decides whom to preempt.
        switches.push("--disable-priority-preemption");
    }
    if *linker == Linker::Used {
        switches.push("--enable-unified-cache-external-linker");
    }
    let mut arguments: Vec<String> = switches.into_iter().map(String::from).collect();
    arguments.extend(spec.engine.args.iter().cloned());

    // Ours come last, and so win over a --config file or an abbreviation.
    let mut set = |flag: &str, value: &dyn ToString| {
        arguments.extend([flag.to_owned(), value.to_string()]);
    };
    let events = json!({
        "publisher": "zmq",
        "bind": true,
        "endpoint": launch.events.live,
        "replay_endpoint": launch.events.replay,
    });
    set("--model-path", &launch.model_folder.display());
    set("--host", &server.ip());
    set("--port", &server.port());
    set("--log-level-http", &"warning");
    set("--page-size", &spec.kv_cache.block_size_or_default());
    set("--kv-events-config", &events);
    // The router has applied the model's defaults already.
    set("--sampling-defaults", &"openai");
    set("--grammar-backend", &"llguidance");
    if *linker == Linker::Used {
        let config = json!({
            "linker": "BatonLinker",
            "linker_module_path": "baton_connector.sglang_linker",
            // The worker ends every load that it begins.
            "prefetch_policy": "wait_complete",
        });
        set("--unified-cache-external-linker-backend", &"dynamic");
        set("--unified-cache-external-linker-config", &config);
    }
    if let Some(size) = spec.kv_cache.device {
        let config = ModelConfig::read(launch.model_folder)?;
        set(
            "--max-total-tokens",
            &tokens_in(size.0, spec, split, &config)?,
        );
    }
    if find_flag(spec, TENSOR_FLAGS).is_none() {
        set("--tp-size", &(split.tensor * attention_ranks(spec)?));
    }
    if let Some(member) = launch.member {
        set("--pp-size", &split.pipeline);
        set("--nnodes", &split.nodes);
        set("--node-rank", &member.number);
        set("--dist-init-addr", &member.rendezvous.address());
    }
    Ok(arguments)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use serde_json::Value;

    use super::*;
    use crate::engine::external::events::Endpoints;

    fn spec(gpus: u16, args: &[&str], kv_cache: Value) -> WorkerPoolSpec {
        let engine = json!({"kind": "SGLang", "args": args});
        let spec = json!({
            "router": "", "model": {"name": "m"}, "gpus": gpus, "engine": engine, "kvCache": kv_cache,
        });
        serde_json::from_value(spec).unwrap()
    }

    /// With 1 MiB of cache, for a model whose tokens take 1 KiB in 16 bits.
    fn command_line(gpus: u16, args: &[&str]) -> String {
        let folder = tempfile::tempdir().unwrap();
        let config = json!({
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "num_hidden_layers": 2,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let spec = spec(gpus, args, json!({"device": "1Mi"}));
        let launch = Launch {
            model_folder: folder.path(),
            events: &Endpoints::in_folder(folder.path()),
            host: Ipv4Addr::LOCALHOST.into(),
            split: split(&spec).unwrap(),
            member: None,
        };
        let server = (Ipv4Addr::LOCALHOST, 1).into();
        build(&spec, &Linker::Used, &launch, server)
            .unwrap()
            .join(" ")
    }

    #[test]
    fn gpus_set_tensor_parallelism_and_the_cache_is_sized_for_each() {
        assert!(command_line(0, &[]).ends_with("tokens 1024 --tp-size 1"));
        assert!(command_line(2, &[]).ends_with("tokens 2048 --tp-size 2"));
        assert!(command_line(8, &[]).ends_with("tokens 4096 --tp-size 8"));
        assert!(command_line(4, &["--pp-size=2"]).ends_with("--tp-size 2"));
        assert!(command_line(4, &["--tp", "2"]).ends_with("tokens 2048"));
        assert!(command_line(1, &["--kv-cache-dtype", "fp8_e4m3"]).contains("tokens 2048"));
    }

    #[test]
    fn data_parallel_attention_divides_the_tensor_ranks_and_whole_copies_divide_the_gpus() {
        assert!(command_line(8, &["--attn-dp-size", "4"]).ends_with("tokens 2048 --tp-size 8"));
        assert!(command_line(8, &["--dp-size", "4"]).ends_with("tokens 2048 --tp-size 2"));
    }

    #[test]
    fn the_linker_is_used_where_the_pool_needs_it_and_sglang_allows_it() {
        let linker = |spec| Linker::of(&spec, split(&spec).unwrap());
        let with_a_tier = |args| linker(spec(1, args, json!({"host": "1Gi"})));
        assert_eq!(linker(spec(1, &[], json!({}))), Linker::Unneeded);
        assert_eq!(with_a_tier(&["--pp-size", "1"]), Linker::Used);
        for args in [&["--pp-size", "2"][..], &["--enable-hierarchical-cache"]] {
            assert!(matches!(with_a_tier(args), Linker::Unusable(_)));
        }
    }
}
