//! Decides which workers get a request, how long its blocks are worth keeping, and how many workers
//! there should be. It has no I/O, no clock and no randomness, so the simulator runs the same code.
//!
//! ```text
//! Picker::pick(&Query) ──▶ index: who holds how much of the prompt
//!                      ──▶ placement: a shortlist, and then the cheapest plan
//!                      ──▶ ledger: the plan's load is booked ──▶ Booking
//! ```

mod autoscaling;
mod heat;
mod index;
pub mod lane;
mod ledger;
mod migration;
mod picker;
mod placement;
mod reuse;

use std::time::Duration;

pub use autoscaling::{Autoscaler, PoolFigures, Resize, SCALING_INTERVAL};
pub use heat::Heat;
pub use index::{Index, PerTier, Slot};
pub use migration::{share_out, warm_up_sources};
pub use picker::{
    Basis, Booking, Eligible, Fit, HashedPrompt, Peer, Picker, Profile, Query, Report, RevisionId,
    ServedRevision, Tickets, Unpicked, WorkerClass,
};
pub use placement::{AdapterOffer, Cost, Job, Location, Plan, WorkerKind, adapter_costs};
pub use reuse::ReuseLearner;

/// A decode worker that is short of blocks has this long to come for its prefill's.
pub const LEASE: Duration = Duration::from_secs(10);
