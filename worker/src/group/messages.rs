//! What a leader and a follower say to each other. Both always run the same image, so these may
//! change in any release.

use std::net::{IpAddr, SocketAddr};

use baton_protocol::wire::Topology;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::process_tree::ProcessTree;
use crate::reporter::FollowerReport;

#[derive(Serialize, Deserialize)]
pub enum FromLeader {
    /// With the cause.
    Refused(String),
    Start(Rendezvous),
    /// The engine's processes on all other nodes.
    Heartbeat(ProcessTree),
    Serving,
    Leaving,
    /// Every member has drained.
    Stop,
    Call {
        id: u64,
        topic: Topic,
        request: Box<RawValue>,
    },
    /// The call is still answered.
    Cancel {
        id: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub enum FromFollower {
    Join(Joining),
    /// The engine's processes on its node.
    Heartbeat(ProcessTree),
    Ready(Readiness),
    Report(FollowerReport),
    Leaving,
    Drained,
    Answer {
        id: u64,
        outcome: Outcome,
    },
}

/// Which part of a follower a call is for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Topic {
    Blocks,
    Loras,
}

pub type Outcome = Result<serde_json::Value, String>;

/// How a follower introduces itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Joining {
    /// The leader that it means to join. Another may have that one's address by now.
    pub leader: String,
    pub member: usize,
    pub id: String,
    pub pid: u32,
    pub topology: Topology,
}

/// What a member has to tell once its part of the engine runs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Readiness {
    /// `None` if it has no weights.
    pub weights_digest: Option<[u8; 32]>,
    /// Where it serves its part of each block, if blocks are in parts.
    pub transfer_port: Option<u16>,
    /// The gRPC port of each data-parallel rank on its node, except rank 0.
    pub rank_ports: Vec<u16>,
}

/// Where the engine's processes find each other. The leader chooses it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rendezvous {
    pub host: IpAddr,
    /// The first of [`Self::PORTS`] free ones.
    pub port: u16,
    /// For the engine's HTTP server.
    pub key: String,
}

impl Rendezvous {
    /// An engine takes several that follow the first. The last is for its HTTP server.
    pub const PORTS: u16 = 10;

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.host, self.port)
    }

    pub fn server_address(&self) -> SocketAddr {
        SocketAddr::new(self.host, self.port + Self::PORTS - 1)
    }
}
