//! vLLM's command line.

use std::net::SocketAddr;

use anyhow::Result;
use baton_crds::{Role, Transfer, WorkerPoolSpec};
use serde_json::{Value, json};

use crate::engine::external::adapter::Launch;
use crate::engine::external::shares::QueueOrder;
use crate::engine::external::split::{AskedSplit, Split};
use crate::engine_args::{self, Reserved, count_of, find_flag};

/// What vLLM calls the model. Clients never see it.
pub const SERVED_NAME: &str = "baton";

/// Flags that would cut the worker off from vLLM.
pub const RESERVED: &[Reserved] = &[
    Reserved {
        flags: &[
            "--host",
            "--port",
            "--uds",
            "--api-key",
            "--root-path",
            "--headless",
            "--grpc",
        ],
        advice: "only the worker talks to vLLM",
    },
    Reserved {
        flags: &["--model", "--served-model-name"],
        advice: "set model.name or model.path",
    },
    Reserved {
        flags: &["--block-size"],
        advice: "set kvCache.blockSize",
    },
    Reserved {
        flags: &["--kv-transfer-config", "--kv-offloading-size"],
        advice: "set engine.transfer and kvCache",
    },
    Reserved {
        flags: &["--kv-events-config", "--disable-log-stats"],
        advice: "the worker needs vLLM's events and metrics",
    },
];

/// The same, for an engine that spans nodes or has data-parallel ranks.
const RESERVED_WHEN_SPREAD: &[Reserved] = &[
    Reserved {
        flags: &[
            "--nnodes",
            "-n",
            "--node-rank",
            "-r",
            "--master-addr",
            "--master-port",
        ],
        advice: "set nodes",
    },
    Reserved {
        flags: &[
            "--data-parallel-address",
            "--data-parallel-backend",
            "--data-parallel-external-lb",
            "--data-parallel-hybrid-lb",
            "--data-parallel-multi-port-external-lb",
            "--data-parallel-rank",
            "--data-parallel-rpc-port",
            "--data-parallel-size-local",
            "--data-parallel-start-rank",
        ],
        advice: "give only --data-parallel-size, and the worker places the ranks",
    },
];

const TENSOR_FLAGS: &[&str] = &["--tensor-parallel-size", "-tp"];
const PIPELINE_FLAGS: &[&str] = &["--pipeline-parallel-size", "-pp"];
const CONTEXT_FLAGS: &[&str] = &["--prefill-context-parallel-size", "-pcp"];
const DATA_FLAGS: &[&str] = &["--data-parallel-size", "-dp"];

/// With any of these, the order of vLLM's queue is the user's choice.
const SCHEDULING_FLAGS: &[&str] = &[
    "--scheduling-policy",
    "--scheduler-cls",
    "--cache-aware-admission-window",
    "--config",
];

pub fn uses_nixl(spec: &WorkerPoolSpec) -> bool {
    spec.engine.transfer == Some(Transfer::Nixl)
}

pub fn queue_order(spec: &WorkerPoolSpec) -> QueueOrder {
    match find_flag(spec, SCHEDULING_FLAGS) {
        Some(_) => QueueOrder::Arrival,
        None => QueueOrder::Priority,
    }
}

pub fn split(spec: &WorkerPoolSpec) -> Result<Split> {
    let asked = AskedSplit {
        tensor: count_of(spec, TENSOR_FLAGS)?,
        pipeline: count_of(spec, PIPELINE_FLAGS)?,
        context: count_of(spec, CONTEXT_FLAGS)?,
        data: count_of(spec, DATA_FLAGS)?,
    };
    let split = Split::plan(asked, spec.gpus.into(), spec.pods_per_worker())?;
    if split.is_spread() {
        engine_args::refuse(spec, RESERVED_WHEN_SPREAD)?;
    }
    Ok(split)
}

pub fn build(spec: &WorkerPoolSpec, launch: &Launch, server: SocketAddr) -> Vec<String> {
    let mut arguments = vec![
        "serve".to_owned(),
        launch.model_folder.display().to_string(),
        "--disable-uvicorn-access-log".to_owned(),
    ];
    arguments.extend(spec.engine.args.iter().cloned());

    // Ours come last, and so win over a --config file or an abbreviation.
    let mut set = |flag: &str, value: &dyn ToString| {
        arguments.extend([flag.to_owned(), value.to_string()]);
    };
    let events = json!({
        "enable_kv_cache_events": true,
        "publisher": "zmq",
        "endpoint": launch.events.live,
        "replay_endpoint": launch.events.replay,
    });
    set("--host", &server.ip());
    set("--port", &server.port());
    set("--served-model-name", &SERVED_NAME);
    // The router has applied the model's defaults already.
    set("--generation-config", &"vllm");
    // Any value rules out the attention backends that need another, as DeepSeek's sparse ones do.
    if let Some(tokens) = spec.kv_cache.block_size {
        set("--block-size", &tokens);
    }
    set("--kv-events-config", &events);
    set("--kv-transfer-config", &transfer_config(spec));
    if queue_order(spec) == QueueOrder::Priority {
        set("--scheduling-policy", &"priority");
    }
    if let Some(size) = spec.kv_cache.device {
        set("--kv-cache-memory-bytes", &size.0);
    }
    let splitting_flags = [TENSOR_FLAGS, PIPELINE_FLAGS, CONTEXT_FLAGS].concat();
    if launch.split.is_spread() {
        set("--tensor-parallel-size", &launch.split.tensor);
        set("--pipeline-parallel-size", &launch.split.pipeline);
    } else if spec.gpus > 1 && find_flag(spec, &splitting_flags).is_none() {
        set("--tensor-parallel-size", &spec.gpus);
    }
    if let Some(member) = launch.member {
        set("--distributed-executor-backend", &"mp");
        set("--nnodes", &launch.split.nodes);
        set("--node-rank", &member.number);
        set("--master-addr", &member.rendezvous.host);
        set("--master-port", &member.rendezvous.port);
        set("--data-parallel-rpc-port", &(member.rendezvous.port + 1));
    }
    if launch.is_follower() {
        // A user's count is for the leader, and vLLM refuses it here.
        set("--api-server-count", &0);
        arguments.push("--headless".to_owned());
    }
    arguments
}

fn transfer_config(spec: &WorkerPoolSpec) -> Value {
    let mut config = json!({
        "kv_connector": "BatonConnector",
        "kv_connector_module_path": "baton_connector.connector",
        "kv_role": "kv_both",
        // On a GPU, vLLM must then allocate its cache in a way that leaves up to 8% of it unused.
        "kv_connector_extra_config": {"moves_blocks": spec.moves_blocks()},
    });
    if uses_nixl(spec) {
        // Ours goes first: on a CPU it moves the tensors into shared memory, which must happen
        // before NIXL registers them.
        config = json!({
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [config, nixl_config(spec)]},
        });
    }
    config["kv_load_failure_policy"] = "recompute".into();
    config
}

fn nixl_config(spec: &WorkerPoolSpec) -> Value {
    let role = match spec.role {
        Role::Prefill => "kv_producer",
        Role::Decode | Role::Both => "kv_consumer",
    };
    let mut config = json!({"kv_connector": "NixlConnector", "kv_role": role});
    if spec.gpus == 0 {
        config["kv_buffer_device"] = "cpu".into();
    }
    config
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::path::Path;

    use super::*;
    use crate::engine::external::events::Endpoints;
    use crate::engine_args::refuse;

    fn spec(gpus: u16, args: &[&str]) -> WorkerPoolSpec {
        let spec = json!({
            "router": "",
            "model": {"name": "m"},
            "gpus": gpus,
            "engine": {"kind": "VLLM", "args": args},
            "kvCache": {"device": "1Mi"},
        });
        serde_json::from_value(spec).unwrap()
    }

    fn command_line(gpus: u16, args: &[&str]) -> String {
        command_line_of(&spec(gpus, args))
    }

    fn command_line_of(spec: &WorkerPoolSpec) -> String {
        let launch = Launch {
            model_folder: Path::new("/model"),
            events: &Endpoints::in_folder(Path::new("/sockets")),
            host: Ipv4Addr::LOCALHOST.into(),
            split: split(spec).unwrap(),
            member: None,
        };
        build(spec, &launch, (Ipv4Addr::LOCALHOST, 1).into()).join(" ")
    }

    #[test]
    fn gpus_set_tensor_parallelism_unless_the_user_splits_the_model() {
        let ending = "--kv-cache-memory-bytes 1048576 --tensor-parallel-size 4";
        assert!(command_line(4, &[]).ends_with(ending));
        assert!(!command_line(4, &["--pipeline_parallel_size=4"]).contains("--tensor-parallel"));
        assert!(!command_line(1, &[]).contains("parallel"));
    }

    #[test]
    fn the_queue_is_by_priority_unless_the_user_orders_it() {
        assert!(command_line(1, &[]).contains("--scheduling-policy priority"));
        assert!(!command_line(1, &["--scheduling_policy=fcfs"]).contains("priority"));
    }

    #[test]
    fn vllm_chooses_the_block_size_unless_the_user_has() {
        let mut spec = spec(1, &[]);
        assert!(!command_line_of(&spec).contains("--block-size"));
        spec.kv_cache.block_size = Some(16);
        assert!(command_line_of(&spec).contains("--block-size 16 "));
    }

    #[test]
    fn only_a_pool_with_a_tier_or_batons_hand_over_moves_blocks() {
        let moves = |role: &str, transfer: Option<&str>, host: Option<&str>| {
            let spec = json!({
                "router": "",
                "model": {"name": "m"},
                "role": role,
                "engine": {"kind": "VLLM", "transfer": transfer},
                "kvCache": {"host": host},
            });
            let config = transfer_config(&serde_json::from_value(spec).unwrap());
            config.to_string().contains(r#""moves_blocks":true"#)
        };
        assert!(!moves("Both", None, None));
        assert!(!moves("Prefill", Some("Nixl"), None));
        assert!(moves("Both", Some("Baton"), None));
        assert!(moves("Decode", None, None));
        assert!(moves("Decode", Some("Nixl"), Some("1Gi")));
    }

    #[test]
    fn the_flags_that_place_ranks_are_refused_only_where_the_worker_sets_them() {
        split(&spec(0, &["--master-port", "1"])).unwrap();
        let error = split(&spec(0, &["-dp", "2", "--master-port", "1"])).unwrap_err();
        assert!(error.to_string().contains("set nodes"), "{error}");
    }

    #[test]
    fn our_flags_follow_the_users() {
        assert!(command_line(1, &["--x"]).contains(" --x --host 127.0.0.1 "));
    }

    #[test]
    fn a_reserved_flag_is_refused_in_any_spelling() {
        for argument in [
            "--host",
            "--host=0.0.0.0",
            "--kv_events_config",
            "--kv-transfer-config.kv_role",
        ] {
            assert!(
                refuse(&spec(0, &[argument]), RESERVED).is_err(),
                "{argument}"
            );
        }
        let allowed = spec(0, &["--model-impl", "vllm", "--max-model-len=9"]);
        refuse(&allowed, RESERVED).unwrap();
    }
}
