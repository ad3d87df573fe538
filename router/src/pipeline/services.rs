//! The parts of a router that requests use and that the admin port reports on.

use std::sync::Arc;

use baton_protocol::topology::{self, Topology};

use super::admission::Admission;
use crate::explain::Archive;
use crate::fleet::Fleet;
use crate::metrics::Metrics;
use crate::traffic::Traffic;

pub struct Services {
    /// Names this replica in request ids.
    pub replica: String,
    serving_port: u16,
    pub fleet: Arc<Fleet>,
    pub admission: Admission,
    pub metrics: Metrics,
    pub(super) traffic: Traffic,
    pub explanations: Archive,
}

impl Services {
    pub fn new(replica: String, serving_port: u16, fleet: Arc<Fleet>) -> Self {
        Self {
            replica,
            fleet,
            admission: Admission::default(),
            metrics: Metrics::default(),
            traffic: Traffic::default(),
            serving_port,
            explanations: Archive::default(),
        }
    }

    /// The fleet, with what this replica has seen of each pool.
    pub fn topology(&self) -> Topology {
        let mut described = self.fleet.topology(&self.replica);
        described.router.serving_port = self.serving_port;
        for pool in &mut described.pools {
            pool.traffic = Some(topology::Traffic {
                demand: self.admission.queue(&pool.model).demand().decode,
                ..self.traffic.of(&pool.name)
            });
        }
        described
    }
}
