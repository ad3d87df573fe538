//! A worker's pod.

use baton_crds::names::{
    ADAPTER_COPIES_VARIABLE, ADAPTERS_FILE_VARIABLE, ENGINE_CHOOSES_BLOCK_SIZE_VARIABLE,
    HEALTH_PORT, HEALTH_PORT_VARIABLE, POOL_PASSWORD_VARIABLE, TRANSFER_PORT, WORKER_PORT,
    kernel_caches,
};
use baton_crds::{ByteSize, DiskTier, Engine, EngineKind, Model, SecretKeyRef, WorkerPoolSpec};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapVolumeSource, Container, EmptyDirVolumeSource, EnvVarSource,
    HostPathVolumeSource, PersistentVolumeClaimVolumeSource, SecretKeySelector, SecurityContext,
    Volume,
};
use serde_json::Value;

use super::common::{Image, PodBuilder, USER, WORKER_CONTAINER, locked_down, set_label};
use super::{group, probes, resolver, resources};

const MODEL_CACHE_FOLDER: &str = "/var/cache/baton/models";
const DISK_FOLDER: &str = "/var/cache/baton/blocks";

/// The init container that copies `baton` for a pod that runs an engine's image.
const INSTALL_CONTAINER: &str = "install-baton";
const INSTALL_FOLDER: &str = "/opt/baton";
const INSTALLED_PROGRAM: &str = "/opt/baton/baton";

const ADAPTERS_FOLDER: &str = "/etc/baton/adapters";
pub const ADAPTERS_KEY: &str = "adapters.json";
const ADAPTER_COPIES_FOLDER: &str = "/var/cache/baton/adapters";

/// The names of those that a pool's workers may read.
pub struct ConfigMaps<'a> {
    /// It has each rollout's commit.
    pub commits: &'a str,
    pub adapters: &'a str,
}

pub fn template(spec: &WorkerPoolSpec, image: &Image, config_maps: ConfigMaps) -> Value {
    let mut template = template_without_labels(spec, image, config_maps);
    if spec.gpus > 0 {
        resources::tolerate_gpu_nodes(&mut template, spec);
    }
    let nodes = spec.pods_per_worker();
    if nodes > 1 {
        set_label(&mut template, group::NODES_LABEL, &nodes.to_string());
    }
    template
}

fn template_without_labels(spec: &WorkerPoolSpec, image: &Image, config_maps: ConfigMaps) -> Value {
    // The image may hold the first release, which is given its spec exactly as it always was.
    let mut process_spec = spec.for_process().with_a_block_size();
    if let Some(disk) = &mut process_spec.kv_cache.disk {
        disk.path = Some(DISK_FOLDER.into());
    }
    let mut builder = PodBuilder::new(
        WORKER_CONTAINER,
        &process_spec,
        image,
        spec.pod_template.as_ref(),
    );
    builder.pod.automount_service_account_token = Some(false);
    builder.set_variable_from_field("BATON_NODE", "spec.nodeName");
    builder.set_variable("HF_HOME", MODEL_CACHE_FOLDER);
    builder.set_variable(HEALTH_PORT_VARIABLE, HEALTH_PORT);
    if spec.engine_chooses_block_size() {
        builder.set_variable(ENGINE_CHOOSES_BLOCK_SIZE_VARIABLE, true);
    }
    if let Some(token) = &spec.model.token_secret_ref {
        builder.set_variable_from("HF_TOKEN", secret_entry(token));
    }
    if let Some(shared_pool) = &spec.kv_cache.pool
        && let Some(password) = &shared_pool.password_secret_ref
    {
        builder.set_variable_from(POOL_PASSWORD_VARIABLE, secret_entry(password));
    }
    builder.add_port("grpc", WORKER_PORT);
    builder.add_port("transfer", TRANSFER_PORT);
    builder.add_port("health", HEALTH_PORT);
    let spans_nodes = spec.pods_per_worker() > 1;
    if spans_nodes {
        group::lead(&mut builder);
    }
    // As PID 1 it would miss a SIGTERM that came before its handler, and use up its grace period.
    builder.delay_sigterm(1);
    resources::add(&mut builder, spec);
    builder.mount(model_cache(&spec.model), MODEL_CACHE_FOLDER);
    if let Some(disk) = &spec.kv_cache.disk {
        add_disk_tier(&mut builder, disk, resources::disk_tier_volume(spec), image);
    }
    if spec.model.adapters.is_some() {
        add_adapters(&mut builder, config_maps.adapters);
    }
    let mut program = "baton";
    if let Some(engine_image) = engine_image(&spec.engine) {
        run_in_the_engines_image(&mut builder, engine_image, image);
        // Tensor parallelism needs far more than a container's 64 MiB.
        let size = resources::shared_memory_volume(spec);
        builder.mount(
            sized_empty_dir("baton-shm", Some("Memory"), size),
            "/dev/shm",
        );
        program = INSTALLED_PROGRAM;
        if spec.model.cache_claim_name.is_some() {
            keep_kernels_with_the_models(&mut builder, spec.engine.kind);
        }
    }

    let is_this_release = image.is_the_operators
        && !builder.has_image_override(WORKER_CONTAINER)
        && !builder.has_image_override(INSTALL_CONTAINER);
    // Any release that knows `nodes` has the health port.
    if is_this_release || spans_nodes {
        probes::add_over_http(&mut builder.main, "health");
    } else {
        probes::add_through_program(&mut builder.main, program);
    }

    // A command of the user's may prepare what the download needs, and cannot be run in its place.
    if !spec.model.can_move() || builder.has_command_override() {
        return builder.finish();
    }
    resolver::mount_commits(&mut builder, config_maps.commits);
    let mut template = builder.finish();
    resolver::add_container(&mut template, WORKER_CONTAINER);
    template
}

fn model_cache(model: &Model) -> Volume {
    const NAME: &str = "baton-model-cache";
    let Some(claim) = &model.cache_claim_name else {
        return empty_dir(NAME);
    };
    Volume {
        name: NAME.into(),
        persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource {
            claim_name: claim.clone(),
            read_only: None,
        }),
        ..Default::default()
    }
}

/// See [`crate::adapters`].
fn add_adapters(builder: &mut PodBuilder, config_map: &str) {
    let list = Volume {
        name: "baton-adapters".into(),
        config_map: Some(ConfigMapVolumeSource {
            name: config_map.into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    builder.mount(list, ADAPTERS_FOLDER).read_only = Some(true);
    builder.set_variable(
        ADAPTERS_FILE_VARIABLE,
        format!("{ADAPTERS_FOLDER}/{ADAPTERS_KEY}"),
    );
    builder.mount(empty_dir("baton-adapter-copies"), ADAPTER_COPIES_FOLDER);
    builder.set_variable(ADAPTER_COPIES_VARIABLE, ADAPTER_COPIES_FOLDER);
}

fn add_disk_tier(builder: &mut PodBuilder, disk: &DiskTier, size: Option<ByteSize>, image: &Image) {
    const NAME: &str = "baton-disk-tier";
    let Some(path) = &disk.path else {
        builder.mount(sized_empty_dir(NAME, None, size), DISK_FOLDER);
        return;
    };
    let on_node = Volume {
        name: NAME.into(),
        host_path: Some(HostPathVolumeSource {
            path: path.display().to_string(),
            type_: Some("DirectoryOrCreate".into()),
        }),
        ..Default::default()
    };
    let mount = builder.mount(on_node, DISK_FOLDER).clone();

    // The kubelet gives a node's folder to root, whatever the pod's fsGroup.
    let may_change_owners = SecurityContext {
        run_as_non_root: Some(false),
        run_as_user: Some(0),
        capabilities: Some(Capabilities {
            add: Some(vec!["CHOWN".into(), "DAC_OVERRIDE".into()]),
            drop: Some(vec!["ALL".into()]),
        }),
        ..locked_down()
    };
    let arguments = ["prepare-folder", DISK_FOLDER, "--owner", &USER.to_string()];
    builder.add_init_container(Container {
        security_context: Some(may_change_owners),
        volume_mounts: Some(vec![mount]),
        ..image.container("prepare-disk-tier", &arguments)
    });
}

/// `None` for Baton's own engines.
fn engine_image(engine: &Engine) -> Option<&str> {
    let default = match engine.kind {
        EngineKind::Vllm => "vllm/vllm-openai:v0.35.0",
        EngineKind::Sglang => "lmsysorg/sglang:v1.0.1",
        EngineKind::Native | EngineKind::Simulated => return None,
    };
    let given = engine.image.as_deref().filter(|image| !image.is_empty());
    Some(given.unwrap_or(default))
}

/// A GPU is granted to one container, so the worker runs in the engine's, from a copy of its binary.
fn run_in_the_engines_image(builder: &mut PodBuilder, engine_image: &str, image: &Image) {
    let mount = builder
        .mount(empty_dir("baton-binary"), INSTALL_FOLDER)
        .clone();
    builder.add_init_container(Container {
        volume_mounts: Some(vec![mount]),
        ..image.container(INSTALL_CONTAINER, &["install", INSTALLED_PROGRAM])
    });
    builder.main.image = Some(engine_image.into());
    builder.main.image_pull_policy = Some("IfNotPresent".into());
    builder.main.command = Some(vec![INSTALLED_PROGRAM.into()]);

    // Engines keep compiled kernels in the user's folders, and their images lack our user.
    builder.set_variable("HOME", "/tmp");
    builder.set_variable("USER", "baton");
    builder.mount(empty_dir("baton-tmp"), "/tmp");
}

/// Compiling them takes minutes, which only the first pod then has to spend.
fn keep_kernels_with_the_models(builder: &mut PodBuilder, engine: EngineKind) {
    for cache in kernel_caches(engine) {
        let folder = format!("{MODEL_CACHE_FOLDER}/baton/kernels/{}", cache.name);
        builder.set_variable(cache.variable, folder);
    }
}

fn empty_dir(name: &str) -> Volume {
    sized_empty_dir(name, None, None)
}

fn sized_empty_dir(name: &str, medium: Option<&str>, size: Option<ByteSize>) -> Volume {
    Volume {
        name: name.into(),
        empty_dir: Some(EmptyDirVolumeSource {
            medium: medium.map(String::from),
            size_limit: size.map(resources::quantity),
        }),
        ..Default::default()
    }
}

fn secret_entry(reference: &SecretKeyRef) -> EnvVarSource {
    EnvVarSource {
        secret_key_ref: Some(SecretKeySelector {
            name: reference.name.clone(),
            key: reference.key.clone(),
            optional: None,
        }),
        ..Default::default()
    }
}
