//! Pod templates for routers and workers. They do not depend on which kind of workload runs them.
//!
//! A template is built from Kubernetes' types, and becomes JSON when the user's `podTemplate` is
//! merged over it.

mod common;
pub mod group;
mod merge;
mod probes;
pub mod resolver;
mod resources;
pub mod router;
pub mod worker;

pub use self::common::{Image, set_label, spread_over_nodes};
#[cfg(test)]
pub use self::merge::merge;
