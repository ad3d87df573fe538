//! The pods of a worker that spans nodes. See [`crate::groups`].

use std::net::SocketAddr;

use baton_crds::names::{
    FOLLOWERS_SUFFIX, GROUP_PORT, LEADER_FILE_VARIABLE, LEADER_VARIABLE, MEMBER_VARIABLE,
    POOL_LABEL,
};
use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::common::{PodBuilder, WORKER_CONTAINER};
use super::merge::merge;

/// On every member: how many the group has.
pub const NODES_LABEL: &str = "serving.baton.dev/nodes";
/// On every member, once the group has had its turn: the leader's name.
pub const GROUP_LABEL: &str = "serving.baton.dev/group";
/// On a follower: its number, from 1.
pub const MEMBER_LABEL: &str = "serving.baton.dev/member";
/// On a follower: its leader's address.
pub const LEADER_ANNOTATION: &str = "serving.baton.dev/leader";
/// On a leader: when its group had its turn.
pub const ADMITTED_ANNOTATION: &str = "serving.baton.dev/admitted";
/// On a leader: why the API server does not create a follower for it.
pub const REFUSAL_ANNOTATION: &str = "serving.baton.dev/follower-refused";
/// Keeps a leader from being scheduled until it is its group's turn.
pub const GATE: &str = "serving.baton.dev/turn";
const LEADER_FOLDER: &str = "/etc/baton/leader";

/// Makes the pod a leader.
pub fn lead(builder: &mut PodBuilder) {
    builder.add_port("group", GROUP_PORT);
    builder.pod.scheduling_gates = Some(vec![PodSchedulingGate { name: GATE.into() }]);
}

/// A whole pod, from its leader's `template`. A leader that has not been scheduled has no `address`,
/// so the follower reads it from a file that the kubelet keeps equal to an annotation.
pub fn follower(
    template: Value,
    leader: &Pod,
    member: usize,
    address: Option<SocketAddr>,
) -> Value {
    let name = leader.name_any();
    let pool = leader.labels().get(POOL_LABEL).cloned().unwrap_or_default();
    let annotation = json!({"fieldPath": format!("metadata.annotations['{LEADER_ANNOTATION}']")});
    let volume = json!({
        "name": "baton-leader",
        "downwardAPI": {"items": [{"path": "address", "fieldRef": annotation}]},
    });
    let container = json!({
        "name": WORKER_CONTAINER,
        "env": [
            {"name": MEMBER_VARIABLE, "value": member.to_string()},
            {"name": LEADER_VARIABLE, "value": name},
            {"name": LEADER_FILE_VARIABLE, "value": format!("{LEADER_FOLDER}/address")},
        ],
        "volumeMounts": [{"name": volume["name"], "mountPath": LEADER_FOLDER, "readOnly": true}],
    });
    let changes = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": format!("{name}-{member}-"),
            "labels": {
                POOL_LABEL: pool + FOLLOWERS_SUFFIX,
                GROUP_LABEL: name,
                MEMBER_LABEL: member.to_string(),
            },
            "annotations": {LEADER_ANNOTATION: address},
            "ownerReferences": [leader.controller_owner_ref(&())],
        },
        "spec": {"containers": [container], "volumes": [volume]},
    });
    let mut pod = template;
    merge(&mut pod, changes);
    if let Some(Value::Array(gates)) = pod["spec"].get_mut("schedulingGates") {
        gates.retain(|gate| gate["name"] != GATE);
    }
    pod
}
