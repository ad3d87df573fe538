//! What the pods of routers and workers share.

use baton_crds::names::{FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET, HOST_VARIABLE};
use baton_crds::{PodTemplate, Spec};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, ContainerPort, EnvVar, EnvVarSource, Lifecycle, LifecycleHandler,
    ObjectFieldSelector, PodSecurityContext, PodSpec, PodTemplateSpec, SeccompProfile,
    SecretVolumeSource, SecurityContext, SleepAction, Volume, VolumeMount,
};
use serde_json::{Value, json};

use super::merge::merge;

/// The `nonroot` user of distroless images.
pub const USER: i64 = 65532;
pub const WORKER_CONTAINER: &str = "worker";
const FLEET_TOKEN_FOLDER: &str = "/etc/baton/fleet";
/// Time for long answers to finish. A pod with none under way stops at once.
const DEFAULT_GRACE_SECONDS: i64 = 300;

/// The image of Baton that a pod runs.
pub struct Image {
    pub name: String,
    pub pull_policy: String,
    /// Any other image may hold an older release.
    pub is_the_operators: bool,
    pub has_fixed_user: bool,
}

impl Image {
    /// A container that runs `baton` with these arguments, and has no privileges.
    pub fn container(&self, name: &str, arguments: &[&str]) -> Container {
        Container {
            name: name.into(),
            image: Some(self.name.clone()),
            image_pull_policy: Some(self.pull_policy.clone()),
            args: Some(arguments.iter().map(|word| word.to_string()).collect()),
            security_context: Some(locked_down()),
            // So that a resource's status can quote the process's error.
            termination_message_policy: Some("FallbackToLogsOnError".into()),
            ..Default::default()
        }
    }
}

pub fn locked_down() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities {
            add: None,
            drop: Some(vec!["ALL".into()]),
        }),
        ..Default::default()
    }
}

/// A pod with one main container, which runs a `baton` command.
pub struct PodBuilder {
    /// Without the main container.
    pub pod: PodSpec,
    pub main: Container,
    /// The user's `podTemplate`.
    overrides: Value,
}

impl PodBuilder {
    /// The main container is named after its `command`, and configured by `spec`.
    pub fn new(
        command: &str,
        spec: &impl Spec,
        image: &Image,
        overrides: Option<&PodTemplate>,
    ) -> Self {
        let overrides = json!(overrides.cloned().unwrap_or_default());
        let grace_seconds = overrides["spec"]["terminationGracePeriodSeconds"]
            .as_i64()
            .filter(|seconds| *seconds >= 0)
            .unwrap_or(DEFAULT_GRACE_SECONDS);
        let pod = PodSpec {
            termination_grace_period_seconds: Some(grace_seconds),
            // A Service named `baton` would otherwise put BATON_* variables into every pod.
            enable_service_links: Some(false),
            security_context: Some(unprivileged_user(image.has_fixed_user.then_some(USER))),
            ..Default::default()
        };
        let mut builder = Self {
            pod,
            main: image.container(command, &[command]),
            overrides,
        };
        // The kubelet would expand `$(NAME)` in a variable's value.
        let spec = spec.to_json().to_string().replace('$', "\\u0024");
        builder.set_variable("BATON_SPEC", spec);
        let token_file = format!("{FLEET_TOKEN_FOLDER}/{FLEET_TOKEN_KEY}");
        builder.set_variable("BATON_FLEET_TOKEN_FILE", token_file);
        builder.set_variable("BATON_GRACE_SECONDS", grace_seconds);
        builder.set_variable("BATON_LOG_FORMAT", "json");
        builder.set_variable_from_field("BATON_ID", "metadata.name");
        builder.set_variable_from_field(HOST_VARIABLE, "status.podIP");
        builder.mount_secret("baton-fleet-token", FLEET_TOKEN_SECRET, FLEET_TOKEN_FOLDER);
        builder
    }

    pub fn set_variable(&mut self, name: &str, value: impl ToString) {
        self.main.env.get_or_insert_default().push(EnvVar {
            name: name.into(),
            value: Some(value.to_string()),
            value_from: None,
        });
    }

    pub fn set_variable_from(&mut self, name: &str, source: EnvVarSource) {
        self.main.env.get_or_insert_default().push(EnvVar {
            name: name.into(),
            value: None,
            value_from: Some(source),
        });
    }

    /// `field` is a path in the pod, such as `metadata.name`.
    pub fn set_variable_from_field(&mut self, name: &str, field: &str) {
        let source = EnvVarSource {
            field_ref: Some(ObjectFieldSelector {
                api_version: None,
                field_path: field.into(),
            }),
            ..Default::default()
        };
        self.set_variable_from(name, source);
    }

    pub fn add_port(&mut self, name: &str, port: u16) {
        self.main.ports.get_or_insert_default().push(ContainerPort {
            name: Some(name.into()),
            container_port: port.into(),
            ..Default::default()
        });
    }

    /// Adds the volume to the pod and mounts it in the main container. Returns that mount.
    pub fn mount(&mut self, volume: Volume, folder: &str) -> &mut VolumeMount {
        let mounts = self.main.volume_mounts.get_or_insert_default();
        mounts.push(VolumeMount {
            name: volume.name.clone(),
            mount_path: folder.into(),
            ..Default::default()
        });
        self.pod.volumes.get_or_insert_default().push(volume);
        mounts.last_mut().expect("one was just added")
    }

    pub fn mount_secret(&mut self, volume_name: &str, secret: &str, folder: &str) {
        let volume = Volume {
            name: volume_name.into(),
            secret: Some(SecretVolumeSource {
                secret_name: Some(secret.into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        self.mount(volume, folder).read_only = Some(true);
    }

    pub fn add_init_container(&mut self, container: Container) {
        let containers = self.pod.init_containers.get_or_insert_default();
        containers.push(container);
    }

    pub fn delay_sigterm(&mut self, seconds: i64) {
        let sleep = LifecycleHandler {
            sleep: Some(SleepAction { seconds }),
            ..Default::default()
        };
        self.main.lifecycle = Some(Lifecycle {
            pre_stop: Some(sleep),
            ..Default::default()
        });
    }

    /// Whether the `podTemplate` names an image for this container, or init container.
    pub fn has_image_override(&self, name: &str) -> bool {
        self.has_override(name, "image")
    }

    /// Whether the `podTemplate` changes what the main container runs.
    pub fn has_command_override(&self) -> bool {
        self.has_override(&self.main.name, "command") || self.has_override(&self.main.name, "args")
    }

    /// The `resources` that the `podTemplate` gives the main container, or null.
    pub fn resources_override(&self) -> Value {
        let mut containers = self.overrides["spec"]["containers"]
            .as_array()
            .into_iter()
            .flatten();
        let main = containers.find(|container| container["name"] == self.main.name);
        main.map_or(Value::Null, |main| main["resources"].clone())
    }

    fn has_override(&self, name: &str, field: &str) -> bool {
        let pod = &self.overrides["spec"];
        let lists = [&pod["containers"], &pod["initContainers"]];
        let mut containers = lists.into_iter().filter_map(Value::as_array).flatten();
        containers.any(|container| container["name"] == name && !container[field].is_null())
    }

    /// The pod template, with the user's `podTemplate` merged over it.
    pub fn finish(mut self) -> Value {
        self.pod.containers = vec![self.main];
        let mut template = json!(PodTemplateSpec {
            metadata: None,
            spec: Some(self.pod),
        });
        merge(&mut template, self.overrides);
        template
    }
}

fn unprivileged_user(user: Option<i64>) -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: user,
        run_as_group: user,
        fs_group: user,
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..Default::default()
    }
}

/// Sets a label on a finished template, whatever shape the user's `podTemplate` has given it.
pub fn set_label(template: &mut Value, label: &str, value: &str) {
    merge(template, json!({"metadata": {"labels": {label: value}}}));
}

/// For a finished template whose pods have this label, unless the `podTemplate` has spread them.
pub fn spread_over_nodes(template: &mut Value, label: &str, value: &str) {
    if template["spec"]["topologySpreadConstraints"].is_null() {
        let constraint = json!({
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": {label: value}},
            // Pods that a rollout is about to remove do not count.
            "matchLabelKeys": [super::resolver::ROLLOUT_LABEL],
        });
        merge(
            template,
            json!({"spec": {"topologySpreadConstraints": [constraint]}}),
        );
    }
}
