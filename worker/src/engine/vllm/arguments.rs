//! vLLM's command line.

use std::path::Path;

use anyhow::{Result, bail};
use baton_crds::{Role, Transfer, WorkerPoolSpec};
use serde_json::{Value, json};

/// What vLLM calls the model. Clients never see it.
pub const SERVED_NAME: &str = "baton";
pub const EVENTS_SOCKET: &str = "events";
pub const REPLAY_SOCKET: &str = "replay";

/// Flags that would cut the worker off from vLLM, each with what to do instead.
const RESERVED: [(&[&str], &str); 6] = [
    (
        &[
            "--host",
            "--port",
            "--uds",
            "--api-key",
            "--root-path",
            "--headless",
            "--grpc",
        ],
        "only the worker talks to vLLM",
    ),
    (
        &["--model", "--served-model-name"],
        "set model.name or model.path",
    ),
    (&["--block-size"], "set kvCache.blockSize"),
    (
        &["--kv-transfer-config", "--kv-offloading-size"],
        "set engine.transfer and kvCache",
    ),
    (
        &["--kv-events-config", "--disable-log-stats"],
        "the worker needs vLLM's events and metrics",
    ),
    (&["--data-parallel-size", "-dp"], "set replicas"),
];

/// vLLM also reads `--a_b`, `--a=1` and `--a.field`.
fn sets(spec: &WorkerPoolSpec, flags: &[&'static str]) -> Option<&'static str> {
    let names = || {
        spec.engine
            .args
            .iter()
            .filter_map(|argument| argument.split(['=', '.', ' ']).next())
    };
    flags
        .iter()
        .copied()
        .find(|flag| names().any(|name| name.replace('_', "-") == *flag))
}

pub fn check(spec: &WorkerPoolSpec) -> Result<()> {
    match RESERVED
        .iter()
        .find_map(|(flags, advice)| Some((sets(spec, flags)?, advice)))
    {
        Some((flag, advice)) => bail!("engine.args must not have {flag}: {advice}"),
        None => Ok(()),
    }
}

pub fn uses_nixl(spec: &WorkerPoolSpec) -> bool {
    spec.engine.transfer == Some(Transfer::Nixl)
}

pub fn build(spec: &WorkerPoolSpec, model: &Path, sockets: &Path, port: u16) -> Vec<String> {
    let socket = |name| format!("ipc://{}", sockets.join(name).display());
    let events = json!({
        "enable_kv_cache_events": true, "publisher": "zmq",
        "endpoint": socket(EVENTS_SOCKET), "replay_endpoint": socket(REPLAY_SOCKET),
    });
    let mut flags = vec![
        ("--host", "127.0.0.1".to_owned()),
        ("--port", port.to_string()),
        ("--served-model-name", SERVED_NAME.into()),
        // The router has applied the model's defaults already.
        ("--generation-config", "vllm".into()),
        ("--block-size", spec.kv_cache.block_size.to_string()),
        ("--kv-events-config", events.to_string()),
        ("--kv-transfer-config", transfer_config(spec).to_string()),
    ];
    flags.extend(
        spec.kv_cache
            .device
            .map(|size| ("--kv-cache-memory-bytes", size.0.to_string())),
    );
    if spec.gpus > 1
        && sets(
            spec,
            &[
                "--tensor-parallel-size",
                "-tp",
                "--pipeline-parallel-size",
                "-pp",
            ],
        )
        .is_none()
    {
        flags.push(("--tensor-parallel-size", spec.gpus.to_string()));
    }
    // Ours come last, and so win over a --config file or an abbreviation.
    let ours = flags
        .into_iter()
        .flat_map(|(flag, value)| [flag.to_owned(), value]);
    let opening = [
        "serve".to_owned(),
        model.display().to_string(),
        "--disable-uvicorn-access-log".into(),
    ];
    opening
        .into_iter()
        .chain(spec.engine.args.iter().cloned())
        .chain(ours)
        .collect()
}

fn transfer_config(spec: &WorkerPoolSpec) -> Value {
    let mut config = json!({
        "kv_connector": "BatonConnector", "kv_connector_module_path": "baton_connector.connector", "kv_role": "kv_both",
    });
    if uses_nixl(spec) {
        let role = if spec.role == Role::Prefill {
            "kv_producer"
        } else {
            "kv_consumer"
        };
        // Ours goes first: on a CPU it moves the tensors into shared memory, before NIXL registers them.
        let mut nixl = json!({"kv_connector": "NixlConnector", "kv_role": role});
        if spec.gpus == 0 {
            nixl["kv_buffer_device"] = "cpu".into();
        }
        let connectors = json!({"connectors": [config, nixl]});
        config = json!({"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": connectors});
    }
    config["kv_load_failure_policy"] = "recompute".into();
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(gpus: u16, args: &[&str]) -> WorkerPoolSpec {
        let engine = json!({"kind": "VLLM", "args": args});
        let spec = json!({"router": "", "model": {"name": "m"}, "gpus": gpus, "engine": engine, "kvCache": {"device": "1Mi"}});
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn gpus_set_tensor_parallelism_unless_the_user_splits_the_model() {
        let line =
            |gpus, args| build(&spec(gpus, args), Path::new("/m"), Path::new("/s"), 1).join(" ");
        assert!(line(4, &[]).ends_with("--kv-cache-memory-bytes 1048576 --tensor-parallel-size 4"));
        assert!(!line(4, &["--pipeline_parallel_size=4"]).contains("--tensor-parallel-size"));
        assert!(
            line(1, &["--x"]).contains(" --x --host 127.0.0.1 ")
                && !line(1, &[]).contains("parallel")
        );
    }

    #[test]
    fn a_reserved_flag_is_refused_in_any_spelling() {
        for argument in [
            "--host",
            "--host=0.0.0.0",
            "--kv_events_config",
            "--kv-transfer-config.kv_role",
            "-dp",
        ] {
            assert!(check(&spec(0, &[argument])).is_err(), "{argument}");
        }
        check(&spec(0, &["--model-impl", "vllm", "--max-model-len=9"])).unwrap();
    }
}
