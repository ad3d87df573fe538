//! What a worker's pod asks of its node.

use std::collections::BTreeMap;

use baton_crds::names::CPU_REQUEST_VARIABLE;
use baton_crds::{ByteSize, EngineKind, WorkerPoolSpec};
use k8s_openapi::api::core::v1::{EnvVarSource, ResourceFieldSelector, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Value, json};

use super::common::PodBuilder;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// A request is only a share when CPUs are scarce, and a large one would leave pods unscheduled.
const MILLICORES_PER_THREAD_OR_GPU: u32 = 250;
const SIMULATED_MILLICORES: u32 = 10;
/// A spec does not tell the size of its weights. These stand for a small model's.
const WEIGHTS_IN_RAM: u64 = 512 * MIB;
const DOWNLOAD: u64 = GIB;

pub fn add(builder: &mut PodBuilder, spec: &WorkerPoolSpec) {
    let own = builder.resources_override();
    let mut requests = BTreeMap::new();
    for (resource, amount) in derived_requests(spec) {
        // Kubernetes refuses a request above the limit, and takes the limit for an absent one.
        if own["limits"][resource].is_null() {
            requests.insert(resource.to_owned(), amount);
        }
    }
    let gpus = (
        spec.gpu_resource_or_default().to_owned(),
        Quantity(spec.gpus.to_string()),
    );
    builder.main.resources = Some(ResourceRequirements {
        requests: Some(requests).filter(|requests| !requests.is_empty()),
        limits: (spec.gpus > 0).then(|| [gpus].into()),
        claims: None,
    });

    // CUDA's images ask for all of the node's GPUs, unless a device plugin says otherwise.
    if spec.gpus == 0 && !asks_for_devices(&own) {
        builder.set_variable("NVIDIA_VISIBLE_DEVICES", "void");
    }
    if !own["requests"]["cpu"].is_null() && own["limits"]["cpu"].is_null() {
        let request = ResourceFieldSelector {
            resource: "requests.cpu".into(),
            ..Default::default()
        };
        let source = EnvVarSource {
            resource_field_ref: Some(request),
            ..Default::default()
        };
        builder.set_variable_from(CPU_REQUEST_VARIABLE, source);
    }
}

fn derived_requests(spec: &WorkerPoolSpec) -> Vec<(&'static str, Quantity)> {
    let mut memory = spec
        .process_memory()
        .0
        .saturating_add(spec.caches_in_ram().0);
    let mut millicores = SIMULATED_MILLICORES;
    if spec.engine.kind != EngineKind::Simulated {
        let parallel = spec.engine.threads.unwrap_or(1).max(spec.gpus);
        millicores = MILLICORES_PER_THREAD_OR_GPU * u32::from(parallel);
        if spec.gpus == 0 {
            memory = memory.saturating_add(WEIGHTS_IN_RAM);
        }
    }
    let mut disk = disk_tier_volume(spec).map_or(0, |size| size.0);
    if spec.model.path.is_none() && spec.model.cache_claim_name.is_none() {
        disk = disk.saturating_add(DOWNLOAD);
    }
    let mut requests = vec![
        ("cpu", Quantity(format!("{millicores}m"))),
        ("memory", quantity(ByteSize(memory))),
    ];
    if disk > 0 {
        requests.push(("ephemeral-storage", quantity(ByteSize(disk))));
    }
    requests
}

/// The size of the disk tier's emptyDir, if it has one. A pod that outgrows it is evicted, so it has
/// room for the file system's own use.
pub fn disk_tier_volume(spec: &WorkerPoolSpec) -> Option<ByteSize> {
    let disk = spec
        .kv_cache
        .disk
        .as_ref()
        .filter(|disk| disk.path.is_none())?;
    Some(ByteSize(
        disk.size.0.saturating_add(disk.size.0 / 20 + 64 * MIB),
    ))
}

/// `None` without GPUs, since the engine's whole cache is then in shared memory.
pub fn shared_memory_volume(spec: &WorkerPoolSpec) -> Option<ByteSize> {
    (spec.gpus > 0).then(|| ByteSize(8 * GIB + 2 * GIB * u64::from(spec.gpus)))
}

pub fn quantity(size: ByteSize) -> Quantity {
    Quantity(format!("{}Mi", size.0.div_ceil(MIB)))
}

/// Whether a container's `resources` name a device plugin's resource, or a claim.
fn asks_for_devices(resources: &Value) -> bool {
    let mut limited = resources["limits"].as_object().into_iter().flatten();
    !resources["claims"].is_null() || limited.any(|(name, _)| name.contains('/'))
}

/// `template` is finished, since a `podTemplate`'s tolerations would replace this one.
pub fn tolerate_gpu_nodes(template: &mut Value, spec: &WorkerPoolSpec) {
    let key = spec.gpu_resource_or_default();
    let tolerations = &mut template["spec"]["tolerations"];
    let mut all = tolerations.as_array().cloned().unwrap_or_default();
    if !all.iter().any(|toleration| toleration["key"] == key) {
        all.push(json!({"key": key, "operator": "Exists", "effect": "NoSchedule"}));
    }
    *tolerations = all.into();
}
