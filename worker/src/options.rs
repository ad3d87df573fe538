//! What a worker's process is started with.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use baton_crds::WorkerPoolSpec;
use baton_protocol::FleetToken;
use baton_protocol::wire::{Device, Topology};

use crate::download::Hub;
use crate::engine::GpuShare;
use crate::group::{Following, Leading};

pub struct Options {
    pub id: String,
    pub spec: WorkerPoolSpec,
    /// The commit to serve, whatever the spec's revision stands for by now.
    pub commit: Option<String>,
    /// Where other workers reach this one.
    pub host: IpAddr,
    pub gpu_share: GpuShare,
    pub listen: SocketAddr,
    pub transfer_listen: SocketAddr,
    pub membership: Membership,
    pub token: FleetToken,
    pub hub: Hub,
    /// From `kvCache.pool.passwordSecretRef`.
    pub pool_password: Option<String>,
    /// It has `model.adapters`, in place of the spec, and may change.
    pub adapters_file: Option<PathBuf>,
    /// For copies of the adapters that are loaded. No other worker may use it.
    pub adapter_copies: PathBuf,
    pub node: String,
    pub zone: String,
}

/// It matters only if the pool's workers span nodes.
pub enum Membership {
    Leader(Leading),
    Follower(Following),
}

impl Options {
    pub(crate) fn topology(&self, devices: Vec<Device>) -> Topology {
        Topology {
            node: self.node.clone(),
            zone: self.zone.clone(),
            devices,
        }
    }
}
