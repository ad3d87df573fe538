//! Decides what keeps one group's followers as they should be.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::group::Group;
use crate::pod::group::LEADER_ANNOTATION;

pub enum Repair<'a> {
    Create {
        member: usize,
    },
    Delete(&'a Pod),
    TellAddress {
        follower: &'a Pod,
        address: SocketAddr,
    },
}

pub fn repairs<'a>(group: &Group<'a>) -> Vec<Repair<'a>> {
    // A follower that is told to stop drains with its leader. The garbage collector would wait
    // for the leader to be gone, which on a dead node it never is.
    if group.is_over() {
        return group
            .followers
            .iter()
            .copied()
            .map(Repair::Delete)
            .collect();
    }
    if group.waits_for_its_turn() {
        return Vec::new();
    }
    let mut repairs = Vec::new();
    for pod in &group.followers {
        if !group.members().any(|member| std::ptr::eq(member, *pod)) {
            repairs.push(Repair::Delete(pod));
        }
    }
    for member in 1..group.nodes {
        let Some(follower) = group.follower(member) else {
            repairs.push(Repair::Create { member });
            continue;
        };
        if let Some(address) = group.leader_address()
            && follower.annotations().get(LEADER_ANNOTATION) != Some(&address.to_string())
        {
            repairs.push(Repair::TellAddress { follower, address });
        }
    }
    repairs
}
