//! The parts of a router that requests use and that the admin port reports on.

use std::sync::Arc;

use super::admission::Admission;
use crate::explain::Archive;
use crate::fleet::Fleet;
use crate::metrics::Metrics;

pub struct Services {
    /// Names this replica in request ids.
    pub replica: String,
    pub fleet: Arc<Fleet>,
    pub admission: Admission,
    pub metrics: Metrics,
    pub explanations: Archive,
}

impl Services {
    pub fn new(replica: String, fleet: Arc<Fleet>) -> Self {
        Self {
            replica,
            fleet,
            admission: Admission::default(),
            metrics: Metrics::default(),
            explanations: Archive::default(),
        }
    }
}
