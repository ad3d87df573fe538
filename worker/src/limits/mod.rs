//! Fits a worker's caches and threads to what its container may use. Caches fill only as requests
//! come, so a worker with too large ones would turn ready and then be killed.

mod cgroup;

use std::path::Path;

use anyhow::{Result, ensure};
use baton_crds::names::CPU_REQUEST_VARIABLE;
use baton_crds::{ByteSize, EngineKind, WorkerPoolSpec};

const MIB: u64 = 1 << 20;
/// A smaller cache is of no use.
const LEAST_CACHE: u64 = 16 * MIB;
/// Of what is left for caches, one part in this many goes to their indexes and to requests.
const RESERVE_PARTS: u64 = 20;

/// Returns a description of what has been shrunk, if anything has.
pub fn fit(spec: &mut WorkerPoolSpec, model_folder: &Path) -> Result<Option<String>> {
    // A CPU limit needs nothing, since the default number of threads follows it.
    let request = std::env::var(CPU_REQUEST_VARIABLE)
        .ok()
        .and_then(|cpus| cpus.parse::<u16>().ok());
    if spec.engine.kind == EngineKind::Native && spec.gpus == 0 && spec.engine.threads.is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        spec.engine.threads = request.filter(|cpus| (1..cores).contains(&usize::from(*cpus)));
    }
    let Some(limit) = cgroup::memory_limit() else {
        return Ok(None);
    };
    let weights = if spec.gpus == 0 {
        weights_bytes(model_folder) / spec.pods_per_worker() as u64
    } else {
        0
    };
    shrink_caches(spec, limit, weights)
}

fn weights_bytes(folder: &Path) -> u64 {
    let files = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let weights = files.filter(|path| {
        path.extension()
            .is_some_and(|ending| ending == "safetensors")
    });
    weights
        .filter_map(|path| Some(path.metadata().ok()?.len()))
        .sum()
}

/// The host tier gives way first, since the device cache bounds a request's length.
fn shrink_caches(
    spec: &mut WorkerPoolSpec,
    limit: ByteSize,
    weights: u64,
) -> Result<Option<String>> {
    let others = spec.process_memory().0 + weights;
    let left = limit.0.saturating_sub(others);
    let mut room = (left - left / RESERVE_PARTS) / MIB * MIB;
    if spec.caches_in_ram().0 <= room {
        return Ok(None);
    }
    let rest = ByteSize(others.next_multiple_of(MIB));
    let mut changes = Vec::new();
    if let Some(device) = spec.device_cache_in_ram() {
        if device.0 > room {
            ensure!(
                room >= LEAST_CACHE,
                "its memory limit of {limit} leaves no room for a cache, since the weights and the process take about {rest}"
            );
            changes.push(format!(
                "kvCache.device from {device} to {}",
                ByteSize(room)
            ));
            spec.kv_cache.device = Some(ByteSize(room));
        }
        room = room.saturating_sub(device.0);
    }
    if let Some(host) = spec.kv_cache.host.filter(|host| host.0 > room) {
        spec.kv_cache.host = (room >= LEAST_CACHE).then_some(ByteSize(room));
        changes.push(format!(
            "kvCache.host from {host} to {}",
            spec.kv_cache.host.unwrap_or(ByteSize(0))
        ));
    }
    Ok(Some(format!(
        "under its memory limit of {limit}, of which about {rest} is not for caches, it has cut {}",
        changes.join(" and ")
    )))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The device cache and the host tier in MiB, for weights of 120 MiB.
    fn fitted(mut changes: Value, limit_mib: u64) -> Result<[Option<u64>; 2]> {
        changes["router"] = "r".into();
        changes["model"] = json!({"name": "m"});
        let mut spec: WorkerPoolSpec = from_value(changes)?;
        let before = spec.clone();
        let problem = shrink_caches(&mut spec, ByteSize(limit_mib * MIB), 120 * MIB)?;
        assert_eq!(problem.is_some(), spec != before);
        Ok([spec.kv_cache.device, spec.kv_cache.host].map(|size| Some(size?.0 / MIB)))
    }

    #[test]
    fn the_host_tier_shrinks_first_and_then_the_device_cache() {
        let spec = json!({"kvCache": {"device": "1Gi", "host": "2Gi"}});
        assert_eq!(
            fitted(spec.clone(), 4000).unwrap(),
            [Some(1024), Some(2048)]
        );
        assert_eq!(fitted(spec.clone(), 2200).unwrap(), [Some(1024), Some(876)]);
        assert_eq!(fitted(spec.clone(), 400).unwrap(), [Some(190), None]);
        assert!(
            fitted(spec, 200)
                .unwrap_err()
                .to_string()
                .contains("no room for a cache")
        );
        assert_eq!(fitted(json!({}), 400).unwrap(), [Some(190), None]);
    }

    #[test]
    fn caches_that_are_not_in_memory_keep_their_size() {
        let cache = json!({"device": "8Gi", "host": "8Gi"});
        let simulated = json!({"kvCache": cache, "engine": {"kind": "Simulated"}});
        assert_eq!(fitted(simulated, 100).unwrap(), [Some(8192); 2]);
        assert_eq!(
            fitted(json!({"kvCache": cache, "gpus": 1}), 4168).unwrap(),
            [Some(8192), Some(1900)]
        );
    }
}
