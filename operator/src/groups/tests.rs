use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Group;
use super::turns::{self, TURN};
use super::upkeep::{self, Repair};
use crate::pod::group::*;

const START: Timestamp = Timestamp::UNIX_EPOCH;

fn pod(mut pod: Value, changes: Value) -> Pod {
    crate::pod::merge(&mut pod, changes);
    serde_json::from_value(pod).unwrap()
}

/// Of two nodes, admitted and placed. Its name starts with that of its ReplicaSet.
fn leader(name: &str, changes: Value) -> Pod {
    let owner = json!({"apiVersion": "", "kind": "ReplicaSet", "name": name[..1], "uid": ""});
    let metadata = json!({
        "name": name,
        "uid": name,
        "labels": {NODES_LABEL: "2"},
        "annotations": {ADMITTED_ANNOTATION: START.to_string()},
        "ownerReferences": [owner],
    });
    let spec = json!({"containers": [], "nodeName": "n"});
    pod(json!({"metadata": metadata, "spec": spec}), changes)
}

fn gated(name: &str) -> Pod {
    let spec = json!({"nodeName": null, "schedulingGates": [{"name": GATE}]});
    leader(
        name,
        json!({"metadata": {"annotations": null}, "spec": spec}),
    )
}

/// It has no node, unless `changes` give it one.
fn follower_of(leader: &Pod, changes: Value) -> Pod {
    let mut created = follower(json!({"spec": {"containers": []}}), leader, 1, None);
    created["metadata"]["name"] = format!("{}-1", leader.name_any()).into();
    pod(created, changes)
}

fn placed() -> Value {
    json!({"spec": {"nodeName": "n"}})
}

fn half_placed(name: &str) -> [Pod; 2] {
    let leader = leader(name, json!({}));
    [follower_of(&leader, json!({})), leader]
}

/// Who gives way, and who is admitted.
fn turn(pods: &[Pod], elapsed: SignedDuration) -> [String; 2] {
    let groups = Group::all_in(pods);
    let turn = turns::next(&groups, START + elapsed);
    [turn.gives_way, turn.admitted]
        .map(|group| group.map_or(String::new(), |group| group.leader.name_any()))
}

#[test]
fn one_group_is_admitted_at_a_time_and_only_when_none_is_half_placed() {
    let mut pods = vec![gated("a1"), gated("a2"), gated("b1")];
    assert_eq!(turn(&pods, TURN), ["", "a1"]);
    pods[0] = leader("a1", json!({}));
    assert_eq!(turn(&pods, TURN), ["", ""]);
    pods.push(follower_of(&pods[0], json!({})));
    assert_eq!(turn(&pods, TURN), ["", ""]);
    pods[3] = follower_of(&pods[0], placed());
    assert_eq!(turn(&pods, TURN), ["", "a2"]);
}

#[test]
fn a_group_that_does_not_fit_gives_way_only_to_one_that_might() {
    let mut pods = Vec::from(half_placed("a1"));
    pods.push(gated("a2"));
    assert_eq!(turn(&pods, TURN * 2), ["", ""]);
    pods.push(gated("b1"));
    assert_eq!(turn(&pods, TURN * 2), ["a1", "b1"]);
}

#[test]
fn of_two_groups_that_have_lost_pods_one_gives_way() {
    let pods = [half_placed("a1"), half_placed("a2")].concat();
    assert_eq!(turn(&pods, TURN), ["", ""]);
    assert_eq!(turn(&pods, TURN * 2), ["a2", ""]);
}

#[test]
fn a_group_without_the_gate_neither_gives_way_nor_holds_others_up() {
    let ungated = leader("a1", json!({"metadata": {"annotations": null}}));
    assert_eq!(turn(&[ungated, gated("b1")], TURN * 2), ["", "b1"]);
}

fn repairs(pods: &[Pod]) -> Vec<String> {
    let describe = |repair| match repair {
        Repair::Create { member } => format!("create {member}"),
        Repair::Delete(pod) => format!("delete {}", pod.name_any()),
        Repair::TellAddress { address, .. } => format!("tell {address}"),
    };
    let groups = Group::all_in(pods);
    upkeep::repairs(&groups[0])
        .into_iter()
        .map(describe)
        .collect()
}

#[test]
fn a_leader_gets_one_living_follower_that_knows_its_address() {
    assert_eq!(repairs(&[gated("a1")]), [""; 0]);
    let leader = leader("a1", json!({"status": {"podIP": "fd00::1"}}));
    let with = |changes| repairs(&[leader.clone(), follower_of(&leader, changes)]);
    assert_eq!(with(json!({})), ["tell [fd00::1]:7003"]);
    let told = json!({"metadata": {"annotations": {LEADER_ANNOTATION: "[fd00::1]:7003"}}});
    assert_eq!(with(told), [""; 0]);
    assert_eq!(
        with(json!({"status": {"phase": "Failed"}})),
        ["delete a1-1", "create 1"]
    );
    let leaving = json!({"metadata": {"deletionTimestamp": START.to_string()}});
    assert_eq!(with(leaving), ["create 1"]);
}

#[test]
fn followers_go_with_a_leader_that_is_evicted_or_being_deleted() {
    for end in [
        json!({"status": {"phase": "Failed"}}),
        json!({"metadata": {"deletionTimestamp": START.to_string()}}),
    ] {
        let leader = leader("a1", end);
        assert_eq!(
            repairs(&[follower_of(&leader, placed()), leader]),
            ["delete a1-1"]
        );
    }
}
