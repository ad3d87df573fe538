//! A leader and its followers, as their pods show them.

use std::collections::HashMap;
use std::net::SocketAddr;

use baton_crds::MAX_NODES;
use baton_crds::names::GROUP_PORT;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::pod::group::{ADMITTED_ANNOTATION, GATE, MEMBER_LABEL, NODES_LABEL, REFUSAL_ANNOTATION};

pub struct Group<'a> {
    pub leader: &'a Pod,
    pub nodes: usize,
    /// Oldest first, without those that are being deleted.
    pub followers: Vec<&'a Pod>,
}

impl<'a> Group<'a> {
    /// Oldest first. Followers whose leader has gone are left to the garbage collector.
    pub fn all_in(pods: &'a [Pod]) -> Vec<Self> {
        let mut pods: Vec<&Pod> = pods.iter().collect();
        pods.sort_by_key(|pod| (created(pod), &pod.metadata.name));
        let mut followers = HashMap::<&str, Vec<&Pod>>::new();
        let mut leaders = Vec::new();
        for pod in pods {
            if member_of(pod).is_none() {
                leaders.push(pod);
            } else if let Some(owner) = pod.owner_references().first()
                && pod.metadata.deletion_timestamp.is_none()
            {
                followers.entry(&owner.uid).or_default().push(pod);
            }
        }
        let groups = leaders.into_iter().filter_map(|leader| {
            let nodes: u16 = leader.labels().get(NODES_LABEL)?.parse().ok()?;
            Some(Self {
                leader,
                nodes: nodes.min(MAX_NODES).into(),
                followers: followers
                    .remove(leader.metadata.uid.as_deref()?)
                    .unwrap_or_default(),
            })
        });
        groups.collect()
    }

    /// Whether its leader is being deleted, or will never run again.
    pub fn is_over(&self) -> bool {
        self.leader.metadata.deletion_timestamp.is_some() || has_ended(self.leader)
    }

    pub fn waits_for_its_turn(&self) -> bool {
        let gates = self
            .leader
            .spec
            .iter()
            .flat_map(|spec| &spec.scheduling_gates);
        !self.is_over() && gates.flatten().any(|gate| gate.name == GATE)
    }

    /// The pod that is follower number `member`.
    pub fn follower(&self, member: usize) -> Option<&'a Pod> {
        let mut followers = self.followers.iter().copied();
        followers.find(|pod| member_of(pod) == Some(member) && !has_ended(pod))
    }

    pub fn members(&self) -> impl Iterator<Item = &'a Pod> {
        let followers = (1..self.nodes).filter_map(|member| self.follower(member));
        std::iter::once(self.leader).chain(followers)
    }

    /// How many members have a node.
    pub fn placed_members(&self) -> usize {
        let has_node = |pod: &&Pod| {
            pod.spec
                .as_ref()
                .is_some_and(|spec| spec.node_name.is_some())
        };
        self.members().filter(has_node).count()
    }

    pub fn is_placed(&self) -> bool {
        self.placed_members() == self.nodes
    }

    /// When it was last given a pod to place. `None` if it never waited for a turn.
    pub fn placing_since(&self) -> Option<Timestamp> {
        let admitted = self
            .leader
            .annotations()
            .get(ADMITTED_ANNOTATION)?
            .parse()
            .ok()?;
        Some(
            self.members()
                .filter_map(created)
                .fold(admitted, Timestamp::max),
        )
    }

    /// Why the API server does not create a follower.
    pub fn refusal(&self) -> Option<&'a str> {
        let refusal = self.leader.annotations().get(REFUSAL_ANNOTATION);
        refusal.map(String::as_str)
    }

    pub fn replica_set(&self) -> Option<&'a str> {
        let mut owners = self.leader.owner_references().iter();
        Some(&owners.find(|owner| owner.kind == "ReplicaSet")?.name)
    }

    /// Whether both are made from one template, and so would fit on the same nodes.
    pub fn is_like(&self, other: &Self) -> bool {
        self.leader.namespace() == other.leader.namespace()
            && self.replica_set() == other.replica_set()
    }

    pub fn leader_address(&self) -> Option<SocketAddr> {
        let ip = self.leader.status.as_ref()?.pod_ip.as_ref()?;
        Some(SocketAddr::new(ip.parse().ok()?, GROUP_PORT))
    }
}

fn member_of(pod: &Pod) -> Option<usize> {
    pod.labels().get(MEMBER_LABEL)?.parse().ok()
}

fn created(pod: &Pod) -> Option<Timestamp> {
    Some(pod.metadata.creation_timestamp.as_ref()?.0)
}

/// As after an eviction by the kubelet. The pod stays, but its containers are not restarted.
fn has_ended(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Failed" | "Succeeded"))
}
