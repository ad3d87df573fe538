//! Which pools and workers exist. Everything else about a worker comes from the worker.

pub mod kubernetes;

use std::net::SocketAddr;

use baton_crds::{Role, Targets, Tenant};
use baton_protocol::topology::RANK_SEPARATOR;
use baton_protocol::wire::OtherRank;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub pools: Vec<Pool>,
    pub endpoints: Vec<Endpoint>,
    /// If they are there, they replace those of the router's spec.
    #[serde(default)]
    pub tenants: Option<Vec<Tenant>>,
    /// So do these.
    #[serde(default)]
    pub targets: Option<Targets>,
}

/// Known even while it has no worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    pub model: String,
    pub role: Role,
    /// Their names.
    #[serde(default)]
    pub adapters: Vec<String>,
    #[serde(default)]
    pub canary_percent: Option<u8>,
    /// Workers that must be routable for the router to be ready. It is 0 in a cluster, where
    /// neither side's readiness waits on the other.
    pub awaited: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: String,
    pub pool: String,
    pub address: SocketAddr,
    pub node: String,
    pub zone: String,
}

impl Endpoint {
    /// Another data-parallel rank of this worker. `None` if its address is malformed.
    pub fn of_rank(&self, rank: &OtherRank) -> Option<Self> {
        let host = match rank.host.as_str() {
            "" => self.address.ip(),
            host => host.parse().ok()?,
        };
        Some(Self {
            id: format!("{}{RANK_SEPARATOR}{}", self.id, rank.rank),
            address: SocketAddr::new(host, rank.port.try_into().ok()?),
            ..self.clone()
        })
    }

    /// If not, a worker has named it.
    pub fn is_from_discovery(&self) -> bool {
        !self.id.contains(RANK_SEPARATOR)
    }
}
