//! The `Router` and `WorkerPool` resources. A resource's `spec` is also its process's
//! configuration.
// Clippy mistakes printer columns of the same type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

mod amount;
mod byte_size;
mod common;
mod definitions;
mod disruption_budget;
mod memory;
pub mod names;
mod pool;
mod reply_formats;
mod router;
mod rules;
mod spec;
mod targets;
mod tenant;

pub use amount::Amount;
pub use byte_size::ByteSize;
pub use common::{PodTemplate, SecretKeyRef, SecretRef, Status};
pub use definitions::definitions;
pub use disruption_budget::DisruptionBudget;
pub use memory::DEFAULT_CACHE_IN_RAM;
pub use pool::*;
pub use reply_formats::REPLY_FORMATS;
pub use router::*;
pub use rules::Invalid;
pub use spec::Spec;
pub use targets::{Autoscaling, Targets, TimeSpan};
pub use tenant::{Priority, Tenant};

pub const API_GROUP: &str = "serving.baton.dev";
pub const API_VERSION: &str = "serving.baton.dev/v1alpha1";
