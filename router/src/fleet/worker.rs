//! What the router knows of a worker that has said hello, beside what the picker knows.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use baton_protocol::wire::{CacheGroup, Hello, Load, Role, Source, routing_group};
use baton_protocol::{BlockSize, Blocks, Identity, Ticket};
use baton_routing::{Heat, Location, Profile};

use super::abilities;
use super::adapters::OfferedAdapters;
use super::front_end::FrontEnd;
use super::revision::Revision;
use super::session::Session;
use crate::discovery::Endpoint;

/// Cheap to clone, so that it can be described after the registry's lock has been released.
#[derive(Clone)]
pub(super) struct ConnectedWorker {
    pub endpoint: Arc<Endpoint>,
    pub hello: Arc<Hello>,
    pub revision: Arc<Revision>,
    pub front_end: Arc<FrontEnd>,
    pub profile: Profile,
    pub session: Arc<Session>,
    pub load: Arc<Load>,
    pub adapters: Arc<OfferedAdapters>,
    /// The number of the last change after which the index agreed with the worker. `None` until
    /// its first snapshot is whole.
    pub mirrored: Option<u64>,
    pub heat: Heat,
}

impl ConnectedWorker {
    pub fn new(
        endpoint: Endpoint,
        mut hello: Hello,
        revision: Arc<Revision>,
        front_end: FrontEnd,
        session: Arc<Session>,
    ) -> Self {
        // A pod cannot read its node's zone, but the EndpointSlice has it.
        let topology = hello.topology.get_or_insert_default();
        if topology.node.is_empty() {
            topology.node.clone_from(&endpoint.node);
        }
        if topology.zone.is_empty() {
            topology.zone.clone_from(&endpoint.zone);
        }
        let reachable_gpus = topology
            .devices
            .iter()
            .flat_map(|gpu| gpu.peer_uuids.iter().chain([&gpu.uuid]));
        let location = Location {
            gpu_island: reachable_gpus.min().map(fingerprint),
            node: fingerprint(&topology.node),
            zone: fingerprint(&topology.zone),
        };
        let cache_identity = hello.cache_identity.clone().unwrap_or_default();
        let family = Some(&cache_identity.family).filter(|family| !family.is_empty());
        let profile = Profile {
            revision: revision.id,
            role: hello.role(),
            pool: fingerprint(&endpoint.pool),
            context: hello.model.as_ref().map_or(0, |model| model.max_tokens),
            identity: fingerprint(Identity::new(&revision.weights_digest, &cache_identity)),
            family: family.map(|family| fingerprint((&revision.weights_digest, family))),
            serves_pulls: !hello.keeps_its_blocks,
            location,
        };
        Self {
            endpoint: Arc::new(endpoint),
            hello: Arc::new(hello),
            revision,
            front_end: Arc::new(front_end),
            profile,
            session,
            load: Arc::default(),
            adapters: Arc::default(),
            mirrored: None,
            heat: Heat::cold(Instant::now()),
        }
    }

    pub fn is_prefill(&self) -> bool {
        self.profile.role == Role::Prefill
    }

    /// Whether it lacks an ability of this version's workers, or has its engine render its chats.
    pub fn is_unusual(&self) -> bool {
        !abilities::takes_any_text_order(&self.hello) || self.front_end.for_text().is_some()
    }

    pub fn takes_requests(&self) -> bool {
        self.mirrored.is_some() && !self.load.draining
    }

    pub fn can_decode(&self) -> bool {
        !self.is_prefill() && self.takes_requests()
    }

    /// An engine may reveal them only once it has served.
    pub fn cache_groups(&self) -> &[CacheGroup] {
        if self.load.cache_groups.is_empty() {
            &self.hello.cache_groups
        } else {
            &self.load.cache_groups
        }
    }

    pub fn block_size(&self) -> Option<BlockSize> {
        let groups = self.cache_groups();
        BlockSize::new(groups[routing_group(groups)?].block_size as usize)
    }

    /// Tiers hold copies of each other's blocks, so this is all that it can keep.
    pub fn largest_tier(&self) -> Blocks {
        let lower = self.load.tiers.iter().map(|tier| tier.capacity_blocks);
        Blocks(lower.fold(self.load.capacity_blocks, u64::max) as usize)
    }

    /// Why it is placed by load alone.
    pub fn routing_problem(&self) -> Option<&str> {
        if self.revision.embeds {
            Some("its model embeds")
        } else if !self.load.routing_problem.is_empty() {
            Some(&self.load.routing_problem)
        } else if self.block_size().is_none() {
            Some("its block size is not known yet")
        } else {
            None
        }
    }

    /// Where `decode` pulls the blocks of this worker's prefill from.
    pub fn prefill_source(&self, lease: Ticket, decode: &Self) -> Source {
        let mut source = Source {
            lease: lease.0,
            ..self.source()
        };
        if self.profile.identity != decode.profile.identity
            && let Some(cache) = &self.hello.cache_identity
        {
            source.identity = Identity::new(&self.revision.weights_digest, cache).0.into();
            source.tensor_ranks = cache.tensor_ranks;
        }
        source
    }

    /// Where others pull its blocks from.
    pub fn source(&self) -> Source {
        let port = self.hello.transfer_port as u16;
        let followers = self.hello.followers.iter();
        Source {
            address: SocketAddr::new(self.endpoint.address.ip(), port).to_string(),
            follower_addresses: followers
                .map(|follower| follower.transfer_address.clone())
                .filter(|address| !address.is_empty())
                .collect(),
            ..Source::default()
        }
    }
}

/// A number that is equal for equal values.
fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
